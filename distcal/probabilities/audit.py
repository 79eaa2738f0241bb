"""The guarantees, measured on the rows as they are written. Nothing here trusts a solver."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import CertificateError
from distcal.execution.grouping import Bin
from distcal.execution.order_check import OrderProof, measure_order
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Recipe
from distcal.kernels.arrays import Integers, Matrix, Mergeable, PerStratum, Vector
from distcal.kernels.disorder import KeyRanges
from distcal.kernels.hashing import hash_rows
from distcal.kernels.measuring import StratumSums, stratum_disorder, stratum_sums
from distcal.options import Options
from distcal.orders import order_for
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.promises import Promises
from distcal.problem import DISTANCES
from distcal.problem.chunks import Scores
from distcal.problem.engine import Order, OrderMeasure
from distcal.problem.maps import RisingMap

_SORTED_TOGETHER = 2_000  # Up to this many rows, a stratum's order is measured in a compiled loop.


def audit_type(classes: int) -> np.dtype[np.void]:
    """What is measured of a stratum, in the caller's weights."""
    return np.dtype(
        [
            ("stratum", int),
            ("rows", int),
            ("weight", float),
            ("means", float, (2, classes)),  # before and after
            ("scatters", float, 2),  # likewise: Σ weight·(value − its class's mean)²
            ("cost", float),  # with the penalty, if there is one
            ("max_row_error", float),
            ("max_share_error", float),
            ("storage_noise", float),  # how far an input row's sum can be from the mean sum
            ("allowed_error", float),
            ("order_promise", "U12"),
            ("order_violations", int),  # of the promise, or of strict order if there is none
            ("largest_reversal", float),  # NaN with bands, where it could need a sort
            ("order_check", "U6"),
            ("out_of_range", int),  # values that are not numbers from 0 to 1
            ("zeros_raised", int),
            ("largest_rise", float),
        ]
    )


def broken(audits: PerStratum) -> dict[str, NDArray[np.bool_]]:
    """Where each guarantee fails, by the words for that. A stratum's record fills them in."""
    allowed, too_much = audits["allowed_error"], "more than the {0[allowed_error]:.2g} allowed"
    return {
        "rows miss a sum of 1 by up to {0[max_row_error]:.2g}, " + too_much: ~(
            audits["max_row_error"] <= allowed
        ),
        "shares miss their targets by up to {0[max_share_error]:.2g}, " + too_much: ~(
            audits["max_share_error"] <= allowed
        ),
        "{0[order_violations]:,} values are out of order": (audits["order_violations"] > 0)
        & (audits["order_promise"] != "none"),
        "{0[out_of_range]:,} values are not numbers from 0 to 1": audits["out_of_range"] > 0,
    }


@dataclass(frozen=True)
class _SliceSums(Mergeable):
    sums: Annotated[StratumSums, StratumSums.merged]
    out_of_range: Integers
    proof: OrderProof


def _added_by_key(mine: dict[int, _SliceSums], theirs: dict[int, _SliceSums]) -> dict[int, Any]:
    return mine | theirs | {s: mine[s] + theirs[s] for s in mine.keys() & theirs.keys()}


@dataclass(frozen=True)
class _Measured(Mergeable):
    batches: list[PerStratum]
    """The audits of small strata, which are finished."""
    slices: Annotated[dict[int, _SliceSums], _added_by_key]
    checksum: int = 0


class Measurement:
    """Measures every stratum. It takes one pass, and any sorts.

    `q` has each stratum's rows together. `claims` are maps said to have made some strata's results.
    They are checked, value by value, and spare a sort if true. Each stratum is held to its own
    promise.
    """

    def __init__(
        self,
        matched: MatchedTable,
        q: Partitions[Matrix],
        claims: dict[int, RisingMap],
        promises: Promises,
    ) -> None:
        grouping, scores, shares = (
            matched.strata.grouping,
            matched.strata.binned,
            matched.strata.shares,
        )
        parts = {}
        auditor, rungs = _Auditor(promises.rungs, len(matched.columns.results)), promises.of_strata
        for i in grouping.batches():
            own = grouping.bins[i], shares[grouping.bins[i].strata], rungs[grouping.bins[i].strata]
            parts[i] = Recipe(auditor.batch, scores.parts[i], q.parts[i], *own)
        self._finish = {}
        for s, slices in grouping.sliced().items():
            rows, values = scores.subset(slices), q.subset(slices)
            order = order_for(promises.rungs[rungs[s]]).fitted_to(rows)  # afresh, not the solver's
            sums = rows.view(auditor.slice, values, s, rungs[s], order, claims.get(s), len(slices))
            parts |= zip(slices, sums.parts, strict=True)
            self._finish[s] = partial(auditor.large, rows, values, order, s, shares[s])
        self._by_chunk: Partitions[_Measured] = q.like(parts[i] for i in range(len(q)))
        self._scores, self._binned, self._q = matched.scores, scores, q

    def audits(
        self, beside: Partitions[None] | None = None, copy: Partitions[Matrix] | None = None
    ) -> PerStratum:
        """A record for each stratum that has rows. The work `beside` shares the pass if it can.

        A `copy` of the results, made apart in the input's chunks, must have the very same rows.
        """
        if copy is None:
            total = self._by_chunk.total(beside)
        else:
            total = self._by_chunk.view(_with_checksum, self._binned, self._q).total()
            if (total.checksum - self._scores.view(_checksum, copy).total(beside)) % 2**64:
                raise CertificateError(
                    "The results that were written are not those that were measured. This is a bug "
                    "in distcal; please report it."
                )
        large = [finish(total.slices[s]) for s, finish in self._finish.items()]
        audits = np.concatenate([*total.batches, *large])
        return audits[np.argsort(audits["stratum"])]


@dataclass(frozen=True)
class _Auditor:
    rungs: list[Options]
    written: int
    """How many classes are written. With --score the second is not, and so has no order to keep."""

    def slice(
        self,
        scores: Scores,
        q: Matrix,
        s: int,
        rung: int,
        order: Order,
        claimed: RisingMap | None,
        slices: int,
    ) -> _Measured:
        sums, out_of_range = self._sums(scores, q, np.array([q.shape[1]]), np.array([rung]))
        proof = OrderProof.of(
            self._written(order.compared(scores)), self._values(q), claimed, slices
        )
        return _Measured([], {s: _SliceSums(sums, out_of_range, proof)})

    def large(
        self,
        scores: Partitions[Scores],
        q: Partitions[Matrix],
        order: Order,
        s: int,
        shares: Vector,
        found: _SliceSums,
    ) -> PerStratum:
        audits = self._records([s], shares[None], found.sums, found.out_of_range)
        self._add_order(audits, [0], order, self._order_of(scores, q, order, found.proof))
        return audits

    def batch(
        self, scores: Scores, q: Matrix, batch: Bin, shares: Matrix, rungs: Integers
    ) -> _Measured:
        sizes, here = np.array(batch.sizes), Partitions[Any](InlineRunner(), [])
        ends, orders = sizes.cumsum(), list(map(order_for, self.rungs))
        audits = self._records(batch.strata, shares, *self._sums(scores, q, ends, rungs))
        for k in np.flatnonzero(sizes > _SORTED_TOGETHER):
            start, stop = ends[k] - sizes[k], ends[k]
            rows, values = (
                here.like([scores.between(start, stop)]),
                here.like([q[:, start:stop].copy()]),
            )
            order = orders[rungs[k]].fitted_to(rows)
            # Bands are few, so their ranges show the order with no sort.
            compared = self._written(order.compared(rows.parts[0])).keys
            levels = KeyRanges.of(compared, self._values(values.parts[0]), order.bands or 1)
            self._add_order(
                audits, [k], order, self._order_of(rows, values, order, OrderProof(False, levels))
            )
        for rung, order in enumerate(orders):
            if (small := (sizes <= _SORTED_TOGETHER) & (rungs == rung)).any():
                own = np.flatnonzero(np.repeat(small, sizes))
                _, keys, weight = self._written(scores.select(own))
                results = self._values(q).take(own, axis=1)
                found = stratum_disorder(
                    keys,
                    results,
                    weight,
                    sizes[small].cumsum(),
                    order.ties,
                    order.slack,
                    order.bands,
                )
                self._add_order(audits, small, order, ("sort", *found.T))
        return _Measured([audits], {})

    def _order_of(
        self, scores: Partitions[Scores], q: Partitions[Matrix], order: Order, proof: OrderProof
    ) -> OrderMeasure:
        return measure_order(
            scores.view(self._written), q.view(self._values), order, self.rungs[0].seed, proof
        )

    def _sums(
        self, scores: Scores, q: Matrix, ends: Integers, rungs: Integers
    ) -> tuple[StratumSums, Integers]:
        outside = np.zeros(len(ends), np.int64)
        if not 0 <= q.min() <= q.max() <= 1:
            by_row = np.count_nonzero(~((q >= 0) & (q <= 1))[: self.written], axis=0)
            q, outside = _finite(q), np.add.reduceat(by_row, np.append(0, ends[:-1]))
        by_factors = np.array([DISTANCES[own.distance].by_factors for own in self.rungs])[rungs]
        p, q = np.ascontiguousarray(scores.p), np.ascontiguousarray(q)
        return stratum_sums(p, q, scores.weight, ends, by_factors), outside

    def _records(
        self, strata: list[int], shares: Matrix, sums: StratumSums, out_of_range: Integers
    ) -> PerStratum:
        audits = np.zeros(len(strata), audit_type(shares.shape[1]))
        mean_sum = sums.means[:, 0].sum(1)
        for name in "rows", "weight", "means", "scatters", "cost":
            audits[name] = getattr(sums, name)
        audits["max_row_error"], highest, minus_lowest, audits["largest_rise"] = sums.peaks.T
        audits["stratum"] = strata
        audits["out_of_range"] = out_of_range
        audits["zeros_raised"] = sums.risen
        audits["max_share_error"] = np.abs(sums.means[:, 1] - shares).max(axis=1)
        audits["storage_noise"] = np.maximum(highest - mean_sum, mean_sum + minus_lowest).clip(0)
        audits["allowed_error"] = self.rungs[0].tol + audits["storage_noise"]
        return audits

    def _add_order(self, audits: PerStratum, at: Any, order: Order, found: tuple[Any, ...]) -> None:
        """`found` has the fields of an `OrderMeasure`."""
        check, violations, reversal, fall = found
        audits["order_promise"][at], audits["order_check"][at] = order.promise, check
        audits["order_violations"][at] = violations
        audits["largest_reversal"][at] = np.nan if order.bands else reversal
        audits["cost"][at] += order.penalty * audits["weight"][at] / audits["rows"][at] * fall

    def _written(self, scores: Scores) -> Scores:
        return Scores(scores.p[: self.written], scores.keys[: self.written], scores.weight)

    def _values(self, q: Matrix) -> Matrix:
        return _finite(q[: self.written])


def _with_checksum(found: _Measured, scores: Scores, q: Matrix) -> _Measured:
    return replace(found, checksum=_checksum(scores, q))


def _checksum(scores: Scores, q: Matrix) -> int:
    """Of rows with their results, in any order."""
    return int((hash_rows(scores.keys) * (hash_rows(q) | np.uint64(1))).sum())


def _finite(q: Matrix) -> Matrix:
    """A value that is missing or wild counts as out of range, and must not poison the rest."""
    usable = np.abs(q) < 1e100
    return q if usable.all() else np.where(usable, q, 0.0)

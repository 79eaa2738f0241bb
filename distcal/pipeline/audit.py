"""The guarantees, measured on the rows as they are written. Nothing here trusts a solver."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from distcal.execution.grouping import Bin, split_batch
from distcal.execution.order_check import OrderProof, measure_order
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Recipe
from distcal.kernels.arrays import Matrix, Mergeable, Vector
from distcal.kernels.sums import Moments, half_squares
from distcal.metrics.spread import CONSTANT_VARIANCE
from distcal.options import Options, Promise
from distcal.pipeline.job import Job
from distcal.problem.affine import AffineMap
from distcal.problem.chunks import Scores
from distcal.problem.engine import OrderCheck
from distcal.projections import order_for


@dataclass(frozen=True)
class Audit:
    """What was measured of one stratum, in the caller's weights."""

    before: Moments
    after: Moments
    cost: float
    """It includes the penalty, if there is one."""
    max_row_error: float
    max_share_error: float
    storage_noise: float
    """The most by which an input row's sum differs from the mean sum, and so a result's from 1."""
    allowed_error: float
    promise: Promise
    order_violations: int
    """These are of the promise, or of strict order if there is none."""
    largest_reversal: float | None
    """Between any two rows. None with bands, where it would need a sort."""
    order_check: OrderCheck
    out_of_range: int
    """Values that are not numbers from 0 to 1."""

    @property
    def broken(self) -> list[str]:
        """The guarantees that do not hold, in words."""
        allowed = f"more than the {self.allowed_error:.2g} allowed"
        checks = {
            f"rows miss a sum of 1 by up to {self.max_row_error:.2g}, {allowed}": (
                self.max_row_error <= self.allowed_error
            ),
            f"shares miss their targets by up to {self.max_share_error:.2g}, {allowed}": (
                self.max_share_error <= self.allowed_error
            ),
            f"{self.order_violations:,} values are out of order": (
                self.order_violations == 0 or self.promise == "none"
            ),
            f"{self.out_of_range:,} values are not numbers from 0 to 1": self.out_of_range == 0,
        }
        return [failure for failure, holds in checks.items() if not holds]


@dataclass(frozen=True)
class _Sums(Mergeable):
    before: Moments
    after: Moments
    cost: float
    row_error: Annotated[float, max]
    lowest_sum: Annotated[float, min]
    highest_sum: Annotated[float, max]
    out_of_range: int
    proof: OrderProof


class _ByStratum(dict[int, Any]):
    """A small stratum's finished `Audit`, or a large one's `_Sums` so far."""

    def __add__(self, other: "_ByStratum") -> "_ByStratum":
        shared = {s: self[s] + other[s] for s in self.keys() & other.keys()}
        return _ByStratum(self | other | shared)


class Measurement:
    """Measures every stratum. The caller makes its one pass, and may do other work in that.

    `maps` are claimed to have made some strata's results. They are checked, value by value, and
    spare a sort if true.
    """

    def __init__(self, job: Job, q: Partitions[Matrix], maps: dict[int, AffineMap]) -> None:
        grouping, scores, shares = job.strata.grouping, job.strata.binned, job.strata.shares
        q, parts = grouping.gather(q), {}
        for i in grouping.batches():
            own = grouping.bins[i], shares[grouping.bins[i].strata], job.options
            parts[i] = Recipe(_audit_batch, scores.parts[i], q.parts[i], *own)
        self._large: dict[int, _Stratum] = {}
        for s, slices in grouping.sliced().items():
            self._large[s] = _Stratum(
                scores.subset(slices), q.subset(slices), shares[s], job.options
            )
            parts |= zip(
                slices, self._large[s].sums(maps.get(s)).view(_under, s).parts, strict=True
            )
        self.by_chunk: Partitions[_ByStratum] = q.like(parts[i] for i in range(len(q)))

    def audits(self, total: _ByStratum) -> dict[int, Audit]:
        """Given the `total` of `by_chunk`."""
        large = {s: stratum.audit(total[s]) for s, stratum in self._large.items()}
        return dict(sorted((total | large).items()))


class _Stratum:
    def __init__(
        self, scores: Partitions[Scores], q: Partitions[Matrix], shares: Vector, options: Options
    ) -> None:
        self._scores, self._q, self._shares, self._options = scores, q, shares, options
        self._order = order_for(options).fitted_to(scores)  # afresh, not the solver's

    def sums(self, claimed: AffineMap | None) -> Partitions[_Sums]:
        return self._scores.view(self._order.compared).view(_sums, self._q, claimed, len(self._q))

    def audit(self, sums: _Sums) -> Audit:
        order, options = self._order, self._options
        found = measure_order(self._scores, self._q.view(_finite), order, options.seed, sums.proof)
        penalty = order.penalty * sums.before.weight / sums.before.rows
        mean_sum = float(sums.before.mean.sum())
        noise = max(sums.highest_sum - mean_sum, mean_sum - sums.lowest_sum, 0.0)
        return Audit(
            before=sums.before,
            after=sums.after,
            cost=sums.cost + penalty * found.total_fall,
            max_row_error=sums.row_error,
            max_share_error=float(np.abs(sums.after.mean - self._shares).max()),
            storage_noise=noise,
            allowed_error=options.tol + noise,
            promise=order.promise,
            order_violations=found.violations,
            largest_reversal=found.largest_reversal,
            order_check=found.check,
            out_of_range=sums.out_of_range,
        )


def _audit_batch(
    scores: Scores, q: Matrix, batch: Bin, shares: Matrix, options: Options
) -> _ByStratum:
    here, audits = InlineRunner(), _ByStratum()
    strata = zip(
        batch.strata, split_batch(batch, scores), split_batch(batch, q), shares, strict=True
    )
    for s, own_scores, own_q, own_shares in strata:
        stratum = _Stratum(
            Partitions(here, [own_scores]), Partitions(here, [own_q]), own_shares, options
        )
        audits[s] = stratum.audit(stratum.sums(None).total())
    return audits


def _under(sums: _Sums, stratum: int) -> _ByStratum:
    return _ByStratum({stratum: sums})


def _finite(q: Matrix) -> Matrix:
    """A value that is missing or wild counts as out of range, and must not poison the rest."""
    usable = np.abs(q) < 1e100
    return q if usable.all() else np.where(usable, q, 0.0)


def _sums(scores: Scores, q: Matrix, claimed: AffineMap | None, chunks: int) -> _Sums:
    out_of_range = 0
    if not 0 <= q.min() <= q.max() <= 1:
        out_of_range = q.size - int(np.count_nonzero((q >= 0) & (q <= 1)))
        q = _finite(q)
    given, sums = scores.p.sum(axis=0), q.sum(axis=0)
    return _Sums(
        before=Moments.of(scores.p, scores.weight),
        after=Moments.of(q, scores.weight),
        cost=half_squares(scores.p, q, scores.weight),
        row_error=float(max(sums.max() - 1, 1 - sums.min())),
        lowest_sum=float(given.min()),
        highest_sum=float(given.max()),
        out_of_range=out_of_range,
        proof=OrderProof.of(scores, q, claimed, chunks),
    )


def spread_kept(audits: Iterable[Audit]) -> float:
    """The spread kept within strata. It is 1 for a constant input."""
    terms = [(a.before.weight, a.before.scatter.sum(), a.after.scatter.sum()) for a in audits]
    weight, before, after = np.sum(terms, axis=0)
    return math.sqrt(after / before) if before > CONSTANT_VARIANCE * weight else 1.0

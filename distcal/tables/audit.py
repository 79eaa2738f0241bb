"""The guarantees, measured on the rows as they are written. Nothing here trusts a solver."""

from dataclasses import dataclass

import numpy as np

from distcal.engines.banding import order_for
from distcal.engines.grouping import Bin, split_batch
from distcal.engines.order_check import Clues, OrderCheck, as_compared, measure_order
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import cost
from distcal.options import Options, Promise
from distcal.solvers.affine import AffineMap
from distcal.solvers.engine import Scores
from distcal.solvers.moments import Moments
from distcal.tables.prepare import Prepared


@dataclass(frozen=True)
class Audit:
    """Of one stratum, in the caller's weights."""

    before: Moments
    after: Moments
    cost: float
    """With the penalty, if there is one."""
    max_row_error: float
    max_share_error: float
    storage_noise: float
    """The most by which an input row's sum differs from the mean sum, and so a result's from 1."""
    allowed_error: float
    promise: Promise
    order_violations: int
    """Of the promise, or of strict order if there is none."""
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
class _Tally:
    before: Moments
    after: Moments
    cost: float
    row_error: float
    lowest_sum: float
    highest_sum: float
    out_of_range: int
    clues: Clues

    def __add__(self, other: "_Tally") -> "_Tally":
        return _Tally(
            self.before + other.before,
            self.after + other.after,
            self.cost + other.cost,
            max(self.row_error, other.row_error),
            min(self.lowest_sum, other.lowest_sum),
            max(self.highest_sum, other.highest_sum),
            self.out_of_range + other.out_of_range,
            self.clues + other.clues,
        )


def audit(
    prepared: Prepared,
    q: Partitions[Matrix],
    options: Options,
    maps: dict[int, AffineMap],
    writes: Partitions[None] | None = None,
) -> dict[int, Audit]:
    """Measure each stratum, and carry out `writes` too.

    `maps` are claimed to have made some strata's results. They are checked, value by value, and
    spare a sort if true. Without strata, one task a chunk both measures and writes it.
    """
    shares = prepared.shares
    if prepared.strata is None:
        return {0: _audit(prepared.scores, q, shares[0], options, maps.get(0), writes)}

    grouping, binned = prepared.grouping, prepared.binned
    results, bins = grouping.gather(q), grouping.bins
    batches = grouping.batches()
    found = binned.subset(batches).collect(
        _audit_batch,
        results.subset(batches),
        q.like(bins[i] for i in batches),
        q.like(shares[bins[i].strata] for i in batches),
        options,
    )
    audits = {stratum: audit for batch in found for stratum, audit in batch.items()}
    for s, slices in grouping.sliced():
        scores, values = binned.subset(slices), results.subset(slices)
        audits[s] = _audit(scores, values, shares[s], options, maps.get(s))
    if writes is not None:
        writes.collect(bool)
    return dict(sorted(audits.items()))


def _audit_batch(
    scores: Scores, q: Matrix, batch: Bin, shares: Matrix, options: Options
) -> dict[int, Audit]:
    here = InlineRunner()
    strata = zip(split_batch(batch, scores), split_batch(batch, q), shares, strict=True)
    audits = [
        _audit(Partitions(here, [s]), Partitions(here, [v]), t, options) for s, v, t in strata
    ]
    return dict(zip(batch.strata, audits, strict=True))


def _audit(
    scores: Partitions[Scores],
    q: Partitions[Matrix],
    shares: Vector,
    options: Options,
    claimed: AffineMap | None = None,
    writes: Partitions[None] | None = None,
) -> Audit:
    order = order_for(scores, options)
    tally = as_compared(scores, order).sum(_tally, q, claimed, len(scores), writes).get()
    disorder, check = measure_order(scores, q.view(_finite), order, options.seed, tally.clues)
    penalty = (order.penalty or 0.0) * tally.before.weight / tally.before.rows
    mean_sum = float(tally.before.mean.sum())
    noise = max(tally.highest_sum - mean_sum, mean_sum - tally.lowest_sum, 0.0)
    return Audit(
        before=tally.before,
        after=tally.after,
        cost=tally.cost + penalty * disorder.total_fall,
        max_row_error=tally.row_error,
        max_share_error=float(np.abs(tally.after.mean - shares).max()),
        storage_noise=noise,
        allowed_error=options.tol + noise,
        promise=options.promise,
        order_violations=disorder.violations,
        largest_reversal=None if options.bands else disorder.largest_reversal,
        order_check=check,
        out_of_range=tally.out_of_range,
    )


def _finite(q: Matrix) -> Matrix:
    """A value that is missing or wild counts as out of range, and must not poison the rest."""
    usable = np.abs(q) < 1e100
    return q if usable.all() else np.where(usable, q, 0.0)


def _tally(
    scores: Scores, q: Matrix, claimed: AffineMap | None, chunks: int, written: None
) -> _Tally:
    out_of_range = 0
    if not 0 <= q.min() <= q.max() <= 1:
        out_of_range = q.size - int(np.count_nonzero((q >= 0) & (q <= 1)))
        q = _finite(q)
    given, sums = scores.p.sum(axis=0), q.sum(axis=0)
    return _Tally(
        before=Moments.of(scores.p, scores.weight),
        after=Moments.of(q, scores.weight),
        cost=cost(scores.p, q, scores.weight),
        row_error=float(max(sums.max() - 1, 1 - sums.min())),
        lowest_sum=float(given.min()),
        highest_sum=float(given.max()),
        out_of_range=out_of_range,
        clues=Clues.of(scores, q, claimed, chunks),
    )

"""The guarantees, measured on the rows as they are written. Nothing here trusts a solver."""

import math
from dataclasses import dataclass

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.engines.placement import engine_for
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.solvers.engine import Scores
from distcal.solvers.moments import Moments
from distcal.solvers.problem import cost
from distcal.tables.prepare import Prepared

_CONSTANT_VARIANCE = 1e-28  # what rounding a mean leaves of a constant column


@dataclass(frozen=True)
class Audit:
    """Costs and totals are in the caller's weights."""

    rows: int
    total_weight: float
    cost: float
    max_row_error: float
    max_share_error: float
    order_violations: int
    out_of_range: int
    """Values that are not numbers from 0 to 1."""
    allowed_error: float
    spread_kept: float
    totals_before: Vector
    totals_after: Vector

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
            f"{self.order_violations:,} values are out of order": self.order_violations == 0,
            f"{self.out_of_range:,} values are not numbers from 0 to 1": self.out_of_range == 0,
        }
        return [failure for failure, holds in checks.items() if not holds]


@dataclass(frozen=True)
class _Tally:
    before: Moments
    after: Moments
    cost: float
    row_error: float
    out_of_range: int

    def __add__(self, other: "_Tally") -> "_Tally":
        return _Tally(
            self.before + other.before,
            self.after + other.after,
            self.cost + other.cost,
            max(self.row_error, other.row_error),
            self.out_of_range + other.out_of_range,
        )


def audit(prepared: Prepared, q: Partitions[Matrix], options: Options) -> Audit:
    scores = prepared.probabilities.scores
    tally = scores.sum(_tally, q).get()
    weight = tally.before.weight
    before, after = (float(m.scatter.sum()) / weight for m in (tally.before, tally.after))
    return Audit(
        rows=tally.before.rows,
        total_weight=weight,
        cost=tally.cost,
        max_row_error=tally.row_error,
        max_share_error=float(np.abs(tally.after.mean - prepared.shares).max()),
        order_violations=engine_for(scores, options).order_violations(q.view(_finite)),
        out_of_range=tally.out_of_range,
        allowed_error=options.tol + prepared.probabilities.storage_noise,
        spread_kept=math.sqrt(after / before) if before > _CONSTANT_VARIANCE else 1.0,
        totals_before=tally.before.mean * weight,
        totals_after=tally.after.mean * weight,
    )


def _finite(q: Matrix) -> Matrix:
    """A value that is missing or wild counts as out of range, and must not poison the rest."""
    usable = np.abs(q) < 1e100
    return q if usable.all() else np.where(usable, q, 0.0)


def _tally(scores: Scores, q: Matrix) -> _Tally:
    out_of_range = q.size - int(np.count_nonzero((q >= 0) & (q <= 1)))
    q = _finite(q)
    return _Tally(
        before=Moments.of(scores.p, scores.weight),
        after=Moments.of(q, scores.weight),
        cost=cost(scores.p, q, scores.weight),
        row_error=float(np.abs(q.sum(axis=0) - 1).max()),
        out_of_range=out_of_range,
    )

"""The problem as solvers see it: the table nearest to p with these row sums, totals and order."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Annotated

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, shared
from distcal.kernels.knots import Flags
from distcal.kernels.sums import Moments, weighted_sums
from distcal.problem.chunks import Chunked, Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import Engine, Projection, Use
from distcal.problem.maps import AffineMap, affine_map

# A row of weight 0 takes part in the order, and needs some weight to have a defined place in it.
LEAST_WEIGHT = 1e-12


@dataclass(frozen=True)
class Residuals(Mergeable):
    """A candidate table's cost and errors, in mergeable form."""

    cost: float
    row_error: Annotated[float, max]
    totals: Vector


class Problem:
    """One stratum's problem. Making one takes a pass over it, or two without `mean_weight`."""

    def __init__(
        self, engine: Engine, distance: Distance, shares: Vector, mean_weight: float | None = None
    ) -> None:
        self.engine, self.order, self.distance, self.shares = engine, engine.order, distance, shares
        if mean_weight is None:
            weight, rows = engine.scores.sum(_weight_and_rows).get()
            mean_weight = float(weight / rows)
        self.weight_unit = mean_weight
        """The caller's weight that counts as 1 here."""
        self.scores = engine.scores.view(_with_scaled_weights, mean_weight)
        self.moments, weightless_rows = self.scores.sum(_first_pass).get()
        self.row_count, self.total_weight = self.moments.rows, self.moments.weight
        self.lent_weight = LEAST_WEIGHT * weightless_rows
        """What rows of weight 0 were lent."""
        self.totals = shares * self.total_weight
        self.affine = affine_map(self.moments, shares)
        self.rows, self._rows_kept = self.scores.view(rows_of, self.affine), False

    def keep_rows(self) -> None:
        """Compute the rows once, ahead of many passes."""
        if not self._rows_kept:
            self.rows, self._rows_kept = self.engine.keep(self.rows), True

    @cached_property
    def linked_p(self) -> Chunked[Matrix]:
        """link(p), for sweeps. Logarithms are too dear to take on each."""
        p = self.rows.view(attrgetter("p"))
        return self.engine.keep(p.view(self.distance.link)) if self.distance.by_factors else p

    def column_step(self, use: Use = Use.SIGNED) -> Projection:
        """The projection onto the order, in the norm of the cost."""
        return self.engine.column_step(self.rows.view(attrgetter("w")), use)

    def affine_table(self) -> Chunked[Matrix]:
        return self.engine.scores.view(attrgetter("p")).view(self.affine.apply)

    def residuals(self, table: Chunked[Matrix]) -> Residuals:
        found = self.rows.sum(_residuals, table, self.distance).get()
        return replace(found, cost=found.cost + self.penalty_cost(table))

    def penalty_cost(self, table: Chunked[Matrix]) -> float:
        penalty = self.order.penalty
        return penalty * self.engine.disorder(table).total_fall if penalty else 0.0

    def error(self, residuals: Residuals) -> float:
        """The worst miss of a row's sum or a class's share."""
        share_error = np.abs(residuals.totals - self.totals).max() / self.total_weight
        return max(residuals.row_error, float(share_error))


def emptied(
    table: Chunked[Matrix], shares: Vector, distance: Distance | None = None
) -> Chunked[Matrix]:
    """With 0 in each class that has no total, or given a distance, the link of 0.

    The total alone is a poor guard: its multiplier has no limit, and a light row hardly counts.
    """
    if shares.all():
        return table
    zero = np.zeros((1, 1))
    return table.view(_filled, shares == 0, zero if distance is None else distance.link(zero))


def _filled(table: Matrix, classes: Flags, value: Matrix) -> Matrix:
    return np.where(classes[:, None], value, table)


def rows_of(scores: Scores, affine: AffineMap) -> Rows:
    # Asking noisy rows for exactly 1 can flatten every column: a row that is above another in all
    # classes would have to equal it. The affine table's sums are always attainable.
    return Rows(scores.p, scores.weight, affine.apply(scores.p).sum(axis=0))


@shared
def row_shortfall(rows: Rows, q: Matrix) -> Vector:
    shortfall: Vector = rows.sums - q.sum(axis=0)
    return shortfall


def _weight_and_rows(scores: Scores) -> Vector:
    return np.array([scores.weight.sum(), len(scores.weight)])


def _with_scaled_weights(scores: Scores, unit: float) -> Scores:
    return scores._replace(weight=np.maximum(scores.weight / unit, LEAST_WEIGHT))


def _first_pass(scores: Scores) -> np.ndarray:
    """The moments and the count of weightless rows, as an array so that two add item by item."""
    weightless = int(np.count_nonzero(scores.weight == LEAST_WEIGHT))
    return np.array([Moments.of(scores.p, scores.weight), weightless], dtype=object)


def _residuals(rows: Rows, q: Matrix, distance: Distance) -> Residuals:
    row_error = float(np.abs(row_shortfall(rows, q)).max(initial=0.0))
    return Residuals(distance.cost(rows.p, q, rows.w), row_error, weighted_sums(q, rows.w))

"""The problem as solvers see it: minimise ½ Σ wᵢ‖qᵢ − pᵢ‖² under sums, totals and order.

A penalty on falls takes the place of the order, and counts as cost.
"""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import cost, weighted_sums
from distcal.solvers.affine import AffineMap, affine_map
from distcal.solvers.engine import Chunked, Engine, Projection, Scores, Use
from distcal.solvers.moments import Moments

# A row of weight 0 takes part in the order, and needs some weight to have a defined place in it.
_LEAST_WEIGHT = 1e-12


class Rows(NamedTuple):
    """A chunk of the problem."""

    p: Matrix
    w: Vector
    """Positive, with a mean of 1 over the table."""
    sums: Vector
    """What each row must sum to: 1, but for the storage noise that `p` carries."""


@dataclass(frozen=True)
class Residuals:
    """How a candidate table stands, in mergeable form."""

    cost: float
    row_error: float
    totals: Vector

    def __add__(self, other: "Residuals") -> "Residuals":
        return Residuals(
            self.cost + other.cost, max(self.row_error, other.row_error), self.totals + other.totals
        )


@dataclass(frozen=True)
class _Survey:
    moments: Moments
    weightless_rows: int

    def __add__(self, other: "_Survey") -> "_Survey":
        return _Survey(self.moments + other.moments, self.weightless_rows + other.weightless_rows)


class Problem:
    """Making one costs a pass over the table, or two without `mean_weight`, and keeps nothing."""

    def __init__(self, engine: Engine, shares: Vector, mean_weight: float | None = None) -> None:
        self.engine = engine
        self.shares = shares
        if mean_weight is None:
            weight, rows = engine.scores.sum(_weight_and_rows).get()
            mean_weight = float(weight / rows)
        self.weight_unit = mean_weight
        """The caller's weight that counts as 1 here."""
        self.scores = engine.scores.view(_with_scaled_weights, mean_weight)
        survey = self.scores.sum(_survey).get()
        self.moments = survey.moments
        self.row_count, self.total_weight = self.moments.rows, self.moments.weight
        self.lent_weight = _LEAST_WEIGHT * survey.weightless_rows
        """To rows of weight 0. No row costs more than its weight, so this bounds their cost too."""
        self.totals = shares * self.total_weight
        self.affine = affine_map(self.moments, shares)
        self.rows = self.scores.view(rows_of, self.affine)

    def keep_rows(self) -> None:
        """Compute the rows once, ahead of many passes."""
        self.rows = self.engine.keep(self.scores.view(rows_of, self.affine))

    def isotonic(self, use: Use = Use.SIGNED) -> Projection:
        """The projection onto the order, in the norm of the cost."""
        return self.engine.isotonic(self.rows.view(attrgetter("w")), use)

    def affine_table(self) -> Chunked[Matrix]:
        return self.engine.scores.view(attrgetter("p")).view(self.affine.apply)

    def residuals(self, table: Chunked[Matrix]) -> Residuals:
        found = self.rows.sum(_residuals, table).get()
        return replace(found, cost=found.cost + self.penalty_cost(table))

    def penalty_cost(self, table: Chunked[Matrix]) -> float:
        penalty = self.engine.order.penalty
        return penalty * self.engine.disorder(table).total_fall if penalty else 0.0

    def error(self, residuals: Residuals) -> float:
        """The worst miss of a row's sum or a class's share."""
        share_error = np.abs(residuals.totals - self.totals).max() / self.total_weight
        return max(residuals.row_error, float(share_error))


def rows_of(scores: Scores, affine: AffineMap) -> Rows:
    # Asking noisy rows for exactly 1 can flatten every column: a row that is above another in all
    # classes would have to equal it. The affine table's sums are always attainable.
    return Rows(scores.p, scores.weight, affine.apply(scores.p).sum(axis=0))


def row_shortfall(rows: Rows, q: Matrix) -> Vector:
    shortfall: Vector = rows.sums - q.sum(axis=0)
    return shortfall


def _weight_and_rows(scores: Scores) -> Vector:
    return np.array([scores.weight.sum(), len(scores.weight)])


def _with_scaled_weights(scores: Scores, unit: float) -> Scores:
    return scores._replace(weight=np.maximum(scores.weight / unit, _LEAST_WEIGHT))


def _survey(scores: Scores) -> _Survey:
    weightless = int(np.count_nonzero(scores.weight == _LEAST_WEIGHT))
    return _Survey(Moments.of(scores.p, scores.weight), weightless)


def _residuals(rows: Rows, q: Matrix) -> Residuals:
    row_error = float(np.abs(row_shortfall(rows, q)).max(initial=0.0))
    return Residuals(cost(rows.p, q, rows.w), row_error, weighted_sums(q, rows.w))

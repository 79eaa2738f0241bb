"""The problem as solvers see it: minimise ½ Σ wᵢ‖qᵢ − pᵢ‖² under sums, totals and order."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, dot, weighted_sums
from distcal.solvers.affine import AffineMap, affine_map
from distcal.solvers.engine import Chunked, Engine, Projection, Scores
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


class Problem:
    def __init__(self, engine: Engine, shares: Vector) -> None:
        self.engine = engine
        self.shares = shares
        given = engine.scores.sum(_moments).get()
        self.row_count = given.rows
        self.weight_unit = given.weight / given.rows
        """The caller's weight that counts as 1 here."""
        weights = engine.scores.view(_scaled_weights, self.weight_unit)
        moments = engine.scores.view(attrgetter("p")).sum(Moments.of, weights).get()
        self.total_weight = moments.weight
        self.lent_weight = weights.sum(_lent_weight).get()
        """To rows of weight 0. No row costs more than its weight, so this also bounds their cost."""
        self.totals = shares * moments.weight
        self.affine = affine_map(moments, shares)
        self.rows = engine.scores.map(_rows, weights, self.affine)

    @cached_property
    def isotonic(self) -> Projection:
        """The projection onto the order, in the norm of the cost."""
        return self.engine.isotonic(self.rows.view(attrgetter("w")))

    def affine_table(self) -> Chunked[Matrix]:
        return self.rows.view(attrgetter("p")).view(self.affine.apply)

    def residuals(self, table: Chunked[Matrix]) -> Residuals:
        return self.rows.sum(_residuals, table).get()

    def error(self, residuals: Residuals) -> float:
        """The worst miss of a row's sum or a class's share."""
        share_error = np.abs(residuals.totals - self.totals).max() / self.total_weight
        return max(residuals.row_error, float(share_error))


def cost(p: Matrix, q: Matrix, weight: Vector) -> float:
    return 0.5 * dot(np.einsum("ji,ji->i", move := q - p, move), weight)


def row_shortfall(rows: Rows, q: Matrix) -> Vector:
    shortfall: Vector = rows.sums - q.sum(axis=0)
    return shortfall


def _moments(scores: Scores) -> Moments:
    return Moments.of(scores.p, scores.weight)


def _scaled_weights(scores: Scores, unit: float) -> Vector:
    return np.maximum(scores.weight / unit, _LEAST_WEIGHT)


def _lent_weight(weight: Vector) -> float:
    return _LEAST_WEIGHT * np.count_nonzero(weight == _LEAST_WEIGHT)


def _rows(scores: Scores, weight: Vector, affine: AffineMap) -> Rows:
    # Asking noisy rows for exactly 1 can flatten every column: a row that is above another in all
    # classes would have to equal it. The affine table's sums are always attainable.
    return Rows(scores.p, weight, affine.apply(scores.p).sum(axis=0))


def _residuals(rows: Rows, q: Matrix) -> Residuals:
    row_error = float(np.abs(row_shortfall(rows, q)).max(initial=0.0))
    return Residuals(cost(rows.p, q, rows.w), row_error, weighted_sums(q, rows.w))

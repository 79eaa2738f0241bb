"""The problem as solvers see it: the table nearest to p with these row sums, totals and order."""

import copy
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Vector
from distcal.kernels.strata import by_row, numbers_of, reduced, sizes_of
from distcal.kernels.sums import Moments, stratum_totals
from distcal.problem.chunks import Chunked, Rows, Scores, Selection
from distcal.problem.distance import Distance
from distcal.problem.engine import Engine, Projection, Use
from distcal.problem.maps import AffineMap

# A row of weight 0 takes part in the order, and needs some weight to have a defined place in it.
LEAST_WEIGHT = 1e-12


@dataclass(frozen=True)
class Residuals(Mergeable):
    """A candidate table's cost and errors in each stratum, in mergeable form."""

    cost: Vector
    row_error: Annotated[Vector, np.maximum]
    totals: Matrix


class Problem:
    """One stratum in any number of chunks, or a batch of strata in one chunk.

    The strata are independent, and every figure here has an entry for each. Making a problem takes
    a pass over its rows, or two without `mean_weight`.
    """

    def __init__(
        self, engine: Engine, distance: Distance, shares: Matrix, mean_weight: Vector | None = None
    ) -> None:
        self.engine, self.order, self.distance = engine, engine.order, distance
        self.shares = shares = np.atleast_2d(shares)
        if mean_weight is None:
            weight, rows = engine.scores.sum(_weight_and_rows, engine.ends).get()
            mean_weight = weight / rows
        self.weight_unit: Vector = mean_weight
        """The caller's weight that counts as 1 here."""
        self.scores = engine.scores.view(_with_scaled_weights, engine.ends, mean_weight)
        first_pass = self.scores.sum(_FirstPass.of, engine.ends).get()
        self.moments = first_pass.moments
        self.lent_weight = LEAST_WEIGHT * first_pass.weightless_rows
        """What rows of weight 0 were lent."""
        self.affine = AffineMap.steepest(self.moments, shares)
        self.rows = self.scores.view(as_rows, engine.ends, self.affine)
        self._rows_kept = False

    @property
    def strata(self) -> int:
        return len(self.shares)

    @property
    def row_count(self) -> Integers:
        return self.moments.rows

    @property
    def total_weight(self) -> Vector:
        return self.moments.weight

    @cached_property
    def totals(self) -> Matrix:
        return self.shares * self.total_weight[:, None]

    @cached_property
    def linked_p(self) -> Chunked[Matrix]:
        """link(p), for sweeps. Logarithms are too dear to take on each."""
        p = self.rows.view(attrgetter("p"))
        return self.engine.keep(p.view(self.distance.link)) if self.distance.by_factors else p

    def keep_rows(self) -> None:
        """Compute the rows once, ahead of many passes."""
        if not self._rows_kept:
            self.rows, self._rows_kept = self.engine.keep(self.rows), True

    def select(self, selection: Selection) -> "Problem":
        """Some strata of a batch."""
        own, chosen = copy.copy(self), selection.strata
        own.engine = self.engine.select(selection)
        own.order, own.affine = own.engine.order, self.affine.select(chosen)
        own.moments = Moments(*(figures[chosen] for figures in astuple(self.moments)))
        for name in "shares", "weight_unit", "lent_weight", "rows", "totals", "linked_p":
            if name in vars(self):
                setattr(own, name, selection.of(getattr(self, name)))
        own.scores, own._rows_kept = own.rows.view(_as_scores, own.engine.scores), True
        return own

    def column_step(self, use: Use = Use.SIGNED) -> Projection:
        """The projection onto the order, in the norm of the cost."""
        return self.engine.column_step(self.rows.view(attrgetter("w")), use)

    def mapped(self, formula: Any) -> Chunked[Matrix]:
        """What a map with an `apply` makes of the scores."""
        p = self.engine.scores.view(attrgetter("p"))
        return p.view(formula.apply, self.engine.ends.view(numbers_of))

    def residuals(self, table: Chunked[Matrix]) -> Residuals:
        found = self.rows.sum(_residuals, table, self.distance).get()
        return replace(found, cost=found.cost + self.penalty_cost(table))

    def penalty_cost(self, table: Chunked[Matrix]) -> float:
        penalty = self.order.penalty
        return penalty * self.engine.disorder(table).total_fall if penalty else 0.0

    def error(self, residuals: Residuals) -> Vector:
        """The worst miss of a row's sum or a class's share."""
        share_error = np.abs(residuals.totals - self.totals).max(axis=1) / self.total_weight
        worst: Vector = np.maximum(residuals.row_error, share_error)
        return worst


def emptied(
    table: Chunked[Matrix], rows: Chunked[Rows], shares: Matrix, distance: Distance | None = None
) -> Chunked[Matrix]:
    """With 0 in each class that has no total, or given a distance, the link of 0.

    The total alone is a poor guard: its multiplier has no limit, and a light row hardly counts.
    """
    if shares.all():
        return table
    zero = np.zeros((1, 1))
    return table.view(_filled, rows, shares == 0, zero if distance is None else distance.link(zero))


def _filled(table: Matrix, rows: Rows, classes: Flags, value: Matrix) -> Matrix:
    return np.where(by_row(classes, rows.ends), value, table)


def as_rows(scores: Scores, ends: Integers, affine: AffineMap) -> Rows:
    # Asking noisy rows for exactly 1 can flatten every column: a row that is above another in all
    # classes would have to equal it. The affine table's sums are always attainable.
    return Rows(scores.p, scores.weight, affine.row_sums(scores.p, ends), ends)


def row_shortfall(rows: Rows, q: Matrix) -> Vector:
    shortfall: Vector = rows.sums - q.sum(axis=0)
    return shortfall


@dataclass(frozen=True)
class _FirstPass(Mergeable):
    moments: Moments
    weightless_rows: Vector

    @classmethod
    def of(cls, scores: Scores, ends: Integers) -> "_FirstPass":
        weightless = reduced(np.add, 1.0 * (scores.weight == LEAST_WEIGHT), ends, 0.0)
        return cls(Moments.of(scores.p, scores.weight, ends), weightless)


def _weight_and_rows(scores: Scores, ends: Integers) -> Matrix:
    return np.array([reduced(np.add, scores.weight, ends, 0.0), sizes_of(ends)])


def _with_scaled_weights(scores: Scores, ends: Integers, unit: Vector) -> Scores:
    return scores._replace(weight=np.maximum(scores.weight / by_row(unit, ends), LEAST_WEIGHT))


def _as_scores(rows: Rows, given: Scores) -> Scores:
    return given._replace(weight=rows.w)


def _residuals(rows: Rows, q: Matrix, distance: Distance) -> Residuals:
    row_error = reduced(np.maximum, np.abs(row_shortfall(rows, q)), rows.ends, 0.0)
    return Residuals(distance.cost(rows, q), row_error, stratum_totals(q, rows.w, rows.ends))

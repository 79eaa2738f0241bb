"""A sample of a table: random rows by weight, and every class's most extreme rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Vector
from distcal.kernels.order import Order
from distcal.kernels.sums import weighted_sums
from distcal.solvers.affine import AffineMap
from distcal.solvers.engine import OpenEngine, Scores
from distcal.solvers.problem import Problem

_EXTREMES = 200  # at each end of each class: they set the slope, and carry the largest multipliers


@dataclass(frozen=True)
class Sample:
    """Mergeable, so that the extremes are the whole table's."""

    scores: Scores
    """With each row's own weight."""
    chunk: Integers
    row: Integers
    drawn: NDArray[np.bool_]
    """False for a row that is here only as an extreme."""

    @classmethod
    def draw(cls, scores: Scores, chunk: int, rate: float, seed: list[int]) -> "Sample":
        """Each row is drawn with a chance of `rate` times its weight."""
        luck = np.random.default_rng([*seed, chunk]).random(len(scores.weight))
        drawn = luck < rate * scores.weight
        rows = np.flatnonzero(drawn | _extreme(scores))
        return cls(scores.select(rows), np.full(len(rows), chunk), rows, drawn[rows])

    def __add__(self, other: "Sample") -> "Sample":
        scores = Scores.concatenate([self.scores, other.scores])
        chunk = np.concatenate([self.chunk, other.chunk])
        row = np.concatenate([self.row, other.row])
        drawn = np.concatenate([self.drawn, other.drawn])
        kept = np.flatnonzero(drawn | _extreme(scores))
        return Sample(scores.select(kept), chunk[kept], row[kept], drawn[kept])

    def standing_weights(self, rate: float) -> Vector:
        """The weight that each row stands for. An extreme row stands for itself alone."""
        own = self.scores.weight
        return np.where(_extreme(self.scores), own, np.maximum(own, 1 / rate))


def standing_problem(
    open_engine: OpenEngine, standing: Scores, order: Order, affine: AffineMap
) -> Problem:
    """A sample's own problem, given the weights that its rows stand for and the table's map."""
    # With totals moved by this much, the sample's affine table is the whole table's.
    error = weighted_sums(standing.p, standing.weight) / standing.weight.sum() - affine.means
    shares = np.maximum(affine.shares + affine.slope * error, 0.0)
    problem = Problem(open_engine(standing, order), shares)
    problem.keep_rows()
    return problem


def _extreme(scores: Scores) -> NDArray[np.bool_]:
    rows = len(scores.weight)
    if rows <= 2 * _EXTREMES:
        return np.ones(rows, dtype=bool)
    extreme = np.zeros(rows, dtype=bool)
    for column in scores.p:
        # Selecting among all rows is slow. Limits from a few of them leave only some to look at.
        few = np.sort(column[:: max(1, rows // (100 * _EXTREMES))])
        for sign, limit in (1, few[_EXTREMES - 1]), (-1, few[-_EXTREMES]):
            beyond = np.flatnonzero(column <= limit if sign == 1 else column >= limit)
            extreme[beyond[np.argsort(sign * column[beyond], kind="stable")[:_EXTREMES]]] = True
    return extreme

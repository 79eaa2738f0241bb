"""Raking to several margins: qᵢⱼ ∝ pᵢⱼ × a factor for class j in each of row i's levels.

Rows that share all their levels form a *cell*. A pass gives each cell's totals and their slopes,
which is all that a Newton step on every margin at once needs. Tables here are cells × classes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.factors import factors_from, raked_response
from distcal.kernels.newton import Response
from distcal.solvers.dual_newton import Constraints, Sparse, meet_constraints

RespondByCell = Callable[[Matrix], Response]
"""From each cell's factors to its raked totals and their slopes."""

_NOTHING = 1e-14  # of a level's weight: what rounding leaves of a difference that is 0


class MarginLimits(NamedTuple):
    """Limits on each level's totals. They are equal for a total, and 0 and infinity if free."""

    levels: Integers  # of each cell
    weights: Vector  # of each level
    low: Matrix
    high: Matrix

    def sums(self, by_cell: Matrix) -> Matrix:
        return sums_by_level(self.levels, len(self.weights), by_cell)

    def misses(self, by_cell: Matrix) -> Matrix:
        """How far each level's shares are outside their limits."""
        totals = self.sums(by_cell)
        return self.as_shares(np.abs(totals - np.clip(totals, self.low, self.high)))

    def shifts(self, other: "MarginLimits") -> Matrix:
        """How far each level's limits are from another's, as shares."""
        highs = (np.nan_to_num(own.high, posinf=0) for own in (self, other))
        return self.as_shares(np.maximum(abs(self.low - other.low), abs(np.subtract(*highs))))

    def as_shares(self, totals: Matrix) -> Matrix:
        return totals / np.where(self.weights > 0, self.weights, np.inf)[:, None]

    def attainable(self) -> tuple[Matrix, Matrix]:
        """The limits, given that a level's classes add up to its weight."""
        whole = self.weights[:, None]
        high = np.minimum(self.high, whole - (self.low.sum(axis=1, keepdims=True) - self.low))
        low = np.maximum(self.low, whole - (high.sum(axis=1, keepdims=True) - high))
        return low, np.maximum(high, low)


class Raked(NamedTuple):
    totals: Matrix
    logs: list[Matrix]
    """Of each margin's factors, by level and class."""
    errors: list[Matrix]
    """By how much each of those shares is still too low."""
    passes: int

    @property
    def error(self) -> float:
        return max(float(np.abs(errors).max()) for errors in self.errors)


def rake_to_margins(
    respond: RespondByCell, margins: Sequence[MarginLimits], tol: float, start: Raked | None = None
) -> Raked:
    """Until every level's shares are within `tol`, or come no nearer."""
    cells, classes = len(margins[0].levels), margins[0].low.shape[1]
    offsets = np.cumsum([0, *(margin.low.size for margin in margins)])
    low = np.concatenate([margin.low.ravel() for margin in margins])
    high = np.concatenate([margin.high.ravel() for margin in margins])
    scale = np.concatenate([margin.weights.repeat(classes) for margin in margins])
    bound = ((low > 0) | (high < scale)) & (scale > 0)
    constraints = Constraints(_design(margins)[bound], low[bound], high[bound], scale[bound])

    def by_margin(of_bound: Vector) -> list[Matrix]:
        every = np.zeros(len(low))
        every[bound] = of_bound
        return [own.reshape(-1, classes) for own in np.split(every, offsets[1:-1])]

    # A multiplier would only ever approach a total of 0, so such a class is shut from the start.
    shut = [_shut(margin) for margin in margins]
    shut_by_cell = sum(own[margin.levels] for own, margin in zip(shut, margins, strict=True))

    def by_variable(logs: Vector) -> tuple[Vector, Sparse]:
        found = respond(factors_from(logs.reshape(cells, classes) + shut_by_cell))
        blocks = found.slopes, np.arange(cells), np.arange(cells + 1)
        return found.totals.ravel(), scipy.sparse.bsr_array(blocks).tocsr()

    first = start and np.concatenate([np.nan_to_num(own, neginf=0).ravel() for own in start.logs])
    found = meet_constraints(by_variable, constraints, tol, None if first is None else first[bound])
    logs = list(map(np.add, by_margin(found.multipliers), shut))
    return Raked(found.variables.reshape(cells, -1), logs, by_margin(found.errors), found.passes)


def as_one_row_each(totals: Matrix, floor: float) -> RespondByCell:
    """For cells that are known only by their totals. Raking them takes no pass."""
    weight = totals.sum(axis=1)
    p = np.ascontiguousarray(totals.T / np.where(weight > 0, weight, 1.0))
    return lambda factors: raked_response(p, weight, np.arange(len(weight)) + 1, factors, floor)


def sums_by_level(levels: Integers, count: int, by_cell: Matrix) -> Matrix:
    """Cells whose level is not below `count` are left out."""
    return np.column_stack([np.bincount(levels, own, count)[:count] for own in by_cell.T])


def _shut(margin: MarginLimits) -> Matrix:
    whole = margin.weights[:, None]
    implied = (margin.low == 0) & (margin.attainable()[1] <= _NOTHING * whole)
    return np.where(implied & (whole > 0), -np.inf, 0.0)


def _design(margins: Sequence[MarginLimits]) -> Sparse:
    """A row for each margin's level and class, and a column for each cell and class."""
    sparse, cells = scipy.sparse, np.arange(len(margins[0].levels))
    members = [
        sparse.coo_array((np.ones(len(cells)), (m.levels, cells)), (len(m.weights), len(cells)))
        for m in margins
    ]
    return sparse.kron(sparse.vstack(members), sparse.eye_array(margins[0].low.shape[1]), "csr")

"""Calibrated weights: wᵢ = dᵢ·F(xᵢ·λ), for starting weights d (Deville and Särndal, 1992).

There is a multiplier for each *total*: a margin's level, or a numeric column in a stratum. Rows
that share all their levels form a *cell*, which can stand for them if no column is numeric.
Weights have the shape (columns, rows): the main weight, and then each replicate. Only a
replicate may have negative starting weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.kernels.sums import sums_by
from distcal.solvers.dual_newton import Constraints, Sparse, meet_constraints
from distcal.solvers.signed_newton import find_root

_LARGEST_LOG = 60.0  # A trial step may overshoot, but must not overflow.


class Link(NamedTuple):
    """F, from a row's sum of multipliers to its factor."""

    method: str
    low: float = -np.inf
    high: float = np.inf
    reach: float = 1.0
    """About the largest factor. It is the linear method's unit, which keeps multipliers small."""

    @property
    def rest(self) -> float:
        """F(0). Where the totals fix the sum of the weights, it does not affect the result."""
        return 1.0 if self.low < 1 < self.high else (self.low + self.high) / 2

    def __call__(self, u: Vector) -> tuple[Vector, Vector]:
        """The factors, and their slopes."""
        method, low, high, reach = self
        if method == "linear":
            factors, slopes = self.rest + reach * u, np.full(len(u), reach)
        else:
            factors = slopes = np.exp(np.minimum(u, _LARGEST_LOG))
            if method == "logit":
                odds = factors * ((self.rest - low) / (high - self.rest))
                rise = (high - low) * odds / (1 + odds)
                return np.minimum(low + rise, high), rise / (1 + odds)
            factors = slopes = self.rest * factors
        if high == np.inf:
            return factors, slopes
        return factors.clip(low, high), slopes * ((low <= factors) & (factors <= high))


@dataclass(frozen=True)
class Units:
    """Rows, or groups of rows that take one factor."""

    totals: int
    """How many there are in the whole problem."""
    levels: Integers
    """Margins × cells: the total that each cell counts toward. Numeric margins come last."""
    cell: Integers
    start: Matrix
    x: Matrix
    """A row for each numeric margin."""

    @cached_property
    def design(self) -> Sparse:
        """From the cells' sums of weight, and then of weight times each x, to the totals."""
        margins, cells = self.levels.shape
        kinds = np.maximum(np.arange(margins) - (margins - len(self.x) - 1), 0)
        places = self.levels.ravel(), (kinds[:, None] * cells + np.arange(cells)).ravel()
        shape = self.totals, (1 + len(self.x)) * cells
        return scipy.sparse.csr_array((np.ones(self.levels.size), places), shape)

    @cached_property
    def transposed(self) -> Sparse:
        return self.design.T.tocsr()

    def by_cell(self, weights: Vector) -> Matrix:
        """Each cell's sum of these weights, and of their products with each x."""
        terms = weights, *(weights * x for x in self.x)
        return np.array([sums_by(self.cell, self.levels.shape[1], own) for own in terms])

    def sums(self, weights: Vector) -> Vector:
        """What these weights give for each total."""
        totals: Vector = self.design @ self.by_cell(weights).ravel()
        return totals

    def slopes(self, rates: Vector) -> Sparse:
        """Of the totals in the multipliers, given those of the weights."""
        moments = np.array([self.by_cell(own) for own in (rates, *(rates * x for x in self.x))])
        kinds, _, cells = moments.shape
        places = np.tile(np.arange(kinds * cells).reshape(kinds, cells).T.ravel(), kinds)
        entries = moments.transpose(0, 2, 1).ravel(), places, np.arange(kinds * cells + 1) * kinds
        return self.design @ scipy.sparse.csr_array(entries) @ self.transposed

    def pushes(self, multipliers: Vector) -> Vector:
        """Each unit's x·λ."""
        of_levels, *slopes = (self.transposed @ multipliers).reshape(1 + len(self.x), -1)
        u: Vector = of_levels[self.cell]
        for slope, x in zip(slopes, self.x, strict=True):
            u += slope[self.cell] * x
        return u

    def factors(self, link: Link, multipliers: Vector) -> Vector:
        if len(self.x):
            return link(self.pushes(multipliers))[0]
        return link(self.transposed @ multipliers)[0][self.cell]

    @property
    def signed(self) -> bool:
        return bool((self.start < 0).any())

    @property
    def columns(self) -> Iterator["Units"]:
        """The same units, with one column of weights at a time."""
        return (replace(self, start=own[None]) for own in self.start)


@dataclass(frozen=True)
class Reply(Mergeable):
    """What some units give for the totals of every column of weights, end to end."""

    totals: Vector
    slopes: Sparse
    least: Annotated[float, min]
    most: Annotated[float, max]
    """These two are the extremes of the first column's factors."""


def reply(units: Units, link: Link, multipliers: Matrix) -> Reply:
    totals, blocks, used = [], [], None
    for start, own in zip(units.start, multipliers, strict=True):
        factors, rates = link(units.pushes(own))
        used = factors[start > 0] if used is None else used
        totals.append(units.sums(start * factors))
        blocks.append(units.slopes(start * rates))
    assert used is not None
    extremes = float(used.min(initial=np.inf)), float(used.max(initial=-np.inf))
    slopes = scipy.sparse.block_diag(blocks, "csr") if blocks[1:] else blocks[0]
    return Reply(np.concatenate(totals), slopes, *extremes)


class TotalLimits(NamedTuple):
    """The limits of each total. They are equal if it is known, and infinite if it is free."""

    low: Vector
    high: Vector
    scale: Vector
    """What its error is measured against."""
    stratum: Integers

    @property
    def binds(self) -> Integers:
        return np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high))

    def freed(self, which: NDArray[np.bool_]) -> "TotalLimits":
        low, high = np.where(which, -np.inf, self.low), np.where(which, np.inf, self.high)
        return self._replace(low=low, high=high)

    def errors(self, totals: Matrix) -> Matrix:
        """By how much each is too low, as a part of its scale."""
        errors: Matrix = (totals.clip(self.low, self.high) - totals) / self.scale
        return errors


class Fit(NamedTuple):
    multipliers: Matrix
    errors: Matrix
    """Like the multipliers, these have a row for each column of weights."""
    steps: int
    span: tuple[float, float]
    """Of the main weight's factors."""


def fit_together(
    ask: Callable[[Matrix], Reply], limits: TotalLimits, start: Matrix, tol: float, signed: bool
) -> Fit:
    """Solve for all columns of weights and all strata at once, so that they share each `ask`.

    If `signed`, some starting weights are negative, and neither solver is sure to succeed: one can
    stop where bounds cut factors off, and the other cannot reach a saddle point.
    """
    columns, count = start.shape
    binds = (np.arange(columns)[:, None] * count + limits.binds).ravel()
    low, high, scale = (np.tile(own, columns)[binds] for own in limits[:3])
    design, spans = scipy.sparse.eye_array(start.size, format="csr")[binds], []

    def respond(multipliers: Vector) -> tuple[Vector, Sparse]:
        found = ask(multipliers.reshape(start.shape))
        spans.append((found.least, found.most))
        return found.totals, found.slopes

    constraints, tries = Constraints(design, low, high, scale), []
    for solver in (find_root, meet_constraints) if signed else (meet_constraints,):
        tries.append(found := solver(respond, constraints, tol, start.flat[binds]))
        if np.abs(found.errors).max(initial=0.0) <= tol:
            break
    best = min(tries, key=lambda own: np.abs(own.errors).max(initial=0.0))
    multipliers, errors = (
        (design.T @ own).reshape(start.shape) for own in (best.multipliers, best.errors)
    )
    return Fit(multipliers, errors, len(spans), spans[-1])


def fit_in_turn(cells: Units, link: Link, limits: TotalLimits, tol: float) -> Iterator[Fit]:
    """For units in memory. Each replicate starts from the main weight's multipliers."""
    start = np.zeros((1, cells.totals))
    for k, own in enumerate(cells.columns):
        yield (fit := fit_together(partial(reply, own, link), limits, start, tol, own.signed))
        start = start if k else fit.multipliers

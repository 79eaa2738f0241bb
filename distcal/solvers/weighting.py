"""Calibrated weights: wᵢ = dᵢ·F(xᵢ·λ), for starting weights d (Deville and Särndal, 1992)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import scipy

from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Vector
from distcal.solvers.dual_newton import Constraints, Sparse, meet_constraints
from distcal.solvers.signed_newton import find_root
from distcal.solvers.units import Households, Units

_LARGEST_LOG = 60.0  # A trial step may overshoot, but must not overflow.
_LEAST_PART = 1e-30
_CELLS_AT_ONCE = 100_000  # over all the replicates that share a solve


class Link(NamedTuple):
    """F, from a row's sum of multipliers to its factor."""

    method: str
    low: float = -np.inf
    high: float = np.inf
    reach: float = 1.0
    """About the largest factor. It is the linear method's unit, which keeps multipliers small."""
    lightest: float = -np.inf
    heaviest: float = np.inf
    """These two bound the main weight. A row's factor has the same limits in every replicate."""

    @property
    def rest(self) -> float:
        """F(0). Where the totals fix the sum of the weights, it does not affect the result."""
        return 1.0 if self.low < 1 < self.high else (self.low + self.high) / 2

    @property
    def bounds_weights(self) -> bool:
        return self.lightest > -np.inf

    @property
    def for_cells(self) -> "Link":
        """Without the bounds that differ from row to row."""
        return self._replace(lightest=-np.inf, heaviest=np.inf)

    def __call__(self, u: Vector) -> tuple[Vector, Vector]:
        """The factors, and their slopes."""
        method, low, high, reach = self[:4]
        if method == "linear":
            factors, slopes = self.rest + reach * u, np.full(u.shape, reach)
        else:
            factors = slopes = np.exp(np.minimum(u, _LARGEST_LOG))
            if method == "logit":
                odds = factors * ((self.rest - low) / (high - self.rest))
                rise = (high - low) * odds / (1 + odds)
                return np.minimum(low + rise, high), rise / (1 + odds)
            factors = slopes = self.rest * factors
        return (factors, slopes) if high == np.inf else _cut_off(factors, slopes, low, high)

    def of_units(self, units: Units, start: Vector, multipliers: Vector) -> tuple[Vector, Vector]:
        found = self(units.pushes(start, multipliers))
        return _cut_off(*found, *self.limits(units)) if self.bounds_weights else found

    def limits(self, units: Units) -> tuple[Vector, Vector]:
        """Of each unit's factor, under both kinds of bound. They cross if it cannot meet both."""
        least, most = units.extent
        low = self.lightest / np.where(least > 0, least, np.inf)
        high = np.divide(self.heaviest, most, out=np.full(len(most), np.inf), where=most > 0)
        return np.maximum(low, self.low), np.minimum(high, self.high)

    def goes_by_cell(self, units: Units) -> bool:
        """Whether all rows of a cell have one factor."""
        return not (len(units.x) or self.bounds_weights or isinstance(units, Households))

    def factors(self, units: Units, start: Vector, multipliers: Vector) -> Vector:
        """Of each row."""
        if self.goes_by_cell(units):
            return self(units.transposed @ multipliers)[0][units.cell]
        return units.in_rows(self.of_units(units, start, multipliers)[0])


def _cut_off(
    factors: Vector, slopes: Vector, low: Vector | float, high: Vector | float
) -> tuple[Vector, Vector]:
    return factors.clip(low, high), slopes * ((low <= factors) & (factors <= high))


@dataclass(frozen=True)
class Reply(Mergeable):
    """What some units give for the totals of every column of weights, end to end."""

    totals: Vector
    slopes: Sparse | None
    least: Annotated[float, min]
    most: Annotated[float, max]
    """These two are the extremes of the first column's factors."""
    stuck: Annotated[Integers, np.union1d]
    """The strata in which some unit has no factor within its bounds."""


def reply(units: Units, link: Link, multipliers: Matrix, with_slopes: bool = True) -> Reply:
    totals, blocks, used = [], [], None
    for start, own in zip(units.starts, multipliers.reshape(-1, units.totals), strict=True):
        factors, rates = link.of_units(units, start, own)
        factors = units.in_rows(factors)
        used = factors[start > 0] if used is None else used
        totals.append(units.sums(start * factors))
        blocks += [units.slopes(start, rates)] if with_slopes else []
    assert used is not None
    extremes = float(used.min(initial=np.inf)), float(used.max(initial=-np.inf))
    slopes = scipy.sparse.block_diag(blocks, "csr") if blocks[1:] else next(iter(blocks), None)
    stuck = units.cell[:0]
    if link.bounds_weights:
        stuck = units.cell[units.in_rows(np.subtract(*link.limits(units))) > 0]
    return Reply(np.concatenate(totals), slopes, *extremes, np.unique(units.levels[0][stuck]))


class Parts(NamedTuple):
    """Limits that are shares of a sum that the weights decide, such as of those who answered.

    Each total's limits are multiplied by its *part*, `base + slopes @ totals`. That is 1 if the sum
    is the one that the limits were worked out for.
    """

    base: Vector
    slopes: Sparse
    usual: Vector
    """About what the parts will be."""


class TotalLimits(NamedTuple):
    """The limits of each total. They are equal if it is known, and infinite if it is free."""

    low: Vector
    high: Vector
    scale: Vector
    """What its error is measured against."""
    stratum: Integers
    parts: Parts | None = None

    @property
    def binds(self) -> Integers:
        return np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high))

    def freed(self, which: Flags) -> "TotalLimits":
        low, high = np.where(which, -np.inf, self.low), np.where(which, np.inf, self.high)
        return self._replace(low=low, high=high)

    def parts_at(self, totals: Matrix) -> Matrix:
        if self.parts is None:
            return np.ones(totals.shape)
        found: Matrix = self.parts.base + (self.parts.slopes @ totals.T).T
        return found.clip(_LEAST_PART)

    def errors(self, totals: Matrix) -> Matrix:
        """By how much each is too low, as a part of its scale."""
        totals = totals / self.parts_at(totals)
        errors: Matrix = (totals.clip(self.low, self.high) - totals) / self.scale
        return errors

    def constraints(self) -> tuple[Integers, Constraints]:
        """Linear in the totals, and the total that each is for.

        A range of shares takes two. The one for its upper end is numbered after all the totals.
        """
        count, binds = len(self.low), self.binds
        every = scipy.sparse.eye_array(count, format="csr")
        if self.parts is None:
            return binds, Constraints(every[binds], *(own[binds] for own in self[:3]))
        base, slopes, usual = self.parts
        split = (np.diff(slopes.indptr) > 0) & (self.low < self.high)
        low = np.append(self.low, np.full(count, -np.inf))
        high = np.append(np.where(split, np.inf, self.high), np.where(split, self.high, np.inf))
        rows = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
        low, high, own = low[rows], high[rows], rows % count
        ends = np.where(np.isfinite(low), low, high)
        design = every[own] - scipy.sparse.diags_array(ends) @ slopes[own]
        shift = ends * (base[own] - 1)
        return rows, Constraints(design, low + shift, high + shift, (self.scale * usual)[own])


class Fit(NamedTuple):
    multipliers: Matrix
    errors: Matrix
    duals: Matrix
    """The constraints' own multipliers. All three have a row for each column of weights."""
    steps: int
    span: tuple[float, float]
    """Of the main weight's factors."""


def at_rest(columns: int, limits: TotalLimits) -> Matrix:
    """The duals from which a solve starts if it knows no better."""
    return np.zeros((columns, 2 * len(limits.low)))


def fit_together(
    ask: Callable[[Matrix], Reply], limits: TotalLimits, start: Matrix, tol: float, signed: bool
) -> Fit:
    """Solve for all columns of weights and all strata at once, so that they share each `ask`.

    If `signed`, some starting weights are negative, and neither solver is sure to succeed: one can
    stop where bounds cut factors off, and the other cannot reach a saddle point.
    """
    columns, count, replies = len(start), len(limits.low), []
    rows, (design, *ends) = limits.constraints()
    if columns > 1:
        design = scipy.sparse.kron(scipy.sparse.eye_array(columns), design, "csr")

    def respond(multipliers: Vector) -> tuple[Vector, Sparse]:
        found = ask(multipliers.reshape(columns, count))
        replies.append(((found.least, found.most), found.stuck))
        return found.totals, found.slopes

    constraints, tries = Constraints(design, *(np.tile(own, columns) for own in ends)), []
    for solver in (find_root, meet_constraints) if signed else (meet_constraints,):
        tries.append(found := solver(respond, constraints, tol, start[:, rows].ravel()))
        if np.abs(found.errors).max(initial=0.0) <= tol:
            break
    best = min(tries, key=lambda own: np.abs(own.errors).max(initial=0.0))
    duals, misses, (span, stuck) = np.zeros(start.shape), np.zeros(start.shape), replies[-1]
    duals[:, rows] = best.multipliers.reshape(columns, -1)
    misses[:, rows] = (best.errors * constraints.scale).reshape(columns, -1)
    scale = limits.scale * limits.parts_at(best.variables.reshape(columns, count))
    errors = (misses[:, :count] + misses[:, count:]) / scale
    errors[:, stuck] = 1.0
    multipliers = (design.T @ best.multipliers).reshape(columns, count)
    return Fit(multipliers, errors, duals, len(replies), span)


def fit_in_turn(cells: Units, link: Link, limits: TotalLimits, tol: float) -> Iterator[Fit]:
    """For cells in memory: the main weight, and then replicates, which start from its result.

    Replicates share a solve, unless that fails. Then each is solved alone.
    """

    def fit(first: int, last: int, start: Matrix) -> Fit:
        own = cells.side_by_side(slice(first, last))
        starts = np.repeat(start, last - first, axis=0)
        return fit_together(partial(reply, own, link), limits, starts, tol, own.signed)

    yield (main := fit(0, 1, at_rest(1, limits)))
    step = 1 if cells.signed else max(1, _CELLS_AT_ONCE // len(cells.cell))
    for first in range(1, len(cells.start), step):
        last = min(first + step, len(cells.start))
        if np.abs((found := fit(first, last, main.duals)).errors).max() <= tol or step == 1:
            yield found
        else:
            yield from (fit(k, k + 1, main.duals) for k in range(first, last))

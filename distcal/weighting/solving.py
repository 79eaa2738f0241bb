"""The multipliers that meet the totals: from cells in memory, and then from passes if need be."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Flags, Matrix, Vector
from distcal.progress import Observer, Progress
from distcal.solvers.units import Units
from distcal.solvers.weighting import (
    Fit,
    Link,
    Reply,
    TotalLimits,
    fit_in_turn,
    fit_together,
    reply,
)
from distcal.weighting.census import Census
from distcal.weighting.failures import Failure
from distcal.weighting.mean_weight import growth
from distcal.weighting.method import WeightingOptions
from distcal.weighting.population_totals import PopulationTotals
from distcal.weighting.survey import SurveyRows

_TOL_SHARE = 0.1
_CLEAR_MISS = 1e-7  # A smaller one may be rounding, and is left for the measurement to judge.
_LEAST_SPREAD = 1e-6  # of a column's size, below which its variance is lost to rounding
_SMALL_STEP = 3e-3
_UNBOUNDED = [-np.inf, np.inf]


@dataclass(frozen=True)
class Basis:
    """How the solver sees rows: no weight in a shut level, and numeric columns standardised."""

    shut: Flags
    centre: Vector
    spread: Vector

    @classmethod
    def of(cls, census: Census, population: PopulationTotals) -> "Basis":
        """Centring changes no result where the sum of the weights is fixed, and only there."""
        weight, stratum = census.by_total(census.sums[1]), population.limits.stratum
        centre, spread = np.zeros(len(weight)), np.ones(len(weight))
        for own, *sums in zip(population.spans[census.plain :], *census.moments, strict=True):
            whole = np.where(weight[own] > 0, weight[own], 1.0)
            mean, square = (census.by_total(of_cells)[own] / whole for of_cells in sums)
            centre[own] = mean * population.is_sized[stratum[own]]
            variance = np.maximum(square - centre[own] ** 2, _LEAST_SPREAD**2 * square)
            spread[own] = np.sqrt(np.where(variance > 0, variance, 1.0))
        counts = population.are_levels | census.gaps
        return cls(population.shut, np.where(counts, 0.0, centre), np.where(counts, 1.0, spread))

    def units(self, given: Units) -> Units:
        if (shut := np.logical_or.reduce(self.shut[given.levels])).any():
            given = given.without(shut[given.cell])
        if not len(given.x):
            return given
        totals, cell = given.levels[-len(given.x) :], given.cell
        x = (given.x - self.centre[totals].take(cell, 1)) / self.spread[totals].take(cell, 1)
        return replace(given, x=x)

    def limits(self, census: Census, population: PopulationTotals) -> TotalLimits:
        low, high, scale, stratum, parts = population.limits
        if parts is not None:
            expected = census.before * growth(census, population)[stratum]
            parts = parts._replace(usual=population.limits.parts_at(expected))
        shift, spread = self.centre * population.sizes[stratum], self.spread
        low, high = (low - shift) / spread, (high - shift) / spread
        return TotalLimits(low, high, scale / spread, stratum, parts).freed(self.shut)

    def reply(self, units: Units, link: Link, multipliers: Matrix, with_slopes: bool) -> Reply:
        return reply(self.units(units), link, multipliers, with_slopes)


@dataclass(frozen=True)
class Calibration:
    """The solved map from a row to its weights."""

    basis: Basis
    link: Link
    multipliers: Matrix
    written: int
    """How many columns of weights the output has."""
    span: tuple[float, float]
    """Of the main weight's factors."""
    steps: int
    passes: int

    def columns(self, given: Units) -> Iterator[Vector]:
        """The main weight, and then each replicate."""
        units, link = self.basis.units(given), self.link
        for k, (start, own) in enumerate(zip(units.starts, self.multipliers, strict=True)):
            weights = start * link.factors(units, start, own)
            weights += 0.0  # A negative factor would leave −0.
            if link.bounds_weights and not k:  # d × (HIGH / d) may be a last bit over HIGH.
                np.clip(weights, link.lightest, link.heaviest, out=weights, where=start > 0)
            yield weights

    def of_units(self, units: Units) -> Matrix:
        found = np.empty((self.written, len(units.cell)))
        for k, weights in enumerate(islice(self.columns(units), self.written)):
            found[k] = weights
        return found

    def weights(self, rows: SurveyRows) -> Matrix:
        """With NaN in the rows that are skipped."""
        found = self.of_units(rows.units)
        if rows.bad is not None:
            found[:, rows.bad] = np.nan
        return found


def solve(
    census: Census,
    population: PopulationTotals,
    options: WeightingOptions,
    tol: float,
    observe: Observer,
) -> Calibration:
    _require_zeros_allowed(census, population, options)
    basis, written = Basis.of(census, population), len(census.columns.results)
    low, high = options.bounds or _UNBOUNDED
    lightest, heaviest = options.weight_bounds or _UNBOUNDED
    link = Link(options.method, low, high, _reach(census, population), lightest, heaviest)
    limits, goal = basis.limits(census, population), _TOL_SHARE * tol
    failure = Failure(census, population, limits, basis.units, link, max(tol, _CLEAR_MISS), observe)

    observe(Progress("solving the cells"))
    fits: list[Fit] = []
    cells, of_cells = basis.units(census.cells), limits.freed(~population.are_counts)
    for fit in fit_in_turn(cells, link.for_cells, of_cells, goal):
        failure.explain(fit.errors, sum(len(own.errors) for own in fits))
        fits.append(fit)
    steps = max(own.steps for own in fits)
    if not (census.columns.numeric or census.columns.household or link.bounds_weights):
        multipliers = np.vstack([own.multipliers for own in fits])
        return Calibration(basis, link, multipliers, written, fits[0].span, steps, 0)

    slopes, taken_at = None, np.inf * np.ones(1)

    def ask(trial: Matrix) -> Reply:
        nonlocal slopes, taken_at
        observe(Progress("solving the households" if census.households else "solving the rows"))
        # The slopes cost most of a pass. After a small step, those of a smooth link still serve.
        is_smooth = link.method == "logit" or link.high == np.inf
        is_near = np.abs(trial - taken_at).max() < _SMALL_STEP
        anew = link.bounds_weights or not (is_smooth and is_near)
        found = census.units.sum(basis.reply, link, trial, anew).get()
        if anew:
            slopes, taken_at = found.slopes, trial
        return replace(found, slopes=slopes)

    fit = fit_together(ask, limits, np.vstack([own.duals for own in fits]), goal, census.signed)
    failure.explain(fit.errors, 0)
    return Calibration(
        basis, link, fit.multipliers, written, fit.span, steps + fit.steps, fit.steps
    )


def _require_zeros_allowed(
    census: Census, population: PopulationTotals, options: WeightingOptions
) -> None:
    weight = census.by_total(np.abs(census.cells.start).sum(axis=0))
    empty = np.flatnonzero(population.shut & (weight > 0))
    for flag, bounds in ("--bounds", options.bounds), ("--weight-bounds", options.weight_bounds):
        if bounds and bounds[0] > 0 and len(empty):
            raise InputError(
                f"A total of 0 needs weights of 0, which {flag} does not allow: "
                f"{population.some_named(empty)}. Give 0 for LOW, or remove those rows."
            )


def _reach(census: Census, population: PopulationTotals) -> float:
    start, limits = census.by_total(census.sums[1]), population.limits
    for own, squares in zip(population.spans[census.plain :], census.moments[1], strict=True):
        start[own] = np.sqrt(start[own] * census.by_total(squares)[own])
    binds = limits.binds[start[limits.binds] > 0]
    return float((limits.scale[binds] / start[binds]).max(initial=1.0))

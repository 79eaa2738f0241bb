"""The multipliers that meet the totals: from cells in memory, and passes for numeric ones."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.progress import Observer, Progress
from distcal.solvers.weighting import (
    Fit,
    Link,
    Reply,
    TotalLimits,
    Units,
    fit_in_turn,
    fit_together,
    reply,
)
from distcal.weighting.census import Census
from distcal.weighting.failures import Failure
from distcal.weighting.method import WeightingOptions
from distcal.weighting.population_totals import PopulationTotals
from distcal.weighting.survey import SurveyRows

_TOL_SHARE = 0.1
_CLEAR_MISS = 1e-7  # A smaller one may be rounding, and is left for the measurement to judge.
_LEAST_SPREAD = 1e-6  # of a column's size, below which its variance is lost to rounding


@dataclass(frozen=True)
class Basis:
    """How the solver sees rows: no weight in a shut level, and numeric columns standardised."""

    shut: NDArray[np.bool_]
    centre: Vector
    spread: Vector

    @classmethod
    def of(cls, census: Census, population: PopulationTotals) -> "Basis":
        """Centring changes no result where the sum of the weights is fixed, and only there."""
        weight, stratum = census.by_total(census.sums[1]), population.limits.stratum
        centre, spread = np.zeros(len(weight)), np.ones(len(weight))
        for own, *sums in zip(
            population.spans[len(census.cells.levels) :], *census.moments, strict=True
        ):
            whole = np.where(weight[own] > 0, weight[own], 1.0)
            mean, square = (census.by_total(of_cells)[own] / whole for of_cells in sums)
            centre[own] = mean * population.is_sized[stratum[own]]
            variance = np.maximum(square - centre[own] ** 2, _LEAST_SPREAD**2 * square)
            spread[own] = np.sqrt(np.where(variance > 0, variance, 1.0))
        return cls(population.shut, centre, spread)

    def units(self, given: Units) -> Units:
        start, x, cell = given.start, given.x, given.cell
        if (shut := np.logical_or.reduce(self.shut[given.levels])).any():
            start = start * ~shut[cell]
        if len(x):
            totals = given.levels[-len(x) :]
            x = (x - self.centre[totals].take(cell, 1)) / self.spread[totals].take(cell, 1)
        return replace(given, start=start, x=x)

    def limits(self, population: PopulationTotals) -> TotalLimits:
        low, high, scale, stratum = population.limits
        shift = self.centre * population.sizes[stratum]
        given = TotalLimits(
            (low - shift) / self.spread, (high - shift) / self.spread, scale / self.spread, stratum
        )
        return given.freed(self.shut)


@dataclass(frozen=True)
class Calibration:
    """The solved map from a row to its weights."""

    basis: Basis
    link: Link
    multipliers: Matrix
    span: tuple[float, float]
    """Of the main weight's factors."""
    steps: int
    passes: int

    def weights(self, rows: SurveyRows) -> Matrix:
        """With NaN in the rows that are skipped."""
        units = self.basis.units(rows.units)
        found = np.empty_like(units.start)
        for start, multipliers, out in zip(units.start, self.multipliers, found, strict=True):
            np.multiply(start, units.factors(self.link, multipliers), out=out)
        found += 0.0  # A negative factor would leave −0.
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
    if (
        options.bounds
        and options.bounds[0] > 0
        and len(empty := _shut_with_weight(census, population))
    ):
        raise InputError(
            f"A total of 0 needs weights of 0, which --bounds does not allow: "
            f"{population.some_named(empty)}. Give 0 for LOW, or remove those rows."
        )
    basis = Basis.of(census, population)
    link = Link(options.method, *(options.bounds or (-np.inf, np.inf)), _reach(census, population))
    limits, goal = basis.limits(population), _TOL_SHARE * tol
    failure = Failure(census, population, limits, basis.units, link, max(tol, _CLEAR_MISS))

    observe(Progress("solving the cells"))
    fits: list[Fit] = []
    for fit in fit_in_turn(
        basis.units(census.cells), link, limits.freed(~population.are_counts), goal
    ):
        failure.explain(fit.errors, len(fits), observe)
        fits.append(fit)
    multipliers, steps = np.vstack([fit.multipliers for fit in fits]), max(f.steps for f in fits)
    if not census.columns.numeric:
        return Calibration(basis, link, multipliers, fits[0].span, steps, 0)

    def ask(trial: Matrix) -> Reply:
        observe(Progress("meeting the numeric totals"))
        return census.rows.sum(_reply, basis, link, trial).get()

    fit = fit_together(ask, limits, multipliers, goal, census.signed)
    failure.explain(fit.errors, 0, observe)
    return Calibration(basis, link, fit.multipliers, fit.span, steps + fit.steps, fit.steps)


def _reply(rows: SurveyRows, basis: Basis, link: Link, multipliers: Matrix) -> Reply:
    return reply(basis.units(rows.units), link, multipliers)


def _shut_with_weight(census: Census, population: PopulationTotals) -> NDArray[np.intp]:
    return np.flatnonzero(
        population.shut & (census.by_total(np.abs(census.cells.start).sum(axis=0)) > 0)
    )


def _reach(census: Census, population: PopulationTotals) -> float:
    start, limits = census.by_total(census.sums[1]), population.limits
    for own, squares in zip(
        population.spans[len(census.cells.levels) :], census.moments[1], strict=True
    ):
        start[own] = np.sqrt(start[own] * census.by_total(squares)[own])
    binds = limits.binds[start[limits.binds] > 0]
    return float((limits.scale[binds] / start[binds]).max(initial=1.0))

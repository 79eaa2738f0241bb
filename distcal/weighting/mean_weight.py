"""With no starting weights, rows start at their stratum's mean weight, which bounds multiply."""

from dataclasses import replace

import numpy as np

from distcal.kernels.arrays import Vector
from distcal.kernels.sums import sums_by
from distcal.solvers.units import Units
from distcal.weighting.census import Census
from distcal.weighting.population_totals import PopulationTotals
from distcal.weighting.survey import SurveyRows


def growth(census: Census, population: PopulationTotals) -> Vector:
    """About the factor by which each stratum's weight will rise.

    Where the totals leave a stratum's size open, those that are given suggest it.
    """
    before, strata = census.before, len(population.sizes)
    low, high, _, stratum, _ = population.limits
    given = (low > 0) & (before > 0) & ~population.floats
    mean = np.ones(strata)

    def take(totals: Vector, starts: Vector) -> None:
        np.divide(totals, starts, out=mean, where=totals > 0)

    for own in given & ~population.are_counts, given & population.are_counts:  # Counts do so best.
        middles = (low[own] + np.where(high < np.inf, high, low)[own]) / 2
        take(*(sums_by(stratum[own], strata, each) for each in (middles, before[own])))
    take(population.sizes * population.is_sized, before[:strata])
    return mean


def at_mean_weight(census: Census, population: PopulationTotals) -> Census:
    mean = growth(census, population)
    sums = np.vstack([census.sums[0], census.sums[1:] * mean[census.levels[0]]])
    rows, units = census.rows.view(_scaled_rows, mean), census.units.view(_scaled, mean)
    return replace(census, rows=rows, units=units, sums=sums)


def _scaled(units: Units, mean: Vector) -> Units:
    return replace(units, start=units.start * mean[units.levels[0]][units.cell])


def _scaled_rows(rows: SurveyRows, mean: Vector) -> SurveyRows:
    return rows._replace(units=_scaled(rows.units, mean))

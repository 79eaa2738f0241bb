"""Rows under fixed cuts. Each value then has an interval of its own, and rows are independent."""

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.bands import Bands, Cuts


def cuts_between(values: Matrix, bands: Bands, count: int) -> Cuts:
    """Midway between the bands of a table that keeps their order. The first cut is 0."""
    cuts = np.empty((len(values), count + 1))
    for own, column, band in zip(cuts, values, bands, strict=True):
        below, above = np.zeros(count + 1), np.full(count + 1, np.inf)
        np.maximum.at(below[1:], band, column)
        np.minimum.at(above, band, column)
        own[:] = (np.maximum.accumulate(below) + np.minimum.accumulate(above[::-1])[::-1]) / 2
    cuts[:, 0] = 0.0
    return cuts


@compiled
def margins(bands: Bands, cuts: Cuts, sums: Vector) -> Vector:
    """How far each row's sum lies inside those that its intervals allow. Negative if outside."""
    result = np.empty(len(sums))
    for i in range(len(sums)):
        least = most = 0.0
        for j in range(len(bands)):
            least += cuts[j, bands[j, i]]
            most += cuts[j, bands[j, i] + 1]
        result[i] = min(sums[i] - least, most - sums[i])
    return result


@compiled
def row_shifts(p: Matrix, bands: Bands, cuts: Cuts, c: Vector, sums: Vector) -> Vector:
    """For each row, the θ at which p + c + θ, clipped to its intervals, has the row's sum.

    If clipping would add more than it takes away, θ must fall, so the values that are too low stay
    so and can be fixed; and the other way round. That takes at most one pass a class.
    """
    classes = len(p)
    result = np.empty(len(sums))
    low, high = np.empty(classes), np.empty(classes)  # the θ at which each value meets its limits
    for i in range(len(sums)):
        rest, free, shift = sums[i], classes, 0.0
        for j in range(classes):
            value = p[j, i] + c[j]
            low[j], high[j] = cuts[j, bands[j, i]] - value, cuts[j, bands[j, i] + 1] - value
            rest -= value
        while free:
            shift = rest / free
            added = 0.0
            for j in range(free):
                added += max(low[j] - shift, 0.0) - max(shift - high[j], 0.0)
            if added == 0:
                break
            before, free = free, 0
            for j in range(before):
                limit = low[j] if added > 0 else high[j]
                fixed = (limit - shift) * added > 0
                rest -= limit if fixed else 0.0
                low[free], high[free] = low[j], high[j]
                free += not fixed
            if free == before:
                break
        result[i] = shift
    return result


@compiled
def boxed(p: Matrix, bands: Bands, cuts: Cuts, c: Vector, shifts: Vector) -> Matrix:
    x = np.empty_like(p)
    for j in range(len(p)):
        low, high, band = cuts[j, :-1], cuts[j, 1:], bands[j]
        for i in range(len(shifts)):
            x[j, i] = min(max(p[j, i] + c[j] + shifts[i], low[band[i]]), high[band[i]])
    return x


@compiled
def slopes_of_totals(x: Matrix, bands: Bands, cuts: Cuts, weight: Vector) -> Matrix:
    """With respect to c. Within a row, only the values inside their intervals can trade."""
    classes = len(x)
    slopes, inside = np.zeros((classes, classes)), np.empty(classes + 1, np.int64)
    for i in range(len(weight)):
        count = 0
        for j in range(classes):
            inside[count] = j
            count += (cuts[j, bands[j, i]] < x[j, i]) & (x[j, i] < cuts[j, bands[j, i] + 1])
        for a in range(count if count > 1 else 0):
            slopes[inside[a], inside[a]] += weight[i]
            for b in range(count):
                slopes[inside[a], inside[b]] -= weight[i] / count
    return slopes

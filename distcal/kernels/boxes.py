"""Rows under fixed cuts. Each value then has an interval of its own, and rows are independent."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.factors import FLOOR

_WIDENING_PASSES, _OVERSHOOT = 300, 1.5


@dataclass(frozen=True)
class BandRanges(Mergeable):
    """The lowest and highest value in each band. Both are (classes, bands)."""

    lowest: Annotated[Matrix, np.minimum]
    highest: Annotated[Matrix, np.maximum]

    @classmethod
    def of(cls, values: Matrix, bands: Bands, count: int) -> "BandRanges":
        return cls(*band_ranges(values, bands, count))

    def cuts(self) -> Cuts:
        return cuts_between(self.lowest, self.highest)


@compiled
def band_ranges(values: Matrix, bands: Bands, count: int) -> tuple[Matrix, Matrix]:
    lowest, highest = np.full((len(values), count), np.inf), np.zeros((len(values), count))
    for j in range(len(values)):
        for i in range(values.shape[1]):
            band = bands[j, i]
            lowest[j, band] = min(lowest[j, band], values[j, i])
            highest[j, band] = max(highest[j, band], values[j, i])
    return lowest, highest


@compiled
def cuts_between(lowest: Matrix, highest: Matrix) -> Cuts:
    """Midway between the bands of a table that keeps their order. The first cut is 0."""
    classes, count = lowest.shape
    cuts = np.zeros((classes, count + 1))
    for j in range(classes):
        above = cuts[j, count] = np.inf
        for b in range(count - 1, 0, -1):
            above = cuts[j, b] = min(above, lowest[j, b])
        below = 0.0
        for b in range(1, count):
            below = max(below, highest[j, b - 1])
            cuts[j, b] = (below + cuts[j, b]) / 2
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
def solve_rows(
    p: Matrix, bands: Bands, cuts: Cuts, c: Vector, sums: Vector, by_factors: bool
) -> tuple[Matrix, Vector]:
    """Each row's nearest values within its intervals that have its sum, and its multiplier θ.

    The values are p + c + θ, or if `by_factors` p·exp(c + θ), clipped. Either way they are linear
    in one number t. If clipping would add more than it takes away, t must fall, so values that are
    too low stay so and can be fixed; and the other way round. That takes a pass a class at most.
    """
    classes, factors = len(p), np.exp(c - c.max())
    x, theta = np.empty_like(p), np.empty(len(sums))
    start, slope, low, high = np.empty((4, classes))
    for i in range(len(sums)):
        for j in range(classes):
            start[j] = 0.0 if by_factors else p[j, i] + c[j]
            slope[j] = max(p[j, i], FLOOR) * factors[j] if by_factors else 1.0
            low[j], high[j] = cuts[j, bands[j, i]], cuts[j, bands[j, i] + 1]
        rest, free, t = sums[i], classes, 0.0
        while free:
            base = rate = added = 0.0
            for j in range(free):
                base, rate = base + start[j], rate + slope[j]
            t = (rest - base) / rate
            for j in range(free):
                value = start[j] + slope[j] * t
                added += max(low[j] - value, 0.0) - max(value - high[j], 0.0)
            if added == 0:
                break
            before, free = free, 0
            for j in range(before):
                limit = low[j] if added > 0 else high[j]
                fixed = (limit - (start[j] + slope[j] * t)) * added > 0
                rest -= limit if fixed else 0.0
                start[free], slope[free], low[free], high[free] = (
                    start[j],
                    slope[j],
                    low[j],
                    high[j],
                )
                free += not fixed
            if free == before:
                break
        theta[i] = t
    for j in range(classes):
        band, lower, upper = bands[j], cuts[j, :-1], cuts[j, 1:]
        for i in range(len(sums)):
            t = theta[i]
            value = max(p[j, i], FLOOR) * factors[j] * t if by_factors else p[j, i] + c[j] + t
            x[j, i] = min(max(value, lower[band[i]]), upper[band[i]])
    return x, np.log(np.maximum(theta, FLOOR)) - c.max() if by_factors else theta


@compiled
def slopes_of_totals(
    x: Matrix, bands: Bands, cuts: Cuts, weight: Vector, by_factors: bool
) -> Matrix:
    """With respect to c. Within a row, only the values inside their intervals can trade."""
    classes = len(x)
    slopes = np.zeros((classes, classes))
    inside, rates = np.empty(classes + 1, np.int64), np.empty(classes + 1)
    for i in range(len(weight)):
        count, whole = 0, 0.0
        for j in range(classes):
            free = (cuts[j, bands[j, i]] < x[j, i]) & (x[j, i] < cuts[j, bands[j, i] + 1])
            inside[count], rates[count] = j, x[j, i] if by_factors else 1.0
            whole += rates[count] * free
            count += free
        for a in range(1, count):
            for b in range(a):
                j, k, trade = inside[a], inside[b], weight[i] * rates[a] * rates[b] / whole
                slopes[j, k] = slopes[k, j] = slopes[j, k] - trade
                slopes[j, j] += trade
                slopes[k, k] += trade
    return slopes


@compiled
def widened(cuts: Cuts, bands: Bands, sums: Vector, by_factors: bool) -> Cuts:
    """Cuts near these under which the rows can reach their sums, unless the passes run out.

    This is Agmon and Motzkin's relaxation method: each row that cannot moves its own cuts, a little
    further than it needs.
    """
    cuts = cuts.copy()
    for _ in range(_WIDENING_PASSES):
        moved = False
        for i in range(len(sums)):
            for side in range(2):  # the cuts below the row, and then those above
                sign, reach, rate = 2 * side - 1, 0.0, 0.0
                for j in range(len(bands)):
                    cut = cuts[j, bands[j, i] + side]
                    reach += cut
                    rate += cut if by_factors else 1.0 * (cut > 0 or side == 1)
                lacking = sign * (sums[i] - reach)
                if not (lacking > 0 and rate > 0):
                    continue
                moved, step = True, sign * (_OVERSHOOT * lacking + 1e-14) / rate
                for j in range(len(bands)):
                    own, at = cuts[j], bands[j, i] + side
                    cut = max(own[at] + step * (own[at] if by_factors else 1.0), 0.0)
                    while (
                        0 < at < len(own) and sign * (cut - own[at]) > 0
                    ):  # Cuts keep their order.
                        own[at] = cut
                        at += sign
        if not moved:
            break
    return cuts

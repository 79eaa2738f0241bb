"""Rows under fixed cuts. Each value then has an interval of its own, and rows are independent."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled, shared
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.factors import FLOOR, softmax_slopes

_TILE = 128
_LEAST_LOG = -600.0  # of a class's factor. With less, a row's t could overflow.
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
        """A class that is all 0 is held there: even its last cut is 0."""
        used = self.highest.max(axis=1, keepdims=True) > 0
        return np.where(used, cuts_between(self.lowest, self.highest), 0.0)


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
    """Each row's nearest values within its intervals that have its sum, and its t.

    The values are p + c + θ, or if `by_factors` p·exp(c + θ), clipped. Either way they are linear
    in one number t. If clipping would add more than it takes away, t must fall, so values that are
    too low stay so and can be fixed; and the other way round. A tile of rows does that in step,
    with no branch, until none changes.
    """
    classes, factors = len(p), np.exp(np.maximum(c - c.max(), _LEAST_LOG))
    x, theta = np.empty_like(p), np.zeros(len(sums))
    tile = min(_TILE, len(sums))
    start, slope = np.empty((classes, tile)), np.empty((classes, tile))
    low, high = np.empty((classes, tile)), np.empty((classes, tile))
    rest, rate, added = np.empty(tile), np.empty(tile), np.empty(tile)
    for first in range(0, len(sums), _TILE):
        t, wanted = theta[first : first + tile], sums[first : first + tile]
        size, changed = len(t), 1
        for j in range(classes):
            band, own, limits = bands[j, first : first + tile], p[j, first : first + tile], cuts[j]
            for i in range(size):
                low[j, i], high[j, i] = limits[band[i]], limits[band[i] + np.uint16(1)]
            for i in range(size):
                start[j, i] = 0.0 if by_factors else own[i] + c[j]
                slope[j, i] = max(own[i], FLOOR) * factors[j] if by_factors else 1.0
        while changed:
            for i in range(size):
                rest[i], rate[i], added[i] = wanted[i], 0.0, 0.0
            for j in range(classes):
                a, b = start[j], slope[j]
                for i in range(size):
                    rest[i] -= a[i]
                    rate[i] += b[i]
            for i in range(size):
                t[i] = rest[i] / rate[i] if rate[i] > 0 else t[i]
            for j in range(classes):
                a, b, below, above = start[j], slope[j], low[j], high[j]
                for i in range(size):
                    value = a[i] + b[i] * t[i]
                    added[i] += min(max(value, below[i]), above[i]) - value
            changed = 0
            for j in range(classes):
                a, b, below, above = start[j], slope[j], low[j], high[j]
                for i in range(size):
                    value = a[i] + b[i] * t[i]
                    clipped = min(max(value, below[i]), above[i])
                    fixed = ((clipped > value) & (added[i] > 0)) | (
                        (clipped < value) & (added[i] < 0)
                    )
                    a[i], b[i] = clipped if fixed else a[i], 0.0 if fixed else b[i]
                    changed += fixed
        for j in range(classes):
            a, b, below, above, out = (
                start[j],
                slope[j],
                low[j],
                high[j],
                x[j, first : first + tile],
            )
            for i in range(size):
                out[i] = min(max(a[i] + b[i] * t[i], below[i]), above[i])
    return x, theta


@shared
def row_multipliers(t: Vector, c: Vector, by_factors: bool) -> Vector:
    """θ, from the t of `solve_rows`."""
    theta: Vector = np.log(np.maximum(t, FLOOR)) - c.max() if by_factors else t
    return theta


@compiled
def slopes_of_totals(
    x: Matrix, bands: Bands, cuts: Cuts, weight: Vector, by_factors: bool
) -> Matrix:
    """With respect to c. Within a row, only the values inside their intervals can trade."""
    rates, whole = np.empty_like(x), np.full(len(weight), 1e-100)
    for j in range(len(x)):
        values, band, limits = x[j], bands[j], cuts[j]
        for i in range(len(weight)):
            inside = (limits[band[i]] < values[i]) & (values[i] < limits[band[i] + np.uint16(1)])
            rates[j, i] = inside * (values[i] if by_factors else 1.0)
            whole[i] += rates[j, i]
    return softmax_slopes(rates, weight / whole)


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
                    rate += (
                        cut if by_factors else 1.0 * (cut > 0 or (side == 1 and cuts[j, -1] > 0))
                    )
                lacking = sign * (sums[i] - reach)
                if not (lacking > 0 and rate > 0):
                    continue
                moved, step = True, sign * (_OVERSHOOT * lacking + 1e-14) / rate
                for j in range(len(bands)):
                    own, at = cuts[j], int(bands[j, i]) + side
                    cut = min(max(own[at] + step * (own[at] if by_factors else 1.0), 0.0), own[-1])
                    while (
                        0 < at < len(own) and sign * (cut - own[at]) > 0
                    ):  # Cuts keep their order.
                        own[at] = cut
                        at += sign
        if not moved:
            break
    return cuts

"""Rows under fixed cuts. Each value then has an interval of its own, and rows are independent."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector, compiled
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.factors import FLOOR, factors_from, softmax_slopes
from distcal.kernels.strata import by_row, numbers_of, span, stratum_of

_TILE = 128
_LEAST_FACTOR = 1e-260  # With less, a row's t could overflow.
_WIDENING_PASSES, _OVERSHOOT = 300, 1.5


@dataclass(frozen=True)
class BandRanges(Mergeable):
    """The lowest and highest value in each band. Both are strata × classes × bands."""

    lowest: Annotated[Cuts, np.minimum]
    highest: Annotated[Cuts, np.maximum]

    @classmethod
    def of(cls, values: Matrix, bands: Bands, ends: Integers, count: int) -> "BandRanges":
        shape = len(ends), len(values), count
        found = cls(np.full(shape, np.inf), np.zeros(shape))
        _widen_ranges(values, bands, numbers_of(ends), found.lowest, found.highest)
        return found

    def cuts(self) -> Cuts:
        """Midway between the bands of a table that keeps their order. The first cut is 0.

        A class that is all 0 is held there: even its last cut is 0.
        """
        above = np.minimum.accumulate(self.lowest[..., :0:-1], axis=2)[..., ::-1]
        below = np.maximum.accumulate(self.highest[..., :-1], axis=2)
        cuts = np.pad((below + above) / 2, [(0, 0), (0, 0), (1, 1)], constant_values=np.inf)
        cuts[..., 0] = 0.0
        return np.where(self.highest.any(axis=2, keepdims=True), cuts, 0.0)


@compiled
def _widen_ranges(values: Matrix, bands: Bands, strata: Positions, low: Cuts, high: Cuts) -> None:
    for j in range(len(values)):
        for i in range(values.shape[1]):
            at = stratum_of(strata, i), j, bands[j, i]
            low[at], high[at] = min(low[at], values[j, i]), max(high[at], values[j, i])


class Intervals(NamedTuple):
    """Class j of row i lies between two neighbours in `cuts`, from starts[s, j] + bands[j, i]."""

    bands: Bands
    strata: Positions
    starts: Integers
    cuts: Vector

    @classmethod
    def between(cls, cuts: Cuts, bands: Bands, ends: Integers) -> "Intervals":
        starts = np.arange(0, cuts.size, cuts.shape[2]).reshape(cuts.shape[:2])
        return cls(bands, numbers_of(ends), starts, cuts.ravel())


@compiled
def leeway(intervals: Intervals, sums: Vector) -> Vector:
    """How far each row's sum lies inside those that its intervals allow. Negative if outside."""
    result, (bands, strata, starts, cuts) = np.empty(len(sums)), intervals
    for i in range(len(sums)):
        least = most = 0.0
        for j in range(len(bands)):
            at = starts[stratum_of(strata, i), j] + bands[j, i]
            least += cuts[at]
            most += cuts[at + 1]
        result[i] = min(sums[i] - least, most - sums[i])
    return result


def solve_rows(
    p: Matrix, intervals: Intervals, c: Matrix, sums: Vector, by_factors: bool
) -> tuple[Matrix, Vector]:
    """Each row's nearest values within its intervals that have its sum, and its t.

    The values are p + c + t, or if `by_factors` p·exp(c − max c)·t, clipped.
    """
    moves = np.maximum(factors_from(c), _LEAST_FACTOR) if by_factors else np.ascontiguousarray(c)
    return _solve_rows(np.ascontiguousarray(p), intervals, moves, sums, by_factors)


def row_multipliers(t: Vector, c: Matrix, ends: Integers, by_factors: bool) -> Vector:
    """From the t of `solve_rows`."""
    return np.log(np.maximum(t, FLOOR)) - by_row(c.max(axis=1), ends) if by_factors else t


@compiled
def _solve_rows(
    p: Matrix, intervals: Intervals, moves: Matrix, sums: Vector, by_factors: bool
) -> tuple[Matrix, Vector]:
    """Values are linear in t. If clipping would add more than it takes away, t must fall.

    Values that are too low then stay so, and can be fixed; and the other way round. A tile of rows
    does that in step, with no branch, until none changes.
    """
    classes, x, theta = len(p), np.empty(p.shape), np.zeros(len(sums))
    tile = min(_TILE, len(sums))
    start, slope = np.empty((classes, tile)), np.empty((classes, tile))
    low, high = np.empty((classes, tile)), np.empty((classes, tile))
    rest, rate, added = np.empty(tile), np.empty(tile), np.empty(tile)
    cuts = intervals.cuts
    for first in range(0, len(sums), _TILE):
        rows = slice(first, first + tile)
        t, wanted, strata = theta[rows], sums[rows], intervals.strata[rows]
        size, changed = len(t), 1
        for j in range(classes):
            band, own = intervals.bands[j, rows], p[j, rows]
            for i in range(size):
                at = np.uint64(intervals.starts[stratum_of(strata, i), j] + band[i])
                low[j, i], high[j, i] = cuts[at], cuts[at + np.uint64(1)]
            for i in range(size):
                move = moves[stratum_of(strata, i), j]
                start[j, i] = 0.0 if by_factors else own[i] + move
                slope[j, i] = max(own[i], FLOOR) * move if by_factors else 1.0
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


def slopes_of_totals(
    x: Matrix, intervals: Intervals, weight: Vector, ends: Integers, by_factors: bool
) -> Cuts:
    """With respect to c. Within a row, only the values inside their intervals can trade."""
    rates = _rates(x, intervals, by_factors)
    return softmax_slopes(rates, weight / (rates.sum(axis=0) + 1e-100), ends)


@compiled
def _rates(x: Matrix, intervals: Intervals, by_factors: bool) -> Matrix:
    rates, (bands, strata, starts, cuts) = np.empty(x.shape), intervals
    for j in range(len(x)):
        for i in range(x.shape[1]):
            at = np.uint64(starts[stratum_of(strata, i), j] + bands[j, i])
            inside = (cuts[at] < x[j, i]) & (x[j, i] < cuts[at + np.uint64(1)])
            rates[j, i] = inside * (x[j, i] if by_factors else 1.0)
    return rates


def widened(cuts: Cuts, bands: Bands, sums: Vector, ends: Integers, by_factors: bool) -> Cuts:
    """Cuts near these under which the rows can reach their sums, unless the passes run out.

    This is Agmon and Motzkin's relaxation method: each row that cannot moves its own cuts, a little
    further than it needs.
    """
    _widen(cuts := cuts.copy(), bands, sums, ends, by_factors)
    return cuts


@compiled
def _widen(every: Cuts, bands: Bands, sums: Vector, ends: Integers, by_factors: bool) -> None:
    s = passes = 0
    while s < len(ends):
        cuts, (first, last), moved = every[s], span(ends, s), False
        for i in range(first, last):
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
        s, passes = (s, passes + 1) if moved and passes < _WIDENING_PASSES else (s + 1, 0)

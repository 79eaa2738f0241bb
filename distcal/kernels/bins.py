"""Weighted histograms with no sort, and exact quantiles from histograms that close in on them.

For quantiles, weights are counted as integers, so that no order of summing can move one.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector, compiled, shared
from distcal.kernels.strata import by_row, reduced, sizes_of, span

_BUCKETS_PER_MARK = 4


class Marks(NamedTuple):
    """Distinct non-negative keys in rising order, with an index that makes a search a few steps.

    The bits of non-negative floats rise as the floats do, and spread small scores out well.
    """

    keys: Vector
    origin: int
    shift: int
    below: Positions  # below[b]: how many marks lie in buckets before b

    @classmethod
    def at(cls, keys: Vector) -> "Marks":
        marks = np.unique(keys)
        bits = marks.view(np.int64)
        origin = int(
            bits[min(len(bits) // 1000 + 1, len(bits) - 1)]
        )  # not set by 0 or a few outliers
        size = _BUCKETS_PER_MARK * len(marks)
        shift = (max(int(bits[-1]) - origin, 0) // size).bit_length()
        buckets = np.clip((bits - origin) >> shift, 0, size - 1)
        below = np.searchsorted(buckets, np.arange(size)).astype(np.uint32)
        return cls(marks, origin, shift, below)

    def bins_of(self, keys: Vector) -> Positions:
        """Bin 2k + 1 is mark k itself, and bin 2k the keys between it and the mark before."""
        return _bins(keys, keys.view(np.int64), *self)

    def histogram(self, keys: Vector, values: Vector, weight: Vector) -> Matrix:
        """For each bin, the weight and the weighted sum of the values."""
        return _histogram(self.bins_of(keys), values, weight, 2 * len(self.keys) + 1)


@compiled
def _bins(
    keys: Vector, bits: Integers, marks: Vector, origin: int, shift: int, below: Positions
) -> Positions:
    bins = np.empty(len(keys), np.uint32)
    padded = np.empty(len(marks) + 4)
    for k in range(len(padded)):
        padded[k] = marks[k] if k < len(marks) else np.inf
    # Two loops, each with one cache miss a key and no branch to wait for, so the misses overlap.
    for i in range(len(keys)):
        bins[i] = below[min(max((bits[i] - origin) >> shift, 0), len(below) - 1)]
    for i in range(len(keys)):
        key, at = keys[i], bins[i]
        found = 2 * at
        for k in range(4):
            found += int(padded[at + k] < key) + int(padded[at + k] <= key)
        if found == 2 * (at + 4):  # a crowded bucket
            found = _marks_under(marks, key, False) + _marks_under(marks, key, True)
        bins[i] = found
    return bins


@shared
def _marks_under(marks: Vector, key: float, or_equal: bool) -> int:
    """`np.searchsorted`, which takes Numba seconds to compile."""
    low, high = 0, len(marks)
    while low < high:
        middle = (low + high) // 2
        if marks[middle] < key or (or_equal and marks[middle] == key):
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def _histogram(bins: Positions, values: Vector, weight: Vector, size: int) -> Matrix:
    sums = np.zeros((size, 2))
    for i in range(len(bins)):
        sums[bins[i], 0] += weight[i]
        sums[bins[i], 1] += weight[i] * values[i]
    return sums


@dataclass(frozen=True)
class Histogram(Mergeable):
    """Of one class: each bin's weight, and its lowest and highest key of positive weight."""

    weight: Integers
    lowest: Annotated[Vector, np.minimum]
    highest: Annotated[Vector, np.maximum]

    @classmethod
    def of(cls, keys: Vector, units: Integers, marks: Marks) -> "Histogram":
        return cls(*_tally(marks.bins_of(keys), keys, units, 2 * len(marks.keys) + 1))

    def brackets(self, count: int) -> tuple[Vector, Vector]:
        """Limits on each of the lowest keys at which the weight so far reaches k / count of all."""
        found = quantile_places(self.weight, count)
        return self.lowest[found], self.highest[found]


def quantile_places(units: Integers, count: int) -> Integers:
    """The first places at which the weight so far reaches k / count of all, without repeats."""
    running = units.cumsum()
    goals = [-(-k * int(running[-1]) // count) for k in range(1, count)]
    return np.unique(np.searchsorted(running, np.array(goals, np.int64)))


def as_units(weight: Vector, heaviest: Vector | float, rows: Integers | int) -> Integers:
    """Weights scaled by the largest power of two at which no sum can overflow, and rounded up."""
    exponent = 62 - np.frexp(np.float64(rows))[1] - np.frexp(heaviest)[1]
    units: Integers = np.ceil(np.ldexp(weight, exponent)).astype(np.int64)
    return units


def stratum_bands(ranked: Vector, weight: Vector, ends: Integers, count: int) -> Vector:
    """The bands of keys that rise within each stratum. Their edges are those `Histogram` finds."""
    heaviest = reduced(np.maximum, weight, ends, 0.0)
    units = as_units(weight, by_row(heaviest, ends), by_row(sizes_of(ends), ends))
    return _sorted_bands(ranked, units, ends, reduced(np.add, units, ends, 0), count)


@compiled
def _sorted_bands(
    ranked: Vector, units: Integers, ends: Integers, wholes: Integers, count: int
) -> Vector:
    bands = np.empty(len(ranked))
    for s in range(len(ends)):
        (first, last), whole, part = span(ends, s), wholes[s] // count, wholes[s] % count
        running = band = edges = 0
        for k in range(first, last):
            passed, rises = edges, k > first and ranked[k] > ranked[k - 1]
            while rises and edges < count - 1:
                if running < (edges + 1) * whole - (-(edges + 1) * part // count):
                    break
                edges += 1
            band += edges > passed
            bands[k], running = band, running + units[k]
    return bands


def marks_within(lowest: Vector, highest: Vector, bins: int) -> Marks:
    """About `bins` in all, spread evenly over the bits of the floats in each bracket."""
    low, high = (np.ascontiguousarray(keys).view(np.int64)[:, None] for keys in (lowest, highest))
    parts = max(2, bins // len(lowest))
    inner = np.minimum(low + -(-(high - low) // parts) * np.arange(parts), high)
    return Marks.at(np.hstack([inner, high]).ravel().view(np.float64))


@compiled
def _tally(
    bins: Positions, keys: Vector, units: Integers, size: int
) -> tuple[Integers, Vector, Vector]:
    weight, lowest, highest = np.zeros(size, np.int64), np.full(size, np.inf), np.zeros(size)
    for i in range(len(bins)):
        if units[i]:
            b = bins[i]
            weight[b] += units[i]
            lowest[b], highest[b] = min(lowest[b], keys[i]), max(highest[b], keys[i])
    return weight, lowest, highest

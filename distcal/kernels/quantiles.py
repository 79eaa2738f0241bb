"""Exact weighted quantiles with no sort, by histograms that close in on them.

Weights are counted as integers, so no partitioning or order of summing can move a quantile.
"""

import math
from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Integers, Positions, Vector, compiled
from distcal.kernels.bins import Marks


@dataclass(frozen=True)
class Histogram:
    """Of one class: each bin's weight, and its lowest and highest key of positive weight."""

    weight: Integers
    lowest: Vector
    highest: Vector

    @classmethod
    def of(cls, keys: Vector, units: Integers, marks: Marks) -> "Histogram":
        return cls(*_tally(marks.bins_of(keys), keys, units, 2 * len(marks.keys) + 1))

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(
            self.weight + other.weight,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
        )

    def brackets(self, count: int) -> tuple[Vector, Vector]:
        """Limits on each of the lowest keys at which the weight so far reaches k / count of all."""
        running = self.weight.cumsum()
        goals = [-(-k * int(running[-1]) // count) for k in range(1, count)]
        found = np.unique(np.searchsorted(running, np.array(goals, np.int64)))
        return self.lowest[found], self.highest[found]


def as_units(weight: Vector, heaviest: float, rows: int) -> Integers:
    """Scaled by the largest power of two at which no sum can overflow, and rounded up."""
    exponent = 62 - rows.bit_length() - math.frexp(heaviest)[1]
    return np.ceil(np.ldexp(weight, exponent)).astype(np.int64)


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

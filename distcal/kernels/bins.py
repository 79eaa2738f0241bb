"""Weighted histograms between many marks, in one pass with no sort."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled

_INDEX_SIZE = 1 << 19


class Marks(NamedTuple):
    """Distinct non-negative keys in rising order, with an index that makes a search a few steps.

    The bits of non-negative floats rise as the floats do, and spread small scores out well.
    """

    keys: Vector
    origin: int
    shift: int
    below: NDArray[np.int32]  # below[b]: how many marks lie in buckets before b

    @classmethod
    def at(cls, keys: Vector) -> "Marks":
        marks = np.unique(keys)
        bits = marks.view(np.int64)
        origin = int(
            bits[min(len(bits) // 1000 + 1, len(bits) - 1)]
        )  # not set by 0 or a few outliers
        shift = (max(int(bits[-1]) - origin, 0) // _INDEX_SIZE).bit_length()
        buckets = np.clip((bits - origin) >> shift, 0, _INDEX_SIZE - 1)
        below = np.searchsorted(buckets, np.arange(_INDEX_SIZE + 1)).astype(np.int32)
        return cls(marks, origin, shift, below)

    def bins_of(self, keys: Vector) -> Positions:
        """Bin 2k + 1 is mark k itself, and bin 2k the keys between it and the mark before."""
        return _bins(keys, keys.view(np.int64), *self)

    def histogram(self, keys: Vector, values: Vector, weight: Vector) -> Matrix:
        """For each bin, the weight and the weighted sum of the values."""
        return _histogram(self.bins_of(keys), values, weight, 2 * len(self.keys) + 1)


@compiled
def _bins(
    keys: Vector, bits: Integers, marks: Vector, origin: int, shift: int, below: NDArray[np.int32]
) -> Positions:
    bins = np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        bucket = min(max((bits[i] - origin) >> shift, 0), _INDEX_SIZE - 1)
        low, high, key = int(below[bucket]), int(below[bucket + 1]), keys[i]
        while high - low > 4:
            middle = (low + high) // 2
            low, high = (middle, high) if marks[middle] < key else (low, middle + 1)
        found = 2 * low
        # Always four comparisons, where a loop of varying length would be mispredicted.
        for k in range(low, min(low + 4, len(marks))):
            found += int(marks[k] < key) + int(marks[k] <= key)
        bins[i] = found
    return bins


@compiled
def _histogram(bins: Positions, values: Vector, weight: Vector, size: int) -> Matrix:
    sums = np.zeros((size, 2))
    for i in range(len(bins)):
        sums[bins[i], 0] += weight[i]
        sums[bins[i], 1] += weight[i] * values[i]
    return sums

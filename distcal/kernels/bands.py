"""Order between bands. Its projection clips each value to the two cuts around its band.

So it needs no sort. The best cuts minimise a convex sum, which Newton's method finds from sums
over the values that cross them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.bins import Marks

Bands = NDArray[np.uint16]
"""(classes, rows): each value's band, from 0."""
Cuts = NDArray[np.float64]
"""(classes, bands + 1): band b lies between cuts b and b + 1. The first and last are infinite."""
Crossings = NDArray[np.float64]
"""(classes, bands + 1, 2): the mass and the total of the values on the wrong side of each cut."""


@dataclass(frozen=True)
class Banding:
    edges: list[Marks | None]
    """For each class, the highest score of every band but the top one. None if it has one band."""

    @classmethod
    def at(cls, edges: list[Vector]) -> "Banding":
        return cls([Marks.at(scores) if len(scores) else None for scores in edges])

    @property
    def count(self) -> int:
        return 1 + max(0 if marks is None else len(marks.keys) for marks in self.edges)

    def of(self, keys: Matrix) -> Bands:
        bands = np.zeros(keys.shape, np.uint16)
        for j, marks in enumerate(self.edges):
            if marks is not None:
                bands[j] = marks.bins_of(keys[j]) >> 1
        return bands


@compiled
def band_sums(values: Matrix, bands: Bands, mass: Vector, count: int) -> NDArray[np.float64]:
    """(classes, bands, 2): each band's mass and total."""
    sums = np.zeros((len(values), count, 2))
    for j in range(len(values)):
        for i in range(len(mass)):
            sums[j, bands[j, i], 0] += mass[i]
            sums[j, bands[j, i], 1] += mass[i] * values[j, i]
    return sums


@compiled
def add_crossings(values: Matrix, bands: Bands, mass: Vector, cuts: Cuts, out: Crossings) -> None:
    for j in range(len(values)):
        column, band, limits, sums = values[j], bands[j], cuts[j], out[j]
        for i in range(len(mass)):  # Without branches: about half of the values cross.
            value, below = column[i], np.uint64(band[i])
            over = value > limits[below + np.uint64(1)]
            crossing = mass[i] * (over | (value < limits[below]))
            cut = below + np.uint64(over)
            sums[cut, 0] += crossing
            sums[cut, 1] += crossing * value


@compiled
def clip_to_bands(values: Matrix, bands: Bands, cuts: Cuts, out: Matrix) -> None:
    for j in range(len(values)):
        column, band, low, high, clipped = values[j], bands[j], cuts[j, :-1], cuts[j, 1:], out[j]
        for i in range(len(column)):
            clipped[i] = min(max(column[i], low[band[i]]), high[band[i]])

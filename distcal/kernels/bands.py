"""Order between bands. Its projection clips each value to the two cuts around its band.

So it needs no sort. The best cuts minimise a convex sum, which Newton's method finds from sums
over the values that cross them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.bins import Marks
from distcal.kernels.isotonic import pool_above
from distcal.kernels.sums import TILE

Bands = NDArray[np.uint16]
"""(classes, rows): each value's band, from 0."""
Cuts = NDArray[np.float64]
"""(classes, bands + 1): band b lies between cuts b and b + 1. The first and last are infinite.

Where there may be several strata, those come along a first axis.
"""
Crossings = NDArray[np.float64]
"""(classes, bands + 1, 2): the mass and the total of the values on the wrong side of each cut."""

_MOST_COUNTED = 32  # With so few edges, comparing a key with all is quicker than searching.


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
        for j, marks in enumerate(self.edges[: len(keys)]):
            if marks is not None and len(marks.keys) <= _MOST_COUNTED:
                _count_below(marks.keys, np.ascontiguousarray(keys[j]), bands[j])
            elif marks is not None:
                bands[j] = marks.bins_of(keys[j]) >> 1
        return bands


@dataclass(frozen=True)
class KnownBands(Banding):
    """The bands of one chunk of rows, found already."""

    bands: Bands
    most: int

    @property
    def count(self) -> int:
        return self.most

    def of(self, keys: Matrix) -> Bands:
        return self.bands


@compiled
def _count_below(edges: Vector, keys: Vector, counts: NDArray[np.uint16]) -> None:
    for start in range(0, len(keys), TILE):
        own, below = keys[start : start + TILE], counts[start : start + TILE]
        for edge in edges:
            for i in range(len(own)):
                below[i] += edge < own[i]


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


_INERTIA = 1e-40  # the mass that holds a cut in place when no value crosses it
_SETTLED = 1e-14
_SLOWED = 0.03
_PLAIN_STEPS = 12


def first_cuts(band_sums: NDArray[np.float64]) -> Cuts:
    """Between the bands' means. Above a class's last band with rows, cuts are infinite."""
    padded = np.pad(band_sums, [(0, 0), (1, 1), (0, 0)])
    above = np.logical_or.accumulate(padded[:, :0:-1, 0] > 0, axis=1)[:, ::-1]  # any rows there
    cuts = np.where(above, 0.0, np.inf)
    cuts[:, 0] = -np.inf
    return newton_step(cuts, padded[:, :-1] + padded[:, 1:])


@compiled
def newton_step(cuts: Cuts, crossings: Crossings) -> Cuts:
    """Each cut moves to the mean of the values that cross it, and PAV keeps the cuts in order."""
    stepped = cuts.copy()
    for j in range(len(cuts)):
        count = 0
        for cut in cuts[j]:
            count += int(abs(cut) < np.inf)
        means, masses, floors = np.empty(count), np.empty(count), np.empty(count)
        places = np.empty(count, np.uint32)
        for k in range(count):
            mass, total = crossings[j, k + 1, 0], crossings[j, k + 1, 1]
            means[k], masses[k] = total / mass if mass > 0 else cuts[j, k + 1], mass + _INERTIA
            places[k], floors[k] = k + 1, -np.inf
        pool_above(means, places, masses, floors, stepped[j])
    return stepped


class CutSearch(NamedTuple):
    """Newton's method for the cuts, which reaches its end in finitely many steps.

    Full steps can cycle. So after a few, one that passes the least cost along its line is halved.
    """

    trial: Cuts
    base: Cuts
    steps: int = 0
    settled: bool = False
    gains: tuple[Vector, ...] = ()
    """What the first step and the last expected to save, in each class."""

    @property
    def nearly_settled(self) -> bool:
        """Enough for a sweep. A fixed two steps can stall ADMM once its penalties are large."""
        slowed = len(self.gains) == 2 and (self.gains[1] <= _SLOWED * self.gains[0]).all()
        return bool(self.settled or slowed or self.steps == _PLAIN_STEPS)

    def advanced(self, crossings: Crossings) -> "CutSearch":
        """Given the crossings at `trial`."""
        trial, stepped = self.trial, newton_step(self.trial, crossings)
        at, mass, total = _finite(trial), crossings[..., 0], crossings[..., 1]
        move, noise = _finite(stepped) - at, _SETTLED * (1 + np.abs(at))
        moving, gain = (np.abs(move) > noise).any(axis=1), (mass * move**2).sum(axis=1)
        if not moving.any():
            return CutSearch(trial, trial, self.steps, True)
        gains = (*self.gains[:1], gain * moving)
        if self.steps < _PLAIN_STEPS:
            return CutSearch(stepped, trial, self.steps + 1, gains=gains)
        way = at - _finite(self.base)
        slope: Vector = ((mass * at - total) * way).sum(axis=1)
        negligible = (np.abs(way) <= noise).all(axis=1)
        halve = (moving & (slope > 0) & ~negligible)[:, None]
        onward = np.where(moving[:, None], stepped, trial)
        return CutSearch(
            np.where(halve, self.base / 2 + trial / 2, onward),
            np.where(halve, self.base, trial),
            self.steps + 1,
        )


def _finite(cuts: Cuts) -> Cuts:
    return np.where(np.isfinite(cuts), cuts, 0.0)

"""Newton's method for the cuts between bands, on the sums of `bands.add_crossings`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Vector, compiled
from distcal.kernels.bands import Crossings, Cuts
from distcal.kernels.floors import pool_above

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
        count = np.count_nonzero(np.isfinite(cuts[j]))
        means, masses = np.empty(count), np.empty(count)
        for k in range(count):
            mass, total = crossings[j, k + 1, 0], crossings[j, k + 1, 1]
            means[k], masses[k] = total / mass if mass > 0 else cuts[j, k + 1], mass + _INERTIA
        places = np.arange(1, count + 1).astype(np.uint32)
        pool_above(means, places, masses, np.full(count, -np.inf), stepped[j])
    return stepped


class Search(NamedTuple):
    """Newton's method run to its end, which it reaches in finitely many steps.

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

    def advanced(self, crossings: Crossings) -> "Search":
        """Given the crossings at `trial`."""
        trial, stepped = self.trial, newton_step(self.trial, crossings)
        at, mass, total = _finite(trial), crossings[..., 0], crossings[..., 1]
        move, noise = _finite(stepped) - at, _SETTLED * (1 + np.abs(at))
        moving, gain = (np.abs(move) > noise).any(axis=1), (mass * move**2).sum(axis=1)
        if not moving.any():
            return Search(trial, trial, self.steps, True)
        gains = (*self.gains[:1], gain * moving)
        if self.steps < _PLAIN_STEPS:
            return Search(stepped, trial, self.steps + 1, gains=gains)
        way = at - _finite(self.base)
        slope: Vector = ((mass * at - total) * way).sum(axis=1)
        negligible = (np.abs(way) <= noise).all(axis=1)
        halve = (moving & (slope > 0) & ~negligible)[:, None]
        onward = np.where(moving[:, None], stepped, trial)
        return Search(
            np.where(halve, self.base / 2 + trial / 2, onward),
            np.where(halve, self.base, trial),
            self.steps + 1,
        )


def _finite(cuts: Cuts) -> Cuts:
    return np.where(np.isfinite(cuts), cuts, 0.0)

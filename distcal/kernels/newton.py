"""Damped Newton's method, for the one number a class at which rows add up to their totals.

Raking, rows between fixed cuts and rows between knots all use it, on many strata at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Vector, compiled

MOST_PASSES = 200
_LEAST_RADIUS = 2.0**-12  # of the last step that was kept
_RIDGE = 1e-10  # Adding to every number changes nothing, so the slopes are singular without it.


@dataclass(frozen=True)
class Response(Mergeable):
    """A chunk's totals in each stratum, and their slopes in its numbers, which are symmetric."""

    totals: Matrix
    slopes: NDArray[np.float64]


class Search(NamedTuple):
    numbers: Matrix
    met: Flags
    passes: Integers


def meet_totals(
    respond: Callable[[Matrix, Flags], Response],
    totals: Matrix,
    start: Matrix,
    tolerance: Vector,
    largest_step: float,
    most_passes: Integers | int = MOST_PASSES,
) -> Search:
    """The best numbers found for each stratum, in at most so many passes.

    `respond` is told which strata are still searching, and answers for those alone. A step that
    does no good is taken again within half its length.
    """
    count, classes = totals.shape
    best, trial, passes = start.copy(), start.copy(), np.zeros(count, np.int64)
    missing, slopes = np.full(totals.shape, np.inf), np.zeros((count, classes, classes))
    radius, part = np.full(count, largest_step), np.ones(count)
    scale = totals.sum(axis=1, keepdims=True) + 0 * totals
    searching = passes < most_passes
    while len(at := np.flatnonzero(searching)):
        found = respond(trial[at], searching)
        now, step = totals[at] - found.totals, trial[at] - best[at]
        # A step that stops short raises the concave dual. Any other must come nearer the totals.
        good = ((now * step).sum(axis=1) > 0) | ((now**2).sum(1) < (missing[at] ** 2).sum(1))
        kept = at[good]
        best[kept], missing[kept], slopes[kept] = trial[kept], now[good], found.slopes[good]
        radius[at] = np.where(good, largest_step, np.abs(step).max(axis=1) / 2)
        part[at], passes[at] = np.where(good, 1.0, part[at] / 2), passes[at] + 1
        unmet = np.abs(missing).max(axis=1) > tolerance
        searching = searching & unmet & (passes < most_passes) & (part >= _LEAST_RADIUS)
        own = slopes[searching], missing[searching], scale[searching], radius[searching]
        trial[searching] = best[searching] + newton_steps(*own)
    return Search(best, np.abs(missing).max(axis=1) <= tolerance, passes)


def newton_steps(
    slopes: NDArray[np.float64], missing: Matrix, scale: Matrix, radius: Vector
) -> Matrix:
    """The steps that supply what is `missing`, damped until no number moves by over `radius`.

    Shortening a step instead would let one class with no slope hold all the others still. `scale`
    is the size of each class's slope.
    """
    balanced = missing - scale * (missing.sum(axis=1) / scale.sum(axis=1))[:, None]
    return _damped_steps(slopes, balanced, scale, radius)


@compiled
def _damped_steps(
    slopes: NDArray[np.float64], missing: Matrix, scale: Matrix, radius: Vector
) -> Matrix:
    """By elimination, since LAPACK's bits depend on its threads."""
    count = missing.shape[1]
    steps, system = np.empty(missing.shape), np.empty((count, count))
    for s in range(len(missing)):
        step, damping, longest = steps[s], _RIDGE, np.inf
        while longest > radius[s] or damping == _RIDGE:
            for k in range(count):
                step[k] = missing[s, k]
                for m in range(count):
                    system[k, m] = slopes[s, k, m] + (k == m) * damping * scale[s, k]
            for k in range(count):
                for j in range(count):
                    ratio = system[j, k] / system[k, k] if j != k else 0.0
                    step[j] -= ratio * step[k]
                    for m in range(k, count):
                        system[j, m] -= ratio * system[k, m]
            damping, longest = 2 * damping, 0.0
            for k in range(count):
                step[k] /= system[k, k]
                longest = max(longest, abs(step[k]))
    return steps

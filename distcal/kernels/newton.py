"""Newton's method for the one number a class at which a table's rows add up to the totals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled

_MOST_PASSES = 200
_SMALLEST_STEP = 2.0**-12


@dataclass(frozen=True)
class Response(Mergeable):
    """A chunk's totals, and their slopes in the class numbers, which are symmetric."""

    totals: Vector
    slopes: Matrix


def meet_totals(
    respond: Callable[[Vector], Response],
    totals: Vector,
    start: Vector,
    tolerance: float,
    largest_step: float,
    most_passes: int = _MOST_PASSES,
) -> tuple[Vector, bool]:
    """The best numbers found, and whether they meet every total within `tolerance`."""
    at, response, length = start, respond(start), 1.0
    for _ in range(min(most_passes, _MOST_PASSES)):
        missing = totals - response.totals
        if np.abs(missing).max() <= tolerance or length < _SMALLEST_STEP:
            break
        step = newton_direction(response.slopes, missing, np.full(len(totals), totals.sum()))
        step *= length * largest_step / max(np.abs(step).max(), largest_step)
        tried = respond(at + step)
        still_missing = totals - tried.totals
        short_of_the_least = (still_missing * step).sum() > 0
        if short_of_the_least or (still_missing**2).sum() < (missing**2).sum():
            at, response, length = at + step, tried, 1.0
        else:
            length /= 2
    return at, bool(np.abs(totals - response.totals).max() <= tolerance)


@compiled
def newton_direction(slopes: Matrix, missing: Vector, scale: Vector) -> Vector:
    """The step that supplies what is `missing`. `scale` is the size of each class's slope.

    It is found by elimination, since LAPACK's bits depend on its threads.
    """
    count = len(missing)
    system = slopes.copy()
    step: Vector = missing - scale * (missing.sum() / scale.sum())
    for k in range(count):  # Adding to every number changes nothing, so the slopes need a ridge.
        system[k, k] += 1e-10 * scale[k]
    for k in range(count):
        for j in range(count):
            if j != k:
                ratio = system[j, k] / system[k, k]
                step[j] -= ratio * step[k]
                for m in range(k, count):
                    system[j, m] -= ratio * system[k, m]
    for k in range(count):
        step[k] /= system[k, k]
    return step

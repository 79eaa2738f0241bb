"""Newton's method for the one number a class at which a table's rows add up to the totals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled, shared

MOST_PASSES = 200
_SMALLEST_STEP = 2.0**-12


@dataclass(frozen=True)
class Response(Mergeable):
    """A chunk's totals, and their slopes in the class numbers, which are symmetric."""

    totals: Vector
    slopes: Matrix


class NewtonSearch(NamedTuple):
    """Newton's method between passes. It asks for the response at `trial`, until it is `done`."""

    trial: Vector
    best: Vector
    missing: Vector  # of the totals, at `best`
    slopes: Matrix  # likewise
    length: float  # of the last step, as a part of Newton's
    done: bool


@shared
def first_search(start: Vector) -> NewtonSearch:
    count = len(start)
    return NewtonSearch(start, start, np.full(count, np.inf), np.zeros((count, count)), 1.0, False)


@shared
def next_search(
    last: NewtonSearch,
    totals: Vector,
    found: Vector,
    slopes: Matrix,
    tolerance: float,
    largest: float,
) -> NewtonSearch:
    """Given the totals `found` at the trial, and their slopes. No step is over `largest`."""
    best, missing, length = last.trial, totals - found, 1.0
    short_of_the_least = (missing * (last.trial - last.best)).sum() > 0
    if not (short_of_the_least or (missing**2).sum() < (last.missing**2).sum()):
        best, missing, slopes, length = last.best, last.missing, last.slopes, last.length / 2
    done = np.abs(missing).max() <= tolerance or length < _SMALLEST_STEP
    step = newton_direction(slopes, missing, np.full(len(totals), totals.sum()))
    step *= length * largest / max(np.abs(step).max(), largest)
    return NewtonSearch(best + step, best, missing, slopes, length, bool(done))


def meet_totals(
    respond: Callable[[Vector], Response],
    totals: Vector,
    start: Vector,
    tolerance: float,
    largest_step: float,
    most_passes: int = MOST_PASSES,
) -> tuple[Vector, bool]:
    """The best numbers found, and whether they meet every total within `tolerance`."""
    search = first_search(start)
    for _ in range(min(most_passes, MOST_PASSES) + 1):
        found = respond(search.trial)
        search = next_search(search, totals, found.totals, found.slopes, tolerance, largest_step)
        if search.done:
            break
    return search.best, bool(np.abs(search.missing).max() <= tolerance)


@compiled
def step_within(slopes: Matrix, missing: Vector, scale: Vector, largest: float) -> Vector:
    """Newton's step, damped until no number moves by more than `largest`.

    Shortening it instead would let one class with no slope hold all the others still.
    """
    damped, damping = slopes.copy(), 1e-10
    while True:
        step = newton_direction(damped, missing, scale)
        if not np.abs(step).max() > largest:
            return step
        damping *= 4
        for k in range(len(scale)):
            damped[k, k] = slopes[k, k] + damping * scale[k]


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

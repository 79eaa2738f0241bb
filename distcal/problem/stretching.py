"""Stretching an ordered table about the class shares, which keeps its order, sums and totals.

In strict order the squared distance pulls the table wider, and only the few values at 0 hold it
back. Sweeps under heavy penalties would swing about that balance for hundreds of steps. A stretch
finds it at once, and at ADMM's limit the stretch is 0.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector, compiled, shared
from distcal.kernels.strata import span
from distcal.kernels.sums import TILE, drained
from distcal.problem.chunks import Chunked, Rows

_MOST_STEPS = 20
_NEAR = 0.1  # From forces that differ by this part, one more step is enough.
_LEAST, _MOST = -0.5, 1.0


class Stretch(NamedTuple):
    """Each stratum's."""

    by: Vector
    shares: Matrix


@shared
def stretched(value: float, by: float, share: float) -> float:
    """Each operation rises with the value in floating point too, so the order survives exactly."""
    return value * (1 + by) - share * by


def balanced(
    rows: Chunked[Rows], fit: Chunked[Matrix], m: Chunked[Vector], shares: Matrix, chosen: Flags
) -> tuple[Stretch, Matrix]:
    """The stretch at which the forces cancel, and the class totals that it gives.

    Both are 0 in a stratum that is not chosen. The net force falls in nearly straight pieces, so
    Newton's method seldom needs a second step.
    """
    by, totals, going = np.zeros(len(shares)), np.zeros(shares.shape), np.flatnonzero(chosen)
    for _ in range(_MOST_STEPS):
        found = rows.sum(_forces, fit, m, Stretch(by.copy(), shares), going).get()
        (pull, push, rate), (reached, rises) = found.T[:3], np.hsplit(found[:, 3:], 2)
        step = np.divide(pull - push, rate, out=0 * rate, where=rate > 0)
        step = np.minimum(np.maximum(step, _LEAST - by[going]), _MOST - by[going])
        by[going] += step
        totals[going] = reached + step[:, None] * rises  # Stale totals can set the sweeps swinging.
        going = going[(step != 0) & (np.abs(pull - push) > _NEAR * np.abs(pull))]
        if not len(going):
            break
    return Stretch(by, shares), totals


@compiled
def _forces(rows: Rows, fit: Matrix, m: Vector, stretch: Stretch, strata: Integers) -> Matrix:
    """For each of the `strata`: the cost's pull, the floor's push, and how fast they meet.

    Then come the class totals, and how fast those rise.
    """
    found = np.empty((len(strata), 3 + 2 * len(fit)))
    pulls, pushes, rates = np.zeros(TILE), np.zeros(TILE), np.zeros(TILE)
    totals, rises = np.zeros(TILE), np.zeros(TILE)
    for at in range(len(strata)):
        (first, last), by = span(rows.ends, strata[at]), stretch.by[strata[at]]
        for j in range(len(fit)):
            share = stretch.shares[strata[at], j]
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                values, p, w, penalty = fit[j, tile], rows.p[j, tile], rows.w[tile], m[tile]
                for i in range(len(w)):
                    y = stretched(values[i], by, share)
                    x, mass = max(y, 0.0), w[i] + (penalty[i] if y < 0 else 0.0)
                    pulls[i] += (x - share) * w[i] * (p[i] - x)
                    pushes[i] += share * mass * (x - y)
                    rates[i] += (x - share) * (values[i] - share) * mass
                    totals[i] += w[i] * x
                    rises[i] += 0.0 if y < 0 else w[i] * (values[i] - share)
            found[at, 3 + j] = drained(totals, last - first)
            found[at, 3 + len(fit) + j] = drained(rises, last - first)
        for k, lanes in enumerate((pulls, pushes, rates)):
            found[at, k] = drained(lanes, last - first)
    return found


@compiled
def all_stretched(rows: Rows, values: Matrix, stretch: Stretch) -> Matrix:
    out = np.empty_like(values)
    for j in range(len(values)):
        for s in range(len(rows.ends)):
            (first, last), by, share = span(rows.ends, s), stretch.by[s], stretch.shares[s, j]
            for i in range(np.uint64(first), np.uint64(last)):
                out[j, i] = stretched(values[j, i], by, share)
    return out

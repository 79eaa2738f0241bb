"""Stretching an ordered table about the class shares, which keeps its order, sums and totals.

In strict order the squared distance pulls the table wider, and only the few values at 0 hold it
back. Sweeps under heavy penalties would swing about that balance for hundreds of steps. A stretch
finds it at once, and at ADMM's limit the stretch is 0.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Matrix, Vector, compiled, shared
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
    rows: Chunked[Rows], fit: Chunked[Matrix], m: Chunked[Vector], shares: Matrix
) -> tuple[Stretch, Matrix]:
    """The stretch at which the forces cancel, and the class totals before its last small step.

    The net force falls in nearly straight pieces, so Newton's method seldom needs a second step.
    """
    by, going = np.zeros(len(shares)), np.ones(len(shares), np.bool_)
    found = np.empty((len(shares), 3 + shares.shape[1]))
    for _ in range(_MOST_STEPS):
        found[going] = rows.sum(_forces, fit, m, Stretch(by, shares), going).get()[going]
        pull, push, rate = found.T[:3]
        step = np.divide(pull - push, rate, out=0 * by, where=going & (rate > 0))
        last, by = by, np.minimum(np.maximum(by + step, _LEAST), _MOST)
        if not (going := (by != last) & (np.abs(pull - push) > _NEAR * np.abs(pull))).any():
            break
    return Stretch(by, shares), found[:, 3:]


@compiled
def _forces(rows: Rows, fit: Matrix, m: Vector, stretch: Stretch, chosen: Flags) -> Matrix:
    """For each stratum: the cost's pull, the floor's push, how fast they meet, and the totals."""
    found = np.zeros((len(chosen), 3 + len(fit)))
    pulls, pushes, rates, totals = np.zeros(TILE), np.zeros(TILE), np.zeros(TILE), np.zeros(TILE)
    for s in range(len(chosen)):
        if not chosen[s]:
            continue
        (first, last), by = span(rows.ends, s), stretch.by[s]
        for j in range(len(fit)):
            share = stretch.shares[s, j]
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
            found[s, 3 + j] = drained(totals, last - first)
        for k, lanes in enumerate((pulls, pushes, rates)):
            found[s, k] = drained(lanes, last - first)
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

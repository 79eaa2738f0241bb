"""The hinge penalty's prox: minimise ½ Σ mass·(x − v)² + λ Σ max(0, xₖ − xₖ₊₁), exactly.

Let uₖ = Σ mass·(v − x) over the first k values. At the optimum uₖ is from 0 to λ, is 0 where x
rises, and is λ where it falls. So against cumulative mass, the cumulative sum of x is a taut
string in a tube of height λ, and x is its slope. Finding the string's bends takes one pass.

A dynamic programme on the cost's derivative gives the same x, but subtracts λ / mass from itself,
and a row of weight 0 has a mass of 1e-12.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled

_TOP = 0  # the side where u is 0, and the string bends upward


class String(NamedTuple):
    """A fit, as its constant blocks."""

    ends: Integers  # how many values lie in each block and those before it
    values: Vector
    duals: Vector  # u at each block's end

    def expanded(self) -> Vector:
        return np.repeat(self.values, np.diff(self.ends, prepend=0))


def pull_taut(
    totals: Vector, mass: Vector, penalty: float, first_dual: float = 0.0, last_dual: float = 0.0
) -> String:
    """`totals` are mass·v. The two duals are u at the ends, if this is part of a longer chain."""
    return String(*_pull_taut(_running_sums(totals, mass), penalty, first_dual, last_dual))


def duals_of(string: String, totals: Vector, mass: Vector, penalty: float) -> Vector:
    """u after each value of a whole chain. Each block restarts the sum, so no error builds up."""
    pulls = np.split(totals - mass * string.expanded(), string.ends[:-1])
    starts = [0.0, *string.duals[:-1]]
    duals = np.concatenate([u + pull.cumsum() for u, pull in zip(starts, pulls, strict=True)])
    duals[string.ends - 1] = string.duals
    return duals.clip(0.0, penalty)


@compiled
def _running_sums(totals: Vector, mass: Vector) -> Matrix:
    """Each with its rounding error beside it, so that a difference of two is accurate."""
    sums = np.zeros((len(mass) + 1, 4))
    for k in range(len(mass)):
        for at, term in (0, totals[k]), (2, mass[k]):
            before = sums[k, at]
            sums[k + 1, at] = after = before + term
            taken = after - before
            sums[k + 1, at + 1] = sums[k, at + 1] + ((before - (after - taken)) + (term - taken))
    return sums


@compiled
def _pull_taut(
    sums: Matrix, penalty: float, first_dual: float, last_dual: float
) -> tuple[Integers, Vector, Vector]:
    """From the last certain bend, keep the shortest path to each side of the tube.

    Where one side's path would cross the other's, the other's first bends become certain.
    """

    def slope_of(start: int, stop: int, pull: float) -> float:
        total = (sums[stop, 0] - sums[start, 0]) + (sums[stop, 1] - sums[start, 1])
        mass = (sums[stop, 2] - sums[start, 2]) + (sums[stop, 3] - sums[start, 3])
        return float((total + pull) / mass)

    n = len(sums) - 1
    ends, values, duals = np.empty(n, np.int64), np.empty(n), np.empty(n)
    bends, slopes = np.empty((2, n), np.int64), np.empty((2, n))
    front, back = np.zeros(2, np.int64), np.zeros(2, np.int64)
    apex, apex_dual, count = 0, first_dual, 0
    for k in range(1, n + 1):
        for side in range(1 if k == n else 2):
            other, sign, own_dual = 1 - side, 1 - 2 * side, side * penalty
            dual = last_dual if k == n else own_dual
            top, slope = back[side], 0.0
            while top > front[side]:
                slope = slope_of(bends[side, top - 1], k, own_dual - dual)
                if sign * slope > sign * slopes[side, top - 1]:
                    break
                top -= 1
            if top == front[side]:
                slope = slope_of(apex, k, apex_dual - dual)
                while front[other] < back[other] and bends[other, front[other]] < k:
                    if sign * slope >= sign * slopes[other, front[other]]:
                        break
                    apex, apex_dual = bends[other, front[other]], other * penalty
                    ends[count], duals[count] = apex, apex_dual
                    values[count] = slopes[other, front[other]]
                    count += 1
                    front[other] += 1
                    slope = slope_of(apex, k, apex_dual - dual)
            bends[side, top], slopes[side, top], back[side] = k, slope, top + 1
    for b in range(front[_TOP], back[_TOP]):
        ends[count], values[count] = bends[_TOP, b], slopes[_TOP, b]
        duals[count] = last_dual if ends[count] == n else 0.0
        count += 1
    return ends[:count].copy(), values[:count].copy(), duals[:count].copy()

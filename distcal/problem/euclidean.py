"""The paper's distance, ½ Σ wᵢ‖qᵢ − pᵢ‖². It moves probabilities by amounts."""

from operator import attrgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled, shared
from distcal.kernels.sums import (
    TILE,
    Moments,
    clipped_sums,
    dot,
    half_squares,
    mass_and_total_above,
)
from distcal.kernels.threads import spread
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import RELAXATION, Distance, RowStep
from distcal.problem.maps import AffineMap

SHIFT_STEPS = 60


class Euclidean(Distance):
    def cost(self, p: Matrix, q: Matrix, weight: Vector) -> float:
        return half_squares(p, q, weight)

    def link(self, q: Matrix) -> Matrix:
        return q

    def inverse_link(self, y: Matrix) -> Matrix:
        return np.maximum(y, 0.0)

    def cost_of_totals(self, moments: Moments, shares: Vector) -> float:
        return moments.weight * float(((shares - moments.clipped_mean) ** 2).sum()) / 2

    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> float:
        shrinking = (1 - affine.slope) ** 2 * float(moments.scatter.sum()) / 2
        return self.cost_of_totals(moments, affine.shares) + shrinking

    def shifts_to_meet(self, totals: Vector, rows: Chunked[Rows], y: Chunked[Matrix]) -> Vector:
        """A total is convex and piecewise linear in its shift, so Newton's method ends exactly."""
        shifts = np.full(len(totals), np.inf)
        for _ in range(SHIFT_STEPS):
            above = y.sum(mass_and_total_above, rows.view(attrgetter("w")), -shifts).get()
            shifts, settled = next_shifts(shifts, above, totals)
            if settled:
                break
        return shifts

    def row_step(self, totals: Vector, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        mobility = rows.sum(mobility_of, m)
        return lambda state, fit: rows.map(
            _row_step, state, fit, m, rows.sum(_positive_totals, fit), totals, mobility
        )


@shared
def next_shifts(shifts: Vector, above: Matrix, totals: Vector) -> tuple[Vector, bool]:
    """Given the mass and the total of the values that these shifts leave above 0."""
    lowered, settled = shifts.copy(), True
    for j in range(len(shifts)):  # A loop, since Numba takes seconds to compile `np.where`.
        stepped = (totals[j] - above[1, j]) / above[0, j] if above[0, j] > 0 else shifts[j]
        if stepped < shifts[j]:
            lowered[j], settled = stepped, False
    return lowered, settled


@shared
def class_step(missing: Vector, mobility: float) -> Vector:
    # The old z meets the totals, so what x misses alone gives the step. Rounding in z dies away.
    relaxed = RELAXATION * missing
    step: Vector = (relaxed - relaxed.mean()) / mobility
    return step


@shared
def mobility_of(rows: Rows, m: Vector) -> float:
    """How much a class's total moves for a unit step in its multiplier."""
    return dot(rows.w, rows.w / m)


def _positive_totals(rows: Rows, fit: Matrix) -> Vector:
    totals = np.empty(len(fit))

    def add(j: slice) -> None:
        totals[j] = clipped_sums(fit[j], rows.w, 0.0)

    spread(add, len(fit), fit.size)
    return totals


def _row_step(
    rows: Rows,
    state: Iterate,
    fit: Matrix,
    m: Vector,
    totals: Vector,
    targets: Vector,
    mobility: float,
) -> Iterate:
    shift = class_step(targets - totals, mobility)
    z, u = np.empty_like(fit), np.empty_like(m)

    def project(i: slice) -> None:
        relax_and_project(fit, state.z, state.u, shift, rows.sums, rows.w, m, i.start, i.stop, z, u)

    spread(project, len(u), z.size)
    return Iterate(z, u, state.c + shift, state.u_sum + u)


@compiled
def relax_and_project(
    fit: Matrix,
    z: Matrix,
    u: Vector,
    shift: Vector,
    sums: Vector,
    w: Vector,
    m: Vector,
    first: int,
    last: int,
    new_z: Matrix,
    new_u: Vector,
) -> None:
    classes = len(z)
    step, reach = np.empty((2, min(TILE, last - first)))
    for start in range(first, last, TILE):
        tile = slice(start, min(start + TILE, last))
        row_sums, weights, penalty = sums[tile], w[tile], m[tile]
        old_u, next_u = u[tile], new_u[tile]
        size = len(weights)
        for i in range(size):
            step[i], reach[i] = row_sums[i], weights[i] / penalty[i]
        for j in range(classes):
            x, old, new = fit[j, tile], z[j, tile], new_z[j, tile]
            for i in range(size):
                new[i] = RELAXATION * max(x[i], 0.0) + (1 - RELAXATION) * old[i]
                step[i] -= new[i]
        for i in range(size):
            step[i] /= classes
            next_u[i] = old_u[i] + penalty[i] * step[i]
        for j in range(classes):
            new, class_step = new_z[j, tile], shift[j]
            for i in range(size):
                new[i] += step[i] + class_step * reach[i]

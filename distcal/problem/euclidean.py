"""The paper's distance, ½ Σ wᵢ‖qᵢ − pᵢ‖². It moves probabilities by amounts."""

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Matrix, Vector, compiled
from distcal.kernels.strata import where
from distcal.kernels.sums import (
    TILE,
    Moments,
    clipped_sums,
    dots,
    half_squares,
    mass_and_total_above,
)
from distcal.kernels.threads import spread
from distcal.problem.chunks import Chunked, Iterate, Pending, Rows
from distcal.problem.distance import Distance, RowStep
from distcal.problem.maps import AffineMap
from distcal.problem.stretching import Stretch, all_stretched, balanced, stretched

SHIFT_STEPS = 60


class Euclidean(Distance):
    is_quadratic = True

    def cost(self, rows: Rows, q: Matrix) -> Vector:
        return half_squares(rows.p, q, rows.w, rows.ends)

    def link(self, q: Matrix) -> Matrix:
        return q

    def inverse_link(self, y: Matrix) -> Matrix:
        return np.maximum(y, 0.0)

    def cost_of_totals(self, moments: Moments, shares: Matrix) -> Vector:
        cost: Vector = moments.weight * ((shares - moments.clipped_mean) ** 2).sum(axis=1) / 2
        return cost

    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> Vector:
        shrinking: Vector = (1 - affine.slopes) ** 2 * moments.scatter.sum(axis=1) / 2
        return self.cost_of_totals(moments, affine.shares) + shrinking

    def shifts_to_meet(self, totals: Matrix, rows: Chunked[Rows], y: Chunked[Matrix]) -> Matrix:
        """A total is convex and piecewise linear in its shift, so Newton's method ends exactly."""
        shifts = np.full(totals.shape, np.inf)
        for _ in range(SHIFT_STEPS):
            mass, total = rows.sum(_above, y, -shifts).get()
            stepped = np.divide(totals - total, mass, out=shifts.copy(), where=mass > 0)
            if not (stepped < shifts).any():
                break
            shifts = np.minimum(stepped, shifts)
        return shifts

    def row_step(self, totals: Matrix, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        return row_step(totals, rows, m, np.zeros(len(totals), np.bool_))


def row_step(totals: Matrix, rows: Chunked[Rows], m: Chunked[Vector], stretches: Flags) -> RowStep:
    """In the strata that it `stretches`, x is first stretched until the forces on it balance."""
    mobility, shares = rows.sum(_mobility, m), totals / totals.sum(axis=1, keepdims=True)

    def step(
        state: Chunked[Iterate], fit: Chunked[Matrix], relaxation: float
    ) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
        reached: Matrix | Pending[Matrix]
        if stretches.any():
            stretch, reached = balanced(rows, fit, m, shares, stretches)
            if not stretches.all():
                reached = where(stretches, reached, rows.sum(_positive_totals, fit).get())
        else:
            stretch, reached = (
                Stretch(np.zeros(len(shares)), shares),
                rows.sum(_positive_totals, fit),
            )
        x = rows.view(all_stretched, fit, stretch) if stretches.any() else fit
        return rows.map(_row_step, state, fit, stretch, m, reached, totals, mobility, relaxation), x

    return step


def _above(rows: Rows, y: Matrix, floors: Matrix) -> NDArray[np.float64]:
    return mass_and_total_above(y, rows.w, floors, rows.ends)


def _mobility(rows: Rows, m: Vector) -> Vector:
    """How much a class's total moves for a unit step in its multiplier."""
    return dots(rows.w, rows.w / m, rows.ends)


def _positive_totals(rows: Rows, fit: Matrix) -> Matrix:
    totals = np.empty((len(rows.ends), len(fit)))

    def add(j: slice) -> None:
        totals[:, j] = clipped_sums(fit[j], rows.w, 0.0, rows.ends)

    spread(add, len(fit), fit.size)
    return totals


def _row_step(
    rows: Rows,
    state: Iterate,
    fit: Matrix,
    stretch: Stretch,
    m: Vector,
    totals: Matrix,
    targets: Matrix,
    mobility: Vector,
    relaxation: float,
) -> Iterate:
    # The old z meets the totals, so what x misses alone gives the step. Rounding in z dies away.
    missing = relaxation * (targets - totals)
    shifts = (missing - missing.sum(axis=1, keepdims=True) / len(fit)) / mobility[:, None]
    z, u = np.empty_like(fit), np.empty_like(m)

    def project(i: slice) -> None:
        _relax_and_project(
            rows, fit, stretch, state.z, state.u, relaxation, shifts, m, i.start, i.stop, z, u
        )

    spread(project, len(u), z.size)
    return Iterate(z, u, state.c + shifts, state.u_sum + u)


@compiled
def _relax_and_project(
    rows: Rows,
    fit: Matrix,
    stretch: Stretch,
    z: Matrix,
    u: Vector,
    relaxation: float,
    shifts: Matrix,
    m: Vector,
    start: int,
    stop: int,
    new_z: Matrix,
    new_u: Vector,
) -> None:
    classes, s, step, reach = len(z), 0, np.empty(TILE), np.empty(TILE)
    while start < stop:
        while rows.ends[s] <= start:
            s += 1
        tile = slice(start, min(start + TILE, stop, rows.ends[s]))
        row_sums, weights, penalty = rows.sums[tile], rows.w[tile], m[tile]
        old_u, next_u, size, start = u[tile], new_u[tile], len(weights), tile.stop
        for i in range(size):
            step[i], reach[i] = row_sums[i], weights[i] / penalty[i]
        for j in range(classes):
            x, old, new = fit[j, tile], z[j, tile], new_z[j, tile]
            by, share = stretch.by[s], stretch.shares[s, j]
            for i in range(size):
                value = max(stretched(x[i], by, share), 0.0)
                new[i] = relaxation * value + (1 - relaxation) * old[i]
                step[i] -= new[i]
        for i in range(size):
            step[i] /= classes
            next_u[i] = old_u[i] + penalty[i] * step[i]
        for j in range(classes):
            new, shift = new_z[j, tile], shifts[s, j]
            for i in range(size):
                new[i] += step[i] + shift * reach[i]

"""Kullback-Leibler divergence, Σ w·(q·log(q/p) − q + p). It moves probabilities by factors.

With no order, the nearest table is the raked one.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

import numpy as np

from distcal.kernels import factors
from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled, copy_into, shared
from distcal.kernels.factors import FLOOR
from distcal.kernels.newton import newton_direction
from distcal.kernels.sums import Moments, mass_and_total_above, weighted_sums
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import RELAXATION, Distance, RowStep
from distcal.problem.euclidean import SHIFT_STEPS
from distcal.problem.maps import AffineMap

_LARGEST_STEP = 20.0


class KullbackLeibler(Distance):
    by_factors = True
    dearest_row = float(-np.log(FLOOR))

    def cost(self, p: Matrix, q: Matrix, weight: Vector) -> float:
        return factors.divergence(p, q, weight)

    def link(self, q: Matrix) -> Matrix:
        return np.log(np.maximum(q, FLOOR))

    def inverse_link(self, y: Matrix) -> Matrix:
        return factors.rising_exp(y)

    def as_values(self, z: Matrix) -> Matrix:
        return factors.rising_exp(z)

    def cost_of_totals(self, moments: Moments, shares: Vector) -> float:
        # The log-sum inequality. The floor raises a class's mean by at most itself.
        means = moments.clipped_mean[:, None] + FLOOR
        per_weight = self.cost(means, shares[:, None].copy(), np.ones(1)) - FLOOR * len(shares)
        return moments.weight * per_weight

    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> float:
        p = rows.view(attrgetter("p"))
        return p.sum(self.cost, p.view(affine.apply), rows.view(attrgetter("w"))).get()

    def shifts_to_meet(self, totals: Vector, rows: Chunked[Rows], y: Chunked[Matrix]) -> Vector:
        """One step is exact, unless it takes a value to the ceiling or from it."""
        shifts, totals = np.zeros(len(totals)), reachable(totals)
        for _ in range(SHIFT_STEPS):
            sums = rows.sum(free_and_capped, y, shifts).get()
            shifts, settled = next_log_shifts(shifts, sums, totals)
            if settled:
                break
        return shifts

    def row_step(self, totals: Vector, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        """Its class numbers come from one Newton step, which later sweeps refine."""
        totals = reachable(totals)
        return lambda state, x: rows.map(
            _row_step, state, x, m, rows.sum(_response, state, x, m), totals
        )


@dataclass(frozen=True)
class _RowResponse(Mergeable):
    totals: Vector
    slopes: Matrix
    reach: Annotated[float, max]
    """The furthest that a row moves for a unit step in a class's multiplier."""


@shared
def reachable(totals: Vector) -> Vector:
    floored: Vector = np.maximum(totals, FLOOR * totals.sum())
    return floored


@shared
def free_and_capped(rows: Rows, y: Matrix, shifts: Vector) -> Matrix:
    """Each class's total under the ceiling, and at it."""
    x = factors.rising_exp(y + shifts.reshape(-1, 1))
    sums = mass_and_total_above(x, rows.w, np.full(len(x), 1 + factors.LOG_CEILING))
    copy_into(sums[0], np.maximum(weighted_sums(x, rows.w) - sums[1], 0.0))
    return sums


@compiled
def next_log_shifts(shifts: Vector, sums: Matrix, totals: Vector) -> tuple[Vector, bool]:
    stepped, settled = np.empty(len(shifts)), True
    for j in range(len(shifts)):
        step = np.log(max(totals[j] - sums[1, j], 1e-300) / max(sums[0, j], 1e-200))
        stepped[j] = shifts[j] + min(max(step, -_LARGEST_STEP), _LARGEST_STEP)
        settled &= abs(step) < 1e-6
    return stepped, settled


@shared
def row_response(rows: Rows, z: Matrix, x: Matrix, m: Vector) -> tuple[Vector, Matrix, float]:
    reach = rows.w / m
    q = factors.normalised(x, z, RELAXATION, np.zeros(len(x)), reach, rows.sums, False)[0]
    slopes = factors.softmax_slopes(q, rows.w * reach)
    return weighted_sums(q, rows.w), slopes, reach.max() if len(reach) else 0.0


@shared
def normalising_step(
    rows: Rows,
    state: Iterate,
    x: Matrix,
    m: Vector,
    response: tuple[Vector, Matrix, float],
    totals: Vector,
) -> Iterate:
    found, slopes, reach = response
    shift = newton_direction(slopes, totals - found, np.maximum(totals, found) * reach)
    shift /= max(1.0, np.abs(shift).max() * reach)  # No logarithm moves by more than 1.
    z, step = factors.normalised(x, state.z, RELAXATION, shift, rows.w / m, rows.sums, True)
    u = state.u + m * step
    return Iterate(z, u, state.c + shift, state.u_sum + u)


@compiled
def with_zeros(p: Matrix, q: Matrix, shares: Vector, tol: float) -> Matrix:
    """Zeros, and classes with no total, are written as 0 if the floor is all that they hold."""
    q = q.copy()
    for j in range(len(q)):
        for i in range(q.shape[1]):
            if q[j, i] <= 0.09 * tol / len(q) and (p[j, i] == 0 or shares[j] == 0):
                q[j, i] = 0.0
    return q


def _response(rows: Rows, state: Iterate, x: Matrix, m: Vector) -> _RowResponse:
    return _RowResponse(*row_response(rows, state.z, x, m))


def _row_step(
    rows: Rows, state: Iterate, x: Matrix, m: Vector, response: _RowResponse, totals: Vector
) -> Iterate:
    summed = response.totals, response.slopes, response.reach
    return normalising_step(rows, state, x, m, summed, totals)

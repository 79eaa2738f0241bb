"""Kullback-Leibler divergence, Σ w·(q·log(q/p) − q + p). It moves probabilities by factors.

With no order, the nearest table is the raked one.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

import numpy as np

from distcal.kernels import factors
from distcal.kernels.arrays import Matrix, Mergeable, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.newton import newton_direction
from distcal.kernels.sums import Moments, mass_and_total_above, weighted_sums
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import RELAXATION, Distance, RowStep
from distcal.problem.maps import AffineMap

_NEWTON_STEPS = 60
_LARGEST_STEP = 20.0


class KullbackLeibler(Distance):
    by_factors = True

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
        shifts, totals = np.zeros(len(totals)), _reachable(totals)
        for _ in range(_NEWTON_STEPS):
            free, capped = rows.sum(_free_and_capped, y, shifts).get()
            with np.errstate(divide="ignore"):
                step = np.log(np.maximum(totals - capped, 1e-300)) - np.log(free)
            shifts = shifts + step.clip(-_LARGEST_STEP, _LARGEST_STEP)
            if np.abs(step).max() < 1e-6:
                break
        return shifts

    def row_step(self, totals: Vector, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        """Its class numbers come from one Newton step, which later sweeps refine."""
        totals = _reachable(totals)
        return lambda state, x: rows.map(
            _row_step, state, x, m, rows.sum(_response, state, x, m), totals
        )

    def settled(self, rows: Rows, q: Matrix, shares: Vector, tol: float) -> Matrix:
        """Zeros, and classes with no total, are written as 0 if the floor is all that they hold."""
        negligible = q <= 0.09 * tol / len(q)
        return np.where(negligible & ((rows.p == 0) | (shares[:, None] == 0)), 0.0, q)


@dataclass(frozen=True)
class _RowResponse(Mergeable):
    totals: Vector
    slopes: Matrix
    reach: Annotated[float, max]
    """The furthest that a row moves for a unit step in a class's multiplier."""


def _reachable(totals: Vector) -> Vector:
    return totals.clip(min=FLOOR * totals.sum())


def _free_and_capped(rows: Rows, y: Matrix, shifts: Vector) -> Matrix:
    x = factors.rising_exp(y + shifts[:, None])
    _, capped = mass_and_total_above(x, rows.w, np.full(len(x), 1 + factors.LOG_CEILING))
    return np.array([np.maximum(weighted_sums(x, rows.w) - capped, 0.0), capped])


def _response(rows: Rows, state: Iterate, x: Matrix, m: Vector) -> _RowResponse:
    q, reach = factors.relaxed_softmax(x, state.z, RELAXATION, rows.sums), rows.w / m
    slopes = factors.softmax_slopes(q, rows.w * reach)
    return _RowResponse(weighted_sums(q, rows.w), slopes, float(reach.max(initial=0.0)))


def _row_step(
    rows: Rows, state: Iterate, x: Matrix, m: Vector, response: _RowResponse, totals: Vector
) -> Iterate:
    scale = np.maximum(totals, response.totals) * response.reach
    shift = newton_direction(response.slopes, totals - response.totals, scale)
    shift /= max(1.0, np.abs(shift).max() * response.reach)  # No logarithm moves by more than 1.
    z, step = factors.relax_and_normalise(x, state.z, RELAXATION, shift, rows.w / m, rows.sums)
    u = state.u + m * step
    return Iterate(z, u, state.c + shift, state.u_sum + u)

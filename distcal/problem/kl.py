"""Kullback-Leibler divergence, Σ w·(q·log(q/p) − q + p). It moves probabilities by factors.

With no order, the nearest table is the raked one.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from distcal.kernels import factors
from distcal.kernels.arrays import Matrix, Mergeable, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.newton import newton_steps
from distcal.kernels.strata import by_row, numbers_of, reduced
from distcal.kernels.sums import Moments, mass_and_total_above, stratum_totals
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import Distance, RowStep
from distcal.problem.euclidean import SHIFT_STEPS
from distcal.problem.maps import AffineMap

_LARGEST_SHIFT, _SETTLED = 20.0, 1e-6


class KullbackLeibler(Distance):
    by_factors = True
    sweep_seconds = 2.0
    dearest_row = float(-np.log(FLOOR))
    largest_step = 1.0
    longest_part = 0.8  # The cost is infinitely steep at 0.

    def cost(self, rows: Rows, q: Matrix) -> Vector:
        return factors.divergence(rows.p, q, rows.w, rows.ends)

    def link(self, q: Matrix) -> Matrix:
        return np.log(np.maximum(q, FLOOR))

    def inverse_link(self, y: Matrix) -> Matrix:
        return factors.rising_exp(y)

    def as_values(self, z: Matrix) -> Matrix:
        return factors.rising_exp(z)

    def cost_of_totals(self, moments: Moments, shares: Matrix) -> Vector:
        # The log-sum inequality. The floor raises a class's mean by at most itself.
        means, wanted = (np.ascontiguousarray(own.T) for own in (moments.clipped_mean, shares))
        each = np.ones(len(shares)), np.arange(len(shares)) + 1
        per_weight = factors.divergence(means + FLOOR, wanted, *each) - FLOOR * len(means)
        return moments.weight * per_weight

    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> Vector:
        return rows.sum(self._affine_cost, affine).get()

    def shifts_to_meet(self, totals: Matrix, rows: Chunked[Rows], y: Chunked[Matrix]) -> Matrix:
        """One step is exact, unless it takes a value to the ceiling or from it."""
        shifts, wanted, moving = np.zeros(totals.shape), _reachable(totals), totals > 0
        for _ in range(SHIFT_STEPS):
            free, capped = rows.sum(_free_and_capped, y, shifts).get()
            steps = np.log(np.maximum(wanted - capped, 1e-300)) - np.log(np.maximum(free, 1e-200))
            shifts = shifts + moving * steps.clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)
            if not (moving := moving & (np.abs(steps) >= _SETTLED)).any():
                break
        return shifts

    def row_step(self, totals: Matrix, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        """Its class numbers come from one Newton step, which later sweeps refine."""
        totals = _reachable(totals)

        def step(
            state: Chunked[Iterate], x: Chunked[Matrix], relaxation: float
        ) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
            own = state, x, m, relaxation
            return rows.map(_row_step, *own, rows.sum(_RowResponse.of, *own), totals), x

        return step

    def settled(self, rows: Rows, q: Matrix, shares: Matrix, negligible: float) -> Matrix:
        """Zeros, and classes with no total, are written as 0 if the floor is all that they hold."""
        is_zero = (rows.p == 0) | by_row(shares == 0, rows.ends)
        return np.where(is_zero & (q <= negligible), 0.0, q)

    def _affine_cost(self, rows: Rows, affine: AffineMap) -> Vector:
        return self.cost(rows, affine.apply(rows.p, numbers_of(rows.ends)))


@dataclass(frozen=True)
class _RowResponse(Mergeable):
    totals: Matrix
    slopes: NDArray[np.float64]
    reach: Annotated[Vector, np.maximum]
    """The furthest that a row moves for a unit step in a class's multiplier."""

    @classmethod
    def of(
        cls, rows: Rows, state: Iterate, x: Matrix, m: Vector, relaxation: float
    ) -> "_RowResponse":
        q, reach = _normalised(rows, state, x, m, relaxation, 0 * state.c, False)[0], rows.w / m
        slopes = factors.softmax_slopes(q, rows.w * reach, rows.ends)
        furthest = reduced(np.maximum, reach, rows.ends, 0.0)
        return cls(stratum_totals(q, rows.w, rows.ends), slopes, furthest)


def _reachable(totals: Matrix) -> Matrix:
    floored: Matrix = np.maximum(totals, FLOOR * totals.sum(axis=1, keepdims=True))
    return floored


def _free_and_capped(rows: Rows, y: Matrix, shifts: Matrix) -> NDArray[np.float64]:
    """Each class's total under the ceiling, and at it."""
    x = factors.rising_exp(y + by_row(shifts, rows.ends))
    ceiling = np.full(shifts.shape, 1 + factors.LOG_CEILING)
    capped = mass_and_total_above(x, rows.w, ceiling, rows.ends)[1]
    return np.array([np.maximum(stratum_totals(x, rows.w, rows.ends) - capped, 0.0), capped])


def _normalised(
    rows: Rows,
    state: Iterate,
    x: Matrix,
    m: Vector,
    relaxation: float,
    shifts: Matrix,
    as_logs: bool,
) -> tuple[Matrix, Vector]:
    strata = numbers_of(rows.ends)
    return factors.normalised(
        x, state.z, relaxation, shifts, rows.w / m, rows.sums, strata, as_logs
    )


def _row_step(
    rows: Rows,
    state: Iterate,
    x: Matrix,
    m: Vector,
    relaxation: float,
    found: _RowResponse,
    totals: Matrix,
) -> Iterate:
    reach, unlimited = found.reach[:, None], np.full(len(totals), np.inf)
    scale = np.maximum(totals, found.totals) * reach
    shifts = newton_steps(found.slopes, totals - found.totals, scale, unlimited)
    # No logarithm moves by more than 1.
    shifts /= np.maximum(1.0, np.abs(shifts).max(axis=1, keepdims=True) * reach)
    z, step = _normalised(rows, state, x, m, relaxation, shifts, True)
    u = state.u + m * step
    return Iterate(z, u, state.c + shifts, state.u_sum + u)

"""Lower bounds on the optimal cost, by weak duality.

For any row multipliers u and class multipliers c, no feasible table costs less than

    min over ordered x ≥ 0 of  cost(x) + Σᵢ uᵢ·(sumᵢ − Σⱼ xᵢⱼ) + Σⱼ cⱼ·(totalⱼ − Σᵢ wᵢ xᵢⱼ),

and the minimiser is max(isotonic(p + u/w) + c, 0). So a bound is one column step, and it holds
however u was found.
"""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from distcal.errors import CertificateError
from distcal.kernels.arrays import Matrix, Vector, compiled, dot, weighted_sums
from distcal.solvers.engine import Chunked
from distcal.solvers.problem import Problem, Rows, cost, row_shortfall

_ROUNDING_PER_WEIGHT = 1e-14
_ROUNDING_PER_COST = 1e-12
_EPSILON = float(np.finfo(np.float64).eps)
_NEWTON_STEPS = 60


@dataclass(frozen=True)
class Bound:
    """A lower bound, and the multipliers that prove it."""

    value: float
    row_multipliers: Chunked[Vector]
    class_multipliers: Vector


def lower_bound(problem: Problem, u: Chunked[Vector]) -> Bound:
    return _bound(problem, u, problem.isotonic(problem.rows.view(_tilted, u)))


def bound_without_row_sums(problem: Problem) -> Bound:
    """The bound at u = 0. It needs no sort, since p is in order already."""
    return _bound(problem, problem.rows.view(zero_per_row), problem.rows.view(attrgetter("p")))


def allowance(problem: Problem, bound: Bound, q: Chunked[Matrix]) -> float:
    """How far below the bound an ordered q ≥ 0 may cost, in the caller's own weights."""
    missed = np.abs(problem.totals - problem.residuals(q).totals)
    by_rows = problem.rows.sum(priced_shortfall, q, bound.row_multipliers).get()
    return by_rows + dot(np.abs(bound.class_multipliers), missed) + problem.lent_weight


def relative_gap(cost: float, bound: float, total_weight: float) -> float:
    """(cost − bound) / cost, or 0 when no more than rounding separates them."""
    excess = cost - bound
    return excess / cost if cost > 0 and excess > _ROUNDING_PER_WEIGHT * total_weight else 0.0


def require_consistent(cost: float, bound: float, allowance: float, total_weight: float) -> None:
    rounding = _ROUNDING_PER_WEIGHT * total_weight + _ROUNDING_PER_COST * cost
    if not bound <= cost + allowance + rounding:
        raise CertificateError(
            f"The lower bound {bound!r} exceeds the result's cost {cost!r} by more than its "
            f"residuals explain ({allowance:.3g}). This is a bug in distcal; please report it."
        )


def zero_per_row(rows: Rows) -> Vector:
    return np.zeros_like(rows.w)


def priced_shortfall(rows: Rows, q: Matrix, u: Vector) -> float:
    """What the rows' errors are worth in cost, at most."""
    return dot(np.abs(u), np.abs(row_shortfall(rows, q)))


def _bound(problem: Problem, u: Chunked[Vector], fit: Chunked[Matrix]) -> Bound:
    c = _best_shifts(problem, fit)
    return Bound(problem.rows.sum(_dual_value, fit, u, c, problem.shares).get(), u, c)


def _best_shifts(problem: Problem, fit: Chunked[Matrix]) -> Vector:
    """The c at which max(fit + c, 0) meets the totals. Stopping early only weakens the bound.

    A total is convex and piecewise linear in c, so Newton's method descends to the root exactly.
    """
    shifts = np.full(len(problem.totals), np.inf)
    for _ in range(_NEWTON_STEPS):
        mass, total = problem.rows.sum(_part_above, fit, -shifts).get()
        stepped = np.divide(problem.totals - total, mass, out=shifts.copy(), where=mass > 0)
        if (stepped >= shifts).all():
            break
        shifts = np.minimum(stepped, shifts)
    return shifts


def _tilted(rows: Rows, u: Vector) -> Matrix:
    return rows.p + u / rows.w


def _part_above(rows: Rows, fit: Matrix, floors: Vector) -> Matrix:
    return _mass_and_total_above(fit, rows.w, floors)


@compiled
def _mass_and_total_above(values: Matrix, weight: Vector, floors: Vector) -> Matrix:
    result = np.empty((2, len(values)))
    for j in range(len(values)):
        mass = total = 0.0
        for i in range(len(weight)):
            counted = weight[i] * (values[j, i] > floors[j])
            mass += counted
            total += counted * values[j, i]
        result[0, j], result[1, j] = mass, total
    return result


def _dual_value(rows: Rows, fit: Matrix, u: Vector, c: Vector, shares: Vector) -> float:
    x = np.maximum(fit + c[:, None], 0.0)
    missed = weighted_sums(shares[:, None] - x, rows.w)
    value = cost(rows.p, x, rows.w) + dot(u, row_shortfall(rows, x)) + dot(c, missed)
    # Large multipliers cancel. Giving up what rounding could have added keeps the bound a bound.
    magnitude = dot(np.abs(u) + rows.w * np.abs(c).max(), 1 + x.sum(axis=0))
    return value - len(c) * (_EPSILON * magnitude + (4 * _EPSILON) ** 2 * dot(u, u / rows.w))

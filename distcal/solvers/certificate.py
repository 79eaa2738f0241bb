"""Lower bounds on the optimal cost, by weak duality.

For any row multipliers u and class multipliers c, no feasible table costs less than

    min over ordered x ≥ 0 of  cost(x) + Σᵢ uᵢ·(sumᵢ − Σⱼ xᵢⱼ) + Σⱼ cⱼ·(totalⱼ − Σᵢ wᵢ xᵢⱼ),

and the minimiser is max(isotonic(p + u/w) + c, 0). So a bound is one column step, and it holds
however u was found. With slack, c must go in before the projection, and takes a few steps to find.
"""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from distcal.errors import CertificateError
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import cost, dot, mass_and_total_above, weighted_sums
from distcal.solvers.engine import Chunked, Projection, Use
from distcal.solvers.problem import Problem, Rows, row_shortfall

_ROUNDING_PER_WEIGHT = 1e-14
_ROUNDING_PER_COST = 1e-12
_EPSILON = float(np.finfo(np.float64).eps)
_NEWTON_STEPS = 60
_SECANT_GAIN = 1e-11  # Stop when another step would raise the bound by less than this part.


@dataclass(frozen=True)
class Bound:
    """A lower bound. Bounds on separate rows, or on separate classes, add."""

    value: float
    row_price: float
    """The most that a table could save by missing every row's sum by 1."""
    share_price: float
    """Likewise for every class's share."""

    def __add__(self, other: "Bound") -> "Bound":
        return Bound(
            self.value + other.value,
            self.row_price + other.row_price,
            self.share_price + other.share_price,
        )

    def __mul__(self, unit: float) -> "Bound":
        return Bound(self.value * unit, self.row_price * unit, self.share_price * unit)


def lower_bound(problem: Problem, u: Chunked[Vector]) -> Bound:
    rows, isotonic = problem.rows, problem.isotonic(Use.BOUND)
    if problem.engine.order.slack:
        return _bound_with_slack(problem, u, isotonic)
    bound, x = _bound(
        rows, u, isotonic(rows.view(_tilted, u)), problem.shares, problem.total_weight
    )
    return bound + Bound(problem.penalty_cost(x), 0.0, 0.0)


def bound_without_row_sums(problem: Problem) -> Bound:
    """The bound at u = 0. It needs no sort, since p is in order already."""
    rows, p = problem.rows, problem.rows.view(attrgetter("p"))
    return _bound(rows, rows.view(zero_per_row), p, problem.shares, problem.total_weight)[0]


def bound_from_means(problem: Problem) -> Bound:
    """The bound at u = 0 with x free to go negative. It needs no pass, and is tight at slope 1."""
    shifts = np.abs(problem.shares - problem.affine.means)
    value = problem.affine.cost_of_totals(problem.moments)
    return Bound(value, 0.0, problem.total_weight * float(shifts.sum()))


def dual_bound(
    rows: Chunked[Rows], u: Chunked[Vector], isotonic: Projection, shares: Vector, weight: float
) -> Bound:
    return _bound(rows, u, isotonic(rows.view(_tilted, u)), shares, weight)[0]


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


def _bound(
    rows: Chunked[Rows], u: Chunked[Vector], fit: Chunked[Matrix], shares: Vector, weight: float
) -> tuple[Bound, Chunked[Matrix]]:
    """With its minimiser."""
    c = _best_shifts(rows, fit, shares * weight)
    x = fit.view(_shifted_and_clipped, c)
    return rows.sum(_dual_value, x, u, c, shares).get(), x


def _bound_with_slack(problem: Problem, u: Chunked[Vector], isotonic: Projection) -> Bound:
    """The secant method on each class's total, which rises with c at a slope of at most Σw."""
    rows, weight = problem.rows, problem.total_weight
    tilted, w = rows.view(_tilted, u), rows.view(attrgetter("w"))
    c = (problem.totals - tilted.sum(weighted_sums, w).get()) / weight  # right but for the floor
    slope, best = np.full(len(c), weight), Bound(-np.inf, 0.0, 0.0)
    step = last_excess = np.zeros_like(c)
    for _ in range(_NEWTON_STEPS):
        x = isotonic(tilted.view(np.add, c[:, None]))
        bound = rows.sum(_dual_value, x, u, c, problem.shares)
        excess = x.sum(weighted_sums, w).get() - problem.totals
        best = max(best, bound.get(), key=attrgetter("value"))
        np.divide(last_excess - excess, step, out=slope, where=step != 0)
        step = (excess / slope.clip(1e-9 * weight, weight)).clip(-1.0, 1.0)
        if dot(excess, step) <= _SECANT_GAIN * abs(best.value) + _EPSILON * weight:
            break
        c, last_excess = c - step, excess
    return best


def _best_shifts(rows: Chunked[Rows], fit: Chunked[Matrix], totals: Vector) -> Vector:
    """The c at which max(fit + c, 0) meets the totals. Stopping early only weakens the bound.

    A total is convex and piecewise linear in c, so Newton's method descends to the root exactly.
    """
    shifts = np.full(len(totals), np.inf)
    for _ in range(_NEWTON_STEPS):
        mass, total = fit.sum(mass_and_total_above, rows.view(attrgetter("w")), -shifts).get()
        stepped = np.divide(totals - total, mass, out=shifts.copy(), where=mass > 0)
        if (stepped >= shifts).all():
            break
        shifts = np.minimum(stepped, shifts)
    return shifts


def _tilted(rows: Rows, u: Vector) -> Matrix:
    return rows.p + u / rows.w


def _shifted_and_clipped(fit: Matrix, c: Vector) -> Matrix:
    return np.maximum(fit + c[:, None], 0.0)


def _dual_value(rows: Rows, x: Matrix, u: Vector, c: Vector, shares: Vector) -> Bound:
    missed = weighted_sums(shares[:, None] - x, rows.w)
    value = cost(rows.p, x, rows.w) + dot(u, row_shortfall(rows, x)) + dot(c, missed)
    # Large multipliers cancel. Giving up what rounding could have added keeps the bound a bound.
    magnitude = dot(np.abs(u) + rows.w * np.abs(c).max(), 1 + x.sum(axis=0))
    value -= len(c) * (_EPSILON * magnitude + (4 * _EPSILON) ** 2 * dot(u, u / rows.w))
    return Bound(value, float(np.abs(u).sum()), float(np.abs(c).sum() * rows.w.sum()))

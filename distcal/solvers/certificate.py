"""Lower bounds on the optimal cost, by weak duality.

For any row multipliers u and class multipliers c, no feasible table costs less than

    min over ordered x ≥ 0 of  cost(x) + Σᵢ uᵢ·(sumᵢ − Σⱼ xᵢⱼ) + Σⱼ cⱼ·(totalⱼ − Σᵢ wᵢ xᵢⱼ),

and the minimiser is inverse_link(isotonic(link(p) + u/w) + c). So a bound is one column step, and
it holds however u was found. With slack, c must go in before the projection. A class with no
total is 0 in every feasible table, and so in x too.
"""

from dataclasses import astuple, dataclass, replace
from operator import attrgetter

import numpy as np

from distcal.errors import CertificateError
from distcal.kernels.arrays import Matrix, Mergeable, Vector
from distcal.kernels.strata import by_row, reduced
from distcal.kernels.sums import dot, dots, stratum_totals, weighted_sums
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.distance import Distance
from distcal.problem.engine import Projection, Use
from distcal.problem.problem import Problem, emptied, row_shortfall

_ROUNDING_PER_WEIGHT = 1e-14
_ROUNDING_PER_COST = 1e-12
_EPSILON = float(np.finfo(np.float64).eps)
_SECANT_STEPS = 100
_SECANT_GAIN = 1e-11  # Stop when another step would raise the bound by less than this part.


@dataclass(frozen=True)
class Bound(Mergeable):
    """A lower bound for each stratum. Bounds on separate rows, or on separate classes, add."""

    value: Vector
    row_sensitivity: Vector
    """The most that a table could save by missing every row's sum by 1."""
    share_sensitivity: Vector
    """Likewise for every class's share."""

    def best(self, other: "Bound") -> "Bound":
        higher = other.value > self.value
        return Bound(*np.where(higher, astuple(other), astuple(self)))


def lower_bound(problem: Problem, u: Chunked[Vector]) -> Bound:
    rows, distance, step = problem.rows, problem.distance, problem.column_step(Use.BOUND)
    if problem.order.slack:  # Its floor rises along the column, so a shift changes the fit.
        return _bound_with_slack(problem, u, step)
    bound, x = dual_bound(rows, u, step, distance, problem.shares, problem.total_weight)
    return replace(bound, value=bound.value + problem.penalty_cost(x))


def bound_without_order(problem: Problem, u: Chunked[Vector] | None = None) -> Bound:
    """A bound that needs no column step. At u = 0 it loses nothing, as p is in order already."""
    u, asked = u or problem.rows.view(zero_per_row), (problem.shares, problem.total_weight)
    return dual_bound(problem.rows, u, lambda y: y, problem.distance, *asked)[0]


def bound_from_means(problem: Problem) -> Bound:
    """The bound from the totals alone. It needs no pass, and is tight when the slope is 1."""
    distance, shares = problem.distance, problem.shares
    c = np.abs(distance.link(shares) - distance.link(problem.affine.means))
    value = distance.cost_of_totals(problem.moments, shares)
    return Bound(value, 0 * value, problem.total_weight * c.sum(axis=1))


def dual_bound(
    rows: Chunked[Rows],
    u: Chunked[Vector],
    column_step: Projection,
    distance: Distance,
    shares: Matrix,
    weight: Vector,
) -> tuple[Bound, Chunked[Matrix]]:
    """The bound at u and the best c, with its minimiser."""
    fit = emptied(column_step(rows.view(_tilted, u, distance)), rows, shares, distance)
    c = distance.shifts_to_meet(shares * weight[:, None], rows, fit)
    x = emptied(rows.view(_shifted, fit, c).view(distance.inverse_link), rows, shares)
    return rows.sum(_dual_value, x, u, c, shares, distance).get(), x


def relative_gap(cost: Vector, bound: Vector, total_weight: Vector) -> Vector:
    """(cost − bound) / cost, or 0 when no more than rounding separates them."""
    excess = cost - bound
    counts = (cost > 0) & (excess > _ROUNDING_PER_WEIGHT * total_weight)
    gap: Vector = np.divide(excess, cost, out=np.zeros(np.shape(cost)), where=counts)
    return gap


def require_consistent(cost: Vector, bound: Vector, allowance: Vector, weight: Vector) -> None:
    """Each argument has a figure for each stratum."""
    rounding = _ROUNDING_PER_WEIGHT * weight + _ROUNDING_PER_COST * cost
    for s in np.flatnonzero(~(bound <= cost + allowance + rounding)):
        raise CertificateError(
            f"The lower bound {bound[s]} exceeds the result's cost {cost[s]} by more than its "
            f"residuals explain ({allowance[s]:.3g}). This is a bug in distcal; please report it."
        )


def zero_per_row(rows: Rows) -> Vector:
    return np.zeros_like(rows.w)


def _bound_with_slack(problem: Problem, u: Chunked[Vector], column_step: Projection) -> Bound:
    """The secant method on each class's total, which rises with c at a slope of at most Σw."""
    rows, (weight,), (totals,) = problem.rows, problem.total_weight, problem.totals
    tilted, w = rows.view(_tilted, u, problem.distance), rows.view(attrgetter("w"))
    c = (totals - tilted.sum(weighted_sums, w).get()) / weight  # right but for the floor
    slope, best = np.full(len(c), weight), Bound(*np.array([[-np.inf], [0.0], [0.0]]))
    step = last_excess = np.zeros_like(c)
    for _ in range(_SECANT_STEPS):
        x = emptied(column_step(tilted.view(np.add, c[:, None])), rows, problem.shares)
        bound = rows.sum(_dual_value, x, u, c[None], problem.shares, problem.distance)
        excess = x.sum(weighted_sums, w).get() - totals
        best = best.best(bound.get())
        np.divide(last_excess - excess, step, out=slope, where=step != 0)
        reach = np.maximum(np.abs(c), 1.0)  # A total near 0 can put c as far out as u / w.
        step = (excess / slope.clip(1e-9 * weight, weight)).clip(-reach, reach)
        if dot(excess, step) <= _SECANT_GAIN * abs(best.value.item()) + _EPSILON * weight:
            break
        c, last_excess = c - step, excess
    return best


def _tilted(rows: Rows, u: Vector, distance: Distance) -> Matrix:
    return distance.link(rows.p) + u / rows.w


def _shifted(rows: Rows, values: Matrix, c: Matrix) -> Matrix:
    shifted: Matrix = values + by_row(c, rows.ends)
    return shifted


def _dual_value(
    rows: Rows, x: Matrix, u: Vector, c: Matrix, shares: Matrix, distance: Distance
) -> Bound:
    """The Lagrangian at its minimiser x."""
    w, ends, sizes = rows.w, rows.ends, np.abs(u)
    missed = stratum_totals(by_row(shares, ends) - x, w, ends)
    value = (
        distance.cost(rows, x) + dots(u, row_shortfall(rows, x), ends) + (c * missed).sum(axis=1)
    )
    # Large multipliers cancel. Giving up what rounding could have added keeps the bound a bound.
    magnitude = dots(sizes + w * by_row(np.abs(c).max(axis=1), ends), 1 + x.sum(axis=0), ends)
    value -= len(x) * (_EPSILON * magnitude + (4 * _EPSILON) ** 2 * dots(u, u / w, ends))
    by_rows, weight = (reduced(np.add, own, ends, 0.0) for own in (sizes, w))
    return Bound(value, by_rows, np.abs(c).sum(axis=1) * weight)

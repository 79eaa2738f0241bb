"""A small table in either distance, by Mehrotra's primal-dual interior-point method.

Sweeps crawl where the order forces rows together or zeros must rise. This method takes a few dozen
steps whatever the scores, but each step factors a matrix.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.sparse import elimination_tree, factor, substitute
from distcal.kernels.sums import dot
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import Order, Use
from distcal.progress import Observer, Progress
from distcal.solvers.feasibility import offer_under_own_cuts
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.order_constraints import OrderConstraints

_MOST_STEPS, _IDLE_STEPS = 150, 5
_OF_THE_WAY = 0.99  # to the nearest constraint
_GIVE = (
    1e-12  # in the order, within one step. Rows that must be equal leave no interior without it.
)
_ROUNDING = 1e-10  # of the gap, for each row
_SETTLED, _LEAST_PRODUCT = 1e-14, 1e-20  # The lightest row decides how small s·z must be.


def solve(best: Incumbent, observe: Observer) -> None:
    """Offer `best` a table and a bound. The problem must be one chunk, in strict order or bands."""
    observe(Progress("solving from the interior"))
    problem = best.problem
    asked = *problem.shares, problem.order, problem.distance, best.goal.working_tol / 10
    most = min(_MOST_STEPS, best.steps_left.item())
    answer = problem.rows.map(_solve_whole, problem.engine.scores, *asked, most)
    c, steps = answer.sum(attrgetter("c", "steps")).get()
    best.passes += steps
    best.offer_multipliers(answer.view(attrgetter("u")))
    table = problem.column_step(Use.SWEEP)(answer.view(attrgetter("table"))).map(np.maximum, 0.0)
    offer_under_own_cuts(best, table, c[None])


class _Answer(NamedTuple):
    table: Matrix
    u: Vector
    c: Vector
    steps: int


def _solve_whole(
    rows: Rows,
    scores: Scores,
    shares: Vector,
    order: Order,
    distance: Distance,
    tol: float,
    most_steps: int,
) -> _Answer:
    """The best point is the most feasible, then of least gap, and then the nearest to its limit."""
    programme, count = _Programme(rows, scores, shares, order, distance), len(rows.w)
    settled = max(_SETTLED * rows.w.min(), _LEAST_PRODUCT)
    kept = point = programme.start()
    least, kept_at = (np.inf, np.inf, np.inf), 0
    for steps in range(most_steps + 1):
        misses = programme.misses(point)
        error = max(np.abs(misses.equal).max(), np.abs(misses.within).max(), tol)
        gap = dot(point.s, point.z) + dot(np.abs(misses.gradient), np.abs(point.x))
        if (merit := (error, max(gap, _ROUNDING * count), (point.s * point.z).max())) < least:
            kept, least, kept_at = point, merit, steps
        if least[0] <= tol and (least[2] <= settled or steps - kept_at >= _IDLE_STEPS):
            break
        if steps == most_steps or merit[2] < _LEAST_PRODUCT**2:
            break
        point = programme.step(point, misses)
    live = np.flatnonzero(shares)
    table, c = np.zeros_like(rows.p), np.zeros(len(shares))
    table[live] = kept.x[: len(live) * count].reshape(-1, count)
    c[live[:-1]] = -kept.y[count : count + len(live) - 1] / count
    return _Answer(table, -kept.y[:count], c, steps)


class _PrimalDual(NamedTuple):
    x: Vector  # the values, and then the cuts
    y: Vector  # the equalities' multipliers
    s: Vector  # the inequalities' slacks
    z: Vector  # and their multipliers

    def toward(self, way: "_PrimalDual", part: float) -> tuple["_PrimalDual", float]:
        """The point at this `part` of the way to where s or z is 0, and the step's length."""
        length = part / max((-way.s / self.s).max(), (-way.z / self.z).max(), part)
        return _PrimalDual(
            *(own + length * move for own, move in zip(self, way, strict=True))
        ), length


class _Misses(NamedTuple):
    """Of the conditions for an optimum."""

    gradient: Vector
    equal: Vector
    within: Vector


class _Programme:
    """The least cost with equal·x = wanted and within·x ≤ limits, over classes that have totals."""

    def __init__(
        self, rows: Rows, scores: Scores, shares: Vector, order: Order, distance: Distance
    ) -> None:
        live = shares > 0
        constraints = OrderConstraints(scores, order, live)
        self._distance, self._linked = distance, distance.link(rows.p[live]).ravel()
        self._w, self._flat = np.tile(rows.w, live.sum()), shares[live][constraints.classes]
        self._equal, self._wanted = constraints.equalities(rows, shares[live])
        self._within, self._limits = constraints.inequalities(every_floor=True)
        self._sides, self._is_pair = abs(self._within), np.diff(self._within.indptr) > 1
        self._system = _NewtonSystem(self._equal, self._within)

    def start(self) -> _PrimalDual:
        """Every row at the shares."""
        s = self._sides @ self._flat / (1 + self._is_pair)
        return _PrimalDual(self._flat, np.zeros(len(self._wanted)), s, 1 / s)

    def misses(self, at: _PrimalDual) -> _Misses:
        gradient, size = self._equal.T @ at.y + self._within.T @ at.z, len(self._w)
        gradient[:size] += self._w * (self._distance.link(at.x[:size]) - self._linked)
        equal = self._equal @ at.x - self._wanted
        return _Misses(gradient, equal, self._within @ at.x + at.s - self._limits)

    def step(self, at: _PrimalDual, misses: _Misses) -> _PrimalDual:
        """A first direction aims at s·z = 0. How far it gets decides the aim of the second."""
        curvature, size = np.zeros(len(at.x)), len(self._w)
        curvature[:size] = self._w / at.x[:size] if self._distance.by_factors else self._w
        firmness = 1 / (at.s / at.z + _GIVE * self._is_pair * (self._sides @ np.abs(at.x)))
        solve = self._system.factored(curvature, firmness)

        def direction(products: Vector) -> _PrimalDual:
            pull = firmness * (misses.within + products / at.z - at.s)
            x, y = solve(-misses.gradient - self._within.T @ pull, -misses.equal)
            z = pull + firmness * (self._within @ x)
            return _PrimalDual(x, y, (products - at.s * z) / at.z - at.s, z)

        way, gap = direction(np.zeros(len(at.s))), dot(at.s, at.z)
        ahead, length = at.toward(way, 1.0)
        aim = max((dot(ahead.s, ahead.z) / gap) ** 3, 1e-3) * gap / len(at.s)
        stepped = at.toward(direction(aim - length * way.s * way.z), _OF_THE_WAY)[0]
        stepped.x[:size] = stepped.s[-size:]  # Equal but for rounding, and these are positive.
        return stepped


class _NewtonSystem:
    """The equations for a step in x and y. They have the same pattern at every step."""

    def __init__(self, equal: sparse.csr_array, within: sparse.csr_array) -> None:
        self._equal, self._within, count = equal, within, within.shape[1]
        pattern = abs(self._matrix(np.ones(count), np.ones(within.shape[0])))
        # SciPy gives its minimum-degree order only with factors, so it gets a matrix that has them.
        dominant = sparse.csc_matrix(pattern + sparse.diags_array(pattern.sum(axis=0)))
        places = splu(dominant, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).perm_c * 1.0
        # An equality has no pivot until its own unknowns have been eliminated.
        last = np.maximum.reduceat(places[equal.indices], equal.indptr[:-1])
        places[count:] = np.maximum(places[count:], last + 0.5)
        self._order = np.argsort(places, kind="stable")
        self._signs = np.where(self._order < count, 1.0, -1.0)
        self._tree = elimination_tree(*self._upper(pattern)[:2])

    def factored(
        self, curvature: Vector, firmness: Vector
    ) -> Callable[[Vector, Vector], list[Vector]]:
        matrix, order = self._matrix(curvature, firmness), self._order
        factors = self._tree[1], *factor(*self._upper(matrix), self._signs, *self._tree)

        def solve(top: Vector, bottom: Vector) -> list[Vector]:
            right = np.concatenate([top, bottom])
            found = np.zeros(len(right))
            for _ in range(2):  # The second round corrects the first one's rounding.
                found[order] += substitute(*factors, (right - matrix @ found)[order])
            return np.split(found, [len(top)])

        return solve

    def _matrix(self, curvature: Vector, firmness: Vector) -> sparse.csr_array:
        top = self._within.T @ (self._within * firmness[:, None]) + sparse.diags_array(curvature)
        return sparse.block_array([[top, self._equal.T], [self._equal, None]], format="csr")

    def _upper(self, matrix: sparse.csr_array) -> tuple[Integers, Integers, Vector]:
        upper = sparse.triu(matrix[self._order][:, self._order], format="csc")
        return upper.indptr.astype(np.int64), upper.indices.astype(np.int64), upper.data

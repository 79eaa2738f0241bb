"""Few bands, solved by Newton's method on the cuts themselves.

Under fixed cuts each row has an exact answer, so the cost is a convex function of the cuts alone.
One pass gives its gradient and Hessian. A step is a small quadratic programme: the cuts keep their
order, and every row must be able to reach its sum. Few rows ever come near that limit, so a row
becomes a constraint only once a step has broken it. The multipliers of those constraints correct
the rows' own, and the usual bound then certifies the result.
"""

from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.cut_slopes import Blocking, Expansion, blocking_rows, expand
from distcal.kernels.factors import FLOOR
from distcal.kernels.quadratic import inverse_root, least_within, product
from distcal.kernels.sums import dot
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress
from distcal.solvers.fixed_cuts import FixedCuts, cuts_of, solve_rows
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.sampling import row_ids

_Banded = tuple[Matrix, Vector, Vector, Bands]
"""A chunk's scores, weights, row sums and bands."""

_SAMPLE_ROWS, _LEAST_STRIDE, _MOST_STRIDE = 5_000, 3, 200
_MOST_PASSES, _TOTAL_PASSES, _HALVINGS, _ROUNDS = 50, 10, 4, 30
_FIRST_DAMPING = 1e-3  # the part of a band's weight that holds a cut which no value touches
_RIDGE = 3e-3  # likewise for a class's multiplier, when none of its values is free
_LAST_DAMPING, _LAST_RIDGE = 1.0, 1e-7  # while only the totals are sought
_ERROR_GROWTH = 1_000  # A step leaves at most about this times the square of the totals' error.


def solve(best: Incumbent, observe: Observer) -> None:
    """Offer `best` tables and bounds, from the affine table's cuts onward."""
    problem, link = best.problem, best.problem.distance.link
    if len(problem.rows) == 1:  # For so few passes, a larger table is read again.
        problem.keep_rows()
    observe(Progress("moving the cuts"))
    cuts, tol = cuts_of(problem, problem.mapped(problem.affine)), best.goal.working_tol / 2
    last = best.passes + min(_MOST_PASSES, best.sweeps_left.item())
    constraints, longest = _CutLimits(problem, cuts[0], tol), problem.distance.longest_part
    sample = _sample(problem)
    start = FixedCuts(cuts, link(problem.shares) - link(problem.affine.means))
    point, aim, damping = _Point(best, start, sample), best.goal.gap, _FIRST_DAMPING
    while best.passes < last and (step := point.step(constraints, damping)) is not None:
        is_settled = (unsettled := abs(step.gain) + point.correction) <= aim * point.cost
        if sample and (is_settled or best.passes > last - _MOST_PASSES // 2):
            point, sample = _Point(best, point.along(step, longest)), None
            continue
        if is_settled:
            excess = problem.rows.numbers(), *step.excess
            best.offer_multipliers(problem.engine.keep(point.u.view(_with_excess, *excess)))
            likely_gap = best.gap_at(np.array([point.cost - step.gain]))
            if not best.certified and likely_gap <= best.goal.gap:
                _offer(best, point.along(step, longest), constraints, tol)
            if best.certified:
                return
            aim = unsettled / max(point.cost, FLOOR) / 3
        for halvings in range(min(_HALVINGS, best.steps_left.item())):
            trial = _Point(best, point.along(step, longest / 2**halvings), sample)
            if trial.cost + trial.correction <= (point.cost + point.correction) * (1 + 1e-12):
                point, damping = trial, damping * (2**halvings if halvings else 1 / 3)
                break
        else:
            damping *= 30
        observe(Progress("moving the cuts", best.passes.item(), best.gap.item()))


def _sample(problem: Problem) -> Chunked[_Banded] | None:
    """Evenly spaced rows of a large table, on which to take the first steps."""
    if (stride := problem.row_count.item() // _SAMPLE_ROWS) < _LEAST_STRIDE:
        return None
    return problem.engine.keep(
        problem.rows.view(_banded, problem.engine.bands, min(stride, _MOST_STRIDE))
    )


def _offer(best: Incumbent, fixed: FixedCuts, constraints: "_CutLimits", tol: float) -> None:
    """Meet the totals. The cuts move too, since a class that shrinks much has no free values."""
    problem, cost = best.problem, best.cost
    for _ in range(min(_TOTAL_PASSES, best.steps_left.item())):
        point = _Point(best, fixed, ridge=_LAST_RIDGE)
        if not (is_met := point.share_error <= tol):
            if (step := point.step(constraints, _LAST_DAMPING, descending=False)) is None:
                return
            fixed = point.along(step, 1.0)
        if is_met or _ERROR_GROWTH * point.share_error**2 <= tol:
            solved = problem.rows.view(solve_rows, problem.engine.bands, fixed, problem.distance)
            best.offer_table(solved.view(itemgetter(0)), fixed.formula(problem))
        if is_met or best.cost < cost:
            return


class _Step(NamedTuple):
    cuts: Cuts
    """Where the whole step ends."""
    pull: Matrix
    """What it adds to the `_Point`'s `missing`."""
    gain: float
    excess: tuple[Integers, Vector]
    """The ids of the rows that limit it, and what that adds to their multipliers."""


class _Point:
    """The cost near some cuts, from one pass. The class multipliers are eliminated from it."""

    def __init__(
        self,
        best: Incumbent,
        fixed: FixedCuts,
        sample: Chunked[_Banded] | None = None,
        ridge: float = _RIDGE,
    ) -> None:
        best.passes += 1
        problem, ((self._cuts,), (self._c,)) = best.problem, fixed
        by_factors, size = problem.distance.by_factors, self._cuts.size
        rows = sample or problem.rows.view(_banded, problem.engine.bands, 1)
        found = problem.engine.keep(rows.view(_expand, fixed, by_factors), self)
        self.u = found.view(itemgetter(1))
        self._expansion: Expansion = found.sum(itemgetter(0)).get()
        weight = float(self._expansion.totals.sum() if sample else problem.total_weight[0])
        totals = weight * problem.shares[0]
        missing = totals - self._expansion.totals
        self.share_error = float(np.abs(missing).max()) / weight
        scale = np.maximum(totals, 1e-12 * weight if by_factors else weight)
        # Adding to every multiplier changes nothing, so the outer product rules that out.
        firmness = np.diag(ridge * scale) + np.outer(scale, scale) / scale.sum()
        self._root = inverse_root(firmness - self._expansion.hessian[size:, size:])
        self._missing = _times(self._root, missing[:, None])
        self.correction = float((self._missing**2).sum()) / 2
        """What meeting the totals would add, by estimate. `cost` includes it."""
        self.cost = self._expansion.cost + dot(self._c, missing) + self.correction
        scales = np.maximum(fixed.cuts.ravel(), FLOOR) if by_factors else np.ones(size)
        self._inertia = weight / self._cuts.shape[1] / scales

    def step(
        self, constraints: "_CutLimits", damping: float, descending: bool = True
    ) -> _Step | None:
        """Newton's step. One that is not `descending` aims only to meet the totals."""
        moving, cuts, whole = constraints.moving, self._cuts, self._expansion.hessian
        coupling = _times(self._root, whole[cuts.size :, moving])
        hessian = whole[np.ix_(moving, moving)] + product(coupling, coupling)
        hessian += np.diag(damping * self._inertia[moving])
        gradient = product(coupling, self._missing)
        gradient += descending * self._expansion.gradient[moving, None]
        root = inverse_root(hessian)
        found = constraints.nearest(cuts, root, -product(root, _times(root, gradient))[:, 0])
        if found is None:
            return None
        move = (found[0].ravel()[moving] - cuts.ravel()[moving])[:, None]
        gain = -float((move * (gradient + product(hessian, move) / 2)).sum())
        return _Step(found[0], _times(coupling, move), gain, found[1])

    def along(self, step: _Step, part: float) -> FixedCuts:
        cuts = step.cuts if part == 1 else (1 - part) * self._cuts + part * step.cuts
        shift = product(self._root, part * (self._missing + step.pull))[:, 0]
        return FixedCuts(cuts[None], (self._c + shift)[None])


class _CutLimits:
    """Constraints Σ by·cuts[at] ≤ most: the cuts' own order, and then the rows found so far."""

    def __init__(self, problem: Problem, cuts: Cuts, tol: float) -> None:
        self._bands, self._tol = problem.engine.bands, tol
        self._sums = problem.engine.keep(problem.rows.view(attrgetter("sums")), self)
        self._moves = (
            np.isfinite(cuts) & (np.arange(cuts.shape[1]) > 0) & (cuts[:, -1:] > 0)
        ).ravel()
        self.moving = np.flatnonzero(self._moves)
        """The cuts between bands, flattened. The others are 0 or infinite."""
        count = len(self.moving)
        self._at, self._by = np.zeros((count, len(cuts)), np.int64), np.zeros((count, len(cuts)))
        self._at[:, :2], self._by[:, :2] = self.moving[:, None] + [-1, 0], [1, -1]
        self._most, self._ids = np.zeros(count), np.empty(0, np.int64)

    def nearest(
        self, cuts: Cuts, root: Matrix, move: Vector
    ) -> tuple[Cuts, tuple[Integers, Vector]] | None:
        """The allowed cuts nearest to this move from `cuts`, and a `_Step`'s `excess`."""
        sums, count = self._sums, len(self.moving)
        places = (self._moves.cumsum() - 1).clip(0)
        for _ in range(_ROUNDS if count else 0):
            at, by = self._at, self._by
            room = self._most - (by * cuts.ravel()[at]).sum(axis=1)
            allowed, multipliers, found = least_within(
                root, move, places[at], by * self._moves[at], room, self._tol / 100
            )
            if not found:
                break
            moved = cuts.copy()
            moved.ravel()[self.moving] += allowed
            moved = np.maximum.accumulate(moved, axis=1)  # against rounding
            blocking = sums.sum(_blocking, self._bands, sums.numbers(), moved, self._tol).get()
            if not blocking.lacking.any():
                return moved, (self._ids, -(multipliers * by[:, 0])[count:])
            self._add(blocking)
        return None

    def _add(self, blocking: Blocking) -> None:
        slots = np.flatnonzero(blocking.lacking)
        slots = slots[np.unique(blocking.rows[slots], return_index=True)[1]]
        sign = np.where(slots < len(self._moves), 1.0, -1.0)
        self._at = np.vstack([self._at, blocking.at[slots]])
        self._by = np.vstack([self._by, np.outer(sign, np.ones(self._by.shape[1]))])
        self._most = np.append(self._most, sign * blocking.sums[slots])
        self._ids = np.append(self._ids, blocking.rows[slots])


def _times(left: Matrix, right: Matrix) -> Matrix:
    return product(np.ascontiguousarray(left.T), np.ascontiguousarray(right))


def _banded(rows: Rows, bands: Bands, stride: int) -> _Banded:
    p, w, sums = (np.ascontiguousarray(own[..., ::stride]) for own in rows[:3])
    return p, w, sums, np.ascontiguousarray(bands[:, ::stride])


def _expand(rows: _Banded, fixed: FixedCuts, by_factors: bool) -> tuple[Expansion, Vector]:
    return expand(*rows, fixed.cuts[0], fixed.c[0], by_factors)


def _blocking(sums: Vector, bands: Bands, chunk: int, cuts: Cuts, tol: float) -> Blocking:
    return blocking_rows(bands, cuts, sums, int(row_ids(chunk, np.array(0))), tol)


def _with_excess(u: Vector, chunk: int, ids: Integers, excess: Vector) -> Vector:
    rows = ids - row_ids(chunk, np.array(0))
    own = (rows >= 0) & (rows < len(u))
    return u + np.bincount(rows[own], excess[own], len(u))

"""The last phase: from a nearly feasible table to a feasible one that costs little more."""

from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.bands import Bands
from distcal.kernels.newton import MOST_PASSES
from distcal.kernels.strata import by_row, numbers_of, where
from distcal.kernels.sums import Moments, dots
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import Distance
from distcal.problem.maps import AffineMap
from distcal.problem.problem import Problem
from distcal.progress import Observer
from distcal.solvers.admm import penalties, run_sweeps, start_at
from distcal.solvers.fixed_cuts import FixedCuts, cuts_of
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.journal import as_parts, from_parts
from distcal.solvers.schedule import FEASIBILITY_PENALTY, Pace, first_step_inside, stalled

_STILL_ZERO, _TRIES_KEEPING_ZEROS = 1e-9, 2  # Under KL, the step lifts zeros only as a last resort.
# Once nothing is pooled, relaxed sweeps leave 0.8 of the error each, and plain ones leave none.
_PLAIN_SWEEPS = 3
_MOST_REFLECTED_SWEEPS = 12
_FEW_ROWS = 500  # Larger strata need a round of sweeps before reflections can succeed.


class _Tries(NamedTuple):
    """Each stratum's."""

    step: Vector
    """How far toward the interior table the latest went."""
    count: Integers  # type: ignore[assignment]
    errors: Matrix
    """After each round of sweeps. They are infinite before the latest try."""
    failures: Integers
    c: Matrix | None


def make_feasible(
    best: Incumbent,
    observe: Observer,
    z: Chunked[Matrix],
    x: Chunked[Matrix] | None,
    budget: Vector,
    failures: Integers | None = None,
    c: Matrix | None = None,
    u: Chunked[Vector] | None = None,
) -> None:
    """Offer `best` a feasible table near z, which meets the sums and totals but not the order.

    Sweeps converge slowly on the boundary of the constraints. So z first steps toward an interior
    table, as far as `budget` in cost allows, and twice as far each time that progress stalls.

    Under a penalty, `x` must be a column step's result near z. Its falls are kept as limits, since
    the least disturbance of its level stretches would be charged for. Given `c`, the classes'
    multipliers, an order of cuts alone ends on the best table under the cuts that sweeps reach.
    The rows' multipliers `u` set the first penalties.
    """
    problem, pace, none = best.problem, best.pace, np.zeros(best.problem.strata, np.int64)
    falls, origin, distance = x if problem.order.is_soft else None, z, problem.distance
    interior = problem.rows.view(_interior, z, problem.affine, pace, distance, none)
    slope, rise = problem.rows.sum(_cost_of_way, z, interior, distance).get()
    step = first_step_inside(slope, rise, budget)
    tries = _Tries(step, none, np.empty((len(step), 0)), none if failures is None else failures, c)
    state = problem.rows.map(_stepped, z, interior, step, distance)
    going, u = best.steps_left > 0, u or state.view(attrgetter("u"))
    with ExitStack() as stack:
        while going.any():
            ready = going & ((problem.row_count < _FEW_ROWS) | (tries.errors.size > 0))
            if pace.reflects and ready.any():
                with best.within(ready, state, u) as unfinished:
                    going[ready] = ~_offer_reflected(*unfinished)
                if not (going := going & (best.steps_left > 0)).any():
                    return
            best, state, u, origin, tries = best.narrowed(stack, going, state, u, origin, tries)
            problem, sweeps = best.problem, min(pace.sweeps, int(best.steps_left.min()))
            m = penalties(problem, u, np.full(problem.strata, FEASIBILITY_PENALTY))
            state, x = run_sweeps(
                problem, state.view(attrgetter("z")), state, m, sweeps, falls, _PLAIN_SWEEPS
            )
            best.feasibility_sweeps += sweeps
            error = problem.error(problem.residuals(x))
            observe(best.progress("making feasible", error))
            if (met := error <= best.goal.working_tol).any():
                with best.within(met, x, tries.c) as solved:
                    offer_under_own_cuts(*solved)
            tries = tries._replace(errors=np.column_stack([tries.errors, error]))
            stuck = ~met & stalled(tries.errors, tries.failures, pace)
            going = ~met & ~(stuck & (tries.step == 1)) & (best.steps_left > 0)
            if not going.any():
                return
            parts = as_parts(Iterate, state) | ({} if falls is None else {"x": falls})
            parts = best.journal.anchor(parts)
            state, falls = from_parts(Iterate, parts), parts.get("x")
            if stuck.any():
                step = np.where(stuck, np.minimum(2 * tries.step, 1.0), tries.step)
                tries = tries._replace(step=step, count=tries.count + stuck)
                tries.errors[stuck] = np.inf
                way = problem.affine, pace, distance, tries.count
                interior = problem.rows.view(_interior, origin, *way)
                state = problem.rows.map(_stepped_again, state, interior, step, distance, stuck)
            u = state.view(attrgetter("u"))


def _offer_reflected(best: Incumbent, state: Chunked[Iterate], u: Chunked[Vector]) -> Flags:
    """Offer z with its order mended pair by pair, and say where that gave a feasible table."""
    problem, z = best.problem, state.view(attrgetter("z"))
    mass = penalties(problem, u, np.ones(problem.strata))
    most = np.minimum(best.steps_left, _MOST_REFLECTED_SWEEPS)
    table, ordered, sweeps = problem.engine.reflected(z, mass.view(np.add, 1.0), most)
    best.feasibility_sweeps += sweeps
    if not ordered.any():
        return ordered
    return best.offer_table(problem.rows.map(_at_totals, table, problem.shares), among=ordered)


def _at_totals(rows: Rows, table: Matrix, shares: Matrix) -> Matrix:
    """Reflections leave the totals a little off. The table's own affine table meets them."""
    moments = Moments.of(table, rows.w, rows.ends)
    return AffineMap.steepest(moments, shares).apply(table, numbers_of(rows.ends))


def has_cuts(problem: Problem) -> bool:
    """Whether the order asks only that each value lie between two cuts."""
    return problem.engine.banding is not None and problem.order.ties == "free"


def offer_within_cuts(best: Incumbent, x: Chunked[Matrix], c: Matrix) -> Flags:
    """Offer the best table under cuts near those of x, which is ordered, where there is one."""
    problem, bands = best.problem, best.problem.engine.bands
    near, has_zeros = FixedCuts(cuts_of(problem, x), c), problem.moments.minimum.min(axis=1) == 0
    cuts, wide = near.cuts, np.zeros(problem.strata, np.bool_)
    if problem.distance.by_factors and has_zeros.any():
        # Zeros that have not risen go in a band of their own, from 0 to 0, so no row counts on one.
        padded = near._replace(cuts=np.pad(near.cuts, [(0, 0), (0, 0), (1, 0)]))
        cuts, wide = padded.widened(problem, problem.rows.map(_zeros_apart, bands, x))
        cuts, wide = cuts[..., 1:], wide & has_zeros
    if not wide.all():
        plain, also = near.widened(problem, bands)
        cuts, wide = where(wide, cuts, plain), wide | also
    return FixedCuts(cuts.copy(), c).offer(best, best.goal.working_tol / 2, among=wide)


def offer_under_own_cuts(best: Incumbent, x: Chunked[Matrix], c: Matrix | None) -> None:
    """Offer the best table under the cuts of x, which is feasible, or failing that x itself."""
    met = np.zeros(best.problem.strata, np.bool_)
    if c is not None and has_cuts(best.problem):
        met = FixedCuts(cuts_of(best.problem, x), c).offer(best, best.goal.working_tol, MOST_PASSES)
    if not met.all():
        best.offer_table(x, among=~met)


def _interior(
    rows: Rows, z: Matrix, affine: AffineMap, pace: Pace, distance: Distance, tries: Integers
) -> Matrix:
    """The affine table, lifted off zero in a way that keeps its sums and totals."""
    lift = 0.001 if pace.near_affine else 0.1  # There, a flatter slope is what costs.
    table = (1 - lift) * affine.apply(rows.p, numbers_of(rows.ends))
    table += lift * by_row(affine.shares, rows.ends) * rows.sums
    if not distance.by_factors:
        return table
    kept = (rows.p == 0) & (z < _STILL_ZERO) & by_row(tries < _TRIES_KEEPING_ZEROS, rows.ends)
    return np.where(kept, z, table)


def _zeros_apart(rows: Rows, bands: Bands, x: Matrix) -> Bands:
    return np.where((rows.p == 0) & (x < _STILL_ZERO) & (bands == 0), 0, bands + 1).astype(
        np.uint16
    )


def _cost_of_way(rows: Rows, z: Matrix, interior: Matrix, distance: Distance) -> Matrix:
    """The cost's slope at z toward the interior table, and its rise over the whole way."""
    slopes = ((distance.link(z) - distance.link(rows.p)) * (interior - z)).sum(axis=0)
    rise = distance.cost(rows, interior) - distance.cost(rows, z)
    return np.array([dots(slopes, rows.w, rows.ends), rise])


def _stepped(rows: Rows, z: Matrix, interior: Matrix, step: Vector, distance: Distance) -> Iterate:
    part = by_row(step, rows.ends)
    return start_at(distance.link((1 - part) * z + part * interior), np.zeros((len(step), len(z))))


def _stepped_again(
    rows: Rows, state: Iterate, interior: Matrix, step: Vector, distance: Distance, chosen: Flags
) -> Iterate:
    new, at = (
        _stepped(rows, distance.as_values(state.z), interior, step, distance),
        by_row(chosen, rows.ends),
    )
    z, u = np.where(at, new.z, state.z), np.where(at, new.u, state.u)
    return start_at(z, where(chosen, new.c, state.c), u)

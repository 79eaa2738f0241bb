"""The last phase: from a nearly feasible table to a feasible one that costs little more."""

from itertools import count
from operator import attrgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, shared
from distcal.kernels.bands import Bands
from distcal.kernels.newton import MOST_PASSES
from distcal.kernels.sums import dot
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import Distance
from distcal.problem.maps import AffineMap
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress
from distcal.solvers.admm import penalties, run_sweeps, start_at
from distcal.solvers.fixed_cuts import FixedCuts, cuts_of
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.journal import as_parts, from_parts
from distcal.solvers.schedule import (
    FEASIBILITY_PENALTY,
    Pace,
    first_step_inside,
    stalled,
)

STILL_ZERO, _TRIES_KEEPING_ZEROS = 1e-9, 2  # Under KL, the step lifts zeros only as a last resort.


def make_feasible(
    best: Incumbent,
    z: Chunked[Matrix],
    x: Chunked[Matrix] | None,
    budget: float,
    source: str,
    observe: Observer,
    failures: int = 0,
    c: Vector | None = None,
) -> None:
    """Offer `best` a feasible table near z, which meets the sums and totals but not the order.

    Sweeps converge slowly on the boundary of the constraints. So z first steps toward an interior
    table, as far as `budget` in cost allows, and twice as far each time that progress stalls.

    Under a penalty, `x` must be a column step's result near z. Its falls are kept as limits, since
    the least disturbance of its level stretches would be charged for. Given `c`, the classes'
    multipliers, an order of cuts alone ends on the best table under the cuts that sweeps reach.
    """
    problem = best.problem
    falls = x if problem.order.is_soft else None
    distance, interior = problem.distance, problem.rows.view(_interior, problem.affine, best.pace)
    open_interior = interior
    if distance.by_factors:
        interior = problem.rows.view(_keeping_zeros, interior, z)
    slope, rise = problem.rows.sum(_cost_of_stepping, z, interior, distance).get()
    step = first_step_inside(slope, rise, budget)
    for attempt in count():
        interior = interior if attempt < _TRIES_KEEPING_ZEROS else open_interior
        state = z.view(_between, interior, step).view(distance.link).map(start_at)
        errors: list[float] = []
        while not stalled(errors, failures, best.pace):
            if not (sweeps := min(best.pace.sweeps, best.steps_left)):
                return
            m = penalties(problem, state.view(attrgetter("u")), FEASIBILITY_PENALTY)
            state, x = run_sweeps(problem, state.view(attrgetter("z")), state, m, sweeps, falls)
            best.feasibility_sweeps += sweeps
            errors.append(problem.error(problem.residuals(x)))
            observe(Progress("making feasible", best.sweeps, best.gap, errors[-1]))
            if errors[-1] <= best.goal.working_tol:
                best.offer_table(under_own_cuts(best, x, c), source)
                return
            parts = best.journal.anchor(
                as_parts(Iterate, state) | ({} if falls is None else {"x": falls})
            )
            state, falls = from_parts(Iterate, parts), parts.get("x")
        if step == 1.0:
            return
        z, step = state.view(attrgetter("z")).view(distance.as_values), min(1.0, 2 * step)


def has_cuts(problem: Problem) -> bool:
    """Whether the order asks only that each value lie between two cuts."""
    return problem.engine.banding is not None and problem.order.ties == "free"


def offer_within_cuts(best: Incumbent, x: Chunked[Matrix], c: Vector) -> bool:
    """Offer `best` the best table under cuts near those of x, an ordered table, if there is one."""
    problem, engine = best.problem, best.problem.engine
    assert engine.banding is not None
    near, cuts = FixedCuts(cuts_of(x, engine.bands, engine.banding.count), c), None
    if problem.distance.by_factors and problem.moments.minimum.min() == 0:
        # Zeros that have not risen go in a band of their own, from 0 to 0, so no row counts on one.
        padded = near._replace(cuts=np.pad(near.cuts, [(0, 0), (1, 0)]))
        if cuts := padded.widened(problem, problem.rows.map(_zeros_apart, engine.bands, x)):
            cuts = cuts._replace(cuts=cuts.cuts[:, 1:].copy())
    cuts = cuts or near.widened(problem, engine.bands)
    if cuts is None or (cuts := cuts.meeting_totals(best, best.goal.working_tol / 2)) is None:
        return False
    best.offer_table(cuts.solve_rows(problem, engine.bands)[0], "admm")
    return True


def under_own_cuts(best: Incumbent, x: Chunked[Matrix], c: Vector | None) -> Chunked[Matrix]:
    """The best table under the cuts of x, which is feasible. It is x if the search for it fails."""
    problem, engine = best.problem, best.problem.engine
    if c is None or not has_cuts(problem):
        return x
    assert engine.banding is not None
    near = FixedCuts(cuts_of(x, engine.bands, engine.banding.count), c)
    met = near.meeting_totals(best, best.goal.working_tol, MOST_PASSES)
    return met.solve_rows(problem, engine.bands)[0] if met else x


def _interior(rows: Rows, affine: AffineMap, pace: Pace) -> Matrix:
    return lifted(affine.apply(rows.p), affine.shares, rows.sums, pace)


@shared
def lifted(affine: Matrix, shares: Vector, sums: Vector, pace: Pace) -> Matrix:
    """The affine table, lifted off zero in a way that keeps its sums and totals."""
    lift = 0.001 if pace.near_affine else 0.1  # There, a flatter slope is what costs.
    return (1 - lift) * affine + lift * shares.reshape(-1, 1) * sums


def _zeros_apart(rows: Rows, bands: Bands, x: Matrix) -> Bands:
    return np.where((rows.p == 0) & (x < STILL_ZERO) & (bands == 0), 0, bands + 1).astype(np.uint16)


def _keeping_zeros(rows: Rows, interior: Matrix, z: Matrix) -> Matrix:
    return np.where((rows.p == 0) & (z < STILL_ZERO), z, interior)


def _cost_of_stepping(rows: Rows, z: Matrix, interior: Matrix, distance: Distance) -> Vector:
    """The cost's slope at z toward the interior table, and its rise over the whole way."""
    slope = dot(((distance.link(z) - distance.link(rows.p)) * (interior - z)).sum(axis=0), rows.w)
    return np.array(
        [slope, distance.cost(rows.p, interior, rows.w) - distance.cost(rows.p, z, rows.w)]
    )


def _between(start: Matrix, end: Matrix, step: float) -> Matrix:
    return (1 - step) * start + step * end

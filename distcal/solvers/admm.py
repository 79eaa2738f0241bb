"""ADMM with adaptive penalties: when to change them, and when to try for a feasible table."""

from operator import attrgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, dot
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import lower_bound, priced_shortfall, zero_per_row
from distcal.solvers.feasibility import make_feasible
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.problem import Rows, row_shortfall
from distcal.solvers.splitting import Iterate, penalties, run_epoch, start_at

_FIRST_RHO = 3.0
_RHO_STEP = 1.5
_RHO_RANGE = (1e-3, 1e9)  # Above it, cancellation in the multipliers spoils the bound.


def solve(best: Incumbent, observe: Observer) -> None:
    """Improve `best` until it is certified or out of sweeps. Its table is feasible throughout."""
    problem, goal = best.problem, best.goal
    p = problem.rows.view(attrgetter("p"))
    state = best.table.view(start_at)
    u = problem.rows.view(zero_per_row)
    rho, aim = _FIRST_RHO, goal.gap / 2
    while not best.certified and best.sweeps_left:
        # Epochs lengthen because penalties that change at a fixed pace stall on real tables.
        count = min(max(20, int(0.15 * best.sweeps)), best.sweeps_left)
        state, x = run_epoch(problem, p, state, penalties(problem, u, rho), count)
        best.sweeps += count
        u = u.map(_smoothed, state, count)
        bound = lower_bound(problem, u)
        best.offer_bound(bound)
        residuals = problem.residuals(x)
        observe(Progress("solving with admm", best.sweeps, best.gap, residuals.row_error))
        if best.certified:
            return

        # Both in units of cost: what x gains by missing its sums, and how far u is from proving it.
        correction, infeasibility = problem.rows.sum(_priced_errors, x, u, state).get()
        suboptimality = max(residuals.cost + correction - bound.value, 0.0)
        likely_cost = residuals.cost + max(correction, 0.0)
        close = best.gap_at(likely_cost) <= aim and infeasibility <= 3 * aim * residuals.cost
        if close or not best.sweeps_left:
            # At the limit the gap may be far from its goal, and a budget tied to that would crawl.
            reached = max(goal.gap, best.gap_at(likely_cost + infeasibility))
            budget = (goal.gap if close else reached) * residuals.cost / 8
            make_feasible(best, state.view(attrgetter("z")), budget, "admm", observe)
            aim /= 3
        elif infeasibility > suboptimality:
            rho = min(rho * _RHO_STEP, _RHO_RANGE[1])
        elif infeasibility < suboptimality / 10:
            rho = max(rho / _RHO_STEP, _RHO_RANGE[0])


def _smoothed(u: Vector, state: Iterate, sweeps: int) -> Vector:
    """Multipliers oscillate, and their running mean gives a much better bound than the last."""
    return 0.4 * u + 0.6 * state.u_sum / sweeps


def _priced_errors(rows: Rows, x: Matrix, u: Vector, state: Iterate) -> Vector:
    return np.array([dot(u, row_shortfall(rows, x)), priced_shortfall(rows, x, state.u)])

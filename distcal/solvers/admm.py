"""ADMM with adaptive penalties: when to change them, and when to try for a feasible table."""

from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import dot
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import Bound, lower_bound, zero_per_row
from distcal.solvers.engine import Chunked
from distcal.solvers.feasibility import make_feasible
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.problem import Rows, row_shortfall
from distcal.solvers.splitting import Iterate, as_parts, from_parts, penalties, run_sweeps, start_at

_RHO_STEP = 1.5
_RHO_RANGE = (1e-3, 1e9)  # Above it, cancellation in the multipliers spoils the bound.
_MOST_UNSAVED_SWEEPS = 40


@dataclass
class _Schedule:
    aim: float  # the gap, by estimate, at which to try for a feasible table
    rho: float = 3.0
    epoch_start: int = 0
    failures: int = 0  # tries that gave no certified table


class Standing(NamedTuple):
    """Where an epoch ended. All but the row error are in units of cost."""

    cost: float
    row_error: float
    bound: Bound
    correction: float  # what x would pay, to first order, to meet its row sums
    infeasibility: float  # the same with no cancellation between rows

    @property
    def likely_cost(self) -> float:
        return self.cost + max(self.correction, 0.0)


class Admm:
    def __init__(self, best: Incumbent, observe: Observer) -> None:
        self.best = best
        self._observe = observe
        if (saved := best.take_resumed()) is None:
            self.schedule = _Schedule(aim=best.goal.gap / 2)
            self.state = best.table.view(start_at)
            self.u = best.problem.rows.view(zero_per_row)
            """The rows' multipliers, smoothed. They set the penalties and give the bound."""
            if best.head_start is not None:
                (z, self.u, c, self.schedule.rho), best.head_start = best.head_start, None
                self.state = z.map(_iterate, self.u, c)
        else:
            self.schedule = _Schedule(**saved.facts)
            self.state, self.u = from_parts(saved.parts), saved.parts["u_smooth"]

    @property
    def c(self) -> Chunked[Vector]:
        """The classes' multipliers, which every chunk holds."""
        return self.state.view(attrgetter("c"))

    def solve(self) -> None:
        """Improve `best` until it is certified or out of sweeps. Its table is always feasible."""
        best = self.best
        while not best.certified and best.sweeps_left:
            standing = self.run_epoch()
            if best.certified:
                return
            close = self.is_within(self.schedule.aim, standing)
            if close or not best.sweeps_left:
                # At the limit the gap may be far from its goal, and a budget tied to that crawls.
                reached = 0 if close else best.gap_at(standing.likely_cost + standing.infeasibility)
                budget = max(best.goal.gap, reached) * standing.cost / 8
                x = None if best.problem.engine.order.penalty is None else self.next_x()
                z = self.state.view(attrgetter("z"))
                make_feasible(best, z, x, budget, "admm", self._observe, self.schedule.failures)
                self.schedule.failures += 1
                self.schedule.aim /= 3
            else:
                self.rebalance(standing)
            self.save()

    def run_epoch(self) -> Standing:
        """Sweep under fixed penalties, then offer the bound."""
        best, problem, start = self.best, self.best.problem, self.schedule.epoch_start
        # Epochs lengthen because penalties that change at a fixed pace stall on real tables.
        end = min(start + max(20, int(0.15 * start)), best.goal.max_iter)
        p = problem.rows.view(attrgetter("p"))
        while True:
            count = min(end - best.sweeps, _MOST_UNSAVED_SWEEPS)
            m = penalties(problem, self.u, self.schedule.rho)
            self.state, x = run_sweeps(problem, p, self.state, m, count)
            best.sweeps += count
            if best.sweeps == end:
                break
            del x
            self.save()

        self.u = self.u.map(_smoothed, self.state, end - start)
        self.state, self.schedule.epoch_start = self.state.view(_with_fresh_sum), end
        residuals = problem.residuals(x)
        correction, infeasibility = problem.rows.sum(_priced_errors, x, self.u, self.state).get()
        del x, m  # The bound needs their room.
        best.offer_bound(bound := lower_bound(problem, self.u))
        self._observe(Progress("solving with admm", best.sweeps, best.gap, residuals.row_error))
        return Standing(residuals.cost, residuals.row_error, bound, correction, infeasibility)

    def next_x(self) -> Chunked[Matrix]:
        problem = self.best.problem
        m = penalties(problem, self.u, self.schedule.rho)
        return run_sweeps(problem, problem.rows.view(attrgetter("p")), self.state, m, 1)[1]

    def rebalance(self, standing: Standing) -> None:
        """Raise the penalties while x is infeasible, and lower them while u fails to prove it."""
        suboptimality = max(standing.cost + standing.correction - standing.bound.value, 0.0)
        if standing.infeasibility > suboptimality:
            self.schedule.rho = min(self.schedule.rho * _RHO_STEP, _RHO_RANGE[1])
        elif standing.infeasibility < suboptimality / 10:
            self.schedule.rho = max(self.schedule.rho / _RHO_STEP, _RHO_RANGE[0])

    def is_within(self, gap: float, standing: Standing) -> bool:
        """Whether a feasible table near x would probably have this gap."""
        nearly_feasible = standing.infeasibility <= 3 * gap * standing.cost
        return nearly_feasible and self.best.gap_at(standing.likely_cost) <= gap

    def save(self) -> None:
        parts = self.best.save(asdict(self.schedule), as_parts(self.state) | {"u_smooth": self.u})
        self.state, self.u = from_parts(parts), parts["u_smooth"]


def _iterate(z: Matrix, u: Vector, c: Vector) -> Iterate:
    return start_at(z)._replace(u=u, c=c)


def _smoothed(u: Vector, state: Iterate, sweeps: int) -> Vector:
    """Multipliers oscillate, and their running mean gives a much better bound than the last."""
    return 0.4 * u + 0.6 * state.u_sum / sweeps


def _with_fresh_sum(state: Iterate) -> Iterate:
    return state._replace(u_sum=np.zeros_like(state.u))


def _priced_errors(rows: Rows, x: Matrix, u: Vector, state: Iterate) -> Vector:
    shortfall = row_shortfall(rows, x)
    return np.array([dot(u, shortfall), dot(np.abs(state.u), np.abs(shortfall))])

"""Solving with ADMM: when to change its penalties, and when to try for a feasible table."""

import math
from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import cast

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.problem.chunks import Chunked, Iterate
from distcal.progress import Observer, Progress
from distcal.solvers.admm import penalties, run_sweeps, start_at
from distcal.solvers.certificate import zero_per_row
from distcal.solvers.feasibility import has_cuts, make_feasible, offer_within_cuts
from distcal.solvers.incumbent import Incumbent, WarmStart
from distcal.solvers.journal import as_parts, from_parts
from distcal.solvers.schedule import (
    FIRST_RHO,
    EpochEnd,
    budget_inside,
    damping,
    epoch_end,
    first_aim,
    first_rho,
    is_within,
    likely_cost,
    rebalanced,
    residual_costs,
    slope_forces,
    smoothed,
)

_MOST_UNSAVED_SWEEPS = 40


@dataclass
class _Schedule:
    aim: float  # the gap, by estimate, at which to try for a feasible table
    rho: float = FIRST_RHO
    epoch_start: int = 0
    failures: int = 0  # tries that gave no certified table
    infeasibility: float = math.inf  # when the penalties last changed
    next_cuts: int = 0  # the sweeps after which to try fixed cuts again


class AdmmSolver:
    def __init__(self, best: Incumbent, observe: Observer) -> None:
        self.best = best
        self._observe = observe
        if (saved := best.take_resumed()) is None:
            rho = first_rho(best.problem.row_count, best.problem.affine.slope, best.pace)
            self.schedule = _Schedule(first_aim(best.goal.gap, best.pace), rho, best.sweeps)
            self.state = best.table.view(best.problem.distance.link).view(start_at)
            self.u = best.problem.rows.view(zero_per_row)
            """The rows' multipliers, smoothed. They set the penalties and give the bound."""
            if best.warm_start is None and best.problem.distance.by_factors:
                best.warm_start = WarmStart(best.raking.table, best.raking.u, best.raking.c, 1.0)
            if best.warm_start is not None:
                (z, self.u, c, self.schedule.rho), best.warm_start = best.warm_start, None
                self.state = z.view(best.problem.distance.link).map(_iterate, self.u, c)
        else:
            self.schedule = _Schedule(**saved.facts)
            self.state, self.u = from_parts(Iterate, saved.parts), saved.parts["u_smooth"]

    @property
    def c(self) -> Vector:
        """The classes' multipliers, which every chunk holds."""
        return cast(Vector, self.state.subset([0]).sum(attrgetter("c")).get())

    def solve(self) -> None:
        """Improve `best` until it is certified or out of sweeps. Its table is always feasible."""
        best = self.best
        while not best.certified and best.sweeps_left:
            epoch = self.run_epoch()
            if best.certified:
                return
            # Where fixed cuts give tables, the dearer sweeps to feasibility wait longer.
            aim = self.schedule.aim / (9 if self._try_cuts(epoch) else 1)
            close = not best.certified and self.is_within(aim, epoch)
            if close or not (best.sweeps_left or best.certified):
                # At the limit the gap may be far from its goal, and a budget tied to that crawls.
                reached = 0 if close else best.gap_at(likely_cost(epoch) + epoch.infeasibility)
                gap = max(best.goal.gap, reached)
                budget = budget_inside(gap, epoch, best.bound.value, best.pace)
                x = self.next_x() if best.problem.order.is_soft and best.steps_left else None
                z = self.state.view(attrgetter("z")).view(best.problem.distance.as_values)
                failures = self.schedule.failures
                make_feasible(best, z, x, budget, "admm", self._observe, failures, self.c)
                self.schedule.failures += 1
                self.schedule.aim /= 3
            else:
                self.rebalance(epoch)
            self.save()

    def _try_cuts(self, epoch: EpochEnd) -> bool:
        """Whether the cuts of the iterate gave a table. After a failure, the next try waits."""
        best = self.best
        close = best.gap_at(likely_cost(epoch)) <= best.goal.gap
        due = (close and best.sweeps >= self.schedule.next_cuts) or not best.sweeps_left
        if not (due and has_cuts(best.problem) and best.steps_left):
            return False
        self._observe(Progress("making feasible", best.sweeps, best.gap, epoch.row_error))
        if not (found := offer_within_cuts(best, self.next_x(), self.c)):
            self.schedule.next_cuts = int(1.4 * best.sweeps)
        return found

    def run_epoch(self) -> EpochEnd:
        """Sweep under fixed penalties, then offer the bound."""
        best, problem, start = self.best, self.best.problem, self.schedule.epoch_start
        end = epoch_end(start, best.sweeps + best.sweeps_left, best.pace)
        while True:
            count = min(end - best.sweeps, _MOST_UNSAVED_SWEEPS)
            m = penalties(problem, self.u, self.schedule.rho)
            self.state, x = run_sweeps(problem, problem.linked_p, self.state, m, count)
            best.sweeps += count
            if best.sweeps == end:
                break
            del x
            self.save()

        self.u = u = self.u.map(smoothed, self.state, end - start)
        factor = 1.0
        if best.pace.near_affine:  # Damped multipliers swing little, so the latest are the best.
            u, z = self.state.map(_mean_u, end - start), self.state.view(attrgetter("z"))
            factor = damping(
                problem.rows.sum(slope_forces, x, z, m, problem.affine.means).get(), end
            )
        self.state, self.schedule.epoch_start = self.state.view(_next_epoch, factor), end
        residuals = problem.residuals(x)
        correction, infeasibility = problem.rows.sum(residual_costs, x, u, self.state).get()
        del x, m  # The bound needs their memory.
        bound = best.offer_multipliers(u)
        self._observe(Progress("solving with admm", best.sweeps, best.gap, residuals.row_error))
        return EpochEnd(residuals.cost, residuals.row_error, bound.value, correction, infeasibility)

    def next_x(self) -> Chunked[Matrix]:
        problem, self.best.passes = self.best.problem, self.best.passes + 1
        m = penalties(problem, self.u, self.schedule.rho)
        return run_sweeps(problem, problem.linked_p, self.state, m, 1)[1]

    def rebalance(self, epoch: EpochEnd) -> None:
        schedule = self.schedule
        schedule.rho = rebalanced(
            schedule.rho, epoch, schedule.infeasibility, self.best.sweeps, self.best.pace
        )
        schedule.infeasibility = epoch.infeasibility

    def is_within(self, gap: float, epoch: EpochEnd) -> bool:
        return is_within(gap, epoch, self.best.bound.value, self.best.problem.total_weight)

    def save(self) -> None:
        parts = self.best.save(
            asdict(self.schedule), as_parts(Iterate, self.state) | {"u_smooth": self.u}
        )
        self.state, self.u = from_parts(Iterate, parts), parts["u_smooth"]


def _iterate(z: Matrix, u: Vector, c: Vector) -> Iterate:
    return start_at(z)._replace(u=u, c=c)


def _mean_u(state: Iterate, sweeps: int) -> Vector:
    return state.u_sum / sweeps


def _next_epoch(state: Iterate, factor: float) -> Iterate:
    return state._replace(u=factor * state.u, u_sum=np.zeros_like(state.u))

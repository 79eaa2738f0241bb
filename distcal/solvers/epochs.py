"""Solving with ADMM: when to change its penalties, and when to try for a feasible table.

The strata of a batch sweep together, each under its own schedule, and leave it as they finish.
"""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.problem.chunks import Chunked, Iterate
from distcal.progress import Observer
from distcal.solvers.admm import penalties, run_sweeps, start_at
from distcal.solvers.certificate import zero_per_row
from distcal.solvers.feasibility import has_cuts, make_feasible, offer_within_cuts
from distcal.solvers.incumbent import Incumbent, WarmStart
from distcal.solvers.journal import as_parts, from_parts
from distcal.solvers.schedule import (
    EpochEnd,
    budget_inside,
    epoch_length,
    first_rho,
    is_stretched,
    is_too_early,
    is_within,
    memory,
    most_rho,
    rebalanced,
    residual_costs,
    smoothed,
)

_MOST_UNSAVED_SWEEPS = 40


class _Schedule(NamedTuple):
    """Each stratum's. A checkpoint stores these fields by name."""

    aim: Vector  # the gap, by estimate, at which to try for a feasible table
    rho: Vector
    failures: Integers  # tries that gave no certified table
    infeasibility: Vector  # when the penalties last changed
    next_cuts: Integers  # the sweeps after which to try fixed cuts again

    @classmethod
    def of(cls, strata: int, **given: Any) -> "_Schedule":
        given = {"failures": 0, "infeasibility": np.inf, "next_cuts": 0} | given
        return cls(*(np.full(strata, given[name]) for name in cls._fields))


class AdmmSolver:
    def __init__(self, best: Incumbent, observe: Observer) -> None:
        self.best, self._observe, problem = best, observe, best.problem
        if (saved := best.take_resumed()) is not None:
            self.schedule = _Schedule.of(problem.strata, **saved.facts)
            self._epoch_start: int = saved.facts["epoch_start"]
            self._restore(saved.parts)
            return
        start, best.warm_start = best.warm_start, None
        if start is None and problem.distance.by_factors:
            start = WarmStart(best.raking.table, best.raking.u, best.raking.c, 1.0)
        elif start is None:
            rho = first_rho(problem.row_count, problem.affine.slopes, best.pace)
            start = WarmStart(best.table, problem.rows.view(zero_per_row), 0 * problem.shares, rho)
        self.schedule = _Schedule.of(problem.strata, aim=best.goal.gap / 2, rho=start.rho)
        self._epoch_start = self._sweeps
        self.state = start.z.view(problem.distance.link).view(start_at, start.c, start.u)
        self.u = start.u
        """The rows' multipliers, smoothed. They set the penalties and give the bound."""

    @property
    def c(self) -> Matrix:
        """The classes' multipliers, which every chunk holds."""
        return cast(Matrix, self.state.subset([0]).sum(attrgetter("c")).get())

    def solve(self) -> None:
        """Improve `best` until it is certified or out of sweeps. Its table is always feasible."""
        going = ~self.best.certified & (self.best.sweeps_left > 0)
        with ExitStack() as stack:
            while going.any():
                self.best, self.state, self.u, self.schedule = self.best.narrowed(
                    stack, going, self.state, self.u, self.schedule
                )
                best, epoch = self.best, self.run_epoch()
                if best.certified.all():
                    return
                # End the strata that cannot afford the next epoch. If none can, shorten it.
                wanted = min(epoch_length(self._sweeps, best.pace), best.sweeps_left.max())
                ending = best.sweeps_left < max(wanted, 1)
                tried = self._try_tables(epoch, ending)
                self.rebalance(epoch, ~tried)
                self.save()
                going = ~best.certified & ~ending & (best.sweeps_left > 0)

    def run_epoch(self, bounds: bool = True) -> EpochEnd:
        """Sweep under fixed penalties. Then, if it `bounds`, offer the bound."""
        best, problem, start = self.best, self.best.problem, self._epoch_start
        end = min(start + epoch_length(start, best.pace), self._sweeps + best.sweeps_left.min())
        while True:
            count = min(int(end) - self._sweeps, _MOST_UNSAVED_SWEEPS)
            m = penalties(problem, self.u, self.schedule.rho)
            self.state, x = run_sweeps(
                problem,
                problem.linked_p,
                self.state,
                m,
                count,
                stretches=is_stretched(problem.row_count, start, best.pace),
            )
            best.sweeps += count
            if self._sweeps == end:
                break
            del x
            self.save()

        self._epoch_start, count = self._sweeps, self._sweeps - start
        self.u = u = self.u.map(smoothed, self.state, count, memory(start, best.pace))
        self.state = self.state.view(_next_epoch)
        residuals = problem.residuals(x)
        correction, infeasibility = problem.rows.sum(residual_costs, x, u, self.state).get()
        del x, m  # The bound needs their memory.
        is_early = is_too_early(problem.row_count, self._sweeps, best.goal.gap, best.pace)
        bounds = bounds and not (is_early & (best.sweeps_left > 0)).all()
        bound = best.offer_multipliers(u) if bounds else best.bound
        self._observe(best.progress("solving with admm", residuals.row_error))
        return EpochEnd(residuals.cost, residuals.row_error, bound.value, correction, infeasibility)

    def next_x(self) -> Chunked[Matrix]:
        return _next_x(self.best, self.state, self.u, self.schedule.rho)

    def rebalance(self, epoch: EpochEnd, chosen: Flags | bool = True) -> None:
        rho, last = self.schedule.rho, self.schedule.infeasibility
        at = self._sweeps, self.best.pace
        most = most_rho(self.best.problem, epoch.likely_cost, *at)
        np.copyto(rho, np.minimum(rebalanced(rho, epoch, last, *at), most), where=chosen)
        np.copyto(last, epoch.infeasibility, where=chosen)

    def is_within(self, gap: Vector | float, epoch: EpochEnd) -> Flags:
        return is_within(gap, epoch, self.best.bound.value, self.best.problem.total_weight)

    def save(self) -> None:
        if self.best.problem.strata == 1:  # A batch is saved only when it is done.
            facts = {name: own.item() for name, own in self.schedule._asdict().items()}
            parts = as_parts(Iterate, self.state) | {"u_smooth": self.u}
            self._restore(self.best.save(facts | {"epoch_start": self._epoch_start}, parts))

    @property
    def _sweeps(self) -> int:
        return int(self.best.sweeps.max())

    def _restore(self, parts: dict[str, Chunked[Any]]) -> None:
        self.state = from_parts(Iterate, parts | {"c": parts["c"].view(np.atleast_2d)})
        self.u = parts["u_smooth"]

    def _try_tables(self, epoch: EpochEnd, ending: Flags) -> Flags:
        """Look for feasible tables where x is near its goal. Returns where sweeps were tried."""
        best, schedule = self.best, self.schedule
        # Where fixed cuts give tables, the dearer sweeps to feasibility wait longer.
        aim = schedule.aim / np.where(self._try_cuts(epoch, ending), 9, 1)
        close = self.is_within(aim, epoch)
        if not (tried := (close | ending) & ~best.certified).any():
            return tried
        # At the limit the gap may be far from its goal, and a budget tied to that crawls.
        reached = ~close * best.gap_at(epoch.likely_cost + epoch.infeasibility)
        budget = budget_inside(
            np.maximum(best.goal.gap, reached), epoch, best.bound.value, best.pace
        )
        x = self.next_x() if best.problem.order.is_soft and best.steps_left.all() else None
        z = self.state.view(attrgetter("z")).view(best.problem.distance.as_values)
        u = self.u if best.pace.near_affine else None
        with best.within(tried, z, x, budget, schedule.failures, self.c, u) as (own, *task):
            make_feasible(own, self._observe, *task)
        schedule.failures[tried] += 1
        schedule.aim[tried] /= 3
        return tried

    def _try_cuts(self, epoch: EpochEnd, ending: Flags) -> Flags:
        """Where the cuts of the iterate gave a table. After a failure, the next try waits."""
        best, schedule, found = self.best, self.schedule, np.zeros(len(ending), np.bool_)
        close = best.gap_at(epoch.likely_cost) <= best.goal.gap
        due = (close & (best.sweeps >= schedule.next_cuts)) | ending
        due &= ~best.certified & (best.steps_left > 0)
        if has_cuts(best.problem) and due.any():
            self._observe(best.progress("making feasible", epoch.row_error))
            with best.within(due, self.c, self.state, self.u, schedule.rho) as (own, c, *iterate):
                found[due] = offer_within_cuts(own, _next_x(own, *iterate), c)
            schedule.next_cuts[due & ~found] = int(1.4 * self._sweeps)
        return found


def _next_x(
    best: Incumbent, state: Chunked[Iterate], u: Chunked[Vector], rho: Vector
) -> Chunked[Matrix]:
    problem = best.problem
    best.passes += 1
    return run_sweeps(problem, problem.linked_p, state, penalties(problem, u, rho), 1)[1]


def _next_epoch(state: Iterate) -> Iterate:
    return state._replace(u_sum=np.zeros_like(state.u))

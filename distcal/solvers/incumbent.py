"""The best table and the best bound so far, from which alone stopping is decided."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.problem.chunks import Chunked
from distcal.problem.maps import RisingMap
from distcal.problem.problem import Problem, emptied
from distcal.solvers.certificate import (
    Bound,
    bound_from_means,
    lower_bound,
    relative_gap,
    zero_per_row,
)
from distcal.solvers.journal import Journal, Parts, Snapshot
from distcal.solvers.rake import Raking
from distcal.solvers.schedule import FIRST_RHO, Pace, pace_for

SWEEPS_BETWEEN_CHECKS = 20
_PLAIN_FIELDS = ("cost", "source", "sweeps", "feasibility_sweeps", "passes", "sample_rows", "path")
_RAKING_PASSES = 100
_LAST_PHASE_STEPS = 2_000
_WILD = 1e6  # No unverified number beyond this is worth starting from.


@dataclass(frozen=True)
class Goal:
    """When a solver may stop, and when it must."""

    gap: float
    tol: float
    max_iter: int

    @property
    def working_tol(self) -> float:
        """Under `tol`, so that rounding in the final measurement cannot tip a result over it."""
        return 0.9 * self.tol


class WarmStart(NamedTuple):
    """Where sweeps may begin, in place of the best table with no multipliers."""

    z: Chunked[Matrix]  # which should nearly meet the sums and totals
    u: Chunked[Vector]
    c: Vector
    rho: float


class Incumbent:
    """The best table and bound of one problem. It starts from the affine table."""

    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem, self.goal = problem, goal
        self.table = problem.affine_table()
        self.cost = problem.distance.affine_cost(problem.rows, problem.affine, problem.moments)
        self.source = "affine"
        """The method that found `table`."""
        self.map: RisingMap | None = problem.affine
        """The map that made `table`, if one did."""
        self.bound = bound_from_means(problem)
        self.u: Chunked[Vector] | None = None
        """The rows' multipliers that last raised the bound."""
        self.sweeps = self.feasibility_sweeps = self.sample_rows = 0
        self.passes = 0
        """Every other step: of Newton's method, of an interior-point method, or on a sample."""
        self.path = ["affine"]
        """Every method begun, in order."""
        self.warm_start: WarmStart | None = None
        """It is never saved, so the method that left it runs again if the next saved nothing."""
        self.journal = Journal()
        self.resumed_at = -1
        """The sweeps that an earlier attempt had saved, if there was one."""
        self._resumed: Snapshot | None = None

    def resume(self, journal: Journal) -> None:
        """Save to this journal from now on, and go on from what it holds.

        No stored cost or bound is believed. Both are worked out again from the stored arrays.
        """
        self.journal = journal
        if (saved := journal.load()) is None:
            return
        facts, parts, verified = saved
        self.problem.keep_rows()
        self.sweeps, self.passes = facts["sweeps"], facts.get("passes", 0)
        self.resumed_at = self.iterations
        self.feasibility_sweeps = facts["feasibility_sweeps"]
        if not verified:
            self._start_near({name: part.map(_tamed) for name, part in parts.items()}, facts)
            return
        self.path, self._resumed = facts["path"], saved
        self.sample_rows = facts["sample_rows"]
        if "table" in parts:
            self.impose_table(parts["table"], facts["source"])
        if "u_bound" in parts:
            self.offer_multipliers(parts["u_bound"])

    def _start_near(self, parts: Parts, facts: dict[str, Any]) -> None:
        """Arrays that may be damaged serve only as a place for sweeps to begin."""
        if "v" in parts:  # Dykstra's method converges from any correction.
            self.path, self._resumed = facts["path"], Snapshot(facts, parts)
        elif (z := parts.get("z") or parts.get("table")) is not None:
            if "u_smooth" in parts:
                self.offer_multipliers(parts["u_smooth"])
            u, c = (
                self.u or self.problem.rows.view(zero_per_row),
                np.zeros_like(self.problem.shares),
            )
            self.warm_start = WarmStart(z.view(np.clip, 0.0, 1.0), u, c, FIRST_RHO)

    @property
    def interrupted(self) -> bool:
        """Whether the last method on the path has saved state to go on from."""
        return self._resumed is not None and "solver" in self._resumed.facts

    def take_resumed(self) -> Snapshot | None:
        """What the interrupted method last gave to `save`, once."""
        saved, self._resumed = self._resumed if self.interrupted else None, None
        return saved and Snapshot(saved.facts["solver"], saved.parts)

    def save(self, facts: dict[str, Any] | None = None, parts: Parts | None = None) -> Parts:
        """Save this with a running method's state, or with none once that method has ended."""
        own = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {"bound": astuple(self.bound)}
        own |= {} if facts is None else {"solver": facts}
        arrays = {} if self.source == "affine" else {"table": self.table}
        arrays |= {} if self.u is None else {"u_bound": self.u}
        # The state near the limit is always saved, so that a higher --max-iter goes on from it.
        skippable = facts is not None and self.sweeps_left > SWEEPS_BETWEEN_CHECKS
        stored = self.journal.save(Snapshot(own, (parts or {}) | arrays), skippable)
        self.table, self.u = stored.get("table", self.table), stored.get("u_bound")
        return stored

    @cached_property
    def pace(self) -> Pace:
        """Few distinct scores are as loose as bands, so their optimum is far from affine."""
        problem = self.problem
        strict = problem.order.promise == "strict" and not problem.distance.by_factors
        near_affine = strict and problem.engine.banding is None
        return pace_for(self.goal.gap, len(problem.rows), len(problem.shares), near_affine)

    @cached_property
    def raking(self) -> Raking:
        """The optimum with no order, under Kullback-Leibler divergence."""
        return Raking(self.problem, self.goal.working_tol / 2, _RAKING_PASSES, FLOOR)

    @property
    def gap(self) -> float:
        return self.gap_at(self.cost)

    @property
    def certified(self) -> bool:
        return self.gap <= self.goal.gap

    @property
    def iterations(self) -> int:
        """All steps but the last phase's sweeps."""
        return self.sweeps + self.passes

    @property
    def steps_left(self) -> int:
        """Every solver and phase draws on the one budget."""
        return max(self.goal.max_iter - self.iterations - self.feasibility_sweeps, 0)

    @property
    def sweeps_left(self) -> int:
        """What ADMM may spend before it must turn to making its table feasible."""
        return max(self.steps_left - min(self.goal.max_iter // 2, _LAST_PHASE_STEPS), 0)

    def gap_at(self, cost: float) -> float:
        return relative_gap(cost, self.bound.value, self.problem.total_weight)

    def offer_bound(self, bound: Bound) -> None:
        if bound.value > self.bound.value:
            self.bound = bound

    def offer_multipliers(self, u: Chunked[Vector]) -> Bound:
        """Keep the bound that these give, and them with it, if it is the best so far."""
        if (bound := lower_bound(self.problem, u)).value > self.bound.value:
            self.bound, self.u = bound, u
        return bound

    def offer_table(self, table: Chunked[Matrix], source: str) -> None:
        """Keep an ordered, non-negative table if it measures feasible and cheaper."""
        table = emptied(table, self.problem.shares)
        residuals = self.problem.residuals(table)
        if self.problem.error(residuals) <= self.goal.working_tol and residuals.cost < self.cost:
            self.table, self.cost, self.source, self.map = table, residuals.cost, source, None

    def impose_table(self, table: Chunked[Matrix], source: str) -> None:
        """Make an ordered, non-negative table the result, feasible or not."""
        table = emptied(table, self.problem.shares)
        self.table, self.cost, self.source = table, self.problem.residuals(table).cost, source
        self.map = None


def _tamed(values: Matrix) -> Matrix:
    return np.where(np.abs(values) < _WILD, values, 0.0)

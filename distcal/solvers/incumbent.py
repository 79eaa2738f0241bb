"""The best table and the best bound so far, from which alone stopping is decided."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.strata import by_row
from distcal.problem.chunks import Chunked, Selection
from distcal.problem.formula import Form, Formula
from distcal.problem.problem import Problem, emptied
from distcal.progress import Progress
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
_COUNTS = ("sweeps", "feasibility_sweeps", "passes")
_RAKING_PASSES = 100
_LAST_PHASE_STEPS = 2_000
_WILD = 1e6  # Larger values in a checkpoint that has no checksums are taken for damage.


@dataclass(frozen=True)
class StoppingRule:
    """When a solver may stop, and when it must."""

    gap: float
    tol: float
    max_iter: Integers | int

    @property
    def working_tol(self) -> float:
        """Under `tol`, so that rounding in the final measurement cannot tip a result over it."""
        return 0.9 * self.tol


class WarmStart(NamedTuple):
    """Where sweeps may begin, in place of the best table with no multipliers."""

    z: Chunked[Matrix]  # which should nearly meet the sums and totals
    u: Chunked[Vector]
    c: Matrix
    rho: Vector | float


class Incumbent:
    """The best table and bound of each of a problem's strata. It starts from the affine table."""

    def __init__(self, problem: Problem, goal: StoppingRule) -> None:
        self.problem, self.goal = problem, goal
        self.table = problem.mapped(problem.affine)
        self.formula = Formula.of(Form.AFFINE, problem.shares)
        """What gives `table` from the scores, where something does."""
        self.bound = bound_from_means(problem)
        self.u: Chunked[Vector] | None = None
        """The rows' multipliers that last raised the bound."""
        self.sweeps, self.feasibility_sweeps, self.passes = np.zeros((3, problem.strata), np.int64)
        """Passes are the other steps: Newton's, an interior-point method's, or on a sample."""
        self.sample_rows = 0
        self.path = ["affine"]
        """Every method begun, in order."""
        self.warm_start: WarmStart | None = None
        """Not saved. On resuming, the solver that made it runs again, unless the next saved."""
        self.journal = Journal()
        self.resumed_at = -1
        """The sweeps that an earlier attempt had saved, if there was one."""
        self._resumed: Snapshot | None = None

    @contextmanager
    def within(self, chosen: Flags, *values: Any) -> Iterator[Any]:
        """The incumbent of some strata, and those strata's part of each value.

        What it gains comes back to this one at the end.
        """
        if chosen.all():
            yield self, *values
            return
        selection = Selection.among(chosen, self.problem.row_count.cumsum())
        own = copy.copy(self)
        vars(own).pop("raking", None)
        own.problem = self.problem.select(selection)
        own.goal = replace(self.goal, max_iter=selection.of(self.goal.max_iter))
        own.bound = Bound(*(figures[chosen] for figures in astuple(self.bound)))
        for name in *_COUNTS, "cost", "formula", "table", "u":
            setattr(own, name, selection.of(getattr(self, name)))
        table, u = own.table, own.u
        yield own, *map(selection.of, values)
        for name in *_COUNTS, "cost":
            getattr(self, name)[chosen] = getattr(own, name)
        (bound := np.array(astuple(self.bound)))[:, chosen] = astuple(own.bound)
        self.bound = Bound(*bound)
        if own.table is not table:
            self.table = self.table.map(selection.placed, own.table)
            self.formula = self.formula.placed(chosen, own.formula)
        if own.u is not u:
            self.u = (self.u or self.problem.rows.view(zero_per_row)).map(selection.placed, own.u)

    def narrowed(self, stack: ExitStack, chosen: Flags, *values: Any) -> Any:
        """As `within`, until the stack closes. It is for loops, so it keeps none of the values."""
        own = stack.enter_context(self.within(chosen))[0]
        selection = Selection.among(chosen, self.problem.row_count.cumsum())
        return own, *(values if own is self else map(selection.of, values))

    def resume(self, journal: Journal) -> None:
        """Save to this journal from now on, and go on from what it holds.

        No stored cost or bound is believed. Both are worked out again from the stored arrays.
        """
        self.journal = journal
        if (saved := journal.load()) is None:
            return
        facts, parts, verified = saved
        self.problem.keep_rows()
        for name in _COUNTS:
            getattr(self, name)[:] = facts.get(name, 0)
        self.resumed_at = int(self.iterations.max())
        if not verified:
            self._start_near({name: part.map(_tamed) for name, part in parts.items()}, facts)
            return
        self.path, self._resumed = facts["path"], saved
        self.sample_rows = facts["sample_rows"]
        if "table" in parts:
            self.impose_table(parts["table"], Formula.stored(facts.get("formula")))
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
        if self.problem.strata > 1:  # A batch is saved only when it is done.
            return parts or {}
        own = {name: getattr(self, name).item() for name in _COUNTS}
        own |= {"path": self.path, "sample_rows": self.sample_rows, "formula": self.formula.facts}
        own |= {} if facts is None else {"solver": facts}
        arrays = {} if (self.formula.forms == Form.AFFINE).all() else {"table": self.table}
        arrays |= {} if self.u is None else {"u_bound": self.u}
        # The state near the limit is always saved, so that a higher --max-iter goes on from it.
        skippable = facts is not None and bool(self.sweeps_left.min() > SWEEPS_BETWEEN_CHECKS)
        stored = self.journal.save(Snapshot(own, (parts or {}) | arrays), skippable)
        self.table, self.u = stored.get("table", self.table), stored.get("u_bound")
        return stored

    @cached_property
    def cost(self) -> Vector:
        """Of `table`. That of the affine table is found only if it is needed."""
        problem = self.problem
        return problem.distance.affine_cost(problem.rows, problem.affine, problem.moments)

    @cached_property
    def pace(self) -> Pace:
        """Few distinct scores are as loose as bands, so their optimum is far from affine."""
        problem = self.problem
        strict = problem.order.promise == "strict" and not problem.distance.by_factors
        near_affine = strict and problem.engine.banding is None
        return pace_for(self.goal.gap, len(problem.rows), near_affine)

    @cached_property
    def raking(self) -> Raking:
        """The optimum with no order, under Kullback-Leibler divergence."""
        return Raking(self.problem, self.goal.working_tol, _RAKING_PASSES, [FLOOR])

    @property
    def gap(self) -> Vector:
        return self.gap_at(self.cost)

    @property
    def certified(self) -> Flags:
        return self.gap <= self.goal.gap

    @property
    def iterations(self) -> Integers:
        """All steps but the last phase's sweeps."""
        iterations: Integers = self.sweeps + self.passes
        return iterations

    @property
    def steps_left(self) -> Integers:
        """Every solver and phase draws on the one budget."""
        left: Integers = self.goal.max_iter - self.iterations - self.feasibility_sweeps
        return np.maximum(left, 0)

    @property
    def sweeps_left(self) -> Integers:
        """What ADMM may spend before it must turn to making its table feasible."""
        kept: Integers = np.minimum(self.goal.max_iter // 2, _LAST_PHASE_STEPS)
        left: Integers = np.maximum(self.steps_left - kept, 0)
        return left

    def gap_at(self, cost: Vector) -> Vector:
        return relative_gap(cost, self.bound.value, self.problem.total_weight)

    def progress(self, stage: str, row_error: Vector) -> Progress:
        return Progress(
            stage, int(self.sweeps.max()), float(self.gap.max()), float(row_error.max())
        )

    def offer_bound(self, bound: Bound) -> None:
        self.bound = self.bound.best(bound)

    def offer_multipliers(self, u: Chunked[Vector]) -> Bound:
        """Keep the bound that these give, and them with it, wherever it is the best so far."""
        bound = lower_bound(self.problem, u)
        if (higher := bound.value > self.bound.value).any():
            self.u = self._where(higher, u, self.u or self.problem.rows.view(zero_per_row))
            self.offer_bound(bound)
        return bound

    def offer_table(
        self, table: Chunked[Matrix], formula: Formula | None = None, among: Flags | bool = True
    ) -> Flags:
        """Keep an ordered, non-negative table wherever it measures feasible and cheaper.

        Returns where it is feasible.
        """
        table = emptied(table, self.problem.rows, self.problem.shares)
        residuals = self.problem.residuals(table)
        feasible: Flags = among & (self.problem.error(residuals) <= self.goal.working_tol)
        self._keep(table, formula, residuals.cost, feasible & (residuals.cost < self.cost))
        return feasible

    def impose_table(
        self, table: Chunked[Matrix], formula: Formula | None = None, among: Flags | bool = True
    ) -> None:
        """Make an ordered, non-negative table the result, feasible or not."""
        cost = self.problem.residuals(table).cost
        self._keep(table, formula, cost, np.broadcast_to(among, len(cost)))

    def _keep(
        self, table: Chunked[Matrix], formula: Formula | None, cost: Vector, chosen: Flags
    ) -> None:
        if chosen.any():
            formula = formula or Formula.of(Form.BY_ROW, self.problem.shares)
            self.formula = self.formula.placed(chosen, formula.select(chosen))
            self.table = self._where(chosen, table, self.table)
            self.cost = np.where(chosen, cost, self.cost)

    def _where(self, chosen: Flags, these: Chunked[Any], others: Chunked[Any]) -> Chunked[Any]:
        if chosen.all():
            return these
        return self.problem.engine.ends.view(_rows_in, chosen).map(np.where, these, others)


def _rows_in(ends: Integers, chosen: Flags) -> Flags:
    return by_row(chosen, ends)


def _tamed(values: Matrix) -> Matrix:
    return np.where(np.abs(values) < _WILD, values, 0.0)

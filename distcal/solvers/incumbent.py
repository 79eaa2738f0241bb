"""The best table and the best bound so far, from which alone stopping is decided."""

from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from distcal.kernels.arrays import Matrix, Vector
from distcal.solvers.certificate import Bound, bound_from_means, relative_gap
from distcal.solvers.engine import Chunked
from distcal.solvers.journal import Journal, Parts, Snapshot
from distcal.solvers.problem import Problem

_PLAIN_FIELDS = ("cost", "source", "sweeps", "feasibility_sweeps", "path")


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


class HeadStart(NamedTuple):
    """Where sweeps may begin, in place of the best table with no multipliers."""

    z: Chunked[Matrix]  # which should nearly meet the sums and totals
    u: Chunked[Vector]
    c: Vector
    rho: float


class Incumbent:
    """Starts from the affine table and its bound, which cost no pass, or from the journal."""

    def __init__(self, problem: Problem, goal: Goal, journal: Journal | None = None) -> None:
        self.problem = problem
        self.goal = goal
        self.table = problem.affine_table()
        self.cost = problem.affine.cost(problem.moments)
        self.source = "affine"
        """The solver that found `table`."""
        self.bound = bound_from_means(problem)
        self.sweeps = 0
        self.feasibility_sweeps = 0
        self.path = ["affine"]
        """Every method begun, in order."""
        self.head_start: HeadStart | None = None
        """Never saved, so the method that left it runs again if the next has saved nothing."""
        self.journal = journal or Journal()
        self._resumed = self.journal.load()
        self.resumed_at: int | None = None
        """The sweeps that an earlier attempt had saved."""
        if self._resumed is not None:
            facts, parts = self._resumed
            self.table, self.bound = parts.get("table", self.table), Bound(*facts["bound"])
            for name in _PLAIN_FIELDS:
                setattr(self, name, facts[name])
            self.resumed_at = self.sweeps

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
        table = {} if self.source == "affine" else {"table": self.table}
        stored = self.journal.save(Snapshot(own, (parts or {}) | table), facts is not None)
        self.table = stored.get("table", self.table)
        return stored

    @property
    def gap(self) -> float:
        return self.gap_at(self.cost)

    @property
    def certified(self) -> bool:
        return self.gap <= self.goal.gap

    @property
    def sweeps_left(self) -> int:
        return self.goal.max_iter - self.sweeps

    def gap_at(self, cost: float) -> float:
        return relative_gap(cost, self.bound.value, self.problem.total_weight)

    def offer_bound(self, bound: Bound) -> None:
        if bound.value > self.bound.value:
            self.bound = bound

    def offer_table(self, table: Chunked[Matrix], source: str) -> None:
        """Keep an ordered, non-negative table if it measures feasible and cheaper."""
        residuals = self.problem.residuals(table)
        if self.problem.error(residuals) <= self.goal.working_tol and residuals.cost < self.cost:
            self.table, self.cost, self.source = table, residuals.cost, source

    def impose_table(self, table: Chunked[Matrix], source: str) -> None:
        """Make an ordered, non-negative table the result, feasible or not."""
        self.table, self.cost, self.source = table, self.problem.residuals(table).cost, source

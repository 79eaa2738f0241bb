"""The best table and the best bound so far, from which alone stopping is decided."""

from dataclasses import dataclass

from distcal.kernels.arrays import Matrix
from distcal.solvers.certificate import Bound, bound_without_row_sums, relative_gap
from distcal.solvers.engine import Chunked
from distcal.solvers.problem import Problem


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


class Incumbent:
    """Starts from the affine table and the bound at u = 0, which cost no sweep."""

    def __init__(self, problem: Problem, goal: Goal) -> None:
        self.problem = problem
        self.goal = goal
        self.table = problem.affine_table()
        self.cost = problem.residuals(self.table).cost
        self.source = "affine"
        """The solver that found `table`."""
        self.bound = bound_without_row_sums(problem)
        self.sweeps = 0
        self.feasibility_sweeps = 0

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

"""Which solvers run, in what order, and the evidence that they leave."""

from dataclasses import dataclass

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.solvers import admm, dykstra, qp
from distcal.solvers.certificate import allowance
from distcal.solvers.engine import Chunked, Engine
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.problem import Problem

_SWEEPING_GAP = 1e-3  # the tightest gap that sweeps reach dependably
_QP_QUICK_ROWS, _QP_QUICK_CELLS = 2_500, 25_000  # its time grows with about rows^2.5
_QP_MOST_CELLS = 250_000


@dataclass(frozen=True)
class Evidence:
    """What solving established. Costs are in the caller's weights."""

    solver: str
    path: list[str]
    """Every method tried, in order."""
    gap_goal: float
    lower_bound: float
    allowance: float
    """How far under the bound the table's residuals let its cost be."""
    sweeps: int
    feasibility_sweeps: int
    limiting_class: int | None


def default_gap(cells: int, solver: str) -> float:
    """The gap for a table of so many distinct rows × classes."""
    if cells <= 5_000 and solver in ("auto", "qp"):
        return 1e-8
    return _SWEEPING_GAP if cells <= 500_000 else 1e-2


def require_qp_fits(rows: int, classes: int, rows_per_task: int) -> None:
    most = min(rows_per_task, _QP_MOST_CELLS // classes)
    if rows > most:
        raise InputError(
            f"--solver qp solves the table as one task, of at most {most:,} rows here, and this "
            f"table needs {rows:,}. Use --solver auto."
        )


def solve(
    engine: Engine, shares: Vector, options: Options, gap: float, observe: Observer
) -> tuple[Chunked[Matrix], Evidence]:
    observe(Progress("bounding"))
    problem = Problem(engine, shares)
    best = Incumbent(problem, Goal(gap, options.tol, options.max_iter))
    path = ["affine"]
    for method in _methods(problem, options.solver, gap):
        if best.certified and options.solver == "auto":
            break
        path.append(method)
        if method == "dykstra":
            dykstra.solve(best, options.momentum, observe)
        elif method == "admm":
            admm.solve(best, observe)
        elif best.gap > 0:
            qp.solve(best, observe)

    table = best.table.map(np.minimum, 1.0)  # A row's sum may pass 1 by its noise; a value may not.
    return table, Evidence(
        solver=path[-1],
        path=path,
        gap_goal=gap,
        lower_bound=best.bound.value * problem.weight_unit,
        allowance=allowance(problem, best.bound, table) * problem.weight_unit,
        sweeps=best.sweeps,
        feasibility_sweeps=best.feasibility_sweeps,
        limiting_class=problem.affine.limiting_class,
    )


def _methods(problem: Problem, solver: str, gap: float) -> list[str]:
    if solver != "auto":
        return [solver]
    rows, cells = problem.row_count, problem.row_count * len(problem.shares)
    small = len(problem.rows) == 1 and rows <= _QP_QUICK_ROWS and cells <= _QP_QUICK_CELLS
    return ["qp", "admm"] if small and gap < _SWEEPING_GAP else ["admm"]

"""Which solvers run, in what order, and the evidence that they leave."""

from dataclasses import dataclass

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.solvers import cuts, dykstra, qp, rake, sample
from distcal.solvers.admm import Admm
from distcal.solvers.affine import AffineMap
from distcal.solvers.certificate import Bound, bound_without_row_sums
from distcal.solvers.engine import Chunked, Engine
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.journal import Journal
from distcal.solvers.problem import Problem

_NO_BOUND = Bound(0.0, 0.0, 0.0)
_SWEEPING_GAP = 1e-3  # the tightest gap that sweeps reach dependably
_QP_QUICK_ROWS, _QP_QUICK_CELLS = 2_500, 25_000  # its time grows with about rows^2.5
_QP_MOST_CELLS = 250_000
_LEAST_SAMPLE_ROWS = 1_000
_CUTS_PAY_ROWS = 300_000  # even in one task, where sweeps are cheap
_FROM_A_SAMPLE = {"sample": sample.certify, "cuts": cuts.solve}


@dataclass(frozen=True)
class Brief:
    """What a solver is told about one table, or one stratum."""

    shares: Vector
    gap: float
    mean_weight: float
    rows_per_task: int
    """The most that one task may solve."""


@dataclass(frozen=True)
class Evidence:
    """What solving established. Costs are in the caller's weights."""

    solver: str
    path: list[str]
    """Every method tried, in order."""
    gap_goal: float | None
    """None if the method does not aim at the least cost."""
    sweeps: int
    bound: Bound = _NO_BOUND
    lent_weight: float = 0.0
    feasibility_sweeps: int = 0
    sample_rows: int = 0
    resumed_at: int | None = None
    limiting_class: int | None = None
    affine: AffineMap | None = None
    """The map that made the result, if one did."""

    def allowance(self, row_error: float, share_error: float) -> float:
        """How far under the bound a table with these errors may cost."""
        bought = self.bound.row_price * row_error + self.bound.share_price * share_error
        return bought + self.lent_weight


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
            f"table needs at least {rows:,}. Use --solver auto."
        )


def solve(
    engine: Engine, brief: Brief, options: Options, journal: Journal, observe: Observer
) -> tuple[Chunked[Matrix], Evidence]:
    observe(Progress("bounding"))
    problem = Problem(engine, brief.shares, brief.mean_weight)
    goal = Goal(brief.gap, options.tol, options.max_iter)
    if options.method == "rake":
        table, passes = rake.solve(problem, goal, observe)
        return table, Evidence(solver="rake", path=["rake"], gap_goal=None, sweeps=passes)
    best = Incumbent(problem, goal, journal)
    done = best.path[:-1] if best.interrupted else best.path
    sample_rows = 0
    for method in _methods(problem, options.solver, brief):
        if method in done or (best.certified and options.solver == "auto"):
            continue
        if method in _FROM_A_SAMPLE:
            sample_rows = _FROM_A_SAMPLE[method](best, brief.rows_per_task, options.seed, observe)
            best.path.append(method)
        else:
            _iterate(best, method, options, observe)
        if best.head_start is None:
            best.save()

    affine = problem.affine if best.source == "affine" else None
    # A row's sum may pass 1 by its noise; a value may not.
    return best.table.view(np.minimum, 1.0), Evidence(
        solver=best.path[-1],
        path=best.path,
        gap_goal=brief.gap,
        bound=best.bound * problem.weight_unit,
        lent_weight=problem.lent_weight * problem.weight_unit,
        sweeps=best.sweeps,
        feasibility_sweeps=best.feasibility_sweeps,
        sample_rows=sample_rows,
        resumed_at=best.resumed_at,
        limiting_class=problem.affine.limiting_class,
        affine=affine,
    )


def _iterate(best: Incumbent, method: str, options: Options, observe: Observer) -> None:
    best.problem.keep_rows()
    if not best.interrupted:
        best.offer_bound(bound_without_row_sums(best.problem))
        if best.certified and options.solver == "auto":
            return
        best.path.append(method)
    if method == "dykstra":
        dykstra.solve(best, options.momentum, observe)
    elif method == "admm":
        Admm(best, observe).solve()
    elif best.gap > 0:
        qp.solve(best, observe)


def _methods(problem: Problem, solver: str, brief: Brief) -> list[str]:
    if solver != "auto":
        return [solver]
    rows, cells = problem.row_count, problem.row_count * len(problem.shares)
    if len(problem.rows) > 1:
        return [*_sampling(problem.engine) * (brief.rows_per_task >= _LEAST_SAMPLE_ROWS), "admm"]
    order = problem.engine.order
    if rows >= _CUTS_PAY_ROWS and order.banding is not None and order.ties == "free":
        return ["cuts", "admm"]
    small = rows <= _QP_QUICK_ROWS and cells <= _QP_QUICK_CELLS
    return ["qp", "admm"] if small and brief.gap < _SWEEPING_GAP else ["admm"]


def _sampling(engine: Engine) -> list[str]:
    """What a sample can do for a table that is too large for one task."""
    cuts = engine.order.ties == "free" and engine.banding is not None
    return ["sample"] * engine.order.is_strict + ["cuts"] * cuts

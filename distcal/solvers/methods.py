"""Which solver applies when, running them in turn, and the evidence that they leave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.problem.affine import AffineMap
from distcal.problem.chunks import Chunked
from distcal.problem.problem import Problem
from distcal.progress import Observer
from distcal.solvers import cuts, dykstra, qp, rake, sample
from distcal.solvers.certificate import Bound, bound_without_row_sums
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.journal import Journal

_NO_BOUND = Bound(0.0, 0.0, 0.0)
_SWEEPING_GAP = 1e-3  # the tightest gap that sweeps reach dependably
_QP_QUICK_ROWS, _QP_QUICK_CELLS = 2_500, 25_000  # its time grows with about rows^2.5
_QP_MOST_CELLS = 250_000
_LEAST_SAMPLE_ROWS = 1_000
_CUTS_PAY_ROWS = 300_000  # even in one task, where sweeps are cheap


@dataclass(frozen=True)
class Profile:
    """All that the choice of solvers for one stratum depends on."""

    options: Options
    rows: int
    classes: int
    gap: float
    rows_per_task: int
    """The most that one task may solve."""
    whole: bool
    """Whether it is solved as one task."""
    few_scores: bool = False
    """Whether its order has a band for each score. Only one that is not whole needs to know."""

    @property
    def can_be_sampled(self) -> bool:
        return not self.whole and self.rows_per_task >= _LEAST_SAMPLE_ROWS


class Solver(NamedTuple):
    name: str
    """Summaries and checkpoints store this."""
    words: str
    """`--dry-run` prints this."""
    applies: Callable[[Profile], bool]
    """Whether `auto` tries it."""
    run: Callable[[Incumbent, Profile, Observer], None]
    memory: float = 1.0
    """The state that it keeps, as a share of what sweeps keep."""


def _cuts_apply(table: Profile) -> bool:
    banded = table.options.promise == "bands"
    if table.whole:
        return banded and table.options.ties == "free" and table.rows >= _CUTS_PAY_ROWS
    return (banded or table.few_scores) and table.options.ties == "free" and table.can_be_sampled


def _qp_applies(table: Profile) -> bool:
    small = table.rows <= _QP_QUICK_ROWS and table.rows * table.classes <= _QP_QUICK_CELLS
    return table.whole and small and table.gap < _SWEEPING_GAP


SOLVERS = (
    Solver(
        "sample",
        "certify the affine table from a sample",
        lambda table: table.can_be_sampled and table.options.promise == "strict",
        lambda best, t, observe: sample.certify(best, t.rows_per_task, t.options.seed, observe),
        memory=0.0,
    ),
    Solver(
        "cuts",
        "solve each row under the cuts of a sample",
        _cuts_apply,
        lambda best, t, observe: cuts.solve(best, t.rows_per_task, t.options.seed, observe),
        memory=0.5,
    ),
    Solver("qp", "solve with qp", _qp_applies, lambda best, _, observe: qp.solve(best, observe)),
    Solver(
        "dykstra",
        "sweep with dykstra",
        lambda table: False,
        lambda best, table, observe: dykstra.solve(best, table.options.momentum, observe),
    ),
    Solver(
        "admm",
        "sweep with admm",
        lambda table: True,
        lambda best, _, observe: AdmmSolver(best, observe).solve(),
    ),
    Solver(
        "rake",
        "rake in a few passes, and sort to count the order that it breaks",
        lambda table: False,
        lambda best, _, observe: rake.solve(best, observe),
        memory=0.4,
    ),
)
"""`auto` starts from the affine table, and tries those that apply until the gap is met."""


def solvers_for(table: Profile) -> list[Solver]:
    named = "rake" if table.options.method == "rake" else table.options.solver
    if named == "qp" and table.rows > (most := _most_qp_rows(table)):
        raise InputError(
            f"--solver qp solves the table as one task, of at most {most:,} rows here, and this "
            f"table needs at least {table.rows:,}. Use --solver auto."
        )
    return [m for m in SOLVERS if m.name == named or (named == "auto" and m.applies(table))]


def default_gap(cells: int, options: Options) -> float:
    """The gap for a table of so many distinct rows × classes."""
    if cells <= 5_000 and options.solver in ("auto", "qp"):
        return 1e-8
    return _SWEEPING_GAP if cells <= 500_000 else 1e-2


@dataclass(frozen=True)
class Evidence:
    """What solving established. Costs are in the caller's weights."""

    solver: str
    path: list[str]
    """Every solver tried, in order."""
    gap_goal: float | None
    """None if the solver does not aim at the least cost."""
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
        bound = self.bound
        saved = bound.row_sensitivity * row_error + bound.share_sensitivity * share_error
        return saved + self.lent_weight


def solve(
    problem: Problem, table: Profile, journal: Journal, observe: Observer
) -> tuple[Chunked[Matrix], Evidence]:
    options, solvers = table.options, solvers_for(table)
    best = Incumbent(problem, Goal(table.gap, options.tol, options.max_iter))
    if options.method == "rake":  # It aims at no least cost, so it has no bound and saves nothing.
        solvers[0].run(best, table, observe)
        return best.table, Evidence("rake", ["rake"], None, best.sweeps)
    auto = options.solver == "auto"
    for solver in solvers:
        # A sample's bound has no multipliers to save, so it is found afresh before resuming.
        if solver.memory and best.journal is not journal and not (auto and best.certified):
            best.resume(journal)
        if solver.memory == 1 and not (auto and best.certified):
            problem.keep_rows()
            best.offer_bound(bound_without_row_sums(problem))
        finished = best.path[:-1] if best.interrupted else best.path
        if solver.name in finished or (auto and best.certified):
            continue
        best.path = [*finished, solver.name]
        solver.run(best, table, observe)
        if best.warm_start is None and best.sweeps_left:  # At the limit, its own state must stay.
            best.save()

    # A row's sum may pass 1 by its noise; a value may not.
    return best.table.view(np.minimum, 1.0), Evidence(
        solver=best.path[-1],
        path=best.path,
        gap_goal=table.gap,
        bound=best.bound * problem.weight_unit,
        lent_weight=problem.lent_weight * problem.weight_unit,
        sweeps=best.sweeps,
        feasibility_sweeps=best.feasibility_sweeps,
        sample_rows=best.sample_rows,
        resumed_at=best.resumed_at,
        limiting_class=problem.affine.limiting_class,
        affine=problem.affine if best.source == "affine" else None,
    )


def _most_qp_rows(table: Profile) -> int:
    return min(table.rows_per_task, _QP_MOST_CELLS // table.classes)

"""Which solver applies when, running them in turn, and the evidence that they leave."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.sums import Moments
from distcal.options import Options
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.kl import with_zeros
from distcal.problem.maps import LogitShift, RisingMap
from distcal.problem.problem import Problem
from distcal.progress import Observer
from distcal.solvers import cut_newton, cuts, dykstra, logit_shift, sample
from distcal.solvers.certificate import bound_without_order
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.journal import Journal
from distcal.solvers.rake import Raking

_SWEEPING_GAP = 1e-3  # the tightest gap that sweeps reach dependably
MOST_CELLS_SWEPT_TIGHTLY = 500_000
_QP_QUICK_ROWS, _QP_QUICK_CELLS = 2_500, 25_000  # its time grows with about rows^2.5
_QP_MOST_CELLS = 250_000
_INTERIOR_CELLS, _INTERIOR_DENSE = 100_000, 1_200  # Its time grows with the second's cube.
_PATIENCE = 300
_COMPILED_ROWS, _COMPILED_BAND_ROWS = 5_000, 100
_LEAST_SAMPLE_ROWS = 1_000
_SAMPLE_PAYS_ROWS, _SAMPLE_PAYS_GAP = 210_000, 5e-3  # even in one task
_NEWTON_CUTS = 200  # A step's time grows with their cube.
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
    lifts_zeros: bool = False
    """Whether raking may raise scores of 0, where the totals are otherwise out of its reach."""
    is_brief: bool = False
    """Whether to stop where sweeps crawl, and not go on to the dearer `interior`."""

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
    seconds: tuple[float, float] = (3.5e-6, 0.03)
    """On one core, for each cell and for each stratum. The default is strict order's, by sweeps."""
    memory: float = 1.0
    """The state that it keeps, as a share of what sweeps keep."""


def _sample_applies(table: Profile) -> bool:
    options = table.options  # Only in squared distance is the affine table near the optimum.
    is_large = table.rows >= _SAMPLE_PAYS_ROWS and table.gap >= _SAMPLE_PAYS_GAP
    kind = options.promise, options.distance
    return (table.can_be_sampled or (table.whole and is_large)) and kind == ("strict", "euclidean")


def _newton_applies(table: Profile) -> bool:
    options = table.options
    few = 0 < table.classes * ((options.bands or 0) - 1) <= _NEWTON_CUTS
    return few and options.ties == "free" and not _qp_applies(table)


def _cuts_apply(table: Profile) -> bool:
    banded = table.options.promise == "bands"
    if table.whole:
        return banded and table.options.ties == "free" and table.rows >= _CUTS_PAY_ROWS
    return (banded or table.few_scores) and table.options.ties == "free" and table.can_be_sampled


def _qp_applies(table: Profile) -> bool:
    small = table.rows <= _QP_QUICK_ROWS and table.rows * table.classes <= _QP_QUICK_CELLS
    return table.whole and small and table.gap < _SWEEPING_GAP and table.options.distance != "kl"


def _solve_qp(best: Incumbent, table: Profile, observe: Observer) -> None:
    from distcal.solvers import qp  # Only a job that uses Clarabel and SciPy pays for the import.

    qp.solve(best, observe)


def _dense_unknowns(table: Profile) -> int:
    """About how many unknowns an interior-point step must solve for all at once."""
    bands = table.options.bands if table.options.ties == "free" else None
    return min(table.rows, table.classes * (bands or table.rows))


def _interior_applies(table: Profile) -> bool:
    small = (
        table.rows * table.classes <= _INTERIOR_CELLS and _dense_unknowns(table) <= _INTERIOR_DENSE
    )
    return table.whole and small and table.options.promise in ("strict", "bands")


def _solve_admm(best: Incumbent, table: Profile, observe: Observer) -> None:
    """Where `interior` comes next, sweeps get about as long as it would take."""
    goal = best.goal
    if table.options.solver == "auto" and _interior_applies(table):
        patience = _PATIENCE + table.rows * table.classes // 30 + _dense_unknowns(table) ** 2 // 100
        best.goal = replace(goal, max_iter=min(patience, goal.max_iter // 2))
    AdmmSolver(best, observe).solve()
    best.goal = goal


def _solve_interior(best: Incumbent, table: Profile, observe: Observer) -> None:
    from distcal.solvers import interior  # as for `qp`

    if not best.interrupted:
        interior.solve(best, observe)
    if not best.certified:  # Sweeps get what is left of the budget.
        AdmmSolver(best, observe).solve()


def shifts_logits(options: Options, classes: int) -> bool:
    return options.distance == "kl" and classes == 2 and options.solver == "auto"


SOLVERS = (
    Solver(
        "logit_shift",
        "shift the logits, in a few passes",
        lambda table: shifts_logits(table.options, table.classes),
        lambda best, _, observe: logit_shift.solve(best, observe),
        seconds=(0.1e-6, 2e-3),
        memory=0.0,
    ),
    Solver(
        "sample",
        "certify the affine table from a sample",
        _sample_applies,
        lambda best, t, observe: sample.certify(best, t.rows_per_task, t.options.seed, observe),
        seconds=(0.05e-6, 4.0),
        memory=0.0,
    ),
    Solver(
        "newton",
        "solve between bands by Newton's method",
        _newton_applies,
        lambda best, _, observe: cut_newton.solve(best, observe),
        seconds=(0.5e-6, 8e-3),
        memory=0.5,
    ),
    Solver(
        "cuts",
        "solve each row under the cuts of a sample",
        _cuts_apply,
        lambda best, t, observe: cuts.solve(best, t.rows_per_task, t.options.seed, observe),
        seconds=(0.8e-6, 3.0),
        memory=0.5,
    ),
    Solver("qp", "solve with qp", _qp_applies, _solve_qp, seconds=(100e-6, 0.02)),
    Solver(
        "dykstra",
        "sweep with dykstra",
        lambda table: False,
        lambda best, table, observe: dykstra.solve(best, table.options.momentum, observe),
        seconds=(10e-6, 0.05),
    ),
    Solver("admm", "sweep with admm", lambda table: True, _solve_admm),
    Solver(
        "interior",
        "solve by an interior-point method",
        _interior_applies,
        _solve_interior,
        seconds=(60e-6, 0.1),
    ),
    Solver(
        "rake",
        "rake in a few passes, and sort to count the order that it breaks",
        lambda table: False,
        lambda best, _, observe: None,  # `solve` runs it apart, as it competes for no incumbent.
        seconds=(0.2e-6, 2e-3),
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


def most_compiled_rows(options: Options, gap: float) -> int:
    """The largest stratum that `small_strata` solves more quickly, or 0 if it cannot solve any."""
    if options.method == "rake":
        return _COMPILED_ROWS
    if options.solver != "auto" or gap < _SWEEPING_GAP or options.promise in ("slack", "none"):
        return 0
    if options.bands:  # It sorts each band on every sweep.
        return min(_COMPILED_BAND_ROWS * options.bands, _COMPILED_ROWS) * (options.ties == "free")
    return _COMPILED_ROWS


def default_gap(cells: int, options: Options) -> float:
    """The gap for a table of so many distinct rows × classes."""
    if cells <= 5_000 and options.solver in ("auto", "qp") and options.distance != "kl":
        return 1e-8
    return _SWEEPING_GAP if cells <= MOST_CELLS_SWEPT_TIGHTLY else 1e-2


STEPS = ("compiled", "merge", "affine", *(solver.name for solver in SOLVERS))


def as_bits(path: Iterable[str]) -> int:
    return sum(1 << STEPS.index(step) for step in path)


def as_path(bits: int) -> list[str]:
    return [step for k, step in enumerate(STEPS) if bits >> k & 1]


class Evidence(NamedTuple):
    """What solving one stratum established, in plain numbers, so that many make an array.

    Costs are in the caller's weights. NaN or −1 stands for a figure that does not apply.
    """

    path: int
    """Every step tried, as `as_bits` gives them."""
    sweeps: int = 0
    gap_goal: float = math.nan
    bound: float = 0.0
    row_sensitivity: float = 0.0
    share_sensitivity: float = 0.0
    lent_weight: float = 0.0
    feasibility_sweeps: int = 0
    sample_rows: int = 0
    resumed_at: int = -1
    limiting_class: int = -1
    raked_scatter: float = math.nan
    """The raked table's summed squares, if the result's spread is judged against those."""
    distinct_rows: int = -1
    partitions: int = 1
    certified: bool = False
    cut_short: bool = False
    """Whether a brief solve left a solver untried."""
    rung: int = 0
    harms: tuple[int, int] = (0, 0)
    """The `Harm` that each stronger rung would have done."""


EVIDENCE = np.dtype(list((Evidence.__annotations__ | {"harms": "2i1"}).items()))


class Solution(NamedTuple):
    table: Chunked[Matrix]
    evidence: Evidence
    map: RisingMap | None = None
    """The map that made the table, if one did."""


def solve(problem: Problem, table: Profile, journal: Journal, observe: Observer) -> Solution:
    options, unit = table.options, problem.weight_unit
    goal = Goal(table.gap, options.tol, options.max_iter)
    if options.method == "rake":
        return _raked(problem, goal, table.lifts_zeros, observe)
    best = Incumbent(problem, goal)
    _try_in_turn(best, table, journal, observe)

    q, by_factors = best.table, problem.distance.by_factors
    if by_factors and not isinstance(best.map, LogitShift):
        q, best.map = problem.rows.view(_settled, q, problem.shares, goal.tol), None
    evidence = Evidence(
        as_bits(best.path),
        best.iterations,
        table.gap,
        bound=best.bound.value * unit,
        row_sensitivity=best.bound.row_sensitivity * unit,
        share_sensitivity=best.bound.share_sensitivity * unit,
        lent_weight=problem.lent_weight * unit,
        feasibility_sweeps=best.feasibility_sweeps,
        sample_rows=best.sample_rows,
        resumed_at=best.resumed_at,
        limiting_class=problem.affine.limiting_class,
        raked_scatter=_scatter(problem, best.raking.table) * unit if by_factors else math.nan,
        certified=best.certified,
        cut_short=table.is_brief and not best.certified and _interior_applies(table),
    )
    # A row's sum may pass 1 by its noise; a value may not.
    return Solution(q.view(np.minimum, 1.0), evidence, best.map)


def _try_in_turn(best: Incumbent, table: Profile, journal: Journal, observe: Observer) -> None:
    def done() -> bool:
        return table.options.solver == "auto" and best.certified

    for solver in solvers_for(table):
        # A solver that keeps no state saves none, so it runs afresh before any is resumed.
        if solver.memory and best.journal is not journal and not done():
            best.resume(journal)
        if solver.memory == 1 and not done():
            best.problem.keep_rows()
            best.offer_bound(bound_without_order(best.problem))
        finished = best.path[:-1] if best.interrupted else best.path
        if solver.name in finished or (done() and solver.name != "logit_shift"):
            continue
        if best.interrupted and solver.name != best.path[-1]:  # The saved job had no such step.
            continue
        if not best.steps_left or (table.is_brief and solver.name == "interior"):
            break
        best.path = [*finished, solver.name]
        solver.run(best, table, observe)
        if best.warm_start is None and best.sweeps_left:  # At the limit, its own state must stay.
            best.save()


def _raked(problem: Problem, goal: Goal, lifts_zeros: bool, observe: Observer) -> Solution:
    """Raking is asked for no gap, so it has no bound."""
    raking = Raking(problem, goal.working_tol, goal.max_iter, 0.0, observe)
    table = raking.table
    if lifts_zeros and not raking.met:
        raking = Raking(problem, goal.working_tol / 2, goal.max_iter, FLOOR, observe)
        table = problem.rows.view(_settled, raking.table, problem.shares, goal.tol)
    return Solution(table, Evidence(as_bits(["rake"]), raking.passes))


def _settled(rows: Rows, q: Matrix, shares: Vector, tol: float) -> Matrix:
    return with_zeros(rows.p, q, shares, tol)


def _scatter(problem: Problem, table: Chunked[Matrix]) -> float:
    return float(
        table.sum(Moments.of, problem.scores.view(attrgetter("weight"))).get().scatter.sum()
    )


def _most_qp_rows(table: Profile) -> int:
    return min(table.rows_per_task, _QP_MOST_CELLS // table.classes)

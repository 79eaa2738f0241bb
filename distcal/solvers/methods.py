"""Which solver applies when, and the default gap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.factors import FLOOR
from distcal.options import Options
from distcal.problem import DISTANCES
from distcal.problem.distance import Distance
from distcal.progress import Observer
from distcal.solvers import cut_newton, cuts, dykstra, logit_shift, sample
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.rake import Raking

_SWEEPING_GAP = 1e-3  # the tightest gap that sweeps reach dependably
MOST_VALUES_SWEPT_TIGHTLY = 500_000
_QP_QUICK_ROWS, _QP_QUICK_VALUES = 2_500, 25_000  # its time grows with about rows^2.5
_QP_MOST_VALUES = 250_000
_INTERIOR_VALUES, _INTERIOR_DENSE = 100_000, 1_200  # Its time grows with the second's cube.
_PATIENCE = 300
_BATCHED_ROWS, _BATCHED_BAND_ROWS = 5_000, 100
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
    judges_spread: bool = True
    """Whether to find raking's spread, against which a result that moves by factors is judged."""
    is_brief: bool = False
    """Whether to stop where sweeps crawl, and not go on to the dearer `interior`."""

    @property
    def distance(self) -> Distance:
        return DISTANCES[self.options.distance]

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
    """On one core, for a value and for a stratum. The default is strict order's, by sweeps."""
    memory: float = 1.0
    """The state that it keeps, as a share of what sweeps keep."""

    @property
    def keeps_state(self) -> bool:
        return self.memory > 0

    @property
    def sweeps(self) -> bool:
        """Whether it reads every row so often that the rows are worth keeping at hand."""
        return self.memory == 1


def _sample_applies(profile: Profile) -> bool:
    """Only in squared distance is the affine table near the optimum."""
    is_large = (
        profile.whole and profile.rows >= _SAMPLE_PAYS_ROWS and profile.gap >= _SAMPLE_PAYS_GAP
    )
    near_affine = profile.options.promise == "strict" and profile.distance.is_quadratic
    return near_affine and (profile.can_be_sampled or is_large)


def _newton_applies(profile: Profile) -> bool:
    options = profile.options
    few = 0 < profile.classes * ((options.bands or 0) - 1) <= _NEWTON_CUTS
    return few and options.ties == "free" and not _qp_applies(profile)


def _cuts_apply(profile: Profile) -> bool:
    banded = profile.options.promise == "bands"
    if profile.whole:
        return banded and profile.options.ties == "free" and profile.rows >= _CUTS_PAY_ROWS
    return (
        (banded or profile.few_scores) and profile.options.ties == "free" and profile.can_be_sampled
    )


def _qp_applies(profile: Profile) -> bool:
    small = profile.rows <= _QP_QUICK_ROWS and profile.rows * profile.classes <= _QP_QUICK_VALUES
    return profile.whole and small and profile.gap < _SWEEPING_GAP and profile.distance.is_quadratic


def _solve_qp(best: Incumbent, profile: Profile, observe: Observer) -> None:
    from distcal.solvers import qp  # Only a job that uses Clarabel and SciPy pays for the import.

    qp.solve(best, observe)


def _dense_unknowns(profile: Profile, rows: Any) -> Any:
    """About how many unknowns an interior-point step must solve for all at once."""
    bands = profile.options.bands if profile.options.ties == "free" else None
    return np.minimum(rows, profile.classes * (bands or rows))


def fits_interior(profile: Profile, rows: Any) -> Any:
    small = (rows * profile.classes <= _INTERIOR_VALUES) & (
        _dense_unknowns(profile, rows) <= _INTERIOR_DENSE
    )
    return small & (profile.whole and profile.options.promise in ("strict", "bands"))


def solve_admm(best: Incumbent, profile: Profile, observe: Observer) -> None:
    """Where `interior` comes next, sweeps get about as long as it would take."""
    goal, rows = best.goal, best.problem.row_count
    patience = _PATIENCE + rows * profile.classes // 30 + _dense_unknowns(profile, rows) ** 2 // 100
    interior_follows = fits_interior(profile, rows) & (profile.options.solver == "auto")
    most = np.where(interior_follows, np.minimum(patience, goal.max_iter // 2), goal.max_iter)
    best.goal = replace(goal, max_iter=most)
    if profile.options.solver != "auto":  # By name, it gives one result however the table is cut.
        best.pace = best.pace._replace(reflects=False)
    AdmmSolver(best, observe).solve()
    best.goal = goal


def solve_raking(best: Incumbent, profile: Profile, observe: Observer) -> None:
    floors = [0.0, FLOOR] if profile.lifts_zeros else [0.0]
    raking = Raking(best.problem, best.goal.working_tol, profile.options.max_iter, floors, observe)
    best.table, best.formula, best.passes = raking.table, raking.formula, raking.passes


def solve_interior(best: Incumbent, profile: Profile, observe: Observer) -> None:
    from distcal.solvers import interior  # as for `qp`

    if not best.interrupted:
        interior.solve(best, observe)
    if not best.certified:  # Sweeps get what is left of the budget.
        AdmmSolver(best, observe).solve()


def shifts_logits(options: Options, classes: int) -> bool:
    return DISTANCES[options.distance].by_factors and classes == 2 and options.solver == "auto"


SOLVERS = (
    Solver(
        "logit_shift",
        "shift the logits, in a few passes",
        lambda profile: shifts_logits(profile.options, profile.classes),
        lambda best, _, observe: logit_shift.solve(best, observe),
        seconds=(0.1e-6, 2e-3),
        memory=0.0,
    ),
    Solver(
        "sample",
        "certify the affine table from a sample",
        _sample_applies,
        lambda best, profile, observe: sample.certify(
            best, profile.rows_per_task, profile.options.seed, observe
        ),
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
        lambda best, profile, observe: cuts.solve(
            best, profile.rows_per_task, profile.options.seed, observe
        ),
        seconds=(0.8e-6, 3.0),
        memory=0.5,
    ),
    Solver("qp", "solve with qp", _qp_applies, _solve_qp, seconds=(100e-6, 0.02)),
    Solver(
        "dykstra",
        "sweep with dykstra",
        lambda profile: False,
        lambda best, profile, observe: dykstra.solve(best, profile.options.momentum, observe),
        seconds=(10e-6, 0.05),
    ),
    Solver("admm", "sweep with admm", lambda profile: True, solve_admm),
    Solver(
        "interior",
        "solve by an interior-point method",
        lambda profile: bool(fits_interior(profile, profile.rows)),
        solve_interior,
        seconds=(60e-6, 0.1),
    ),
    Solver(
        "rake",
        "rake in a few passes, and sort to count the order that it breaks",
        lambda profile: False,
        solve_raking,
        seconds=(0.2e-6, 2e-3),
        memory=0.0,
    ),
)
"""`auto` starts from the affine table, and tries those that apply until the gap is met."""


def solvers_for(profile: Profile) -> list[Solver]:
    named = "rake" if profile.options.method == "rake" else profile.options.solver
    if named == "qp" and profile.rows > (most := _most_qp_rows(profile)):
        raise InputError(
            f"--solver qp solves the table as one task, of at most {most:,} rows here, and this "
            f"table needs at least {profile.rows:,}. Use --solver auto."
        )
    return [m for m in SOLVERS if m.name == named or (named == "auto" and m.applies(profile))]


def most_batched_rows(options: Options, gap: float) -> int:
    """The largest stratum that is solved more quickly in a batch, or 0 if none can be."""
    if options.method == "rake":
        return _BATCHED_ROWS
    if options.solver != "auto" or gap < _SWEEPING_GAP or options.promise in ("slack", "none"):
        return 0
    if options.bands:  # It sorts each band on every sweep.
        return min(_BATCHED_BAND_ROWS * options.bands, _BATCHED_ROWS) * (options.ties == "free")
    return _BATCHED_ROWS


def default_gap(values: int, options: Options) -> float:
    """The gap for a table of so many distinct rows × classes."""
    has_qp = options.solver in ("auto", "qp") and DISTANCES[options.distance].is_quadratic
    if values <= 5_000 and has_qp:
        return 1e-8
    return _SWEEPING_GAP if values <= MOST_VALUES_SWEPT_TIGHTLY else 1e-2


def _most_qp_rows(profile: Profile) -> int:
    return min(profile.rows_per_task, _QP_MOST_VALUES // profile.classes)

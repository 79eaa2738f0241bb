"""Where a stratum is solved: merged or not, as one task or across partitions."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from distcal.execution.disk_cache import DiskCache
from distcal.execution.merge import DistinctRows
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import ONE_TASK_VALUES, Limits, sweeps_fit_in_memory
from distcal.execution.whole import run_alone
from distcal.kernels.arrays import Matrix, PerStratum, Vector
from distcal.kernels.strata import NO_NUMBERS
from distcal.options import Options
from distcal.orders import order_for
from distcal.problem import DISTANCES
from distcal.problem.chunks import Scores
from distcal.problem.engine import Engine, OpenEngine, Order
from distcal.problem.formula import Form
from distcal.problem.problem import Problem
from distcal.problem.solved_map import SolvedMap
from distcal.problem.strata_maps import MapPart
from distcal.progress import Observer, Progress
from distcal.solvers import solving
from distcal.solvers.evidence import as_bits
from distcal.solvers.journal import Journal
from distcal.solvers.methods import Profile, default_gap, shifts_logits
from distcal.solvers.solving import Solution
from distcal.storage.journals import Store

_ALWAYS_MERGED_VALUES = 25_000


@dataclass(frozen=True)
class Extent:
    rows: int
    weight: float
    distinct_rows: int
    """It is an estimate."""


class Solved(NamedTuple):
    """The results of some strata, chunked as their scores are."""

    q: Partitions[Matrix]
    evidence: PerStratum
    maps: list[MapPart]
    """If several parts have a stratum, the last is its map."""


@dataclass(frozen=True)
class Setting:
    """What is the same for every stratum on one rung of a job."""

    options: Options
    limits: Limits
    gap: float | None = None
    """The default gap, if it is not to follow each stratum's own size."""
    batched_rows: int = 0
    """Strata of up to so many rows are solved together."""
    is_fallback: bool = False
    """Whether a stronger order was given up for this one. Raking then lifts zeros if it must."""
    judges_spread: bool = True
    is_brief: bool = False
    """Whether to stop before the interior-point solver."""
    rows_differ: bool = False
    """Whether nearly all of the table's rows are distinct, so that merging would gain little."""

    @property
    def forced_apart(self) -> bool:
        return self.options.partition_rows is not None and self.sweeps_forced

    @property
    def sweeps_forced(self) -> bool:
        return self.options.solver in ("admm", "dykstra")


def merges(options: Options, classes: int) -> bool:
    """Not under stable ties, which order identical rows, nor for a solve of a few passes."""
    few_passes = options.method == "rake" or shifts_logits(options, classes)
    return options.tie_rule != "stable" and not few_passes


def merging_pays(extent: Extent, classes: int, setting: Setting) -> bool:
    """A shuffle costs more than the few passes that certify a huge table, but less than sweeps."""
    if not merges(setting.options, classes):
        return False
    # Up to a size, the count of distinct rows chooses the gap, and whether to use `qp`.
    decides = setting.gap is None or DISTANCES[setting.options.distance].is_quadratic
    if setting.rows_differ and not (decides and extent.rows * classes <= _ALWAYS_MERGED_VALUES):
        return False
    if extent.rows * classes <= ONE_TASK_VALUES:
        return True
    sweeping = setting.sweeps_forced or extent.distinct_rows <= setting.limits.one_task_rows
    return extent.distinct_rows <= extent.rows / (2 if sweeping else 10)


def profile_of(rows: int, classes: int, scores: Partitions[Scores], setting: Setting) -> Profile:
    """What decides the solvers for a stratum. `rows` are those left after any merging."""
    most = setting.limits.one_task_rows
    whole = len(scores) == 1 or (rows <= most and not setting.forced_apart)
    few_scores = not whole and order_for(setting.options).find_banding(scores) is not None
    gap = setting.options.gap or setting.gap or default_gap(rows * classes, setting.options)
    return Profile(
        setting.options,
        rows,
        classes,
        gap,
        most,
        whole,
        few_scores,
        setting.is_fallback,
        setting.judges_spread,
        setting.is_brief,
    )


def solve(
    scores: Partitions[Scores],
    extent: Extent,
    shares: Vector,
    setting: Setting,
    store: Store | Journal,
    observe: Observer,
) -> Solved:
    """Solve one stratum."""
    options, runner, classes = setting.options, scores.runner, len(shares)
    rows, distinct, given = extent.rows, None, scores
    order = order_for(options).fitted_to(scores, observe)
    if merging_pays(extent, classes, setting):
        observe(Progress("merging identical rows"))
        least_buckets = len(scores) if setting.forced_apart else 1
        distinct = DistinctRows(scores, setting.limits.partition_rows, least_buckets)
        scores, rows = distinct.scores, distinct.count
    profile = profile_of(rows, classes, scores, setting)
    task = shares, extent.weight / rows, profile, store

    if profile.whole:
        result = run_alone(runner, _solve_whole, observe, scores.parts, order, *task)
        solved, evidence = runner.call(itemgetter(1, 2), result).get()
        table = None
        if solved.forms[0] == Form.BY_ROW:
            table = scores.like(runner.call(_piece, result, i) for i in range(len(scores)))
    else:
        fits = sweeps_fit_in_memory(rows * classes, runner.resources)
        cache = DiskCache(None if fits or isinstance(store, Journal) else store.scratch)
        engine = PartitionedEngine(scores, order, options.seed, cache)
        solved, found, evidence = _solve_on(engine, observe, *task, remote=runner.name != "local")
        table, evidence["partitions"] = cast(Partitions[Matrix] | None, found), len(scores)

    if distinct is not None:
        evidence["path"] |= as_bits(["merge"])
        evidence["distinct_rows"], table = rows, table and distinct.expand(table)
    return Solved(table or given.view(_mapped, solved), evidence, [(np.array([0]), solved)])


def _mapped(scores: Scores, solved: SolvedMap) -> Matrix:
    return solved.results(scores.p, scores.keys, NO_NUMBERS)


def _solve_on(
    engine: Engine,
    observe: Observer,
    shares: Vector,
    mean_weight: float,
    profile: Profile,
    store: Store | Journal,
    remote: bool = False,
) -> Solution:
    observe(Progress("bounding"))
    problem = Problem(engine, DISTANCES[profile.options.distance], shares, np.array([mean_weight]))
    journal = store if isinstance(store, Journal) else store.journal(engine.scores, remote)
    return solving.solve(problem, profile, journal, observe)


def _solve_whole(
    open_engine: OpenEngine, observe: Observer, chunks: list[Scores], order: Order, *task: Any
) -> tuple[Any, ...]:
    found = _solve_on(open_engine(Scores.concatenate(chunks), order), observe, *task)
    ends = np.cumsum([len(chunk.weight) for chunk in chunks])
    return found.table and found.table.sum(np.hsplit, ends[:-1]).get(), found.map, found.evidence


def _piece(result: tuple[list[Matrix], ...], index: int) -> Matrix:
    return np.ascontiguousarray(result[0][index])

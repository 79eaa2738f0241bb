"""Where a stratum is solved: merged or not, as one task or across partitions."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, cast

import numpy as np

from distcal.execution.disk_cache import DiskCache
from distcal.execution.merge import DistinctRows
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import ONE_TASK_CELLS, Limits, sweeps_fit_in_memory
from distcal.execution.whole import run_alone
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.problem.chunks import Chunked, Scores
from distcal.problem.engine import Engine, OpenEngine, Order
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress
from distcal.projections import order_for
from distcal.solvers import methods
from distcal.solvers.journal import Journal
from distcal.solvers.methods import Evidence, Profile, default_gap
from distcal.storage.journals import Store


@dataclass(frozen=True)
class Extent:
    rows: int
    weight: float
    distinct_rows: int
    """It is an estimate."""


@dataclass(frozen=True)
class Setting:
    """What is the same for every stratum of a job."""

    options: Options
    limits: Limits
    gap: float | None = None
    """The default gap, if it is not to follow each stratum's own size."""

    @property
    def forced_apart(self) -> bool:
        return self.options.partition_rows is not None and self.sweeps_forced

    @property
    def sweeps_forced(self) -> bool:
        return self.options.solver in ("admm", "dykstra")


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    distinct_rows: int | None
    """None if they were not merged, and so not counted."""
    partitions: int
    """The solver worked on this many."""


def merging_pays(extent: Extent, classes: int, setting: Setting) -> bool:
    """A shuffle costs more than the few passes that certify a huge table, but less than sweeps."""
    if setting.options.tie_rule == "stable":  # Identical rows are then ordered, and stay apart.
        return False
    if setting.options.method == "rake":  # It takes only a few passes.
        return False
    if extent.rows * classes <= ONE_TASK_CELLS:
        return True
    sweeping = setting.sweeps_forced or extent.distinct_rows <= setting.limits.one_task_rows
    return extent.distinct_rows <= extent.rows / (2 if sweeping else 10)


def profile_of(rows: int, classes: int, scores: Partitions[Scores], setting: Setting) -> Profile:
    """What decides the solvers for a stratum. `rows` are those left after any merging."""
    most = setting.limits.one_task_rows
    whole = len(scores) == 1 or (rows <= most and not setting.forced_apart)
    few_scores = not whole and order_for(setting.options).find_banding(scores) is not None
    gap = setting.options.gap or setting.gap or default_gap(rows * classes, setting.options)
    return Profile(setting.options, rows, classes, gap, most, whole, few_scores)


def solve(
    scores: Partitions[Scores],
    extent: Extent,
    shares: Vector,
    setting: Setting,
    store: Store | Journal,
    observe: Observer,
) -> tuple[Partitions[Matrix], Outcome]:
    """Solve one stratum. The result is chunked as the input is."""
    options, runner, classes = setting.options, scores.runner, len(shares)
    rows, distinct = extent.rows, None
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
        evidence, partitions = runner.call(itemgetter(1), result).get(), 1
        q = scores.like(runner.call(_piece, result, i) for i in range(len(scores)))
    else:
        spills = isinstance(store, Store) and not sweeps_fit_in_memory(
            rows * classes, runner.resources
        )
        cache = DiskCache(cast(Store, store).scratch if spills else None)
        engine = PartitionedEngine(scores, order, options.seed, cache)
        table, evidence = _solve_on(engine, observe, *task, remote=runner.name != "local")
        q, partitions = cast(Partitions[Matrix], table), len(scores)

    if distinct is None:
        return q, Outcome(evidence, None, partitions)
    evidence = replace(evidence, path=["merge", *evidence.path])
    return distinct.expand(q), Outcome(evidence, distinct.count, partitions)


def _solve_on(
    engine: Engine,
    observe: Observer,
    shares: Vector,
    mean_weight: float,
    profile: Profile,
    store: Store | Journal,
    remote: bool = False,
) -> tuple[Chunked[Matrix], Evidence]:
    observe(Progress("bounding"))
    problem = Problem(engine, Euclidean(), shares, mean_weight)
    journal = store if isinstance(store, Journal) else store.journal(engine.scores, remote)
    return methods.solve(problem, profile, journal, observe)


def _solve_whole(
    open_engine: OpenEngine, observe: Observer, chunks: list[Scores], order: Order, *task: Any
) -> tuple[list[Matrix], Evidence]:
    table, evidence = _solve_on(open_engine(Scores.concatenate(chunks), order), observe, *task)
    ends = np.cumsum([len(chunk.weight) for chunk in chunks])
    return table.sum(np.hsplit, ends[:-1]).get(), evidence


def _piece(result: tuple[list[Matrix], Evidence], index: int) -> Matrix:
    return np.ascontiguousarray(result[0][index])

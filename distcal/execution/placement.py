"""Where a stratum is solved: merged or not, as one task or across partitions."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from distcal.execution.disk_cache import DiskCache
from distcal.execution.merge import DistinctRows
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import ONE_TASK_CELLS, Limits, sweeps_fit_in_memory
from distcal.execution.whole import run_alone
from distcal.kernels.arrays import Matrix, PerStratum, Vector
from distcal.options import Options
from distcal.problem import DISTANCES
from distcal.problem.chunks import Scores
from distcal.problem.engine import Engine, OpenEngine, Order
from distcal.problem.maps import RisingMap
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress
from distcal.projections import order_for
from distcal.solvers import methods
from distcal.solvers.journal import Journal
from distcal.solvers.methods import (
    EVIDENCE,
    Evidence,
    Profile,
    Solution,
    as_bits,
    default_gap,
    shifts_logits,
)
from distcal.storage.journals import Store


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
    map: RisingMap | None = None
    """The map that made the results, if one did."""


@dataclass(frozen=True)
class Setting:
    """What is the same for every stratum on one rung of a job."""

    options: Options
    limits: Limits
    gap: float | None = None
    """The default gap, if it is not to follow each stratum's own size."""
    compiled_rows: int = 0
    """Strata of up to so many rows are solved in a compiled loop."""
    is_fallback: bool = False
    """Whether a stronger order was given up for this one. Raking then lifts zeros if it must."""
    is_brief: bool = False

    @property
    def forced_apart(self) -> bool:
        return self.options.partition_rows is not None and self.sweeps_forced

    @property
    def sweeps_forced(self) -> bool:
        return self.options.solver in ("admm", "dykstra")


def merges(options: Options, classes: int) -> bool:
    """Not under stable ties, which order identical rows, nor for a solve of a few passes."""
    brief = options.method == "rake" or shifts_logits(options, classes)
    return options.tie_rule != "stable" and not brief


def merging_pays(extent: Extent, classes: int, setting: Setting) -> bool:
    """A shuffle costs more than the few passes that certify a huge table, but less than sweeps."""
    if not merges(setting.options, classes):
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
    return Profile(
        setting.options,
        rows,
        classes,
        gap,
        most,
        whole,
        few_scores,
        setting.is_fallback,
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
        evidence, made_by = runner.call(itemgetter(1, 2), result).get()
        q = scores.like(runner.call(_piece, result, i) for i in range(len(scores)))
    else:
        fits = sweeps_fit_in_memory(rows * classes, runner.resources)
        cache = DiskCache(None if fits or isinstance(store, Journal) else store.scratch)
        engine = PartitionedEngine(scores, order, options.seed, cache)
        table, evidence, made_by = _solve_on(engine, observe, *task, remote=runner.name != "local")
        q, evidence = cast(Partitions[Matrix], table), evidence._replace(partitions=len(scores))

    if distinct is not None:
        evidence = evidence._replace(path=evidence.path | as_bits(["merge"]), distinct_rows=rows)
        q = distinct.expand(q)
    return Solved(q, np.array([evidence], EVIDENCE), made_by)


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
    problem = Problem(engine, DISTANCES[profile.options.distance], shares, mean_weight)
    journal = store if isinstance(store, Journal) else store.journal(engine.scores, remote)
    return methods.solve(problem, profile, journal, observe)


def _solve_whole(
    open_engine: OpenEngine, observe: Observer, chunks: list[Scores], order: Order, *task: Any
) -> tuple[Any, ...]:
    found = _solve_on(open_engine(Scores.concatenate(chunks), order), observe, *task)
    ends = np.cumsum([len(chunk.weight) for chunk in chunks])
    return found.table.sum(np.hsplit, ends[:-1]).get(), found.evidence, found.map


def _piece(result: tuple[list[Matrix], Evidence], index: int) -> Matrix:
    return np.ascontiguousarray(result[0][index])

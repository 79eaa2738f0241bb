"""Where a table is solved: merged or not, as one task or across partitions."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Literal, cast

import numpy as np

from distcal.engines.banding import order_for
from distcal.engines.merge import DistinctRows
from distcal.engines.partitioned import PartitionedEngine
from distcal.engines.partitions import Partitions
from distcal.engines.shelf import Shelf
from distcal.engines.sizing import ONE_TASK_CELLS, Limits, sweeps_fit_in_memory
from distcal.engines.store import Store
from distcal.engines.whole import run_alone
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.order import Order
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.solvers import strategy
from distcal.solvers.engine import OpenEngine, Scores
from distcal.solvers.strategy import Brief, Evidence


@dataclass(frozen=True)
class Extent:
    rows: int
    weight: float
    distinct_rows: int
    """An estimate."""


@dataclass(frozen=True)
class Setting:
    """What is the same for every stratum of a job."""

    options: Options
    limits: Limits
    store: Store

    @property
    def forced_apart(self) -> bool:
        return self.options.partition_rows is not None and self.sweeps_forced

    @property
    def sweeps_forced(self) -> bool:
        return self.options.solver in ("admm", "dykstra")

    def within(self, scope: str) -> "Setting":
        return replace(self, store=self.store.within(scope))


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    distinct_rows: int | None
    """None if they were not merged, and so not counted."""
    partitions: int
    """How many the solver worked on."""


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


def place(rows: int, partitions: int, setting: Setting) -> Literal["one task", "partitions"]:
    fits = rows <= setting.limits.one_task_rows and not setting.forced_apart
    return "one task" if fits or partitions == 1 else "partitions"


def solve(
    scores: Partitions[Scores], extent: Extent, shares: Vector, setting: Setting, observe: Observer
) -> tuple[Partitions[Matrix], Outcome]:
    """The result is chunked as the input is."""
    options, limits, classes = setting.options, setting.limits, len(shares)
    rows, distinct = extent.rows, None
    if options.bands:
        observe(Progress("finding the bands"))
    order = order_for(scores, options)
    if merging_pays(extent, classes, setting):
        observe(Progress("merging identical rows"))
        least_buckets = len(scores) if setting.forced_apart else 1
        distinct = DistinctRows(scores, limits.partition_rows, least_buckets)
        scores, rows = distinct.scores, distinct.count
    if options.solver == "qp":
        strategy.require_qp_fits(rows, classes, limits.one_task_rows)
    gap = options.gap or strategy.default_gap(rows * classes, options.solver)
    brief = Brief(shares, gap, extent.weight / rows, limits.one_task_rows)

    if place(rows, len(scores), setting) == "one task":
        runner, partitions = scores.runner, 1
        result = run_alone(runner, _solve_here, observe, scores.parts, order, brief, setting)
        evidence = runner.call(itemgetter(1), result).get()
        q = scores.like(runner.call(_piece, result, i) for i in range(len(scores)))
    else:
        cramped = not sweeps_fit_in_memory(rows * classes, scores.runner.resources)
        shelf = Shelf(setting.store.scratch if cramped else None)
        engine = PartitionedEngine(scores, order, options.seed, shelf)
        journal = setting.store.journal(scores)
        table, evidence = strategy.solve(engine, brief, options, journal, observe)
        q, partitions = cast(Partitions[Matrix], table), len(scores)

    if distinct is None:
        return q, Outcome(evidence, None, partitions)
    evidence = replace(evidence, path=["merge", *evidence.path])
    return distinct.expand(q), Outcome(evidence, distinct.count, partitions)


def _solve_here(
    open_engine: OpenEngine,
    observe: Observer,
    chunks: list[Scores],
    order: Order,
    brief: Brief,
    setting: Setting,
) -> tuple[list[Matrix], Evidence]:
    engine = open_engine(Scores.concatenate(chunks), order)
    journal = setting.store.journal(cast(Partitions[Scores], engine.scores))
    table, evidence = strategy.solve(engine, brief, setting.options, journal, observe)
    ends = np.cumsum([len(chunk.weight) for chunk in chunks])
    return table.sum(np.hsplit, ends[:-1]).get(), evidence


def _piece(result: tuple[list[Matrix], Evidence], index: int) -> Matrix:
    return np.ascontiguousarray(result[0][index])

"""Where a table is solved: merged or not, as one task or across partitions."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import cast

import numpy as np

from distcal.engines.merge import DistinctRows, concatenate
from distcal.engines.partitioned import PartitionedEngine
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner, Runner
from distcal.engines.whole import WholeEngine
from distcal.kernels.arrays import Matrix, Vector
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.solvers import strategy
from distcal.solvers.engine import Engine, Scores
from distcal.solvers.strategy import Evidence

_PARTITION_CELLS = 4_000_000
# A constant, not the memory to hand, so that the result does not depend on the cluster's size.
_ONE_TASK_CELLS = 10_000_000
_ONE_TASK_BYTES_PER_CELL = 250  # a solve's peak, with room to stay under Dask's spilling mark


@dataclass(frozen=True)
class Solved:
    q: Partitions[Matrix]
    """Chunked as the input was."""
    evidence: Evidence
    distinct_rows: int
    partitions: int
    """How many the solver worked on."""


def rows_per_partition(options: Options, classes: int) -> int:
    return options.partition_rows or max(1, _PARTITION_CELLS // classes)


def engine_for(scores: Partitions[Scores], options: Options) -> Engine:
    if len(scores) == 1:
        return WholeEngine(scores, options.ties)
    return PartitionedEngine(scores, options.ties, options.seed)


def solve(
    scores: Partitions[Scores], rows: int, shares: Vector, options: Options, observe: Observer
) -> Solved:
    classes = len(shares)
    forced_apart = options.partition_rows is not None and options.solver in ("admm", "dykstra")
    observe(Progress("merging identical rows"))
    least_buckets = len(scores) if forced_apart else 1
    distinct = DistinctRows(scores, rows_per_partition(options, classes), least_buckets)
    gap = options.gap or strategy.default_gap(distinct.count * classes, options.solver)
    # Stable ties order identical rows by position, so they are counted but must stay apart.
    merging = options.ties != "stable"
    if merging:
        scores, rows = distinct.scores, distinct.count

    rows_per_task = options.partition_rows or _one_task_cells(scores.runner) // classes
    if options.solver == "qp":
        strategy.require_qp_fits(rows, classes, rows_per_task)
    if len(scores) == 1 or (rows <= rows_per_task and not forced_apart):
        q, evidence = _solve_as_one_task(scores, shares, options, gap, observe)
        partitions = 1
    else:
        table, evidence = strategy.solve(engine_for(scores, options), shares, options, gap, observe)
        q, partitions = cast(Partitions[Matrix], table), len(scores)

    if merging:
        q, evidence = distinct.expand(q), replace(evidence, path=["merge", *evidence.path])
    return Solved(q, evidence, distinct.count, partitions)


def _one_task_cells(runner: Runner) -> int:
    memory = runner.task_memory()
    return min(_ONE_TASK_CELLS, memory // _ONE_TASK_BYTES_PER_CELL) if memory else _ONE_TASK_CELLS


def _solve_as_one_task(
    scores: Partitions[Scores], shares: Vector, options: Options, gap: float, observe: Observer
) -> tuple[Partitions[Matrix], Evidence]:
    runner = scores.runner
    with runner.relay(observe) as relayed:
        result = runner.call(_solve_here, scores.parts, shares, options, gap, relayed)
        evidence = runner.call(itemgetter(1), result).get()
    return scores.like(runner.call(_piece, result, i) for i in range(len(scores))), evidence


def _solve_here(
    chunks: list[Scores], shares: Vector, options: Options, gap: float, observe: Observer
) -> tuple[list[Matrix], Evidence]:
    engine = WholeEngine(Partitions(InlineRunner(), [concatenate(chunks)]), options.ties)
    table, evidence = strategy.solve(engine, shares, options, gap, observe)
    ends = np.cumsum([len(chunk.weight) for chunk in chunks])
    return table.sum(np.hsplit, ends[:-1]).get(), evidence


def _piece(result: tuple[list[Matrix], Evidence], index: int) -> Matrix:
    return np.ascontiguousarray(result[0][index])

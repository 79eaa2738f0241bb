"""How much a task may hold. All sizes are bytes; `docs/scale.md` gives their measurement.

Defaults are constants that shrink only on small workers, so that a result does not depend on the
cluster that happened to compute it.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from distcal.errors import InputError
from distcal.execution.runner import Resources
from distcal.options import Options

ONE_TASK_VALUES = 10_000_000
IDLE_WORKER = 350_000_000  # Python, with the libraries and compiled kernels loaded
SWEEP_STATE_PER_VALUE = 70  # held by the cluster, in memory or spilled, during distributed sweeps

_PARTITION_VALUES = 1 << 22  # at 4 classes, the row group that most Parquet writers make
_LARGEST_TASK = 512_000_000
_TASK_PER_VALUE = 48
_TASK_PER_INPUT_BYTE = 3  # as read, as decoded, and as encoded again
_ONE_TASK_PER_VALUE = 200


class Batching(NamedTuple):
    """How small strata are gathered. A checkpoint's folders follow from this."""

    least_rows: int = 20_000
    """In a task's strata, so that small ones fill their sweeps."""
    least_strata: int = 2
    """With fewer small strata, each is solved alone."""


@dataclass(frozen=True)
class Limits:
    partition_rows: int
    one_task_rows: int
    """The largest table that is solved whole."""
    task_bytes_per_row: int
    batching: Batching = Batching()  # noqa: RUF009


def limits_for(options: Options, classes: int, row_bytes: int, resources: Resources) -> Limits:
    """`row_bytes` is the width of a row of the input, with the columns that only pass through."""
    per_row = _TASK_PER_INPUT_BYTE * row_bytes + _TASK_PER_VALUE * classes
    budget, one_task_values = _LARGEST_TASK, ONE_TASK_VALUES
    if resources.memory is not None:
        spare = max(resources.memory - IDLE_WORKER, 0)
        budget = min(budget, spare // (2 * resources.slots))  # The other half holds results.
        one_task_values = min(one_task_values, spare // _ONE_TASK_PER_VALUE)
    if options.partition_rows is not None:
        return Limits(options.partition_rows, options.partition_rows, per_row)
    one_task_rows = max(1, one_task_values // classes)
    rows = max(1, min(_PARTITION_VALUES // classes, budget // per_row, one_task_rows))
    return Limits(rows, one_task_rows, per_row)


def cluster_memory(resources: Resources) -> float:
    """The state that all workers together hold before they spill."""
    if resources.memory is None:
        return math.inf
    return resources.workers * max(0.7 * resources.memory - IDLE_WORKER, 0)


def shuffle_bytes(rows: int, stored_rows: int, classes: int, by_row: bool) -> int:
    """The rows in their packets and in any stored bins, and results that go back by row."""
    return (rows + stored_rows) * (8 * classes + 12) + rows * 16 * classes * by_row


def sweeps_fit_in_memory(values: int, resources: Resources) -> bool:
    return values * SWEEP_STATE_PER_VALUE <= cluster_memory(resources)


def require_tasks_fit(limits: Limits, rows: int, resources: Resources) -> int:
    """Refuse partitions of so many rows if a worker cannot hold them. Returns what it needs."""
    needed = IDLE_WORKER + resources.slots * rows * limits.task_bytes_per_row
    if resources.memory is not None and needed > resources.memory:
        raise InputError(
            f"Partitions of {rows:,} rows need about {in_units(needed)} in a worker, but the limit "
            f"is {in_units(resources.memory)}. Lower --partition-rows or leave it out, or raise "
            "the workers' --memory-limit."
        )
    return needed


def require_solve_fits(rows: int, classes: int, resources: Resources) -> None:
    needed = IDLE_WORKER + rows * classes * _ONE_TASK_PER_VALUE
    if resources.memory is not None and needed > resources.memory:
        raise InputError(
            f"Solving {rows:,} rows on one worker needs about {in_units(needed)}, but a worker's "
            f"limit is {in_units(resources.memory)}. Lower --partition-rows or leave it out, or "
            "raise the workers' --memory-limit."
        )


def even_spans(rows: int, most_rows: int) -> list[tuple[int, int]]:
    """The fewest (start, length) that cover the rows, as equal as can be."""
    count = -(-rows // most_rows)
    edges = [rows * k // count for k in range(count + 1)] if count else []
    return [(start, stop - start) for start, stop in pairwise(edges)]


def in_units(size: float) -> str:
    for unit, name in (1e12, "TB"), (1e9, "GB"), (1e6, "MB"):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e3:,.1f} kB"

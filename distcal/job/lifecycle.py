"""The life of every job: check the rows, plan, fit a map, apply it while measuring, and publish."""

import time
import warnings
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar

from distcal.errors import CalibrationWarning
from distcal.execution.partitions import Partitions
from distcal.execution.runner import Runner
from distcal.execution.sizing import limits_for
from distcal.job.containers import Container
from distcal.job.files import Files
from distcal.job.record import Record, now
from distcal.kernels.arrays import Matrix
from distcal.notes import Note, coded
from distcal.options import Options
from distcal.progress import Observer
from distcal.storage.checkpoint import open_checkpoint, require_same_job
from distcal.storage.journals import Store
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.tables.validation.columns import Columns

R = TypeVar("R", bound=Record)

_RESUMING = Note(
    "resumable",
    "With a higher --max-iter, the job goes on from its checkpoint. A change to the input, the "
    "totals or the order needs a new --checkpoint folder.",
)


class Job(ABC, Generic[R]):
    """What is particular to a command. Making one reads no row. Its steps run in this order."""

    record_type: type[R]
    columns: Columns
    """`check` may add results, if only the rows show how many there are."""
    options: Options
    observe: Observer
    q: Partitions[Matrix]
    """After `apply`, the results for every row of the table."""

    @property
    def width(self) -> int:
        """How many numbers a task holds for each row."""
        return len(self.columns.classes)

    @property
    def facts(self) -> Any:
        """All that shapes the output besides the table and the options, for JSON."""
        return None

    def reserve(self, files: Files, reused: R | None) -> None:
        """Check any files of its own, before any work."""

    @abstractmethod
    def check(self, table: Table) -> None:
        """Read the rows, and refuse bad ones or totals that do not fit them."""

    def plan(self, files: Files) -> Any:
        """Refuse work that would not fit the cluster or the disks."""

    @property
    def identity(self) -> dict[str, Any]:
        """All that the state in a checkpoint depends on."""
        return {}

    def fit(self, store: Store) -> None:
        """Find the map from a row to its results, unless the job was given one."""

    @abstractmethod
    def apply(self, writer: Writer | None) -> R:
        """Apply the map and measure the results, in one pass with any writing."""

    def finish(self, files: Files, record: R) -> None:
        """Write its report and any other files. This comes last, so a failure loses no result."""

    def renew(self, files: Files, reused: R) -> R:
        """The same for an output that is reused, where those files are missing."""
        self.finish(files, reused)
        return reused


def run_job(job: Job[R], files: Files) -> R:
    """From files to files."""
    began = time.perf_counter()
    reused = files.reusable(job.facts, job.record_type)
    job.reserve(files, reused)
    if reused is not None:
        files.destination.renew_outer_summary(reused.to_dict(), files.inputs)
        return files.as_reused(job.renew(files, reused))

    files.require_free(job.columns)
    with (
        files.staging() as staging,
        files.opened(job.width, job.observe, staging) as (table, scratch),
    ):
        job.check(table)
        _admit(job, files)
        writer = files.writer(staging, job.columns, table)
        saved = files.checkpoint and open_checkpoint(files.checkpoint, job.identity)
        job.fit(Store(scratch / "state", saved, files.checkpoint_every))
        record = job.apply(writer)
        record.warnings[:0] = coded("partition_keys", writer.notes)
        record.warnings.extend([_RESUMING] if saved and record.status == "iteration_limit" else [])
        staged = writer.finish(table) if files.keeps(record) else None
        record = files.publish(_timed(record, began), staged, job.facts)
        job.finish(files, record)
    return record


def plan_job(job: Job[R], files: Files) -> tuple[Any, list[str]]:
    """Every check that `run_job` makes before it fits. Returns the job's plan, and notes."""
    reused, notes = files.reusable(job.facts, job.record_type), []
    job.reserve(files, reused)
    if reused is not None:
        files = replace(files, destination=replace(files.destination, overwrite=True))
        notes.append(f"{files.name} would be reused, so none of this would run.")
    files.require_free(job.columns)
    with (
        files.destination.staging()
        if files.request.cluster.is_joined
        else nullcontext() as staging,
        files.opened(job.width, job.observe, staging, resuming=False) as (table, _),
    ):
        job.check(table)
        plan, keys = _admit(job, files), files.keys(job.columns)
        return plan, notes + (keys.folders(table).notes if keys else [])


def run_in_memory(
    job: Job[R], container: Container, runner: Runner, weights: Any = None, stacklevel: int = 3
) -> tuple[R, Any, Any]:
    """On a table that the caller holds. Returns the record, the results and the whole table."""
    began, columns = time.perf_counter(), job.columns
    limits = limits_for(job.options, job.width, 8 * len(columns.inputs), runner.resources)
    job.check(container.open(runner, columns, weights, limits))
    job.fit(Store())
    record = _timed(job.apply(None), began)
    if not record.converged:
        warnings.warn(f"{record.status}: {record.warnings[-1]}", CalibrationWarning, stacklevel)
    return record, *container.results(job.q, job.columns)


def _admit(job: Job[R], files: Files) -> Any:
    if files.checkpoint is not None:
        require_same_job(files.checkpoint, job.identity)
    return job.plan(files)


def _timed(record: R, began: float) -> R:
    return replace(record, seconds=time.perf_counter() - began, finished_at=now())

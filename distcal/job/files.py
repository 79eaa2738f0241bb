"""What a job reads and writes, and how it knows an output that it has already made.

A record's `job_key` is a digest of the job, then one of the output. The second shows that the
record still describes the files that are there.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from distcal.build import BUILD
from distcal.defaults import SECONDS_BETWEEN_SAVES
from distcal.errors import InputError
from distcal.job.record import Record
from distcal.job.request import Request
from distcal.notes import Note
from distcal.progress import Observer
from distcal.storage.checkpoint import require_usable
from distcal.storage.folders import within
from distcal.storage.paths import Location, PathName, locate, locate_if_given, shown
from distcal.storage.patterns import lies_in
from distcal.storage.single_file import SingleFile, side_file
from distcal.tables.formats.listing import digest
from distcal.tables.formats.source import Table
from distcal.tables.output.destination import Destination
from distcal.tables.output.partitioning import Keys
from distcal.tables.output.reach import SharedFolder
from distcal.tables.output.write import Writer, require_writable_as
from distcal.tables.validation.columns import Columns

R = TypeVar("R", bound=Record)

_MOST_BYTES_READ = 128_000_000  # Every run pays for this, in one process.


@dataclass(frozen=True)
class Files:
    request: Request
    destination: Destination
    name: str
    """The output's, as messages show it."""
    inputs: list[Location]
    report: PathName | None = None
    reuse: bool = False
    keep_unconverged: bool = False
    checkpoint: Location | None = None
    checkpoint_every: float = SECONDS_BETWEEN_SAVES

    @classmethod
    def of(
        cls,
        request: Request,
        others: Sequence[PathName],
        output: PathName,
        summary: PathName | None,
        overwrite: bool,
        partition_by: str | Sequence[str] | None,
        checkpoint: PathName | None = None,
        **more: Any,
    ) -> "Files":
        """`others` are the files that the job reads besides its table."""
        destination = Destination.of(output, summary, overwrite, partition_by)
        inputs, saved = [request.path, *map(locate, others)], locate_if_given(checkpoint)
        return cls(request, destination, shown(output), inputs, checkpoint=saved, **more)

    def keys(self, columns: Columns) -> Keys | None:
        return Keys.of(self.destination.partition_by, self.request.source, columns)

    def keeps(self, record: Record) -> bool:
        return record.converged or self.keep_unconverged

    def reusable(self, facts: Any, kind: type[R]) -> R | None:
        """The record of the output, if this very job made it and `reuse` is set."""
        job, output = self._digest(facts), self.destination.output
        stored = (self.destination.stored_summary() if self.reuse else None) or {}
        key = str(stored.get("job_key"))
        if not (key.startswith(job) and output.exists() and key == _job_key(job, output)):
            return None
        return record if self.keeps(record := kind(**stored)) else None

    def as_reused(self, record: R) -> R:
        note = Note(
            "reused", f"Reused {self.name}, which was made from the same input and options."
        )
        return replace(record, output=self.name, warnings=[note, *record.warnings], reused=True)

    def require_free(self, columns: Columns) -> None:
        request, output = self.request, self.destination.output
        self.keys(columns)
        self.destination.require_free(self.inputs)
        require_writable_as(self.destination.kind, request.source, columns)
        for flag, folder in ("--checkpoint", self.checkpoint), ("--scratch", request.scratch):
            if folder and (lies_in(folder, request.path) or within(folder, output)):
                raise InputError(
                    f"{flag} {folder} lies in the input or the output. Choose another."
                )
        if self.checkpoint is not None:
            require_usable(self.checkpoint)

    def staging(self) -> AbstractContextManager[SharedFolder]:
        return self.destination.staging(self.checkpoint)

    def opened(
        self, width: int, observe: Observer, staging: SharedFolder | None, resuming: bool = True
    ) -> AbstractContextManager[tuple[Table, Location]]:
        return self.request.opened(width, observe, staging, self.checkpoint, resuming)

    def writer(self, staging: SharedFolder, columns: Columns, table: Table) -> Writer:
        from_text = self.request.source.from_text
        writer = Writer(
            staging.folder, self.destination.kind, columns, from_text, self.keys(columns)
        )
        writer.admit(table)
        return writer

    def publish(self, record: R, staged: Location | None, facts: Any) -> R:
        """The staged output with its record, or the record alone."""
        destination = self.destination

        def of_attempt(place: Location) -> dict[str, Any]:
            words = (
                f"{destination.output} is still an earlier run's. The summary of this attempt is "
                f"{place}."
            )
            record.warnings.extend(
                [Note("earlier_output_kept", words)] * destination.output.exists()
            )
            return record.to_dict()

        if staged is None:
            destination.record_attempt(of_attempt)
            return replace(record)
        parts, key = destination.part_names(staged), _job_key(self._digest(facts), staged)
        record = replace(record, output=self.name, output_parts=parts, job_key=key)
        destination.publish(staged, record.to_dict())
        return record

    def page(self, reused: Record | None, label: str | None = None) -> "Page | None":
        """The report to write, unless there is none or it is the reused output's already."""
        report, destination = locate_if_given(self.report), self.destination
        if (
            self.report is None
            or report is None
            or (reused and report.is_file() and report.read_bytes().endswith(_mark(reused, label)))
        ):
            return None
        if within(report, destination.output):
            raise InputError(
                f"--report {shown(self.report)} lies in the output. Choose a path outside it."
            )
        others = [*self.inputs, destination.summary]
        file = side_file(self.report, "--report", ".html", destination.overwrite, others)
        return Page(file, label) if file else None

    @cached_property
    def _table_digest(self) -> str:
        """Taken once, before any row is read."""
        return digest(self.request.path, _MOST_BYTES_READ, this_copy=True)

    def _digest(self, facts: Any) -> str:
        options, keys = asdict(self.request.options), self.destination.partition_by
        text = json.dumps([self._table_digest, facts, options, keys, BUILD])
        return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Page:
    file: SingleFile
    label: str | None

    def write(self, html: str, record: Record) -> None:
        self.file.write(html.encode() + _mark(record, self.label))


def _job_key(job: str, output: Location) -> str:
    return f"{job}-{digest(output, _MOST_BYTES_READ)}"


def _mark(record: Record, label: str | None) -> bytes:
    """A report's last line, which says what it is a report of."""
    subject = hashlib.sha256(json.dumps([record.job_key, label]).encode()).hexdigest()[:32]
    return f"\n<!-- {subject} -->\n".encode()

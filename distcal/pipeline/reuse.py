"""Knowing an output that this very job has already made.

A summary's `job_key` is a digest of the job, then one of the output. The second shows that the
summary still describes the files that are there.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from distcal.build import BUILD
from distcal.notes import Note
from distcal.pipeline.request import JobRequest, Request
from distcal.pipeline.summary import Summary
from distcal.storage.paths import Location
from distcal.tables.formats.listing import digest
from distcal.tables.output.destination import Destination

_MOST_BYTES_READ = 128_000_000  # Every run pays for this, in one process.


class Recorded(Protocol):
    """Any command's summary."""

    @property
    def job_key(self) -> str | None: ...

    @property
    def warnings(self) -> list[str]: ...

    def to_json(self) -> str: ...


Kind = TypeVar("Kind", bound=Recorded)


def job_digest(request: JobRequest) -> str:
    return request_digest(request, [margin.facts for margin in request.targets.margins])


def request_digest(request: Request, asked: Any) -> str:
    """`asked` is all that shapes the output besides the table and the options, for JSON."""
    facts = [
        digest(request.path, _MOST_BYTES_READ, this_copy=True),
        asked,
        asdict(request.options),
        BUILD,
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def job_key(job: str, output: Location) -> str:
    return f"{job}-{digest(output, _MOST_BYTES_READ)}"


def finished_summary(job: str, destination: Destination) -> Summary | None:
    return finished_record(job, destination, Summary)


def finished_record(job: str, destination: Destination, kind: type[Kind]) -> Kind | None:
    stored = destination.stored_summary() or {}
    key = str(stored.get("job_key"))
    if not key.startswith(job) or not destination.output.exists():
        return None
    return kind(**stored) if key == job_key(job, destination.output) else None


def reuse_note(output: str) -> Note:
    return Note("reused", f"Reused {output}, which was made from the same input and options.")


def attempt_record(result: Recorded, output: Location, place: Location) -> str:
    """The summary of a job that wrote nothing, as it is stored at `place`."""
    if output.exists():
        words = f"{output} is still an earlier run's. The summary of this attempt is {place}."
        result.warnings.append(Note("earlier_output_kept", words))
    return result.to_json()


def report_mark(summary: Recorded, label: str | None) -> bytes:
    """A report's last line, which says what it is a report of."""
    subject = hashlib.sha256(json.dumps([summary.job_key, label]).encode()).hexdigest()[:32]
    return f"\n<!-- {subject} -->\n".encode()


def is_report_of(summary: Recorded, label: str | None, report: Location) -> bool:
    return report.is_file() and report.read_bytes().endswith(report_mark(summary, label))

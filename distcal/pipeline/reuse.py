"""Knowing an output that this very job has already made.

A summary's `job_key` is a digest of the job, then one of the output. The second shows that the
summary still describes the files that are there.
"""

import hashlib
import json
from dataclasses import asdict

from distcal.pipeline.request import JobRequest
from distcal.pipeline.summary import Summary
from distcal.storage.paths import Location
from distcal.tables.formats.listing import digest
from distcal.tables.output.destination import Destination
from distcal.version import __version__

_MOST_BYTES_READ = 128_000_000  # Every run pays for this, in one process.


def job_digest(request: JobRequest) -> str:
    facts = [
        digest(request.path, _MOST_BYTES_READ, this_copy=True),
        request.targets.facts,
        asdict(request.options),
        __version__,
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def job_key(job: str, output: Location) -> str:
    return f"{job}-{digest(output, _MOST_BYTES_READ)}"


def finished_summary(job: str, destination: Destination) -> Summary | None:
    stored = destination.stored_summary() or {}
    key = str(stored.get("job_key"))
    if not key.startswith(job) or not destination.output.exists():
        return None
    return Summary(**stored) if key == job_key(job, destination.output) else None


def report_mark(summary: Summary, label: str | None) -> bytes:
    """A report's last line, which says what it is a report of."""
    subject = hashlib.sha256(json.dumps([summary.job_key, label]).encode()).hexdigest()[:32]
    return f"\n<!-- {subject} -->\n".encode()


def is_report_of(summary: Summary, label: str | None, report: Location) -> bool:
    return report.is_file() and report.read_bytes().endswith(report_mark(summary, label))

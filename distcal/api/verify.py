"""`verify`: a written table's guarantees, measured afresh."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Promise
from distcal.pipeline.audit import Measurement
from distcal.pipeline.job import Job
from distcal.pipeline.request import JobRequest
from distcal.pipeline.summarising import guarantees
from distcal.pipeline.verdict import order_notes
from distcal.progress import Observer, Progress, ignore
from distcal.storage.paths import PathName, storage_errors
from distcal.tables.output.write import claimed_map
from distcal.tables.validation.columns import require_numeric
from distcal.tables.validation.scan import as_matrix


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The figures mean what they do in a `Summary`."""

    broken: list[str]
    """Each guarantee that does not hold, in words."""
    rows: int
    max_row_error: float
    max_share_error: float
    allowed_error: float
    order_promise: Promise
    order_violations: int
    largest_reversal: float | None
    order_check: str
    out_of_range: int
    spread_kept: float
    warnings: list[str]

    @property
    def holds(self) -> bool:
        return not self.broken


@storage_errors()
def verify(
    output: PathName, targets: Any, *, progress: Observer = ignore, **options: Any
) -> Verification:
    """Measure a written table against its targets. Give the run's table and order options."""
    with written_job(output, targets, options, progress) as (job, q):
        progress(Progress("measuring"))
        claimed = claimed_map(job.table.name, job.table.schema, len(job.columns.classes))
        measurement = Measurement(job, q, {0: claimed} if claimed else {})
        audits = measurement.audits(measurement.by_chunk.total())
    return Verification(
        broken=[
            job.targets.about(s, failure) for s, found in audits.items() for failure in found.broken
        ],
        out_of_range=sum(found.out_of_range for found in audits.values()),
        warnings=job.notes + order_notes(audits.values(), job.options),
        **guarantees(job, audits),
    )


@contextmanager
def written_job(
    output: PathName, targets: Any, options: dict[str, Any], progress: Observer
) -> Iterator[tuple[Job, Partitions[Matrix]]]:
    """An output, as the job that made it and that job's results."""
    request = JobRequest.with_targets(output, targets, options)
    source, names = request.source, request.columns.results
    if set(names) & set(request.columns.scores):
        raise InputError(
            f"The scores and the results in {source.name} would be the same columns. Give the "
            "run's --input-prefix and --output-prefix."
        )
    require_numeric(source.name, source.schema, names)
    with request.job(progress) as job:
        yield job, job.read(names).view(as_matrix, names)

"""`verify`: a written table's guarantees, measured afresh."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Promise
from distcal.pipeline.audit import Measurement, broken
from distcal.pipeline.job import Job
from distcal.pipeline.request import JobRequest
from distcal.pipeline.summarising import guarantees
from distcal.pipeline.verdict import missed_levels, order_notes
from distcal.progress import Observer, Progress, ignore
from distcal.storage.paths import PathName, locate, locate_if_given, storage_errors
from distcal.tables.output.destination import Destination
from distcal.tables.output.write import claimed_map
from distcal.tables.targets.sources import Sources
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
    margins: list[dict[str, Any]] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        return not self.broken


@storage_errors()
def verify(
    output: PathName,
    targets: Any = None,
    *,
    margin: Any = None,
    margins: Any = None,
    summary: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Verification:
    """Measure a written table against its targets. Give the run's table and order options.

    With `on_flatten="rake"`, the output's summary says which strata promise no order. `summary` is
    its path, if the run was given one.
    """
    with written_job(output, Sources(targets, margin, margins), options, progress) as (job, q):
        progress(Progress("measuring"))
        claimed = claimed_map(job.table.name, job.table.schema, len(job.columns.results))
        raked = _raked(job, Destination(locate(output), locate_if_given(summary), False))
        measurement = Measurement(job, q, {0: claimed} if claimed else {}, raked)
        audits = measurement.audits(measurement.by_chunk.total())
    if job.margins:  # Cells have no totals of their own to be held to.
        audits["max_share_error"] = 0.0
    measured = guarantees(job, audits)
    failures = [(k, words) for words, at in broken(audits).items() for k in np.flatnonzero(at)]
    return Verification(
        broken=missed_levels(job, audits)
        + [
            job.targets.about(audits["stratum"][k], words.format(audits[k]))
            for k, words in sorted(failures, key=itemgetter(0))
        ],
        out_of_range=int(audits["out_of_range"].sum()),
        warnings=job.notes + order_notes(audits, job.options),
        **measured,
    )


def _raked(job: Job, written: Destination) -> NDArray[np.bool_]:
    """For each stratum, whether the run gave up its order for its spread."""
    if job.options.on_flatten == "keep" or job.options.method == "rake":
        return np.zeros(len(job.targets.strata), np.bool_)
    if (stored := written.stored_summary()) is None:
        raise InputError(
            f"--on-flatten rake needs the summary of {written.output}, which names the raked "
            "strata. Put it back, or give its path to --summary."
        )
    strata = stored.get("strata") or [stored | {"stratum": {}}]
    raked = {tuple(s["stratum"].values()) for s in strata if s["solver"] == "rake"}
    return np.array([key in raked for key in job.targets.strata])


@contextmanager
def written_job(
    output: PathName,
    given: Sources,
    options: dict[str, Any],
    progress: Observer,
    measuring: bool = True,
) -> Iterator[tuple[Job, Partitions[Matrix]]]:
    """An output, as the job that made it and that job's results."""
    request = JobRequest.with_targets(output, given, options)
    source, names = request.source, request.columns.results
    if set(names) & set(request.columns.scores):
        raise InputError(
            f"The scores and the results in {source.name} would be the same columns. Give the "
            "run's --input-prefix and --output-prefix."
        )
    require_numeric(source.name, source.schema, names)
    with request.job(progress, measuring=measuring) as job:
        yield job, job.read(names).view(_results, names)


def _results(cells: pa.Table, names: list[str]) -> Matrix:
    q = as_matrix(cells, names)
    return np.vstack([q, 1 - q]) if len(names) == 1 else q

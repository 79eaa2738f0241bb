"""Calibrating from file to file: `run`, and `plan`, which stops before solving."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcal.api.job_request import JobRequest
from distcal.api.pipeline import Job
from distcal.api.planning import Plan, make_plan
from distcal.api.summary import Summary
from distcal.engines.store import Store
from distcal.errors import InputError
from distcal.progress import Observer, ignore
from distcal.storage import PathName, locate, on_disk, storage_errors
from distcal.tables import checkpoint as checkpoints
from distcal.tables.columns import require_results_absent
from distcal.tables.destination import Destination
from distcal.tables.folders import require_writable, within
from distcal.tables.text import require_csv_can_hold
from distcal.tables.write import Writer


def run(
    input: PathName,
    targets: Any,
    output: PathName,
    *,
    summary: PathName | None = None,
    overwrite: bool = False,
    keep_unconverged: bool = False,
    checkpoint: PathName | None = None,
    checkpoint_every: float = Store.seconds_between_saves,
    progress: Observer = ignore,
    **options: Any,
) -> Summary:
    """Calibrate a Parquet or CSV table, as `distcal run` does.

    `targets` is a file, or totals as `calibrate` takes them. `options` are the fields of `Options`,
    and `client`, `scheduler`, `workers`, `memory_limit`, `scratch` and `timeout`. Unless the status
    is `converged`, or `keep_unconverged` is set, only the summary is written.
    """
    began, saved = time.perf_counter(), _on_disk(checkpoint)
    request, destination = _checked(input, targets, output, summary, overwrite, saved, options)
    with (
        storage_errors(),
        request.job(progress, saved) as (job, scratch),
        destination.staging(saved) as staging,
    ):
        _plan(job, request, destination)
        # Beside the output is the one place that a joined cluster is known to reach.
        shared = staging if request.cluster.is_joined and request.scratch is None else scratch
        lasting = saved and checkpoints.open_checkpoint(saved, job.identity)
        store = Store(on_disk(shared) / "state", lasting, checkpoint_every)
        from_text = request.source.from_text
        writer = Writer(staging, destination.kind, request.columns, from_text)
        _, result = job.solve(store, writer)
        if not result.converged and not keep_unconverged:
            stale = [f"{output} is still an earlier run's."] * destination.output.exists()
            seconds = time.perf_counter() - began
            result = replace(result, seconds=seconds, warnings=result.warnings + stale)
            destination.write_summary(result.to_json())
            return result
        staged = writer.finish(job.prepared.table)
        result = replace(result, output=os.fspath(output), seconds=time.perf_counter() - began)
        destination.publish(on_disk(staged), result.to_json())
        return result


def plan(
    input: PathName,
    targets: Any,
    output: PathName,
    *,
    summary: PathName | None = None,
    overwrite: bool = False,
    checkpoint: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Plan:
    """Make the checks that `run` makes before solving, and say what it would do."""
    saved = _on_disk(checkpoint)
    request, destination = _checked(input, targets, output, summary, overwrite, saved, options)
    with storage_errors(), request.job(progress) as (job, _):
        if saved is not None:
            checkpoints.require_same_job(saved, job.identity)
        return _plan(job, request, destination)


def _plan(job: Job, request: JobRequest, destination: Destination) -> Plan:
    scratch = None if request.cluster.is_joined else request.local_scratch
    return make_plan(job, request.source, destination, scratch)


def _checked(
    input: PathName,
    targets: Any,
    output: PathName,
    summary: PathName | None,
    overwrite: bool,
    checkpoint: Path | None,
    options: dict[str, Any],
) -> tuple[JobRequest, Destination]:
    request = JobRequest.with_targets(input, targets, options)
    source = request.source
    require_results_absent(source.name, source.schema.names, request.columns)
    destination = Destination(on_disk(locate(output)), _on_disk(summary), overwrite)
    destination.require_free(
        [Path(p) for p in (input, targets) if isinstance(p, str | os.PathLike)]
    )
    if destination.kind == "csv":
        require_csv_can_hold(source.schema)
    for flag, folder in ("--checkpoint", checkpoint), ("--scratch", request.scratch):
        if folder and (within(folder, Path(input)) or within(folder, destination.output)):
            raise InputError(f"{flag} {folder} lies in the input or the output. Choose another.")
    if checkpoint is not None:
        require_writable(checkpoint)
        checkpoints.require_usable(checkpoint)
    return request, destination


def _on_disk(path: PathName | None) -> Path | None:
    return None if path is None else on_disk(locate(path))

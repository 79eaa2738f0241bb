"""Calibrating from file to file: `run`, and `plan`, which stops before solving."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from distcal.api.job_request import JobRequest
from distcal.api.pipeline import Job
from distcal.api.planning import Plan, make_plan
from distcal.api.reporting import Reporter
from distcal.api.reuse import finished_summary, is_report_of, job_digest, job_key, report_mark
from distcal.api.side_file import side_file
from distcal.api.summary import Summary
from distcal.api.verification import written_job
from distcal.engines.store import Store
from distcal.errors import InputError
from distcal.progress import Observer, ignore
from distcal.storage import Location, PathName, locate, locate_if_given, shown, storage_errors
from distcal.tables.columns import require_results_absent
from distcal.tables.output import checkpoint as checkpoints
from distcal.tables.output import reach
from distcal.tables.output.destination import Destination
from distcal.tables.output.folders import require_writable, within
from distcal.tables.output.single_file import SingleFile
from distcal.tables.output.write import Writer
from distcal.tables.text import require_csv_can_hold


def run(
    input: PathName,
    targets: Any,
    output: PathName,
    *,
    summary: PathName | None = None,
    report: PathName | None = None,
    label: str | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    keep_unconverged: bool = False,
    checkpoint: PathName | None = None,
    checkpoint_every: float = Store.seconds_between_saves,
    progress: Observer = ignore,
    **options: Any,
) -> Summary:
    """Calibrate a table in a file or a folder, as `distcal run` does.

    `targets` is a file, or totals as `calibrate` takes them. Any path may be an fsspec URL.
    `options` are the fields of `Options` and of `Cluster`, and `scratch`. Unless the status is
    `converged`, or `keep_unconverged` is set, only the summary is written. With `reuse`, an output
    that the same job has already made is left as it is, and its summary is returned. `label`
    names the column of true classes, for the `report`.
    """
    began, saved = time.perf_counter(), locate_if_given(checkpoint)
    with storage_errors():
        request = JobRequest.with_targets(input, targets, options)
        destination = Destination(locate(output), locate_if_given(summary), overwrite)
        identity = job_digest(request)
        stored = finished_summary(identity, destination) if reuse else None
        stored = stored if stored and (stored.converged or keep_unconverged) else None
        page = _report_to_write(report, label, stored, destination, [input, targets, summary])
        reporter = Reporter(progress, label if report else None)
        if stored is not None:
            destination.renew_outer_summary(stored.to_json(), _inputs(request, targets))
            if page is not None:
                with written_job(output, targets, options, progress) as (job, q):
                    page.write(reporter.page(job, q, stored).encode() + report_mark(stored, label))
            note = f"Reused {shown(output)}, which was made from the same input and options."
            notes = [note, *stored.warnings, *_idle_label(label, report)]
            return replace(stored, output=shown(output), warnings=notes)
        _check_paths(request, targets, destination, saved)
    with (
        storage_errors(),
        destination.staging(saved) as staging,
        request.job(reporter, saved) as (job, scratch),
    ):
        _plan(job, request, destination)
        reporter.check(job)
        lasting = checkpoints.open_checkpoint(saved, job.identity) if saved else None
        writer = Writer(staging, destination.kind, request.columns, request.source.from_text)
        q, result = job.solve(Store(scratch / "state", lasting, checkpoint_every), writer)
        staged = writer.finish(job.prepared.table) if result.converged or keep_unconverged else None
        if staged is None:
            result = replace(result, seconds=time.perf_counter() - began)
            destination.record_attempt(partial(_attempt, result, destination.output))
        else:
            result = replace(
                result,
                output=shown(output),
                output_parts=destination.part_names(staged),
                job_key=job_key(identity, staged),
                seconds=time.perf_counter() - began,
            )
            destination.publish(staged, result.to_json())
        if page is not None:  # last, so that its failure cannot lose the result
            page.write(reporter.page(job, q, result).encode() + report_mark(result, label))
        return replace(result, warnings=result.warnings + _idle_label(label, report))


def plan(
    input: PathName,
    targets: Any,
    output: PathName,
    *,
    summary: PathName | None = None,
    report: PathName | None = None,
    label: str | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    checkpoint: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Plan:
    """Make the checks that `run` makes before solving, and say what it would do."""
    saved, notes = locate_if_given(checkpoint), []
    with storage_errors():
        request = JobRequest.with_targets(input, targets, options)
        destination = Destination(locate(output), locate_if_given(summary), overwrite)
        stored = finished_summary(job_digest(request), destination) if reuse else None
        stored = stored if stored and stored.converged else None
        _report_to_write(report, label, stored, destination, [input, targets, summary])
        if stored is not None:
            destination = replace(destination, overwrite=True)
            notes.append(f"{shown(output)} would be reused, so none of this would run.")
        _check_paths(request, targets, destination, saved)
    with (
        storage_errors(),
        destination.staging() if request.cluster.is_joined else nullcontext(),
        reach.needing(reach.CHECKPOINT, saved) if saved else nullcontext(),
        request.job(progress) as (job, _),
    ):
        if saved is not None:
            checkpoints.require_same_job(saved, job.identity)
        Reporter(progress, label if report else None).check(job)
        found = _plan(job, request, destination)
    return replace(found, warnings=notes + found.warnings + _idle_label(label, report))


def _attempt(result: Summary, output: Location, place: Location) -> str:
    if output.exists():
        result.warnings.append(
            f"{output} is still an earlier run's. The summary of this attempt is {place}."
        )
    return result.to_json()


def _idle_label(label: str | None, report: PathName | None) -> list[str]:
    """A note and not an error, since a job file may share its label with `fit`."""
    if label is None or report is not None:
        return []
    return [f"--label {label} was not used: only a report reads it. Add --report FILE.html."]


def _plan(job: Job, request: JobRequest, destination: Destination) -> Plan:
    scratch = None if request.cluster.is_joined else request.local_scratch
    return make_plan(job, request.source, destination, scratch)


def _report_to_write(
    report: PathName | None,
    label: str | None,
    reused: Summary | None,
    destination: Destination,
    others: list[Any],
) -> SingleFile | None:
    if report is None or (reused and is_report_of(reused, label, locate(report))):
        return None
    if within(locate(report), destination.output):
        raise InputError(f"--report {shown(report)} lies in the output. Choose a path outside it.")
    return side_file(report, "--report", ".html", destination.overwrite, others)


def _inputs(request: JobRequest, targets: Any) -> list[Location]:
    return [request.path, *([locate(targets)] if isinstance(targets, str | os.PathLike) else [])]


def _check_paths(
    request: JobRequest, targets: Any, destination: Destination, checkpoint: Location | None
) -> None:
    source = request.source
    require_results_absent(source.name, source.schema.names, request.columns)
    destination.require_free(_inputs(request, targets))
    if destination.kind == "csv":
        require_csv_can_hold(source.schema)
    for flag, folder in ("--checkpoint", checkpoint), ("--scratch", request.scratch):
        if folder and (within(folder, request.path) or within(folder, destination.output)):
            raise InputError(f"{flag} {folder} lies in the input or the output. Choose another.")
    if checkpoint is not None:
        require_writable(checkpoint)
        checkpoints.require_usable(checkpoint)

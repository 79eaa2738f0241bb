"""`run`, from file to file, and `plan`, its dry run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from distcal.defaults import SECONDS_BETWEEN_SAVES
from distcal.job.files import Files
from distcal.job.lifecycle import plan_job, run_job
from distcal.notes import coded
from distcal.probabilities.job import ProbabilitiesJob
from distcal.probabilities.planning import Plan
from distcal.probabilities.request import TotalsRequest
from distcal.probabilities.summary import Summary
from distcal.progress import Observer, ignore
from distcal.storage.paths import PathName, storage_errors
from distcal.totals.arguments import TotalsArguments


@storage_errors()
def run(
    input: PathName,
    targets: Any = None,
    output: PathName = "",
    *,
    margin: Any = None,
    margins: Any = None,
    partition_by: str | Sequence[str] | None = None,
    summary: PathName | None = None,
    save_model: PathName | None = None,
    report: PathName | None = None,
    label: str | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    keep_unconverged: bool = False,
    checkpoint: PathName | None = None,
    checkpoint_every: float = SECONDS_BETWEEN_SAVES,
    progress: Observer = ignore,
    **options: Any,
) -> Summary:
    """Calibrate a table in a file or a folder, as `distcal run` does.

    `targets` is a file, or totals as `calibrate` takes them, and may be left out if there
    are margins. `margin` is a list of COLS=FILE. `margins` is a file that stacks several, or a
    mapping as `calibrate` takes it. `output` is required, and any path may be an fsspec URL.
    `options` are the fields of `Options` and of `Cluster`, and `scratch`. Unless the status is
    `converged`, or `keep_unconverged` is set, only the summary is written. With `reuse`, an output
    that the same job has already made is left as it is, and its summary is returned. `label`
    names the column of true classes, for the `report`. `partition_by` names the columns by which
    the output is split into Hive's folders. `save_model` is a file for the map that `apply` can
    then give to new rows. It is written with the output, if it gives the solved rows their
    results.
    """
    given = TotalsArguments(targets, margin, margins)
    request = TotalsRequest.with_targets(input, given, options)
    files = Files.of(
        *(request, given.files, output, summary, overwrite, partition_by, checkpoint),
        report=report,
        reuse=reuse,
        keep_unconverged=keep_unconverged,
        checkpoint_every=checkpoint_every,
    )
    record = run_job(_job(request, files, progress, save_model, label), files)
    return replace(record, warnings=record.warnings + _idle_label(label, report))


@storage_errors()
def plan(
    input: PathName,
    targets: Any = None,
    output: PathName = "",
    *,
    margin: Any = None,
    margins: Any = None,
    partition_by: str | Sequence[str] | None = None,
    summary: PathName | None = None,
    save_model: PathName | None = None,
    report: PathName | None = None,
    label: str | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    keep_unconverged: bool = False,
    checkpoint: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Plan:
    """Make the checks that `run` makes before solving, and say what it would do."""
    given = TotalsArguments(targets, margin, margins)
    request = TotalsRequest.with_targets(input, given, options)
    paths = given.files, output, summary, overwrite, partition_by, checkpoint
    files = Files.of(request, *paths, report=report, reuse=reuse, keep_unconverged=keep_unconverged)
    found, notes = plan_job(_job(request, files, progress, save_model, label), files)
    planned: Plan = replace(found, warnings=notes + found.warnings + _idle_label(label, report))
    return planned


def _job(
    request: TotalsRequest,
    files: Files,
    progress: Observer,
    model: PathName | None,
    label: str | None,
) -> ProbabilitiesJob:
    label = label if files.report else None
    return ProbabilitiesJob(
        request.columns, request.totals, request.options, progress, model, label
    )


def _idle_label(label: str | None, report: PathName | None) -> list[str]:
    """A note and not an error, since a job file may share its label with `fit`."""
    words = f"--label {label} was not used: only a report reads it. Add --report FILE.html."
    return coded("label_unused", [words] * (label is not None and report is None))

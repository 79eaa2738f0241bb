"""`run`, from file to file, and `plan`, its dry run."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from distcal.api.verify import written_job
from distcal.errors import InputError, ResourceError
from distcal.notes import Note, coded
from distcal.pipeline.job import Job
from distcal.pipeline.mapping import Mapper, require_mappable
from distcal.pipeline.planning import Plan, make_plan
from distcal.pipeline.promises import Promises, record_in
from distcal.pipeline.reporting import Reporter
from distcal.pipeline.request import JobRequest
from distcal.pipeline.reuse import (
    attempt_record,
    finished_summary,
    is_report_of,
    job_digest,
    job_key,
    report_mark,
    reuse_note,
)
from distcal.pipeline.stages import run_stages
from distcal.pipeline.summary import Summary, now
from distcal.progress import Observer, ignore
from distcal.storage.checkpoint import open_checkpoint, require_same_job, require_usable
from distcal.storage.folders import within
from distcal.storage.journals import Store
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, locate, locate_if_given, shown, storage_errors
from distcal.storage.patterns import lies_in
from distcal.storage.single_file import SingleFile, side_file
from distcal.tables.output.destination import Destination
from distcal.tables.output.partitioning import Keys, require_order_free
from distcal.tables.output.write import Writer, require_writable_as, whole_table
from distcal.totals.arguments import TotalsArguments

_RESUMING = Note(
    "resumable",
    "With a higher --max-iter, the job goes on from its checkpoint. Any other change needs a new "
    "--checkpoint folder.",
)
_NO_MODEL = Note("model", "The model was not saved, as the output was not written.")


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
    checkpoint_every: float = Store.seconds_between_saves,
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
    then give to new rows. It is written whenever the output is.
    """
    began, given = time.perf_counter(), TotalsArguments(targets, margin, margins)
    request = JobRequest.with_targets(input, given, options)
    destination = Destination.of(output, summary, overwrite, partition_by)
    files = _Files(request, given, destination, report, label, checkpoint, save_model)
    identity, saved = files.identity(), files.checkpoint
    stored = finished_summary(identity, destination) if reuse else None
    stored = stored if stored and (stored.converged or keep_unconverged) else None
    page, reporter = files.report_to_write(stored), Reporter(progress, label if report else None)
    model, mapper = files.model_to_write(stored), Mapper(progress, refine=stored is None)
    if stored is not None:
        destination.renew_outer_summary(stored.to_json(), files.inputs)
        if isinstance(model, TotalsModel):
            stored = replace(stored, saved_map=model.fidelity)
        elif model is not None:
            with written_job(output, given, options, progress, measuring=False) as (job, q):
                mapper(job, q, Promises.recorded(job, record_in(stored.to_dict())))
            _save(mapper, model, stored := mapper.recorded_in(stored))
        if page is not None:
            with written_job(output, given, options, progress) as (job, q):
                page.write(reporter.page(job, q, stored).encode() + report_mark(stored, label))
        notes = [reuse_note(shown(output)), *stored.warnings, *files.notes]
        return replace(stored, output=shown(output), warnings=notes, reused=True)

    files.require_free()
    columns, asked = request.columns, (request.columns, request.targets, request.options)
    with (
        destination.staging(saved) as staging,
        request.opened(len(columns.classes), reporter, staging, saved) as (table, scratch),
    ):

        def admit(job: Job) -> Store:
            files.admit(job, reporter)
            writer.admit(whole_table(job))
            lasting = open_checkpoint(saved, job.identity) if saved else None
            return Store(scratch / "state", lasting, checkpoint_every)

        from_text = request.source.from_text
        writer = Writer(staging.folder, destination.kind, columns, from_text, files.keys)
        job, q, result = run_stages(
            table, *asked, reporter, admit, writer, mapper if model else None
        )
        result.warnings[:0] = coded("partition_keys", writer.notes)
        result.warnings.extend([_RESUMING] if saved and result.status == "iteration_limit" else [])
        staged = writer.finish(job.table) if result.converged or keep_unconverged else None
        result = replace(result, seconds=time.perf_counter() - began, finished_at=now())
        if staged is None:
            result.warnings[:0] = [_NO_MODEL] if model else []
            destination.record_attempt(partial(attempt_record, result, destination.output))
        else:
            result = mapper.recorded_in(result) if model else result
            parts, key = destination.part_names(staged), job_key(identity, staged)
            result = replace(result, output=shown(output), output_parts=parts, job_key=key)
            destination.publish(staged, result.to_json())
            if isinstance(model, SingleFile):
                _save(mapper, model, result)
        if page is not None:  # last, so that its failure cannot lose the result
            page.write(reporter.page(job, q, result).encode() + report_mark(result, label))
        return replace(result, warnings=result.warnings + files.notes)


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
    checkpoint: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Plan:
    """Make the checks that `run` makes before solving, and say what it would do."""
    given = TotalsArguments(targets, margin, margins)
    request, notes = JobRequest.with_targets(input, given, options), []
    destination = Destination.of(output, summary, overwrite, partition_by)
    files = _Files(request, given, destination, report, label, checkpoint, save_model)
    stored = finished_summary(files.identity(), destination) if reuse else None
    files.report_to_write(stored if stored and stored.converged else None)
    model = files.model_to_write(stored if stored and stored.converged else None)
    if stored and stored.converged:
        files.destination = replace(files.destination, overwrite=True)
        notes.append(f"{shown(output)} would be reused, so none of this would run.")
    files.require_free()
    with (
        files.destination.staging() if request.cluster.is_joined else nullcontext() as staging,
        request.job(progress, staging, files.checkpoint) as job,
    ):
        found = files.admit(job, Reporter(progress, label if report else None))
        notes += files.keys.folders(whole_table(job)).notes if files.keys else []
    steps = found.steps + ["find the map to save"] * isinstance(model, SingleFile)
    return replace(found, steps=steps, warnings=notes + found.warnings + files.notes)


class _Files:
    """What a run reads and writes, with the checks that `run` and `plan` share."""

    def __init__(self, request: JobRequest, given: TotalsArguments, *named: Any) -> None:
        destination, self._report, self._label, checkpoint, self._model = named
        self._request, self.checkpoint = request, locate_if_given(checkpoint)
        self.destination: Destination = destination
        if destination.partition_by:
            require_order_free(request.options)
        if self._model is not None:
            require_mappable(request.options)
        self.keys = Keys.of(destination.partition_by, request.source, request.columns)
        self.inputs = [request.path, *map(locate, given.files)]
        # A note and not an error, since a job file may share its label with `fit`.
        idle = (
            f"--label {self._label} was not used: only a report reads it. Add --report FILE.html."
        )
        is_idle = self._label is not None and self._report is None
        self.notes = coded("label_unused", [idle] * is_idle)

    def identity(self) -> str:
        """Digest all that shapes the output, so that only the same one is reused."""
        return "/".join([job_digest(self._request), *(self.keys.names if self.keys else ())])

    def report_to_write(self, reused: Summary | None) -> SingleFile | None:
        report, destination = self._report, self.destination
        if report is None or (reused and is_report_of(reused, self._label, locate(report))):
            return None
        if within(locate(report), destination.output):
            raise InputError(
                f"--report {shown(report)} lies in the output. Choose a path outside it."
            )
        others = [*self.inputs, destination.summary]
        return side_file(report, "--report", ".html", destination.overwrite, others)

    def model_to_write(self, reused: Summary | None) -> SingleFile | TotalsModel | None:
        """The file for the model, or the model that is there if it is the reused output's."""
        if self._model is None:
            return None
        path, destination = locate(self._model), self.destination
        with suppress(InputError):
            found = Model.read(self._model) if reused else None
            if reused and isinstance(found, TotalsModel) and found.job_key == reused.job_key:
                return found
        output = destination.output
        summary = destination.summary or output.with_name(f"{output.name}.summary.json")
        others = {"output": output, "summary": summary, "checkpoint": self.checkpoint}
        for kind, other in (others | {"report": locate_if_given(self._report)}).items():
            if other is not None and (within(path, other) or within(other, path)):
                raise InputError(
                    f"--save-model {shown(self._model)} overlaps the {kind}. Choose another path."
                )
        file = SingleFile(path, "--save-model", destination.overwrite)
        file.require_free(self.inputs)
        return file

    def require_free(self) -> None:
        request, output = self._request, self.destination.output
        self.destination.require_free(self.inputs)
        require_writable_as(self.destination.kind, request.source, request.columns)
        for flag, folder in ("--checkpoint", self.checkpoint), ("--scratch", request.scratch):
            if folder and (lies_in(folder, request.path) or within(folder, output)):
                raise InputError(
                    f"{flag} {folder} lies in the input or the output. Choose another."
                )
        if self.checkpoint is not None:
            require_usable(self.checkpoint)

    def admit(self, job: Job, reporter: Reporter) -> Plan:
        """The checks that need the rows, and come before solving."""
        if self.checkpoint is not None:
            require_same_job(self.checkpoint, job.identity)
        reporter.check(job)
        return make_plan(job, self._request, self.destination)


def _save(mapper: Mapper, file: SingleFile, result: Summary) -> None:
    """After the output is in place, so that a failure here cannot lose it."""
    try:
        replace(mapper.model, job_key=result.job_key).write(file.path, overwrite=file.overwrite)
    except (InputError, ResourceError) as error:
        raise type(error)(
            f"{result.output} was written, but its model was not. {error} With --reuse, only the "
            "model is made again."
        ) from error

"""The steps of `run` and `calibrate`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from distcal.errors import InputError, ResourceError
from distcal.execution import strata
from distcal.job.files import Files, Page
from distcal.job.lifecycle import Job
from distcal.notes import Note
from distcal.options import Options
from distcal.probabilities.assigning import assign
from distcal.probabilities.audit import Measurement
from distcal.probabilities.matched import match_table
from distcal.probabilities.planning import Plan, make_plan
from distcal.probabilities.promises import Promises
from distcal.probabilities.reporting import Reporter, pairs_kept_overall
from distcal.probabilities.request import written_table
from distcal.probabilities.saving import Mapper, require_mappable
from distcal.probabilities.summarising import summarise
from distcal.probabilities.summary import Summary
from distcal.progress import Observer, Progress
from distcal.storage.folders import within
from distcal.storage.journals import Store
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, locate, locate_if_given, shown
from distcal.storage.single_file import SingleFile
from distcal.tables.formats.source import Table
from distcal.tables.output.partitioning import require_order_free
from distcal.tables.output.write import Writer
from distcal.tables.validation.columns import Columns
from distcal.totals.arguments import ClassTotals

_NO_MODEL = Note("model", "The model was not saved, as the output was not written.")


class ProbabilitiesJob(Job[Summary]):
    """`model` is the path for the map, or True to keep it in `mapper`."""

    record_type = Summary

    def __init__(
        self,
        columns: Columns,
        totals: ClassTotals,
        options: Options,
        observe: Observer,
        model: PathName | bool | None = None,
        label: str | None = None,
    ) -> None:
        self.columns, self.options, self._totals = columns, options, totals
        self.observe = self._reporter = Reporter(observe, label)
        self._model, self._label, self._keep_unconverged = model, label, True
        self._page: Page | None = None
        self._model_file: SingleFile | TotalsModel | None = None
        self.mapper = Mapper(observe) if model else None
        if model:
            require_mappable(options)

    @property
    def facts(self) -> Any:
        return [margin.facts for margin in self._totals.margins]

    @property
    def identity(self) -> dict[str, Any]:
        return self._matched.identity

    def reserve(self, files: Files, reused: Summary | None) -> None:
        if files.destination.partition_by:
            require_order_free(self.options)
        self._page, self._keep_unconverged = files.page(reused, self._label), files.keep_unconverged
        if self._model and self._model is not True:
            self._model_file = _model_file(self._model, files, reused)

    def check(self, table: Table) -> None:
        self._matched = match_table(table, self.columns, self._totals, self.options, self.observe)
        self._reporter.check(self._matched)

    def plan(self, files: Files) -> Plan:
        plan, saves = make_plan(self._matched, files), isinstance(self._model_file, SingleFile)
        assigning = ["assign a class to each row"] * bool(self.columns.assigned)
        return replace(plan, steps=plan.steps + ["find the map to save"] * saves + assigning)

    def fit(self, store: Store) -> None:
        matched = self._matched
        self._fitted = strata.solve(matched.strata, matched.ladder, store, self.observe)
        self._promises = Promises(matched.rungs, self._fitted.evidence["rung"])
        if self.mapper:
            self._fitted = self.mapper(matched, self._fitted, self._promises)

    def apply(self, writer: Writer | None) -> Summary:
        matched, fitted, promises = self._matched, self._fitted, self._promises
        q, assigned = fitted.q, None
        if self.columns.assigned:
            self.observe(Progress("assigning classes"))
            q, assigned = assign(matched, q, matched.levellings, self.columns, self.options)
        self.observe(Progress("measuring and writing" if writer else "measuring"))
        self.q = matched.in_place(q, len(self.columns.classes))
        whole_map = fitted.claims.get(0) if len(fitted.evidence) == 1 else None
        record = promises.record(matched)
        writes = writer.parts(matched, q, whole_map, record) if writer else None
        measurement = Measurement(matched, fitted.binned, fitted.claims, promises)
        audits = measurement.audits(beside=writes, copy=fitted.q if fitted.is_in_place else None)

        crossed = matched.margins and self.columns.by
        pairs_kept = pairs_kept_overall(matched, fitted.q, self.options.seed) if crossed else None
        summary = summarise(matched, fitted.evidence, audits, pairs_kept)
        if assigned:
            notes = [*summary.warnings, *assigned.notes] if summary.converged else summary.warnings
            summary = replace(summary, assigned=assigned.record, warnings=notes)
        if self.mapper and not (summary.converged or self._keep_unconverged):
            return replace(summary, warnings=[_NO_MODEL, *summary.warnings])
        return self.mapper.recorded_in(summary) if self.mapper else summary

    def finish(self, files: Files, record: Summary) -> None:
        try:
            if isinstance(self._model_file, SingleFile) and record.output is not None:
                self._save(self._model_file, record)
        finally:
            if self._page is not None:
                self._page.write(self._reporter.page(self._matched, self._fitted.q, record), record)

    def renew(self, files: Files, reused: Summary) -> Summary:
        request = files.request.for_table(files.destination.output)
        if isinstance(self._model_file, TotalsModel):
            reused = replace(reused, saved_map=self._model_file.fidelity)
        elif self._model_file is not None:  # The same job fits the same map again.
            self.mapper = Mapper(self.observe, refine=False)
            with (
                files.staging() as staging,
                files.opened(self.width, self.observe, staging, resuming=False) as (table, _),
            ):
                self.check(table)
                self.fit(Store())
            with written_table(request, self._totals, self.observe) as written:
                self.mapper.compare(*written)
            self._save(self._model_file, reused := self.mapper.recorded_in(reused))
        if self._page is not None:
            with written_table(request, self._totals, self.observe) as (matched, q):
                html = Reporter(self.observe, self._label).page(matched, q, reused)
                self._page.write(html, reused)
        return reused

    def _save(self, file: SingleFile, record: Summary) -> None:
        assert self.mapper is not None
        try:
            model = replace(self.mapper.model, job_key=record.job_key)
            model.write(file.path, overwrite=file.overwrite)
        except (InputError, ResourceError) as error:
            raise type(error)(
                f"{record.output} was written, but its model was not. {error} With --reuse, only "
                "the model is made again."
            ) from error


def _model_file(name: PathName, files: Files, reused: Summary | None) -> SingleFile | TotalsModel:
    """The file for the model, or the model that is there if it is the reused output's."""
    with suppress(InputError):
        found = Model.read(name) if reused else None
        if reused and isinstance(found, TotalsModel) and found.job_key == reused.job_key:
            return found
    path, destination, output = locate(name), files.destination, files.destination.output
    summary = destination.outer_summary
    others = {"output": output, "summary": summary, "checkpoint": files.checkpoint}
    for kind, other in (others | {"report": locate_if_given(files.report)}).items():
        if other is not None and (within(path, other) or within(other, path)):
            raise InputError(
                f"--save-model {shown(name)} overlaps the {kind}. Choose another path."
            )
    file = SingleFile(path, "--save-model", destination.overwrite)
    file.require_free(files.inputs)
    return file

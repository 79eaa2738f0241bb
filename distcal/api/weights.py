"""`weights`: a survey's weights, calibrated to known margins, for a file or a data frame."""

import os
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import pandas as pd

from distcal.api.calibrate import runner_for
from distcal.errors import CalibrationWarning, InputError
from distcal.execution.cluster import Cluster
from distcal.execution.sizing import limits_for
from distcal.notes import coded
from distcal.options import Options
from distcal.pipeline.containers import NAME, ArrayContainer, container_for
from distcal.pipeline.request import Request
from distcal.pipeline.reuse import (
    attempt_record,
    finished_record,
    is_report_of,
    job_key,
    report_mark,
    request_digest,
    reuse_note,
)
from distcal.pipeline.weighting.method import PREFIX, Weighting, WeightingMethod
from distcal.pipeline.weighting.stages import OPTIONS, WeightsJob, weight_survey
from distcal.pipeline.weighting.summary import WeightsSummary
from distcal.progress import Observer, ignore
from distcal.report.weights import weights_page
from distcal.storage.folders import within
from distcal.storage.paths import Location, PathName, locate, shown, storage_errors
from distcal.storage.patterns import lies_in
from distcal.storage.single_file import SingleFile, side_file
from distcal.tables.output.destination import Destination
from distcal.tables.output.partitioning import Keys
from distcal.tables.output.write import Writer, require_writable_as
from distcal.totals.arguments import TotalsArguments


@storage_errors()
def weights(
    input: Any,
    margins: Any = None,
    output: PathName | None = None,
    *,
    margin: Any = None,
    method: WeightingMethod | None = None,
    bounds: Sequence[float] | str | None = None,
    replicates: str | Sequence[str] | None = None,
    partition_by: str | Sequence[str] | None = None,
    summary: PathName | None = None,
    report: PathName | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    keep_unconverged: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Any:
    """Calibrate a survey's weights to known margins, as `distcal weights` does.

    Args:
        input: A path or a URL, or a pandas, Polars, Dask or Arrow table, which is never changed.
        margins: A `variable,level,total` table or its path. Or a mapping from a column, or a tuple
            of columns, to its levels' totals; or from a numeric column to its total.
        output: Where a path's result goes.
        margin: More margins, as a list of COLS=FILE.
        method: By default `raking`, and `logit` with `bounds`.
        bounds: The least and the greatest ratio of a weight to its starting weight. With no
            `weight`, rows start at their stratum's mean weight.
        replicates: A pattern such as `rw_*` for the columns of replicate weights, or several.
            They need `weight`, and must hold whole weights.
        **options: The command's other flags, such as `weight`, `by` and `workers`, and `client`.

    Returns:
        For a path, the `WeightsSummary`. For a table, one of the same kind with the column
        `calibrated_weight`, and a `CalibrationWarning` unless the status is `converged`. A pandas
        table has the summary, less its lists of levels and strata, in `attrs["distcal"]`.

    >>> sample = pd.DataFrame({"sex": ["f", "f", "m"]})
    >>> weights(sample, {"sex": {"f": 500, "m": 400}})["calibrated_weight"].round(6).tolist()
    [250.0, 250.0, 400.0]
    """
    given, asked = TotalsArguments(None, margin, margins), Weighting.of(method, bounds, replicates)
    options = {"output_prefix": PREFIX} | options
    if not isinstance(input, str | os.PathLike):
        if output is not None or partition_by or reuse:
            raise InputError(
                "A table in memory is returned, so `output`, `partition_by` and `reuse` do not "
                "apply. Leave them out, or give the path of a table."
            )
        others = list(map(locate, given.files))
        record = side_file(summary, "--summary", ".json", overwrite, others)
        page = side_file(report, "--report", ".html", overwrite, others)
        return _of_table(input, given, asked, options, record, page, progress)
    if output is None:
        raise InputError("There is nowhere to write the table. Give --output.")
    _require_known(options, [*OPTIONS, "scratch", *(own.name for own in fields(Cluster))])
    request = Request.of(input, options)
    survey = WeightsJob.of(
        request.source.name, request.source.schema.names, given, asked, request.options
    )
    destination = Destination.of(output, summary, overwrite, partition_by)
    job = _FileJob(
        request, survey, destination, [request.path, *map(locate, given.files)], shown(output)
    )
    return job.run(report, reuse, keep_unconverged, progress)


def _of_table(
    table: Any,
    given: TotalsArguments,
    asked: Weighting,
    keywords: dict[str, Any],
    record: SingleFile | None,
    page: SingleFile | None,
    progress: Observer,
) -> Any:
    _require_known(keywords, [*OPTIONS, "client"])
    runner, container = runner_for(table, keywords.pop("client", None)), container_for(table)
    if isinstance(container, ArrayContainer):
        raise InputError("Margins name columns, so give a table that has them, or its path.")
    survey = WeightsJob.of(NAME, container.names, given, asked, Options(**keywords))
    columns = survey.columns.plain
    limits = limits_for(survey.options, _width(survey), 8 * len(columns.inputs), runner.resources)
    found, result = weight_survey(container.open(runner, columns, None, limits), survey, progress)
    if not result.converged:
        warnings.warn(f"{result.status}: {result.warnings[-1]}", CalibrationWarning, stacklevel=4)
    if record:
        record.write(result.to_json().encode())
    if page:
        page.write(weights_page(NAME, result.to_dict()).encode())
    _, joined = container.results(found, columns)
    if isinstance(joined, pd.DataFrame):  # pandas copies these at every step, so they stay small.
        brief = {k: v for k, v in result.to_dict().items() if k not in ("levels", "strata")}
        joined.attrs = table.attrs | {"distcal": brief}
    return joined


@dataclass(frozen=True)
class _FileJob:
    request: Request
    survey: WeightsJob
    destination: Destination
    inputs: list[Location]
    output: str

    def run(
        self, report: PathName | None, reuse: bool, keep_unconverged: bool, progress: Observer
    ) -> WeightsSummary:
        began, survey, destination = time.perf_counter(), self.survey, self.destination
        source, columns = self.request.source, survey.columns.plain
        keys = Keys.of(destination.partition_by, source, columns)
        facts = [survey.settings, keys and keys.names, *(m.facts for m in survey.margins)]
        identity = request_digest(self.request, facts)
        stored = finished_record(identity, destination, WeightsSummary) if reuse else None
        if stored and (stored.converged or keep_unconverged):
            is_current = report is None or is_report_of(stored, None, locate(report))
            page = None if is_current else self._page(report)
            destination.renew_outer_summary(stored.to_json(), self.inputs)
            self._report(page, stored)
            notes = [reuse_note(self.output), *stored.warnings]
            return replace(stored, output=self.output, warnings=notes, reused=True)

        page = self._page(report)
        destination.require_free(self.inputs)
        require_writable_as(destination.kind, source, columns)
        scratch = self.request.scratch
        if scratch and (lies_in(scratch, self.request.path) or within(scratch, destination.output)):
            raise InputError(
                f"--scratch {scratch} lies in the input or the output. Choose another."
            )
        with (
            destination.staging() as staging,
            self.request.opened(_width(survey), progress, staging) as (table, _),
        ):
            writer = Writer(staging.folder, destination.kind, columns, source.from_text, keys)
            _, result = weight_survey(table, survey, progress, writer)
            result.warnings[:0] = coded("partition_keys", writer.notes)
            staged = writer.finish(table) if result.converged or keep_unconverged else None
            result = replace(result, seconds=time.perf_counter() - began)
            if staged is None:
                destination.record_attempt(partial(attempt_record, result, destination.output))
            else:
                parts, key = destination.part_names(staged), job_key(identity, staged)
                result = replace(result, output=self.output, output_parts=parts, job_key=key)
                destination.publish(staged, result.to_json())
        self._report(page, result)  # last, so that its failure cannot lose the result
        return result

    def _page(self, report: PathName | None) -> SingleFile | None:
        destination = self.destination
        if report is not None and within(locate(report), destination.output):
            raise InputError(
                f"--report {shown(report)} lies in the output. Choose a path outside it."
            )
        others = [*self.inputs, destination.summary]
        return side_file(report, "--report", ".html", destination.overwrite, others)

    def _report(self, page: SingleFile | None, result: WeightsSummary) -> None:
        if page is not None:
            html = weights_page(self.request.source.name, result.to_dict())
            page.write(html.encode() + report_mark(result, None))


def _require_known(keywords: dict[str, Any], known: Sequence[str]) -> None:
    for name in keywords.keys() - set(known):
        raise InputError(f"`weights` has no option {name!r} here. It has {', '.join(known)}.")


def _width(survey: WeightsJob) -> int:
    """A task holds about as much as it would for this many classes."""
    return 2 + len(survey.columns.results) + len(survey.columns.numeric)

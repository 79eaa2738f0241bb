"""`weights`: a survey's weights, calibrated to known margins, for a file or a data frame."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

from distcal.api.calibrate import runner_for
from distcal.errors import InputError
from distcal.execution.cluster import Cluster
from distcal.execution.sizing import limits_for
from distcal.job.container_for import container_for
from distcal.job.containers import NAME, ArrayContainer, Container
from distcal.job.files import Files
from distcal.job.lifecycle import run_in_memory, run_job
from distcal.job.request import Request
from distcal.options import Options
from distcal.progress import Observer, Progress, ignore
from distcal.report.weights import weights_page
from distcal.storage.paths import PathName, locate, storage_errors
from distcal.storage.records import LONG_LISTS
from distcal.storage.single_file import side_file
from distcal.totals.arguments import TotalsArguments
from distcal.totals.margin import Margin
from distcal.weighting.job import OPTIONS, WeightsJob
from distcal.weighting.method import (
    PREFIX,
    OnMissing,
    ReplicateKind,
    ReplicateScheme,
    WeightingMethod,
    WeightingOptions,
    as_names,
)
from distcal.weighting.population import Population

_PLACES = ("scratch", *(own.name for own in fields(Cluster)))


@storage_errors()
def weights(
    input: Any,
    margins: Any = None,
    output: PathName | None = None,
    *,
    margin: Any = None,
    population: Any = None,
    population_weight: str | None = None,
    match: str | Sequence[str | Sequence[str]] | None = None,
    on_missing: OnMissing | None = None,
    household: str | None = None,
    household_margin: Any = None,
    method: WeightingMethod | None = None,
    bounds: Sequence[float] | str | None = None,
    weight_bounds: Sequence[float] | str | None = None,
    replicates: str | Sequence[str] | None = None,
    replicate_kind: ReplicateKind | None = None,
    replicate_scale: float | str | None = None,
    make_replicates: ReplicateScheme | None = None,
    psu: str | None = None,
    design_strata: str | None = None,
    replicate_count: int | None = None,
    estimate: str | Sequence[str] | None = None,
    estimate_by: str | Sequence[str] | None = None,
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
        population: A census or a reference sample, as a path or a table, to count margins from.
        match: The columns to count there. Each is a name, or a tuple of names to cross.
        on_missing: With `rake`, a margin's shares hold among those who answered. That is the
            default, unless `on_bad_row` is `skip`.
        household: The column whose rows share a factor.
        household_margin: Margins that count households, in the forms of `margin` or `margins`'
            mapping.
        method: By default `raking`, and `logit` with `bounds`.
        bounds: The least and the greatest ratio of a weight to its starting weight. With no
            `weight`, rows start at their stratum's mean weight.
        weight_bounds: The least and the greatest weight.
        replicates: A pattern such as `rw_*` for the columns of replicate weights, or several.
        make_replicates: Make them from `psu` and `design_strata` instead.
        estimate: Columns whose means or shares, and totals, go in the summary's `estimates`.
        **options: The command's other flags, such as `weight`, `by` and `workers`, and `client`.

    Returns:
        For a path, the `WeightsSummary`. For a table, one of the same kind with the column
        `calibrated_weight`, and a `CalibrationWarning` unless the status is `converged`. A pandas
        table has the summary, less its lists of levels and strata, in `attrs["distcal"]`.

    >>> sample = pd.DataFrame({"sex": ["f", "f", "m"]})
    >>> weights(sample, {"sex": {"f": 500, "m": 400}})["calibrated_weight"].round(6).tolist()
    [250.0, 250.0, 400.0]
    """
    given, options = locals(), {"output_prefix": PREFIX} | options
    skips = options.get("on_bad_row") == "skip"
    own = WeightingOptions.of(skips, **{f.name: given[f.name] for f in fields(WeightingOptions)})
    totals = TotalsArguments(None, margin, margins, household_margin)
    read = [*totals.files, *[population] * isinstance(population, str | os.PathLike)]

    def job_for(name: str, names: Sequence[str], settings: Options) -> WeightsJob:
        counted = _counted(population, population_weight, match, settings, options, progress)
        known = totals.for_weights(name, names, settings, counted)
        return WeightsJob(name, names, known, own, settings, progress)

    if isinstance(input, str | os.PathLike):
        if output is None:
            raise InputError("There is nowhere to write the table. Give --output.")
        _require_known(options, [*OPTIONS, *_PLACES])
        request = Request.of(input, options)
        job = job_for(request.source.name, request.source.schema.names, request.options)
        paths = read, output, summary, overwrite, partition_by
        files = Files.of(
            request, *paths, report=report, reuse=reuse, keep_unconverged=keep_unconverged
        )
        return run_job(job, files)

    if output is not None or partition_by or reuse:
        raise InputError(
            "A table in memory is returned, so `output`, `partition_by` and `reuse` do not apply. "
            "Leave them out, or give the path of a table."
        )
    others = list(map(locate, read))
    record_file = side_file(summary, "--summary", ".json", overwrite, others)
    page = side_file(report, "--report", ".html", overwrite, others)
    _require_known(options, [*OPTIONS, "client"])
    runner, container = runner_for(input, options.get("client")), _with_columns(input)
    job = job_for(
        NAME, container.names, Options(**{k: options[k] for k in options if k in OPTIONS})
    )
    record, _, joined = run_in_memory(job, container, runner, stacklevel=4)
    if record_file:
        record_file.write(record.to_json().encode())
    if page:
        page.write(weights_page(NAME, record.to_dict()).encode())
    if isinstance(joined, pd.DataFrame):  # pandas copies these at every step, so they stay small.
        brief = {k: v for k, v in record.to_dict().items() if k not in LONG_LISTS}
        joined.attrs = input.attrs | {"distcal": brief}
    return joined


def _counted(
    table: Any,
    weight: str | None,
    match: Any,
    options: Options,
    keywords: dict[str, Any],
    observe: Observer,
) -> list[Margin]:
    """The margins of a population's rows. It is read on the job's cluster, if it needs one."""
    wanted = [match] if isinstance(match, str) else match or ()
    wanted = as_names(own if isinstance(own, str) else ",".join(own) for own in wanted)
    if table is None and not wanted and weight is None:
        return []
    if table is None or not wanted:
        raise InputError(
            "--population and --match go together, as in --population census.parquet --match age "
            "--match sex,region."
        )
    if isinstance(table, str | os.PathLike):
        shared = {*_PLACES, "partition_rows", "decimal", "encoding"}
        request = Request.of(table, {k: keywords[k] for k in keywords.keys() & shared})
        source = request.source
        found = Population.match(source.name, source.schema.names, weight, wanted, options)
        with request.opened(len(found.columns.inputs), observe) as (opened, _):
            observe(Progress("counting the population"))
            return found.margins(opened)
    runner, container = runner_for(table, keywords.get("client")), _with_columns(table)
    found = Population.match("`population`", container.names, weight, wanted, options)
    width = len(found.columns.inputs)
    limits = limits_for(options, width, 8 * width, runner.resources)
    return found.margins(container.open(runner, found.columns, None, limits))


def _with_columns(table: Any) -> Container:
    if isinstance(container := container_for(table), ArrayContainer):
        raise InputError("Margins name columns, so give a table that has them, or its path.")
    return container


def _require_known(keywords: dict[str, Any], known: Sequence[str]) -> None:
    for name in keywords.keys() - set(known):
        raise InputError(f"`weights` has no option {name!r} here. It has {', '.join(known)}.")

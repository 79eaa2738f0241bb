"""`weights`: a survey's weights, calibrated to known margins, for a file or a data frame."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import pandas as pd

from distcal.api.calibrate import runner_for
from distcal.errors import InputError
from distcal.execution.cluster import Cluster
from distcal.job.container_for import container_for
from distcal.job.containers import NAME, ArrayContainer
from distcal.job.files import Files
from distcal.job.lifecycle import run_in_memory, run_job
from distcal.job.request import Request
from distcal.options import Options
from distcal.progress import Observer, ignore
from distcal.report.weights import weights_page
from distcal.storage.paths import PathName, locate, storage_errors
from distcal.storage.single_file import side_file
from distcal.totals.arguments import TotalsArguments
from distcal.weighting.job import OPTIONS, WeightsJob
from distcal.weighting.method import PREFIX, WeightingMethod, WeightingOptions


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
    totals, options = TotalsArguments(None, margin, margins), {"output_prefix": PREFIX} | options
    own = WeightingOptions.of(method, bounds, replicates)
    if isinstance(input, str | os.PathLike):
        if output is None:
            raise InputError("There is nowhere to write the table. Give --output.")
        _require_known(options, [*OPTIONS, "scratch", *(own.name for own in fields(Cluster))])
        request = Request.of(input, options)
        name, names = request.source.name, request.source.schema.names
        job = WeightsJob(name, names, totals, own, request.options, progress)
        paths = totals.files, output, summary, overwrite, partition_by
        files = Files.of(
            request, *paths, report=report, reuse=reuse, keep_unconverged=keep_unconverged
        )
        return run_job(job, files)

    if output is not None or partition_by or reuse:
        raise InputError(
            "A table in memory is returned, so `output`, `partition_by` and `reuse` do not apply. "
            "Leave them out, or give the path of a table."
        )
    others = list(map(locate, totals.files))
    record_file = side_file(summary, "--summary", ".json", overwrite, others)
    page = side_file(report, "--report", ".html", overwrite, others)
    _require_known(options, [*OPTIONS, "client"])
    runner, container = runner_for(input, options.pop("client", None)), container_for(input)
    if isinstance(container, ArrayContainer):
        raise InputError("Margins name columns, so give a table that has them, or its path.")
    job = WeightsJob(NAME, container.names, totals, own, Options(**options), progress)
    record, _, joined = run_in_memory(job, container, runner, stacklevel=4)
    if record_file:
        record_file.write(record.to_json().encode())
    if page:
        page.write(weights_page(NAME, record.to_dict()).encode())
    if isinstance(joined, pd.DataFrame):  # pandas copies these at every step, so they stay small.
        brief = {k: v for k, v in record.to_dict().items() if k not in ("levels", "strata")}
        joined.attrs = input.attrs | {"distcal": brief}
    return joined


def _require_known(keywords: dict[str, Any], known: Sequence[str]) -> None:
    for name in keywords.keys() - set(known):
        raise InputError(f"`weights` has no option {name!r} here. It has {', '.join(known)}.")

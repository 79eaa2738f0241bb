"""`estimate_targets`: class totals for a population whose totals nobody knows."""

from dataclasses import dataclass
from typing import Any, get_args

import pyarrow as pa

from distcal.api.fit import fit
from distcal.applying.calibrated_rows import ModelRequest
from distcal.defaults import PriorMethod
from distcal.errors import InputError
from distcal.kernels.arrays import Vector
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Scores
from distcal.progress import Observer, ignore
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, storage_errors
from distcal.storage.single_file import side_file
from distcal.tables.formats.text import csv_header, csv_lines, safe_cell


@dataclass(frozen=True, kw_only=True)
class Estimate:
    method: str
    rows: int
    totals: dict[str, float]
    """The totals sum to the table's weight, and `run` and `calibrate` take them as they are."""
    totals_before: dict[str, float]
    """These are the sums of the scores themselves."""
    warnings: list[str]


@storage_errors()
def estimate_targets(
    input: PathName,
    output: PathName | None = None,
    *,
    model: Model | PathName | None = None,
    labelled: PathName | None = None,
    label: str | None = None,
    method: PriorMethod | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Estimate:
    """Estimate a table's class totals under label shift, as `distcal estimate-targets` does.

    Give a `model` of `em` or `bbse`. Or give a `labelled` table and its `label` column, to fit
    `method` (by default `em`) first; `options`, as for `run`, then apply to both tables. `output`
    is the `class,total` file to write, if any.
    """
    if (model is None) == (labelled is None) or (labelled is not None and label is None):
        raise InputError("Give either --model, or --labelled with --label.")
    if method not in (None, *get_args(PriorMethod)):
        raise InputError(f"--method must be em or bbse, not {method!r}.")
    file = side_file(output, "--output", ".csv", overwrite, [input, model, labelled])
    if model is None:
        assert labelled is not None
        model = fit(labelled, str(label), method or "em", progress=progress, **options)

    request = ModelRequest.with_model(input, model, options)
    wanted = get_args(PriorMethod) if method is None else [method]
    if (found := request.model.method) not in wanted:
        either = " or ".join(wanted)
        raise InputError(f"The model's method is {found}. Fit one with --method {either}.")
    with request.opened(len(request.columns.classes), progress) as (table, _):
        population = request.population(progress, table)
        checked = population.checked
        before = checked.scores.sum(_totals).get()
    classes, totals = request.columns.classes, population.calibrator.shares_ * checked.scan.weight
    if file is not None:
        lines = pa.table({"class": [safe_cell(name) for name in classes], "total": totals})
        file.write(csv_header(lines.column_names) + csv_lines(lines))
    return Estimate(
        method=found,
        rows=checked.scan.rows,
        totals=dict(zip(classes, totals.tolist(), strict=True)),
        totals_before=dict(zip(classes, before.tolist(), strict=True)),
        warnings=list(dict.fromkeys(request.model.notes + population.notes)),
    )


def _totals(scores: Scores) -> Vector:
    return weighted_sums(scores.p, scores.weight)

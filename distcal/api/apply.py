"""`apply`: a model's probabilities for a table of any size.

One pass checks the scores, and one more maps, sums and writes each piece in a single task.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from distcal.applying.calibrated_rows import ModelRequest
from distcal.applying.job import Applied, ApplyJob
from distcal.applying.mapped_rows import MappedRows, columns_for, keywords_for
from distcal.job.files import Files
from distcal.job.lifecycle import run_job
from distcal.job.request import Request
from distcal.progress import Observer, ignore
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, storage_errors


@storage_errors()
def apply(
    input: PathName,
    model: Model | TotalsModel | PathName,
    output: PathName,
    *,
    partition_by: str | Sequence[str] | None = None,
    summary: PathName | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Applied:
    """Write a table again with the model's probabilities added, as `distcal apply` does.

    `model` is a fitted calibrator or a run's saved map. Classes are matched by name. `options` are
    as for `run`, and a saved map supplies the run's own for reading a table.
    """
    others = [] if isinstance(model, Model | TotalsModel) else [model]
    model = model if isinstance(model, Model | TotalsModel) else Model.read(model)
    if isinstance(model, TotalsModel):
        request = Request.of(input, keywords_for(model, options))
        source, settings = request.source, request.options
        columns, notes = columns_for(model, source.name, source.schema.names, settings, options)
        rows = partial(MappedRows, model, columns, settings, notes, progress)
        job = ApplyJob(model, columns, settings, progress, rows)
    else:
        request = own = ModelRequest.with_model(input, model, options)
        job = ApplyJob(model, own.columns, own.options, progress, partial(own.calibrated, progress))
    return run_job(job, Files.of(request, others, output, summary, overwrite, partition_by))

"""`predict`: a saved map's probabilities, for a table that the caller already holds."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distcal.api.calibrate import runner_for
from distcal.applying.job import Applied, ApplyJob
from distcal.applying.mapped_rows import MappedRows, columns_for, keywords_for
from distcal.errors import InputError
from distcal.job.container_for import container_for
from distcal.job.containers import NAME, WEIGHTS, ArrayContainer, is_polars
from distcal.job.lifecycle import run_in_memory
from distcal.options import Options
from distcal.progress import Observer, ignore
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName
from distcal.tables.validation.columns import require_results_absent

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction(Applied):
    """The figures that `apply` gives, with `q` and `table` as `calibrate` gives them."""

    q: Any = field(repr=False)
    table: Any = field(repr=False)


def predict(
    P: Any,
    model: TotalsModel | PathName,
    weights: Any = None,
    *,
    client: "Client | None" = None,
    progress: Observer = ignore,
    **options: Any,
) -> Prediction:
    """Map new rows as a calibration mapped its own. The other arguments are as for `calibrate`.

    `model` is the `Result.model` of `calibrate(..., keep_model=True)`, or a file that
    `run --save-model` wrote. An array's columns are its classes, in order.

    >>> from distcal import calibrate
    >>> solved = calibrate([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]], [1.5, 1.5], keep_model=True)
    >>> predict([[0.5, 0.5]], solved.model).q.round(6).tolist()
    [[0.4, 0.6]]
    """
    saved = model if isinstance(model, Model | TotalsModel) else Model.read(model)
    if not isinstance(saved, TotalsModel):
        raise InputError("The model is a fitted calibrator. Use its `calibrator.predict_proba`.")
    if weights is not None:
        options |= {"weight": weights if isinstance(weights, str) else None}
    settings = Options.from_keywords(keywords_for(saved, options))
    if is_series := isinstance(P, pd.Series) or is_polars(P, "Series"):
        P = P.to_frame(settings.score or "score")
    names = [settings.score] if settings.score else saved.classes
    if isinstance(P, np.ndarray) and P.ndim and math.prod(P.shape[1:]) != len(names):
        wanted = "one probability" if settings.score else f"{len(names)} classes"
        raise InputError(f"`P` has shape {P.shape}, but the model maps {wanted} for each row.")
    container = container_for(P, names)
    if is_array := isinstance(container, ArrayContainer):
        settings = replace(settings, columns=None)
    columns, notes = columns_for(saved, NAME, container.names, settings, options)
    require_results_absent(NAME, [] if is_array else container.names, columns)
    if isinstance(weights, str):
        weights = None
    elif weights is not None:
        columns = replace(columns, weight=WEIGHTS)

    rows = partial(MappedRows, saved, columns, settings, notes, progress, keep=True)
    job = ApplyJob(saved, columns, settings, progress, rows)
    record, alone, joined = run_in_memory(job, container, runner_for(P, client), weights)
    alone = alone[columns.results[0]] if is_series else alone
    return Prediction(**record.to_dict(), q=alone, table=joined)

"""`calibrate`, for a table that the caller already holds."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from dask.base import is_dask_collection
from dask.system import CPU_COUNT

from distcal.errors import InputError
from distcal.execution.runner import InlineRunner, Runner
from distcal.job.container_for import container_for, unstreamed
from distcal.job.containers import NAME, WEIGHTS, ArrayContainer, is_polars
from distcal.job.lifecycle import run_in_memory
from distcal.options import Options
from distcal.probabilities.job import ProbabilitiesJob
from distcal.probabilities.request import class_totals
from distcal.probabilities.summary import Summary
from distcal.progress import Observer, ignore
from distcal.storage.map_file import TotalsModel
from distcal.tables.validation.columns import match_columns, require_results_absent
from distcal.totals.arguments import TotalsArguments

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, kw_only=True, eq=False)
class Result(Summary):
    """The summary's fields, and the calibrated probabilities as the kind of table that came in."""

    q: Any = field(repr=False)
    """The probabilities alone: an array shaped like `P`, or a table of the `q_` columns."""
    table: Any = field(repr=False)
    """Every input column and the `q_` columns. For an array, None unless there is `assign`."""
    model: TotalsModel | None = field(default=None, repr=False)
    """The map for `predict`, if `keep_model` asked for it."""


def calibrate(
    P: Any,
    totals: Any = None,
    weights: Any = None,
    *,
    margins: Any = None,
    keep_model: bool = False,
    client: "Client | None" = None,
    progress: Observer = ignore,
    **options: Any,
) -> Result:
    """Move `P` as little as possible to meet `totals`, keeping the order within every class.

    Args:
        P: An array of rows × classes, or a table in which class x is the column `p_x` or `x`:
            pandas, Polars, Dask, Arrow, or any that gives an Arrow stream. A 1-D array or a Series
            is one probability, and so is a table's column `score`. It is never changed.
        totals: Counts, shares or percentages. For an array, a sequence in column order. For a
            table, a mapping or Series by class, a `class,total` table, or the path of one. With
            `by`, such a table has those columns too, and a mapping has one for each stratum.
            For one probability, it is a count or a share, or a mapping by stratum. A total of None
            or NaN is free.
        weights: A value for each row, or the name of a column.
        margins: More totals, to be met together with any `totals`. A mapping from a column, or a
            tuple of columns, to what `totals` takes; or a `variable,level,class,total` table.
        keep_model: Also find the map that gives these results, as `run --save-model` does.
        client: The Dask cluster to work on. Without one, a Dask table uses the default client if
            there is one, and anything else is solved in this process.
        progress: Called with each `Progress` event.
        **options: The fields of `Options`, such as `ties`, `solver` and `gap`.

    Returns:
        The result whatever its status, with a `CalibrationWarning` unless that is `converged`.

    Raises:
        InputError: The input is bad. The message gives the cause and the remedy.

    >>> result = calibrate([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]], [1.5, 1.5])
    >>> result.status, result.q.round(2).tolist()
    ('converged', [[0.84, 0.16], [0.46, 0.54], [0.2, 0.8]])
    """
    is_series = isinstance(P, pd.Series) or is_polars(P, "Series")
    by_position = isinstance(totals, list | tuple | np.ndarray) and np.ndim(totals) > 0
    if is_series:
        P = P.to_frame("score" if P.name in (None, "") else str(P.name))
        options = {"score": P.columns[0]} | options
    elif is_polars(P, "DataFrame") and by_position and options.get("columns") is None:
        P = P.to_numpy()  # Totals with no names fit only an array.
    elif _is_flat(P := unstreamed(P)):
        if by_position:
            raise InputError(
                f"`P` has shape {np.shape(P)}, which is one probability, so `totals` must be one "
                "number. For several classes, give `P` a column for each."
            )
        options = {"score": "score"} | options
    settings = Options.from_keywords(options)
    if weights is not None and settings.weight is not None:
        raise InputError("Give `weights` or `weight`, not both.")
    if isinstance(weights, str):
        settings, weights = replace(settings, weight=weights), None
    container = container_for(P, [settings.score] if settings.score else settings.columns)
    is_array = isinstance(container, ArrayContainer)
    if is_array and (settings.by or settings.each or margins is not None):
        naming = (
            "`by` names" if settings.by else "`each` names" if settings.each else "`margins` name"
        )
        raise InputError(f"{naming} columns, so give `P` as a table that has them.")
    if is_array and settings.score is None:
        settings = replace(settings, columns=container.names)
    labels = settings.columns and [c.removeprefix(settings.input_prefix) for c in settings.columns]
    given = TotalsArguments(totals, None, margins)
    targets = class_totals(given, NAME, container.names, settings, labels)
    columns = match_columns(NAME, container.names, targets, settings)
    require_results_absent(NAME, [] if is_array else container.names, columns)
    if weights is not None:
        columns = replace(columns, weight=WEIGHTS)

    job = ProbabilitiesJob(columns, targets, settings, progress, keep_model)
    summary, alone, joined = run_in_memory(job, container, runner_for(P, client), weights)
    alone = alone[columns.results[0]] if is_series else alone
    model = job.mapper.model if job.mapper else None
    return Result(**summary.to_dict(), q=alone, table=joined, model=model)


def _is_flat(array: Any) -> bool:
    if hasattr(type(array), "columns") or is_dask_collection(array):
        return False
    return isinstance(array, Iterable) and not isinstance(next(iter(array), ()), Iterable)


def runner_for(table: Any, client: "Client | None") -> Runner:
    """Work on `client`, or for a Dask table on the default client, or else in this process."""
    if client is None and is_dask_collection(table):
        from distributed import default_client

        with suppress(ValueError):
            client = default_client()
    if client is None:
        return InlineRunner(CPU_COUNT)
    from distcal.execution.dask_runner import DaskRunner  # Only a cluster pays for the import.

    return DaskRunner(client)

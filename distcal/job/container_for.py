"""Choose the container for whatever table a caller holds."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.base import is_dask_collection

from distcal.errors import InputError
from distcal.job.containers import (
    ArrayContainer,
    ArrowContainer,
    Container,
    PandasContainer,
    PolarsContainer,
    is_polars,
)


def container_for(table: Any, array_names: Sequence[str] | None = None) -> Container:
    """Choose the container for any table. What is no table is an array, with these columns."""
    table = unstreamed(table)
    if isinstance(table, pd.DataFrame):
        return PandasContainer(table)
    if is_polars(table, "DataFrame") or is_polars(table, "LazyFrame"):
        return PolarsContainer(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return ArrowContainer(table)
    if is_dask_collection(table):
        if not hasattr(table, "columns"):
            raise InputError(
                f"The table is a Dask {type(table).__name__}. Give a Dask DataFrame, such as "
                "dask.dataframe.from_dask_array(P, columns=...) makes."
            )
        from distcal.job.dask_container import DaskContainer

        return DaskContainer(table)
    return ArrayContainer(table, array_names)


def unstreamed(table: Any) -> Any:
    """Read an Arrow stream, which may be read only once, unless its kind has a container."""
    is_known = isinstance(table, pd.DataFrame | pa.Table | pa.RecordBatch)
    if is_known or is_polars(table, "DataFrame") or not hasattr(table, "__arrow_c_stream__"):
        return table
    rows = pa.chunked_array(table)
    if not pa.types.is_struct(rows.type):
        return rows.to_numpy()
    return pa.table(rows.flatten(), schema=pa.schema(list(rows.type)))

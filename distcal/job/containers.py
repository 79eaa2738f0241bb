"""Each kind of table in memory: how it becomes pieces, and how results return as the same kind."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.execution.runner import Runner
from distcal.execution.sizing import Limits, even_spans
from distcal.kernels.arrays import Matrix
from distcal.tables.formats.source import Piece, Table, slice_of
from distcal.tables.output.write import assigned_classes, with_results
from distcal.tables.validation.columns import Columns

NAME = "the table"
WEIGHTS = "weights (argument)"
"""The column under which weights that come as an array travel."""


class Container(ABC):
    names: list[str]

    @abstractmethod
    def open(self, runner: Runner, columns: Columns, weights: Any, limits: Limits) -> Table:
        """The needed columns in pieces. `weights` is None, or a value for each row."""

    @abstractmethod
    def results(self, q: Partitions[Matrix], columns: Columns) -> tuple[Any, Any]:
        """The results alone, and the input with them. `q` is of every row, skipped or not."""


def is_polars(value: Any, kind: str) -> bool:
    """Polars is no dependency. Whoever holds one of its objects has imported it."""
    return isinstance(value, getattr(sys.modules.get("polars"), kind, ()))


class _Resident(Container):
    """A table that is whole in this process."""

    def open(self, runner: Runner, columns: Columns, weights: Any, limits: Limits) -> Table:
        table = self._arrow([name for name in columns.inputs if name != WEIGHTS])
        if weights is not None:
            table = table.append_column(WEIGHTS, self._weights(weights, table.num_rows))
        self._rows = table.num_rows
        spans = even_spans(table.num_rows, limits.partition_rows)
        pieces: Partitions[Piece] = Partitions(runner, [slice_of(table, *span) for span in spans])
        return Table(NAME, table.schema, pieces.kept(), [length for _, length in spans], limits)

    def results(self, q: Partitions[Matrix], columns: Columns) -> tuple[Any, Any]:
        values = np.hstack([part.get() for part in q.kept().parts])
        assert values.shape[1] == self._rows, "results must be in place among the skipped rows"
        return self._wrap(values, columns)

    @abstractmethod
    def _arrow(self, names: Sequence[str]) -> pa.Table: ...

    @abstractmethod
    def _wrap(self, q: Matrix, columns: Columns) -> tuple[Any, Any]: ...

    def _weights(self, weights: Any, rows: int) -> pa.Array:
        values = _as_floats("`weights`", weights)
        if values.shape != (rows,):
            raise InputError(
                f"`weights` has shape {values.shape}, but the table has {rows:,} rows. Give one "
                "weight for each row."
            )
        return pa.array(values)


class ArrayContainer(_Resident):
    def __init__(self, array: Any, names: Sequence[str] | None) -> None:
        self._array = _as_floats("`P`", array)
        self._shape = self._array.shape
        if self._array.ndim == 1:
            self._array = self._array[:, None]
        elif self._array.ndim != 2 or self._array.shape[1] < 2:
            raise InputError(
                f"`P` has shape {self._array.shape}. Give a row for each case and a column for "
                "each of at least two classes, or one probability for each case."
            )
        classes = self._array.shape[1]
        self.names = [str(j) for j in range(classes)] if names is None else list(names)
        if len(self.names) != classes:
            raise InputError(
                f"`columns` has {len(self.names)} names, but `P` has {classes} columns."
            )

    def _arrow(self, names: Sequence[str]) -> pa.Table:
        return pa.table({name: self._array[:, self.names.index(name)] for name in names})

    def _wrap(self, q: Matrix, columns: Columns) -> tuple[Any, Any]:
        alone = np.ascontiguousarray(q[: len(columns.results)].T).reshape(self._shape)
        rows = pd.DataFrame(index=range(len(alone)))
        return alone, frame_with_results(rows, q, columns) if columns.assigned else None


class PandasContainer(_Resident):
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        self.names = [str(name) for name in frame.columns]

    def _arrow(self, names: Sequence[str]) -> pa.Table:
        return frame_to_arrow(self._frame, names)

    def _wrap(self, q: Matrix, columns: Columns) -> tuple[Any, Any]:
        table = frame_with_results(self._frame, q, columns)
        return table[columns.results], table

    def _weights(self, weights: Any, rows: int) -> pa.Array:
        if isinstance(weights, pd.Series) and not weights.index.equals(self._frame.index):
            raise InputError(
                "`weights` has another index than the table. Reindex it, or pass its values to "
                "match rows by position."
            )
        return super()._weights(weights, rows)


class ArrowContainer(_Resident):
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._table = table
        self.names = table.column_names

    def _arrow(self, names: Sequence[str]) -> pa.Table:
        table = pa.table(self._table.select(list(names)))
        # Arrow cannot take rows from a column of string views.
        return table.cast(pa.schema(f.with_type(_without_views(f.type)) for f in table.schema))

    def _wrap(self, q: Matrix, columns: Columns) -> tuple[Any, Any]:
        table = with_results(self._table, q, columns)
        return table.select(columns.results), table


class PolarsContainer(_Resident):
    """A lazy frame is collected once, since a second time its rows might come in another order."""

    def __init__(self, frame: Any) -> None:
        self._is_lazy = is_polars(frame, "LazyFrame")
        self._frame = frame.collect() if self._is_lazy else frame
        self.names = self._frame.columns

    def _arrow(self, names: Sequence[str]) -> pa.Table:
        # `select` would take some names for patterns.
        return pa.table({name: self._frame.get_column(name).to_arrow() for name in names})

    def _wrap(self, q: Matrix, columns: Columns) -> tuple[Any, Any]:
        polars, values = sys.modules["polars"], dict(zip(columns.results, q, strict=False))
        table = self._frame.hstack(alone := polars.DataFrame(values, nan_to_null=True))
        if columns.assigned:
            table = table.hstack([polars.Series(columns.assigned, assigned_classes(q, columns))])
        return (alone.lazy(), table.lazy()) if self._is_lazy else (alone, table)


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return pa.large_string() if kind == pa.string_view() else kind


def frame_to_arrow(frame: pd.DataFrame, names: Sequence[str]) -> pa.Table:
    labels = {str(label): label for label in frame.columns}
    arrays = {}
    for name in names:
        column = frame[labels[name]]
        try:
            arrays[name] = pa.array(column)
        except pa.ArrowException:  # mixed types: as text, the bad cells get named
            arrays[name] = pa.array(column.astype(str).mask(column.isna()))
    return pa.table(arrays)


def frame_with_results(frame: pd.DataFrame, q: Matrix, columns: Columns) -> pd.DataFrame:
    added = pd.DataFrame(q[: len(columns.results)].T, index=frame.index, columns=columns.results)
    if columns.assigned:  # These types hold a skipped row's blank.
        types = {pa.string(): pd.StringDtype("pyarrow"), pa.int64(): pd.Int64Dtype()}
        classes = assigned_classes(q, columns).to_pandas(types_mapper=types.get)
        added[columns.assigned] = classes.array
    return pd.concat([frame, added], axis=1)


def _as_floats(name: str, values: Any) -> Matrix:
    try:
        if np.iscomplexobj(values):
            raise TypeError("it holds complex numbers")
        return np.ma.filled(np.ma.asarray(values, dtype=np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}.") from error

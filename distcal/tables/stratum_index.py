"""Which of the targets' strata each row is in."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Positions
from distcal.tables.targets import Key, Targets
from distcal.tables.text import is_printable, is_text

MOST_NAMED = 10


class StratumIndex:
    def __init__(self, targets: Targets, table: str, schema: pa.Schema) -> None:
        self.by = targets.by
        self.unknown = len(targets.strata)
        """The number given to a row whose stratum has no targets."""
        self._codes: list[dict[str, int]] = []
        codes = []
        for name, labels in zip(self.by, zip(*targets.strata, strict=True), strict=True):
            kind = schema.field(name).type
            if not is_printable(kind):
                raise InputError(
                    f"Column {name!r} of {table} is of type {kind}. Give --by text or numbers."
                )
            exact = {label: code for code, label in enumerate(sorted(set(labels)))}
            self._codes.append({_as_stored(label, kind): c for label, c in exact.items()} | exact)
            codes.append([exact[label] for label in labels])
        self._shape = [max(column) + 2 for column in codes]  # one more, for an unknown value
        self._cells = np.ravel_multi_index(tuple(np.array(codes)), self._shape)  # rising

    def numbers(self, table: pa.Table) -> Positions:
        codes = []
        for name, known, size in zip(self.by, self._codes, self._shape, strict=True):
            labels, indices = _encoded(table[name])
            codes.append(np.array([known.get(label, size - 1) for label in labels])[indices])
        cells = np.ravel_multi_index(tuple(codes), self._shape)
        found = np.searchsorted(self._cells, cells).clip(max=self.unknown - 1)
        return np.where(self._cells[found] == cells, found, self.unknown).astype(np.uint32)

    def strangers(self, table: pa.Table, numbers: Positions) -> list[Key]:
        """The first few strata that have rows here and no targets."""
        rows = table.select(self.by).filter(numbers == self.unknown)
        columns = [_encoded(column) for column in rows.columns]
        cells = np.unique([indices for _, indices in columns], axis=1)[:, : MOST_NAMED + 1]
        return [tuple(columns[k][0][i] for k, i in enumerate(cell)) for cell in cells.T]


def _encoded(column: pa.ChunkedArray) -> tuple[list[str], Integers]:
    """The distinct values as text, with a missing one as "", and each row's place among them."""
    values = column.combine_chunks()
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    labels = [(text or "").strip() for text in values.dictionary.cast("large_string").to_pylist()]
    return [*labels, ""], values.indices.cast("int64").fill_null(len(labels)).to_numpy()


def _as_stored(label: str, kind: pa.DataType) -> str:
    """How a typed column would print this value: 2020.0 as 2020, and True as true."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if is_text(kind):  # such a column, once it has been written as CSV
        return label.lower() if label in ("True", "False") else re.sub(r"^(\d+)\.0$", r"\1", label)
    for parsed_as in kind, pa.float64():
        with suppress(pa.ArrowException):
            return str(pa.scalar(label).cast(parsed_as).cast(kind).cast("string").as_py())
    return label

"""Levels as text. A table's and its totals' are matched in that form, whatever their types."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distcal.tables.formats.tags import tag

_INTERVAL = r"([(\[])([^,()\[\]]+),([^,()\[\]]+)([)\]])"

# This makes pandas register its types. Until then, Arrow reads the period 2020Q1 as the number 200.
pa.array(pd.array([], "period[D]"))


def level_text(value: Any) -> str:
    """Print a level as pandas does in CSV: `(0, 18]`, `2020Q1`, and nothing if it is missing."""
    return "" if pd.isna(value) is True else str(value).strip()


def is_period_or_interval(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "extension_name", None) in ("pandas.period", "pandas.interval")


def with_levels_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Print periods and intervals, of which Arrow sees only the numbers. Other columns stay."""
    if not is_period_or_interval(column.type):
        return column
    return pa.chunked_array(map(_printed, column.chunks), pa.large_string())


def _printed(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        return _printed(values.dictionary).take(values.indices)
    stored, keys = values.storage, np.zeros(len(values), np.int64)
    for part in stored.flatten() if pa.types.is_struct(stored.type) else [stored]:
        keys = keys * len(values) + part.dictionary_encode("encode").indices.to_numpy()
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    texts = [level_text(value) or None for value in values.take(firsts).to_pandas()]
    return pa.array(texts, pa.large_string()).take(places)


def plain_interval(text: str) -> str:
    """Give `(0, 18]`, `(0.0, 18.0]` and R's `(0,18]` one spelling. Other text stays."""
    if found := re.fullmatch(_INTERVAL, text):
        with suppress(ValueError):
            return f"{found[1]}{float(found[2])}, {float(found[3])}{found[4]}"
    return text


def split_levels(text: str) -> tuple[str, ...]:
    """Split `OH,(0, 18]` at its commas, but not at one within an interval."""
    cells = re.finditer(rf"(\s*{_INTERVAL}\s*|[^,]*),", f"{text},")
    return tuple(cell[1].strip() for cell in cells)


def is_missing_code(field: pa.Field, text: str) -> bool:
    """Say whether SPSS declared this value of the column to mean "missing"."""
    for low, high in tag(field, "missing", []):
        with suppress(ValueError):
            if text == low.strip() if isinstance(low, str) else low <= float(text) <= high:
                return True
    return False

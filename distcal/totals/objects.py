"""A margin, in each form that a Python program may hold one."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distcal.errors import InputError
from distcal.tables.formats.level_text import level_text
from distcal.tables.formats.names import listed
from distcal.tables.formats.text_file import Record
from distcal.tables.formats.workbook import Typed
from distcal.totals.figures import from_figures, from_records
from distcal.totals.files import as_records, read_file
from distcal.totals.layouts import Entry, Expected
from distcal.totals.margin import Margin
from distcal.totals.sum_rows import Figure


def read_margin(
    name: str, totals: Any, expected: Expected, classes: Sequence[str] | None = None
) -> Margin:
    """With its levels in the source's order. `classes` name the items of a plain sequence."""
    if isinstance(totals, str | PathLike):
        return read_file(totals, expected)
    by, totals = expected.by, _as_pandas(totals)
    if hasattr(totals, "columns"):
        return from_records(name, _frame_records(totals), expected)
    if not expected.has_classes:
        records = _weights_records if expected.is_for_weights else _score_records
        return from_records(name, records(name, totals, by), expected)
    if hasattr(totals, "items"):
        lines = list(_lines(name, totals, len(by) + 2))
        if any(isinstance(line[-1], str) and "%" in line[-1] for line in lines):
            return from_records(name, as_records([*by, "class", "total"], lines), expected)
    elif classes is None or by:
        raise InputError(
            f"{name} are matched to a table's columns by name. Give a mapping such as "
            "{'yes': 600, 'no': 400}, or name their columns in order with `columns`."
        )
    elif (values := np.asarray(totals, dtype=object)).shape != (len(classes),):
        raise InputError(
            f"{name} has shape {values.shape}, but there are {len(classes)} classes. Give one "
            "total for each."
        )
    else:
        lines = list(zip(classes, values, strict=True))
    return from_figures(name, list(map(_figure, lines)), expected)


def _figure(line: Sequence[Any]) -> Figure:
    """From a level's values, a class and its total."""
    *level, label, total = line
    text = Typed("" if pd.isna(total) is True else total)
    entry = Entry(0, tuple(map(level_text, level)), str(label).strip(), text)
    try:
        return Figure(entry, float(total))
    except (TypeError, ValueError):
        return Figure(entry, math.nan)


def _as_pandas(totals: Any) -> Any:
    """Another library's table, even a lazy one or a stream, as a DataFrame. The rest stay as is."""
    if hasattr(type(totals), "collect_schema"):  # Polars
        totals = totals.lazy().collect()
    if isinstance(totals, pd.DataFrame | pd.Series):
        return totals
    if hasattr(type(totals), "to_pandas"):
        return totals.to_pandas()
    return pa.table(totals).to_pandas() if hasattr(totals, "__arrow_c_stream__") else totals


def _frame_records(frame: pd.DataFrame) -> Iterator[Record]:
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return as_records(frame.columns, frame.itertuples(index=False, name=None))


def _score_records(name: str, totals: Any, by: Sequence[str]) -> Iterator[Record]:
    """A number, or one for each stratum. Floats are shares, if none is above 1."""
    is_mapping = hasattr(totals, "items")
    lines = list(_lines(name, totals, len(by) + 1)) if is_mapping and by else [(totals,)]
    known = [line[-1] for line in lines if pd.isna(line[-1]) is not True]
    if bool(by) != is_mapping or not all(isinstance(figure, Real) for figure in known):
        raise InputError(
            f"For one score, {name} is a count or a share, or with `by` a mapping from each "
            "stratum to one, or a table with a column named total or share."
        )
    are_shares = max(known, default=0) <= 1 and not all(isinstance(f, Integral) for f in known)
    return as_records([*by, "share" if are_shares else "total"], lines)


def _weights_records(name: str, totals: Any, by: Sequence[str]) -> Iterator[Record]:
    """Figures that lack only the last key are a numeric column's. A Series may be named count."""
    found = list(_leaves(totals))
    depths = {len(keys) for keys, _ in found}
    if not (depths <= {len(by)} or depths == {len(by) - 1}) or any(np.ndim(v) for _, v in found):
        raise InputError(
            f"{name} needs each total under a value of {listed(by)}. Give a mapping such as "
            "{'urban': 600, 'rural': 400}, or one number for a numeric column."
        )
    lines = ((*keys, *[""] * (len(by) - len(keys)), value) for keys, value in found)
    return as_records([*by, "count" if getattr(totals, "name", "") == "count" else "total"], lines)


def _leaves(totals: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Flatten mappings of mappings, whose keys may be tuples."""
    if not hasattr(totals, "items"):
        yield above, totals
        return
    for key, value in totals.items():
        yield from _leaves(value, (*above, *(key if isinstance(key, tuple) else [key])))


def _lines(name: str, mapping: Any, fields: int) -> Iterator[tuple[Any, ...]]:
    for keys, value in _leaves(mapping):
        if len(keys) + 1 != fields:
            raise InputError(
                f"{name} has a total under {keys}. Give each one under a value for every `by` "
                "column, and then its class."
            )
        yield (*keys, value)

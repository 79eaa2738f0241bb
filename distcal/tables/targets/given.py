"""Class totals, in each form that a caller may hold them."""

from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.header import filled
from distcal.tables.formats.text_file import Record
from distcal.tables.formats.workbook import Typed
from distcal.tables.targets.target_files import from_records, read_targets
from distcal.tables.targets.targets import Targets

_NAME = "`totals`"


def as_targets(
    totals: Any,
    options: Options,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
) -> Targets:
    """`classes` name the items of a plain sequence. Without them, totals must carry names.

    `columns` are the table's, which tell a class from a sum or a remark.
    """
    return _read(totals, options, classes, columns).chosen_by(options, columns or ())


def _read(
    totals: Any, options: Options, classes: Sequence[str] | None, columns: Sequence[str] | None
) -> Targets:
    if isinstance(totals, str | PathLike):
        return read_targets(totals, options, columns)
    by = options.by or ()
    if hasattr(totals, "to_pandas"):
        totals = totals.to_pandas()
    if hasattr(totals, "columns"):
        return from_records(_NAME, _records(totals), options, columns)
    if options.score is not None:
        return from_records(_NAME, _score_records(totals, by), options, columns)
    if hasattr(totals, "items"):
        return Targets.from_lines(_NAME, by, _lines(totals, len(by) + 2))
    if classes is None or by:
        raise InputError(
            f"{_NAME} are matched to a table's columns by name. Give a mapping such as "
            "{'yes': 600, 'no': 400}, or name their columns in order with `columns`."
        )
    values = np.asarray(totals, dtype=object)
    if values.shape != (len(classes),):
        raise InputError(
            f"{_NAME} has shape {values.shape}, but there are {len(classes)} classes. Give one "
            "total for each."
        )
    return Targets.from_lines(_NAME, by, zip(classes, values, strict=True))


def _records(frame: pd.DataFrame) -> Iterator[Record]:
    """A frame, as the lines of a file would be."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    yield Record(1, list(map(str, frame.columns)))
    for line, row in enumerate(frame.itertuples(index=False, name=None), 2):
        if filled(cells := list(map(_cell, row))):
            yield Record(line, cells)


def _score_records(totals: Any, by: Sequence[str]) -> Iterator[Record]:
    """A number, or one for each stratum. Floats are shares, if none is above 1."""
    is_mapping = hasattr(totals, "items")
    lines = list(_lines(totals, len(by) + 1)) if is_mapping and by else [(totals,)]
    if bool(by) != is_mapping or not all(isinstance(line[-1], Real) for line in lines):
        raise InputError(
            f"For one score, {_NAME} is a count or a share, or with `by` a mapping from each "
            "stratum to one, or a table with a column named total or share."
        )
    figures = np.array([line[-1] for line in lines], dtype=float)
    are_shares = (figures <= 1).all() and not all(isinstance(line[-1], Integral) for line in lines)
    yield Record(1, [*by, "share" if are_shares else "total"])
    for number, line in enumerate(lines, 2):
        yield Record(number, list(map(_cell, line)))


def _cell(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    return Typed(value) if isinstance(value, Real) and not isinstance(value, bool) else str(value)


def _lines(mapping: Any, fields: int, above: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Flatten mappings of mappings, whose keys may be tuples."""
    for key, value in mapping.items():
        keys = (*above, *(key if isinstance(key, tuple) else [key]))
        if hasattr(value, "items"):
            yield from _lines(value, fields, keys)
        elif len(keys) + 1 == fields:
            yield (*keys, value)
        else:
            raise InputError(
                f"{_NAME} has a total under {keys}. Give each one under a value for every `by` "
                "column, and then its class."
            )

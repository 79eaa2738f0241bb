"""Class totals, in each form that a caller may hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distcal.errors import InputError
from distcal.notes import Note
from distcal.options import Options
from distcal.tables.formats.text_file import Record
from distcal.tables.targets.target_files import as_records, from_records, read_targets
from distcal.tables.targets.targets import Targets


def as_targets(
    totals: Any,
    options: Options,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    name: str = "`totals`",
) -> Targets:
    """`classes` name the items of a plain sequence. Without them, totals must carry names.

    `columns` are the table's, which tell a class from a sum or a remark.
    """
    found = _read(name, totals, options, classes, columns).chosen_by(options, columns or ())
    return found if found.partial is None else _with_note_of_blanks(found, options)


def _with_note_of_blanks(targets: Targets, options: Options) -> Targets:
    """A cell may be empty by mistake, as when a workbook's formula was never computed."""
    assert targets.partial is not None
    blank = (targets.partial.low == 0) & (targets.partial.high == np.inf)
    blank = blank[:, : 1 if options.score is not None else None]
    if blank.all():
        raise InputError(f"Every total in {targets.name} is blank. Fill in those that are known.")
    if not blank.any():
        return targets
    s, j = np.argwhere(blank)[0].tolist()
    where = f" for {targets.describe(s)}" if targets.by else ""
    note = (
        f"{targets.name} leaves {blank.sum():,} of {blank.size:,} totals blank, and so free, "
        f"starting with class {targets.classes[j]!r}{where}."
    )
    return replace(targets, notes=[*targets.notes, Note("totals_blank", note)])


def _read(
    name: str,
    totals: Any,
    options: Options,
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> Targets:
    if isinstance(totals, str | PathLike):
        return read_targets(totals, options, columns)
    by = options.by or ()
    totals = as_pandas(totals)
    if hasattr(totals, "columns"):
        return from_records(name, frame_records(totals), options, columns)
    if options.score is not None:
        return from_records(name, _score_records(name, totals, by), options, columns)
    if hasattr(totals, "items"):
        lines = list(_lines(name, totals, len(by) + 2))
        if any(isinstance(line[-1], str) and "%" in line[-1] for line in lines):
            return from_records(name, as_records([*by, "class", "total"], lines), options, columns)
        return Targets.from_lines(name, by, lines)
    if classes is None or by:
        raise InputError(
            f"{name} are matched to a table's columns by name. Give a mapping such as "
            "{'yes': 600, 'no': 400}, or name their columns in order with `columns`."
        )
    values = np.asarray(totals, dtype=object)
    if values.shape != (len(classes),):
        raise InputError(
            f"{name} has shape {values.shape}, but there are {len(classes)} classes. Give one "
            "total for each."
        )
    return Targets.from_lines(name, by, zip(classes, values, strict=True))


def as_pandas(totals: Any) -> Any:
    """Another library's table, even a lazy one or a stream, as a DataFrame. The rest stay as is."""
    if hasattr(type(totals), "collect_schema"):  # Polars
        totals = totals.lazy().collect()
    if isinstance(totals, pd.DataFrame | pd.Series):
        return totals
    if hasattr(type(totals), "to_pandas"):
        return totals.to_pandas()
    return pa.table(totals).to_pandas() if hasattr(totals, "__arrow_c_stream__") else totals


def frame_records(frame: pd.DataFrame) -> Iterator[Record]:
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


def leaves(totals: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Flatten mappings of mappings, whose keys may be tuples."""
    if not hasattr(totals, "items"):
        yield above, totals
        return
    for key, value in totals.items():
        yield from leaves(value, (*above, *(key if isinstance(key, tuple) else [key])))


def _lines(name: str, mapping: Any, fields: int) -> Iterator[tuple[Any, ...]]:
    for keys, value in leaves(mapping):
        if len(keys) + 1 == fields:
            yield (*keys, value)
        else:
            raise InputError(
                f"{name} has a total under {keys}. Give each one under a value for every `by` "
                "column, and then its class."
            )

"""Reading a margin from text, a workbook or Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from numbers import Real
from typing import Any

import pandas as pd

from distcal.errors import InputError
from distcal.notes import coded
from distcal.options import Options
from distcal.storage.paths import Location, PathName, locate, shown
from distcal.tables.formats import caps
from distcal.tables.formats.detect import format_of
from distcal.tables.formats.header import SEARCHED_ROWS, filled, score_header
from distcal.tables.formats.level_text import with_levels_as_text
from distcal.tables.formats.names import folded, listed
from distcal.tables.formats.numerals import (
    is_numeral,
)
from distcal.tables.formats.opening import open_table
from distcal.tables.formats.text_file import Record, TextFile
from distcal.tables.formats.workbook import Typed, Workbook, open_workbook
from distcal.totals.figures import from_records
from distcal.totals.layouts import Expected, require_few_strata, totals_header
from distcal.totals.margin import Margin
from distcal.totals.plain_files import read_plain

_MANY_LINES, _MOST_PARQUET_VALUES = 5_000, 20_000_000


def read_file(given: PathName, expected: Expected) -> Margin:
    path, name = locate(given), shown(given)
    try:
        found = format_of(path, name)
        if found == "Parquet":
            return from_records(name, _from_parquet(given, name, expected.options), expected)
        if found == "text":
            return _from_text(path, name, expected)
        if found != "xlsx":
            raise InputError(f"The targets file {name} is {found}. Give CSV, xlsx or Parquet.")
        with open_workbook(path, name) as book:
            title = _chosen_sheet(name, book, expected)
            sheet = f"{name} (sheet {title!r})" if len(book.sheets) > 1 else name
            return from_records(sheet, book.records(title, padded=True), expected)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        reason = error.strerror or "it does not exist"
        raise InputError(f"The targets file {name} cannot be read: {reason}.") from error


def as_records(names: Iterable[Any], rows: Iterable[Sequence[Any]]) -> Iterator[Record]:
    """Typed rows, as the lines of a file would be."""
    yield Record(1, list(map(str, names)))
    for line, row in enumerate(rows, 2):
        if filled(cells := list(map(_cell, row))):
            yield Record(line, cells)


def _cell(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    return Typed(value) if is_number else str(value)


def _from_parquet(given: PathName, name: str, options: Options) -> Iterator[Record]:
    source = open_table(given, options)
    pieces = source.split(caps.STRATA, lambda: locate(given))
    if sum(piece.rows for piece in pieces) * len(source.schema) > _MOST_PARQUET_VALUES:
        raise InputError(
            f"{name} is over the limit of {_MOST_PARQUET_VALUES:,} values for targets. Check that "
            "it is not the table, or give a column to each class."
        )
    columns = ([with_levels_as_text(c).to_pylist() for c in p.read().columns] for p in pieces)
    return as_records(source.schema.names, (r for own in columns for r in zip(*own, strict=True)))


def _from_text(path: Location, name: str, expected: Expected) -> Margin:
    file = TextFile(path, name, expected.options, totals_header(expected))
    with file.unzipped() as stream:
        lines = 0
        while stream.tell() <= caps.TARGETS_BYTES and (block := stream.read(1 << 20)):
            lines += block.count(b"\n")
        if stream.tell() > caps.TARGETS_BYTES:
            raise InputError(
                f"{name} is over the limit of {caps.TARGETS_BYTES // 10**6} MB for targets. Check "
                "that it is not the table, or give a column to each class."
            )
    if lines > _MANY_LINES and expected.has_classes and (plain := read_plain(file, expected.by)):
        return plain
    if lines > caps.STRATA:
        with file.text() as text:
            require_few_strata(name, file.records(text), expected)
    with file.text() as text:
        margin = from_records(name, file.records(text), expected, file.separator)
    return replace(margin, notes=[*coded("file_layout", file.notes), *margin.notes])


def _chosen_sheet(name: str, book: Workbook, expected: Expected) -> str:
    options = expected.options
    if len(book.visible) == 1:
        return book.visible[0]
    heads = {
        title: [record.cells for record in islice(book.records(title), SEARCHED_ROWS)]
        for title in book.visible
        if title.casefold() != (options.sheet or "").casefold()
    }
    numeric = [t for t, rows in heads.items() if any(map(is_numeral, (c for r in rows for c in r)))]
    numeric = [t for t in numeric if not any(map(score_header(options), heads[t]))] or numeric
    found = (
        [title for title in heads if folded(title) == "targets"]
        or [title for title in numeric if any(map(totals_header(expected), heads[title]))]
        or numeric
    )
    if len(found) != 1:
        raise InputError(
            f"In {name}, {'any' if found else 'none'} of the sheets {listed(found or book.sheets)} "
            "could hold the targets. Name the right one 'targets'."
        )
    return found[0]

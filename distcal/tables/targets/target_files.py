"""Reading targets from text, a workbook or Parquet."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distcal.errors import InputError
from distcal.notes import coded
from distcal.options import Options
from distcal.storage.paths import Location, PathName, locate, shown
from distcal.tables.formats import caps
from distcal.tables.formats.detect import format_of
from distcal.tables.formats.header import SEARCHED_ROWS, filled, given_mark, score_header
from distcal.tables.formats.level_text import with_levels_as_text
from distcal.tables.formats.names import folded, is_total, listed
from distcal.tables.formats.numerals import (
    Mark,
    decimals_shown,
    first_mark,
    is_doubtful,
    is_numeral,
    parse_numbers,
)
from distcal.tables.formats.opening import open_table
from distcal.tables.formats.text_file import Record, TextFile
from distcal.tables.formats.workbook import Typed, Workbook, open_workbook
from distcal.tables.targets.plain_targets import read_plain
from distcal.tables.targets.target_rows import (
    Entry,
    is_blank,
    read_entries,
    require_few_strata,
    targets_header,
)
from distcal.tables.targets.targets import Key, OtherReading, Targets, score_classes
from distcal.tables.targets.total_rows import Amount, without_sums

_MANY_LINES, _MOST_PARQUET_CELLS = 5_000, 20_000_000


def read_targets(
    given: PathName,
    options: Options,
    columns: Sequence[str] | None = None,
    build: Callable[..., Targets] | None = None,
) -> Targets:
    """`columns` are the table's, if they are known. `build` stands in for `from_records`."""
    path, name, build = locate(given), shown(given), build or from_records
    try:
        found = format_of(path, name)
        if found == "Parquet":
            return build(name, _from_parquet(given, name, options), options, columns)
        if found == "text":
            return _from_text(path, name, options, columns, build)
        if found != "xlsx":
            raise InputError(f"The targets file {name} is {found}. Give CSV, xlsx or Parquet.")
        with open_workbook(path, name) as book:
            title = _chosen_sheet(name, book, options)
            sheet = f"{name} (sheet {title!r})" if len(book.sheets) > 1 else name
            return build(sheet, book.records(title, padded=True), options, columns)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        reason = error.strerror or "it does not exist"
        raise InputError(f"The targets file {name} cannot be read: {reason}.") from error


def from_records(
    name: str,
    records: Iterable[Record],
    options: Options,
    columns: Sequence[str] | None,
    separator: str | None = None,
) -> Targets:
    entries, notes = read_entries(name, records, options, columns or ())
    _require_one_unit(name, entries)

    def read(mark: Mark) -> Targets:
        found = amounts(entries, mark)
        totals = [amount for amount in found if amount.entry.column == "total"]
        totals, excess = without_sums(name, totals, columns, options)
        lines = [(*f.entry.stratum, f.entry.label, _figure(name, f, mark, options)) for f in totals]
        if options.score is not None:
            targets = _of_one_score(name, lines, entries, options)
        else:
            decimals: dict[Key, int] = {}
            for entry, _ in totals:
                if places := decimals_shown(entry.text, mark):
                    decimals[entry.stratum] = max(places, decimals.get(entry.stratum, 0))
            targets = replace(Targets.from_lines(name, options.by or (), lines), decimals=decimals)
        _set_ranges(targets, found, lambda amount: _figure(name, amount, mark, options))
        return replace(targets, notes=notes + coded("targets_rescaled", excess))

    return with_either_mark(name, entries, options, separator, read)


def with_either_mark(
    name: str,
    entries: Sequence[Entry],
    options: Options,
    separator: str | None,
    read: Callable[[Mark], Targets],
) -> Targets:
    """Read with the decimal mark that the entries show, or with both if they show none."""
    written = [entry for entry in entries if type(entry.text) is not Typed]
    doubtful = [e for e in written if is_doubtful(e.text) and (separator != "," or "," in e.text)]
    mark = first_mark(entry.text for entry in written) or (
        given_mark(options) if doubtful else None
    )
    if mark or not doubtful:
        return read(mark or ".")

    marks: list[Mark] = [",", "."] if separator == ";" else [".", ","]  # the likelier first
    readings, errors = [], []
    for mark in marks:
        try:
            readings.append(read(mark))
        except InputError as error:  # A row of sums may fit only one of them.
            errors.append(error)
    if not readings:
        raise errors[0]
    likely, *others = sorted(readings, key=lambda reading: len(reading.classes))
    if not others or others[0].totals.shape != likely.totals.shape:
        return likely
    return replace(
        likely, other_reading=OtherReading(others[0].totals, _complaint(name, doubtful[0]))
    )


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
    if sum(piece.rows for piece in pieces) * len(source.schema) > _MOST_PARQUET_CELLS:
        raise InputError(
            f"{name} is over the limit of {_MOST_PARQUET_CELLS:,} cells for targets. Check that it "
            "is not the table, or give a column to each class."
        )
    columns = ([with_levels_as_text(c).to_pylist() for c in p.read().columns] for p in pieces)
    return as_records(source.schema.names, (r for own in columns for r in zip(*own, strict=True)))


def _set_ranges(targets: Targets, found: list[Amount], figure: Callable[[Amount], float]) -> None:
    """Fill in the ranges and the units of targets that have just been read."""
    if (partial := targets.partial) is None:
        return
    strata = {key: s for s, key in enumerate(targets.strata)}
    classes = {label: j for j, label in enumerate(targets.classes)}
    for amount in found:
        entry = amount.entry
        if (s := strata.get(entry.stratum)) is None or (j := classes.get(entry.label)) is None:
            continue  # a line of sums
        partial.are_shares[s] |= entry.is_share
        if entry.column != "total":
            getattr(partial, entry.column)[s, j] = figure(amount)
        if partial.low[s, j] > partial.high[s, j]:
            raise InputError(
                f"Line {entry.line:,} of {targets.name} has a low that is above its high. Swap or "
                "correct them."
            )


def _of_one_score(
    name: str, lines: list[tuple[Any, ...]], entries: Sequence[Entry], options: Options
) -> Targets:
    """Each line is a stratum's values, the class and its figure."""
    if not lines:
        raise InputError(f"{name} has a header but no figure below it. Add one for each stratum.")
    strata, (own, rest) = {line[:-2] for line in lines}, score_classes(options)
    units = {e.is_share for e in entries if e.stratum in strata and not is_blank(e.text)}
    if len(units) > 1:
        raise InputError(f"{name} has both counts and percentages. Give every stratum the same.")
    is_share = units == {True}
    if is_share and (largest := np.fmax.reduce([line[-1] for line in lines])) > 1:
        raise InputError(
            f"{name} has the share {largest:g}, which is above 1. Write it as {largest:g}% if it "
            "is a percentage, or name the column total if it is a count."
        )
    # Until the rest is known, 1 stands for it, so that counts that are all 0 pass.
    pairs = (
        [(*key, own, value), (*key, rest, 1 - value if is_share else 1)] for *key, _, value in lines
    )
    targets = Targets.from_lines(name, options.by or (), chain.from_iterable(pairs))
    if targets.partial is not None:
        targets.partial.low[:, 1], targets.partial.high[:, 1] = 0.0, np.inf
    return replace(targets, totals=targets.totals * [1, is_share], rest_unknown=not is_share)


def _from_text(
    path: Location,
    name: str,
    options: Options,
    columns: Sequence[str] | None,
    build: Callable[..., Targets],
) -> Targets:
    file = TextFile(path, name, options, targets_header(options))
    with file.unzipped() as stream:
        lines = 0
        while stream.tell() <= caps.TARGETS_BYTES and (block := stream.read(1 << 20)):
            lines += block.count(b"\n")
        if stream.tell() > caps.TARGETS_BYTES:
            raise InputError(
                f"{name} is over the limit of {caps.TARGETS_BYTES // 10**6} MB for targets. Check "
                "that it is not the table, or give a column to each class."
            )
    if (
        lines > _MANY_LINES
        and options.score is None
        and (plain := read_plain(file, options.by or ()))
    ):
        return plain
    if lines > caps.STRATA:
        with file.text() as text:
            require_few_strata(name, file.records(text), options)
    with file.text() as text:
        targets = build(name, file.records(text), options, columns, file.separator)
    return replace(targets, notes=[*coded("file_layout", file.notes), *targets.notes])


def _chosen_sheet(name: str, book: Workbook, options: Options) -> str:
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
        or [title for title in numeric if any(map(targets_header(options), heads[title]))]
        or numeric
    )
    if len(found) != 1:
        raise InputError(
            f"In {name}, {'any' if found else 'none'} of the sheets {listed(found or book.sheets)} "
            "could hold the targets. Name the right one 'targets'."
        )
    return found[0]


def amounts(entries: Sequence[Entry], mark: Mark) -> list[Amount]:
    texts = pa.chunked_array([[str(entry.text) for entry in entries]], pa.string())
    values = parse_numbers(texts, mark).fill_null(math.nan).to_pylist()
    return [
        Amount(entry, float(entry.text) if type(entry.text) is Typed else value)
        for entry, value in zip(entries, values, strict=True)
    ]


def _figure(name: str, amount: Amount, mark: Mark, options: Options) -> float:
    """NaN if it is blank."""
    entry, value = amount
    if 0 <= value < math.inf or is_blank(entry.text):
        return value
    if entry.column == "low" and value < 0:  # a small share, less its margin of error
        return 0.0
    remedy = "Give a number that is not negative, such as 1250, 0.25 or 25%."
    if math.isnan(value) and is_numeral(entry.text):
        remedy = f"Other totals there have the decimal mark {mark!r}. Write them all alike."
    what = f"class {entry.label!r} the {entry.column}"
    if options.score is not None:
        what = f"the {'share' if entry.is_share else 'count'}"
    raise InputError(f"Line {entry.line:,} of {name} gives {what} {entry.text[:60]!r}. {remedy}")


def _require_one_unit(name: str, entries: Sequence[Entry]) -> None:
    """Beside 18%, a bare 22 or 0.22 could mean either."""
    percentages = {entry.stratum for entry in entries if "%" in entry.text}
    for line, stratum, label, text, column, _ in entries if percentages else ():
        bare = "%" not in text and is_numeral(text) and text.strip(" 0.,")
        if bare and stratum in percentages and not is_total(label):
            raise InputError(
                f"Line {line:,} of {name} gives class {label!r} the {column} {text.strip()}, among "
                "percentages. Give it a % too."
            )


def _complaint(name: str, entry: Entry) -> str:
    text = entry.text.strip()
    large, small = text.replace(",", "").replace(".", ""), text.replace(",", ".")
    if_large, if_small = (".", ",") if "," in text else (",", ".")
    return (
        f"Line {entry.line:,} of {name} has {text}, and neither the other totals nor the table "
        f"settles what that is. If it is {large}, add --decimal '{if_large}'; if it is about "
        f"{float(small):.1f}, add --decimal '{if_small}'."
    )

"""From the entries of a source to its margin: the numbers, their decimal mark and their checks."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.notes import coded
from distcal.tables.formats import caps
from distcal.tables.formats.header import given_mark
from distcal.tables.formats.names import is_total, listed
from distcal.tables.formats.numerals import (
    Mark,
    decimals_shown,
    first_mark,
    is_doubtful,
    is_numeral,
    parse_numbers,
)
from distcal.tables.formats.text_file import Record
from distcal.tables.formats.workbook import Typed
from distcal.tables.levels import Key, describe
from distcal.totals.layouts import Entry, Expected, is_blank, read_entries
from distcal.totals.margin import Doubt, Margin, Unit
from distcal.totals.sum_rows import Figure, without_sums


def from_records(
    name: str, records: Iterable[Record], expected: Expected, separator: str | None = None
) -> Margin:
    """The margin in some lines, with its levels in their order."""
    entries, notes = read_entries(name, records, expected)
    if expected.has_classes:
        _require_one_unit(name, entries)
    elif not entries:
        raise InputError(f"{name} has no totals below its header. Give a line for each level.")

    def read(mark: Mark) -> Margin:
        figures, excess = without_sums(name, _parsed(entries, mark), expected)
        found = from_figures(name, figures, expected, mark)
        return replace(found, notes=notes + coded("targets_rescaled", excess))

    written = [entry for entry in entries if type(entry.text) is not Typed]
    doubtful = [entry for entry in written if is_doubtful(entry.text)]
    mark = first_mark(entry.text for entry in written)
    if mark or not doubtful or (mark := given_mark(expected.options)):
        return read(mark or ".")
    # Nobody who quotes a number for its comma writes 620 as 620,000.
    if separator != ";" and all(re.search(r",000\s*$", entry.text) for entry in doubtful):
        return read(".")

    marks: list[Mark] = [",", "."] if separator == ";" else [".", ","]  # the likelier first
    readings, errors = [], []
    for mark in marks:
        try:
            readings.append(read(mark))
        except InputError as error:  # A row of sums may fit only one of them.
            errors.append(error)
    if not readings:
        raise errors[0]
    usual, *others = sorted(readings, key=lambda reading: reading.low.size)
    if not others or others[0].low.shape != usual.low.shape:
        return usual
    is_remote = separator == "," and all("." in entry.text for entry in doubtful)
    complaint = _complaint(name, doubtful[0])
    return replace(usual, doubt=Doubt(others[0].low, others[0].high, complaint, is_remote))


def from_figures(
    name: str, figures: Sequence[Figure], expected: Expected, mark: Mark = "."
) -> Margin:
    levels = _numbered(figure.entry.level for figure in figures)
    classes = _numbered(figure.entry.label for figure in figures)
    caps.require_few_strata(name, len(levels))
    caps.require_few_classes(name, len(classes))
    if expected.has_classes and len(classes) < 2:
        raise InputError(
            f"{name} must give at least two classes, not {len(classes)}. List every class, "
            "with a blank total where it is not known."
        )
    high, (units, decimals) = (
        np.full((len(levels), len(classes)), np.inf),
        np.zeros((2, len(levels)), int),
    )
    low, given = -high, np.zeros(high.shape, np.bool_)
    for figure in figures:
        entry = figure.entry
        at = s, _ = levels[entry.level], classes[entry.label]
        if entry.column == "total":
            if given[at]:
                place = _place(expected.by, entry.level, entry.label)
                raise InputError(f"{name} gives {place} twice. Keep one total for it.")
            given[at] = True
        if is_blank(entry.text):
            continue
        value = _checked(name, figure, mark, expected)
        low[at] = low[at] if entry.column == "high" else value
        high[at] = high[at] if entry.column == "low" else value
        units[s] = entry.unit if units[s] != Unit.SHARE else Unit.SHARE
        if entry.column == "total" and type(entry.text) is not Typed:
            decimals[s] = max(decimals[s], decimals_shown(entry.text, mark))
        if low[at] > high[at]:
            raise InputError(
                f"Line {entry.line:,} of {name} has a low that is above its high. Swap or correct "
                "them."
            )
    keys, labels = list(levels), list(classes)
    for s, j in np.argwhere(~given)[:1]:
        raise InputError(
            f"{name} has no total for {_place(expected.by, keys[s], labels[j])}. Add that row, "
            "with 0 if the class is absent there or a blank if its total is not known, and spell "
            f"each name alike throughout. The classes are {listed(labels)}."
        )
    if expected.has_classes and (low == high).all() and sum(low.ravel().tolist()) in (0, math.inf):
        raise InputError(f"The totals in {name} must have a positive, finite sum.")
    return Margin(name, expected.by, keys, labels, low, high, units, decimals)


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: k for k, item in enumerate(dict.fromkeys(items))}


def _place(by: Sequence[str], key: Key, label: str) -> str:
    return f"class {label!r}" + f" in stratum {describe(by, key)}" * bool(by)


def _parsed(entries: Sequence[Entry], mark: Mark) -> list[Figure]:
    texts = pa.chunked_array([[str(entry.text) for entry in entries]], pa.string())
    values = parse_numbers(texts, mark).fill_null(math.nan).to_pylist()
    return [
        Figure(entry, float(entry.text) if type(entry.text) is Typed else value)
        for entry, value in zip(entries, values, strict=True)
    ]


def _checked(name: str, figure: Figure, mark: Mark, expected: Expected) -> float:
    entry, value = figure
    if math.isfinite(value) and (value >= 0 or expected.is_for_weights):
        return value
    if entry.column == "low" and value < 0:  # a small share, less its margin of error
        return 0.0
    sign = "" if expected.is_for_weights else " that is not negative"
    remedy = f"Give a number{sign}, such as 1250, 0.25 or 25%."
    if entry.line and math.isnan(value) and is_numeral(entry.text):
        remedy = f"Other totals there have the decimal mark {mark!r}. Write them all alike."
    what = f"has the {entry.column}"
    if expected.has_classes:
        by = () if entry.line else expected.by
        what = f"gives {_place(by, entry.level[: len(by)], entry.label)} the {entry.column}"
    source = f"Line {entry.line:,} of {name}" if entry.line else name
    raise InputError(f"{source} {what} {str(entry.text)[:60]!r}. {remedy}")


def _require_one_unit(name: str, entries: Sequence[Entry]) -> None:
    """Beside 18%, a bare 22 or 0.22 could mean either."""
    percentages = {entry.level for entry in entries if "%" in entry.text}
    for line, level, label, text, column, _ in entries if percentages else ():
        bare = "%" not in text and is_numeral(text) and text.strip(" 0.,")
        if bare and level in percentages and not is_total(label):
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

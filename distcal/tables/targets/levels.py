"""Margins for `weights`: one figure for each level, or for a numeric column, and no classes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Vector
from distcal.options import Options
from distcal.tables.formats.names import find_column, folded, is_plain_total, listed
from distcal.tables.formats.numerals import Mark, is_numeral
from distcal.tables.formats.text_file import Record
from distcal.tables.targets.given import as_pandas, frame_records, leaves
from distcal.tables.targets.sources import STACKED, Sources, unstacked
from distcal.tables.targets.target_files import amounts, as_records, read_targets, with_either_mark
from distcal.tables.targets.target_rows import is_blank, read_entries
from distcal.tables.targets.targets import Key, Targets, describe
from distcal.tables.targets.total_rows import Amount, without_sums

_FIGURES = ["low", "high", "is_share"]


@dataclass(frozen=True)
class KnownMargin(Targets):
    """Its strata are the levels, within any --by columns. `totals` has a column for each limit."""

    numeric: str | None = None
    """The column whose total this is, in each stratum. It has no levels."""

    @property
    def low(self) -> Vector:
        return self.totals[:, 0]

    @property
    def high(self) -> Vector:
        return self.totals[:, 1]

    @property
    def are_shares(self) -> NDArray[np.bool_]:
        """Where a % or the column's name says so."""
        return self.totals[:, 2] > 0

    @property
    def facts(self) -> list[Any]:
        return [*super().facts, self.numeric]

    def describe(self, stratum: int) -> str:
        place = describe(self.by, self.strata[stratum])
        if self.numeric is None:
            return place or "the whole table"
        return f"the total of {self.numeric!r}" + f" for {place}" * bool(place)


class _Unclassed(Options):
    """It reads the layout of --score, whose one class needs no name. A column may be `class`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", "")


def read_levels(
    given: Sources, table: str, names: Sequence[str], options: Options
) -> list[KnownMargin]:
    """The strata, with no totals, and then each margin. Those of numeric columns come last."""
    if not given:
        raise InputError("There are no totals. Give --margin COLS=FILE or --margins FILE.")
    by = tuple(find_column(table, names, name, "--by") for name in options.by or ())
    margins = []
    for columns, totals, name in given.further:
        own = [c for c in columns or STACKED if folded(c) not in map(folded, by)]
        found = _read(name, totals, replace(_Unclassed(**vars(options)), by=(*by, *own)), names)
        for margin in [found] if columns else unstacked(found, names):
            if not columns and _is_row_of_sums(margin, names):
                continue
            keys = tuple(find_column(table, names, column, margin.name) for column in margin.by)
            margins.append(
                _numeric_if_blank(KnownMargin(**vars(replace(margin, by=keys))), len(by))
            )
    margins.sort(key=lambda margin: margin.numeric is not None)
    strata = sorted({key[: len(by)] for key in margins[0].strata})
    free = np.tile([-np.inf, np.inf, 0.0], (len(strata), 1))
    return [KnownMargin(margins[0].name, by, strata, _FIGURES, free), *margins]


def _is_row_of_sums(margin: Targets, names: Sequence[str]) -> bool:
    """A spreadsheet's last line, which has Total for its variable."""
    variable = "".join(margin.by[-1:])
    return is_plain_total(variable) and folded(variable) not in map(folded, names)


def _numeric_if_blank(margin: KnownMargin, strata: int) -> KnownMargin:
    """Beside other levels, a blank one stands for missing values instead."""
    if len(margin.by) == strata + 1 and all(is_blank(key[-1]) for key in margin.strata):
        keys = [key[:-1] for key in margin.strata]
        margin = replace(margin, by=margin.by[:-1], strata=keys, numeric=margin.by[-1])
    if np.isinf(margin.totals[:, :2]).all():
        raise InputError(f"Every total in {margin.name} is blank. Fill in those that are known.")
    negative = np.flatnonzero(np.where(np.isinf(margin.low), margin.high, margin.low) < 0)
    if margin.numeric is None and len(negative):
        raise InputError(
            f"{margin.name} has a negative total for {margin.describe(negative[0])}. Correct it."
        )
    return margin


def _read(name: str, totals: Any, options: Options, columns: Sequence[str]) -> Targets:
    if isinstance(totals, str | PathLike):
        return read_targets(totals, options, columns, _from_records)
    totals, by = as_pandas(totals), list(options.by or ())
    if hasattr(totals, "columns"):
        return _from_records(name, frame_records(totals), options, columns)
    records = as_records([*by, "total"], _lines(name, totals, by))
    return _from_records(name, records, options, columns)


def _lines(name: str, totals: Any, by: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Figures that lack only the last key are a numeric column's."""
    found = list(leaves(totals))
    depths = {len(keys) for keys, _ in found}
    if not (depths <= {len(by)} or depths == {len(by) - 1}) or any(np.ndim(v) for _, v in found):
        raise InputError(
            f"{name} needs each total under a value of {listed(by)}. Give a mapping such as "
            "{'urban': 600, 'rural': 400}, or one number for a numeric column."
        )
    return ((*keys, *[""] * (len(by) - len(keys)), value) for keys, value in found)


def _from_records(
    name: str,
    records: Iterable[Record],
    options: Options,
    columns: Sequence[str] | None,
    separator: str | None = None,
) -> Targets:
    entries, notes = read_entries(name, records, options, columns or ())
    if not entries:
        raise InputError(f"{name} has no totals. Give a line for each level.")

    def read(mark: Mark) -> Targets:
        found = amounts(entries, mark)
        # A numeric column's own name may look like that of a sum.
        named = [a for a in found if a.entry.column == "total" and any(a.entry.stratum[-1:])]
        kept = without_sums(name, named, columns, options)[0]
        sums = {a.entry.line for a in named} - {a.entry.line for a in kept}
        figures: dict[Key, list[float]] = {}
        for amount in (amount for amount in found if amount.entry.line not in sums):
            _enter(name, amount, figures.setdefault(amount.entry.stratum, [-np.inf, np.inf, 0.0]))
        keys = list(figures)
        order = sorted(range(len(keys)), key=keys.__getitem__)
        strata = [keys[k] for k in order]
        totals = np.array([figures[key] for key in strata])
        by = tuple(options.by or ())
        return Targets(name, by, strata, _FIGURES, totals, notes, first_lines=order)

    return with_either_mark(name, entries, options, separator, read)


def _enter(name: str, amount: Amount, figures: list[float]) -> None:
    entry, value = amount
    if is_blank(entry.text):
        return
    if not math.isfinite(value):
        remedy = "Give a number, such as 1250, 0.25 or 25%."
        if math.isnan(value) and is_numeral(entry.text):
            remedy = "Write all the totals there with one decimal mark."
        raise InputError(
            f"Line {entry.line:,} of {name} has the {entry.column} {entry.text[:60]!r}. {remedy}"
        )
    figures[0] = figures[0] if entry.column == "high" else value
    figures[1] = figures[1] if entry.column == "low" else value
    figures[2] = max(figures[2], entry.is_share)
    if figures[0] > figures[1]:
        raise InputError(
            f"Line {entry.line:,} of {name} has a low that is above its high. Swap or correct them."
        )

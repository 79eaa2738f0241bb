"""The levels of some columns, and which of them each row is in."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distcal.errors import InputError
from distcal.garbage import collection_paused
from distcal.kernels.arrays import Integers, Positions
from distcal.notes import MOST_NAMED
from distcal.tables.formats.level_text import (
    is_missing_code,
    is_period_or_interval,
    plain_interval,
    with_levels_as_text,
)
from distcal.tables.formats.names import as_seen, folded, listed
from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_printable, is_text, plain_cell

Key = tuple[str, ...]
"""A level's value in each of its columns. With no columns, the whole table is the one level ()."""
Spellings = list[dict[str, int]]
"""For each `by` column, values that resemble one of the targets', and the first row of each."""


@dataclass(frozen=True)
class Levels:
    name: str
    """What messages call their source."""
    by: tuple[str, ...]
    keys: list[Key]

    def describe(self, level: int) -> str:
        return describe(self.by, self.keys[level])

    def about(self, level: int, finding: str) -> str:
        """A finding, after the level's name if it has one."""
        return f"in stratum {self.describe(level)}, {finding}" if self.by else finding


def describe(by: Sequence[str], key: Key) -> str:
    return ", ".join(f"{column}={value[:60]!r}" for column, value in zip(by, key, strict=True))


class StratumIndex:
    """Numbers each row's level, among sorted `levels`.

    Values match as spelled, until `respelled` has seen them all.
    """

    @collection_paused()
    def __init__(
        self, levels: Levels | None, table: str, schema: pa.Schema, by: Sequence[str]
    ) -> None:
        self.by = list(by)
        self.unknown = len(levels.keys) if levels else 1
        """The number given to a row whose stratum has no targets."""
        if levels is None or not by:
            return
        self._table, self._targets = table, levels.name
        self._codes: list[dict[str, int]] = []
        self._fields = [schema.field(name) for name in self.by]
        codes = []
        for field, labels in zip(self._fields, zip(*levels.keys, strict=True), strict=True):
            if not is_printable(field.type):
                raise InputError(
                    f"Column {field.name!r} of {table} is of type {field.type}. Give --by text "
                    "or numbers."
                )
            exact = {label: code for code, label in enumerate(sorted(set(labels)))}
            self._codes.append(self._as_stored(exact, field) | self._labelled(exact, field))
            codes.append([exact[label] for label in labels])
        self._shape = [max(column) + 2 for column in codes]  # one more, for an unknown value
        if math.prod(self._shape) >= 2**63:
            raise InputError("The --by columns have too many values. Join some into one column.")
        self._crossed = np.ravel_multi_index(tuple(np.array(codes)), self._shape)  # rising

    def numbers(self, table: pa.Table) -> Positions:
        if not self.by:
            return np.zeros(len(table), np.uint32)
        crossed: Any = 0
        for name, known, size, (names, numbers) in zip(
            self.by, self._codes, self._shape, self._as_arrays, strict=True
        ):
            texts, indices = _as_texts(table[name])
            places = pc.index_in(texts, names).fill_null(-1).to_numpy()
            codes, others = numbers[places], places < 0
            labels = self.without_missing_codes(name, _stripped(texts.filter(others)))
            codes[others] = [known.get(label, size - 1) for label in labels]
            crossed = crossed * size + codes.take(indices)
        if (count := math.prod(self._shape)) < len(table):  # Looking up is quicker than searching.
            return np.asarray(self._search(np.arange(count)).take(crossed))
        return self._search(crossed)

    @cached_property
    def _as_arrays(self) -> list[tuple[pa.Array, Integers]]:
        """Each column's known values and their codes. One more code stands for any other value."""
        return [
            (pa.array(known.keys(), "large_string"), np.fromiter([*known.values(), 0], np.int64))
            for known in self._codes
        ]

    def _search(self, crossed: Integers) -> Positions:
        found = np.searchsorted(self._crossed, crossed).clip(max=self.unknown - 1)
        return np.where(self._crossed[found] == crossed, found, self.unknown).astype(np.uint32)

    def without_missing_codes(self, name: str, labels: list[str]) -> list[str]:
        """SPSS's codes for "missing" become blanks, except any that the targets name."""
        place = self.by.index(name)
        if not tag(field := self._fields[place], "missing"):
            return labels
        named = set(map(loosely, self._codes[place]))
        return ["" if is_missing_code(field, x) and loosely(x) not in named else x for x in labels]

    def unknown_strata(self, table: pa.Table, numbers: Positions) -> list[Key]:
        """The first few strata that have rows here and no targets."""
        rows = table.select(self.by).filter(numbers == self.unknown)
        columns = [as_labels(column) for column in rows.columns]
        crossed = np.unique([indices for _, indices in columns], axis=1)[:, : MOST_NAMED + 1]
        return [tuple(columns[k][0][i] for k, i in enumerate(level)) for level in crossed.T]

    def spellings(self, table: pa.Table, first_row: int) -> Spellings:
        found: Spellings = []
        for name, known in zip(self.by, self._codes, strict=True):
            labels, indices = as_labels(table[name])
            wanted = set(map(loosely, known))
            used = zip(*np.unique(indices, return_index=True), strict=True)
            found.append(
                {labels[i]: first_row + k for i, k in used if loosely(labels[i]) in wanted}
            )
        return found

    def respelled(self, pieces: Sequence[Spellings]) -> "StratumIndex | None":
        """One that also takes 01 for 1 and ohio for Ohio, or None if there is no need."""
        index = copy.copy(self)
        index._codes = []
        vars(index).pop("_as_arrays", None)
        for k, (name, known) in enumerate(zip(self.by, self._codes, strict=True)):
            rows = {text: row for piece in reversed(pieces) for text, row in piece[k].items()}
            theirs, ours = _alike(known), _alike(rows)
            index._codes.append(dict(known))
            for text in sorted(rows.keys() - known.keys()):
                if (plain := plain_cell(text).strip()) in known:  # as a CSV output guards it
                    index._codes[k][text] = known[plain]
                    continue
                meant, rivals = theirs[loosely(text)], ours[loosely(text)]
                place = f"Row {rows[text] + 1:,} of {self._table} has {name}={text!r}"
                if len({known[label] for label in meant}) > 1:
                    raise InputError(
                        f"{place}, which could be any of {listed(meant)} in {self._targets}. Make "
                        "the names agree."
                    )
                if other := next((r for r in rivals if as_seen(r) != as_seen(text)), None):
                    raise InputError(
                        f"{place} and row {rows[other] + 1:,} has {other!r}, but {self._targets} "
                        f"has only {meant[0]!r}. Spell them alike if they are one stratum, or else "
                        "give each its totals."
                    )
                index._codes[k][text] = known[meant[0]]
        return None if index._codes == self._codes else index

    def _as_stored(self, exact: dict[str, int], field: pa.Field) -> dict[str, int]:
        labels: dict[str, str] = {}
        for label, printed in zip(exact, _all_printed(list(exact), field.type), strict=True):
            other = labels.setdefault(printed, label)
            if other != label:
                raise InputError(
                    f"{self._targets} has both {other!r} and {label!r} for {field.name}, which "
                    f"{self._table} cannot tell apart as {field.type}. Store that column as text, "
                    "or merge those totals."
                )
        return {stored: exact[label] for stored, label in labels.items()}

    def _labelled(self, exact: dict[str, int], field: pa.Field) -> dict[str, int]:
        """Targets may name the strata by the value labels of Stata or SPSS, or by their codes."""
        pairs = [
            (_printed(str(c), field.type), loosely(t)) for c, t in tag(field, "value_labels", [])
        ]
        given = {loosely(label): code for label, code in exact.items() if label} if pairs else {}
        named = {stored: text for stored, text in pairs if text in given}
        if not given.keys() <= {loosely(stored) for stored, _ in pairs}:
            return {stored: given[text] for stored, text in named.items()}
        if given.keys() <= set(named.values()) and any(loosely(s) != t for s, t in named.items()):
            raise InputError(
                f"The values of {field.name} in {self._targets} could be the codes in "
                f"{self._table} or their labels, which differ. Drop that column's value labels."
            )
        return {}


def as_labels(column: pa.ChunkedArray) -> tuple[list[str], Integers]:
    """The distinct values as text, with a missing one as "", and each row's place among them."""
    texts, indices = _as_texts(column)
    return _stripped(texts), indices


def _as_texts(column: pa.ChunkedArray) -> tuple[pa.Array, Integers]:
    values = with_levels_as_text(column).combine_chunks()
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    texts = [values.dictionary.cast("large_string"), pa.array([""], "large_string")]
    return pa.concat_arrays(texts), values.indices.cast("int64").fill_null(len(texts[0])).to_numpy()


def _stripped(texts: pa.Array) -> list[str]:
    return [(text or "").strip() for text in texts.to_pylist()]


def _all_printed(labels: list[str], kind: pa.DataType) -> list[str]:
    if pa.types.is_integer(kind):
        with suppress(pa.ArrowException):
            return list(pa.array(labels).cast(kind).cast("string").to_pylist())
    if is_text(kind) or is_period_or_interval(kind):
        return labels
    return [_printed(label, kind) for label in labels]


def _printed(label: str, kind: pa.DataType) -> str:
    """How a typed column would print this value: 2020.0 as 2020, and True as true."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    for parsed_as in () if is_text(kind) else (kind, pa.float64()):
        with suppress(pa.ArrowException):
            return str(pa.scalar(label).cast(parsed_as).cast(kind).cast("string").as_py())
    return label


def loosely(label: str) -> str:
    """Without letter case, or the zeros that a spreadsheet or a float adds or drops."""
    whole = re.fullmatch(r"(-?)0*([0-9]+)([.,]0{1,2})?", label)
    return whole[1] + whole[2] if whole else folded(plain_interval(label))


def _alike(labels: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for label in labels:
        groups[loosely(label)].append(label)
    return groups

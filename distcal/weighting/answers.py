"""A survey's columns as answers: which are missing, and which combinations rows have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.hashing import group_identical
from distcal.kernels.surveys import hash_text
from distcal.tables.formats.level_text import is_missing_code, with_levels_as_text
from distcal.tables.formats.tags import tag
from distcal.tables.levels import Key, as_labels

MISSING = ("", "NA", "nan", "NaN", ".")  # as R, NumPy and Stata write it

Coded = tuple[Sequence[str], Integers]
"""A column's labels, and each row's place among them."""


def answers_in(table: pa.Table, name: str) -> Coded:
    """Every missing value has the label ""."""
    (labels, places), field = as_labels(table[name]), table.schema.field(name)
    if tag(field, "missing"):
        labels = ["" if is_missing_code(field, label) else label for label in labels]
    return ["" if label in MISSING else label for label in labels], places


def unanswered(table: pa.Table, name: str, among: Flags) -> Flags:
    """Which of these rows have a missing value."""
    found = among.copy()
    if among.any():
        labels, places = answers_in(table.select([name]).filter(among), name)
        found[among] = np.array([not label for label in labels])[places]
    return found


def identities(column: pa.ChunkedArray, as_text: bool = False) -> Matrix:
    """Two numbers that stand for each row's identifier, or NaN if it has none.

    They are the same for 7 and "7" only `as_text`, which is slower.
    """
    if pa.types.is_integer(column.type) and not as_text:
        whole = column.fill_null(0).to_numpy().astype(np.int64, copy=False)
        words, absent = np.array([whole >> 32, whole & 0xFFFFFFFF], np.float64), column.is_null()
    else:
        text = with_levels_as_text(column).cast(pa.large_string()).fill_null("")
        text = pc.utf8_trim_whitespace(text).combine_chunks()
        _, offsets, data = text.buffers()
        ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
        words = hash_text(ends.copy(), np.frombuffer(data or b"", np.uint8).copy())
        absent = pc.is_in(text, pa.array(MISSING, pa.large_string()))
    if pc.any(absent).as_py():
        words[:, np.asarray(absent)] = np.nan
    return words


def crossed(columns: Iterable[Coded], rows: int) -> tuple[Integers, Integers]:
    """A row of each distinct combination of values, and each row's combination."""
    keys, size = [np.zeros(rows, np.int64)], 1
    for labels, places in columns:
        if (size := size * len(labels)) > 2**53:  # A float would no longer tell them apart.
            keys, size = [*keys, np.zeros(rows, np.int64)], len(labels)
        keys[-1] *= len(labels)
        keys[-1] += places
    if len(keys) == 1 and size <= rows:  # Looking up is quicker than hashing.
        examples = np.full(size, -1)
        examples[keys[0]] = np.arange(rows)
        return examples[examples >= 0], ((examples >= 0).cumsum() - 1).take(keys[0])
    firsts, cell = group_identical(np.array(keys, np.float64))
    return firsts.astype(np.int64), cell.astype(np.int64)


def combinations(columns: Sequence[Coded], rows: int) -> tuple[list[Key], Integers]:
    """The same with labels. A combination may come more than once."""
    firsts, cell = crossed(columns, rows)
    labels = [[own[k] for k in places[firsts].tolist()] for own, places in columns]
    return list(zip(*labels, strict=True)) if columns else [()], cell


def numbered(columns: Sequence[Coded], rows: int, numbers: dict[Key, int]) -> Integers:
    """Each row's number, or −1 if its combination has none."""
    keys, cell = combinations(columns, rows)
    return np.array([numbers.get(key, -1) for key in keys], np.int64)[cell]


def in_order(keys: Iterable[Key]) -> list[Key]:
    """Whole numbers by their size, and then text."""
    return sorted(keys, key=lambda key: [(len(k) if k.isdecimal() else np.inf, k) for k in key])


@dataclass(frozen=True)
class Seen:
    """The rows, or the weight, of each combination. There are no `sums` if there are too many."""

    sums: dict[Key, float] | None
    most: int

    @classmethod
    def of(
        cls, columns: Sequence[Coded], rows: int, most: int, weights: Vector | None = None
    ) -> "Seen":
        keys, cell = combinations(columns, rows)
        sums: dict[Key, float] = {}
        for key, own in zip(keys, np.bincount(cell, weights, len(keys)).tolist(), strict=True):
            sums[key] = sums.get(key, 0.0) + own
        return cls(sums if len(sums) <= most else None, most)

    def __add__(self, other: "Seen") -> "Seen":
        if self.sums is None or other.sums is None:
            return Seen(None, self.most)
        sums = self.sums | {key: self.sums.get(key, 0.0) + own for key, own in other.sums.items()}
        return Seen(sums if len(sums) <= self.most else None, self.most)

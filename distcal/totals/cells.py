"""The cells in which margins cross: which of them a table has, and each one's levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.kernels.arrays import Integers
from distcal.tables.formats import caps
from distcal.tables.formats.names import as_seen, find_column, listed
from distcal.tables.formats.source import Piece, Table, read_piece
from distcal.tables.levels import Key, Levels, StratumIndex, as_labels
from distcal.totals.arguments import ClassTotals
from distcal.totals.margin import Margin


@dataclass(frozen=True)
class Cells(Levels):
    """A table's strata: the combinations of all its margins' levels."""

    levels: list[Integers]
    """Each cell's, in each margin. Levels that a margin does not list are numbered after those."""


def find_cells(table: Table, totals: ClassTotals) -> Cells:
    """Where margins cross, one pass over their columns finds the cells that have rows."""
    if not totals.need_raking or not table.sizes:
        first = totals.margins[0]
        return Cells(first.name, first.by, first.keys, [np.arange(len(first.keys))])
    indices = [_index(table, margin) for margin in totals.margins]
    keys, _ = distinct_cells(table, totals.by, indices)
    labels = pa.table(dict(zip(totals.by, zip(*keys, strict=True), strict=True)))
    levels = [_levels(table, index, labels) for index in indices]
    return Cells(totals.name, totals.by, keys, levels)


def distinct_cells(
    table: Table, by: Sequence[str], indices: Sequence[StratumIndex] = ()
) -> tuple[list[Key], Integers]:
    """The combinations of values in these columns, in order, and the rows that each has.

    A code that is a missing value to all of the margins' `indices` counts as a blank.
    """
    if not by:
        return [()], np.array([sum(table.sizes)])
    found = table.pieces.sum(_CellCounts.of, list(by), table.name).get().counts
    *columns, rows = found.columns
    alike = (_spelled_alike(own, name, indices) for own, name in zip(columns, by, strict=True))
    copies = [*alike, pa.concat_arrays(rows.chunks)]
    merged = _CellCounts.pooled(copies, by, table.name).counts
    *columns, rows = merged.sort_by([(name, "ascending") for name in merged.column_names]).columns
    return list(zip(*(column.to_pylist() for column in columns), strict=True)), rows.to_numpy()


@dataclass(frozen=True)
class _CellCounts:
    counts: pa.Table
    """A column for each of `by`, and then the rows."""
    by: Sequence[str]
    table: str

    @classmethod
    def of(cls, piece: Piece, by: list[str], table: str) -> "_CellCounts":
        labels, places = zip(*map(as_labels, piece.read(by).select(by).columns), strict=True)
        *places, rows = cls.pooled([*places, np.ones(piece.rows, np.int64)], by, table).counts
        texts = [pa.array(own).take(at) for own, at in zip(labels, places, strict=True)]
        return cls.pooled([*texts, rows], by, table)

    @classmethod
    def pooled(cls, columns: list[Any], by: Sequence[str], table: str) -> "_CellCounts":
        names = list(map(str, range(len(by))))
        grouped = pa.table(columns, [*names, "rows"]).group_by(names, use_threads=False)
        counts = grouped.aggregate([("rows", "sum")]).select([*names, "rows_sum"])
        if len(counts) > caps.STRATA:
            raise InputError(
                f"In {table}, the columns {listed(by)} cross in more than the limit of "
                f"{caps.STRATA:,} cells. Merge some levels, or leave a margin out."
            )
        return cls(counts, by, table)

    def __add__(self, other: "_CellCounts") -> "_CellCounts":
        # Tables that Dask has sent are misaligned, which Arrow warns of unless they are copied.
        both = pa.concat_tables([self.counts, other.counts]).combine_chunks()
        return self.pooled(both.columns, self.by, self.table)


def _spelled_alike(column: pa.ChunkedArray, name: str, indices: Sequence[StratumIndex]) -> pa.Array:
    """Values that look the same take one spelling, so that they share a cell."""
    labels, places = as_labels(column)
    if read := [index.without_missing_codes(name, labels) for index in indices if name in index.by]:
        labels = [max(readings) for readings in zip(*read, strict=True)]
    spelling = {as_seen(label): label for label in sorted(labels)}
    return pa.array([spelling[as_seen(label)] for label in labels]).take(places)


def _index(table: Table, margin: Margin) -> StratumIndex:
    by = [find_column(table.name, table.schema.names, name, "a margin") for name in margin.by]
    return StratumIndex(margin, table.name, table.schema, by)


def _levels(table: Table, index: StratumIndex, cells: pa.Table) -> Integers:
    if not index.by:
        return np.zeros(max(len(cells), 1), np.int64)  # A table with no columns has no length.
    if (index.numbers(cells) == index.unknown).any():
        values = table.pieces.view(read_piece, index.by)
        index = index.respelled(values.collect(index.spellings, table.first_rows)) or index
    levels = index.numbers(cells).astype(np.int64)
    if (unlisted := levels == index.unknown).any():
        places = np.array([as_labels(cells[name])[1][unlisted] for name in index.by])
        levels[unlisted] += np.unique(places, axis=1, return_inverse=True)[1].ravel()
    return levels

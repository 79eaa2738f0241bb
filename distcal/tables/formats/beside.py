"""Columns of another table, set beside a table's own, however each is cut into pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.tables.formats import hive
from distcal.tables.formats.source import Piece, Source, Table

_Stretch = tuple[tuple[Piece, ...], int]
"""These pieces of the other table hold our rows, after skipping this many of their own."""


def beside(table: Table, other: Source, pieces: Sequence[Piece], names: dict[str, str]) -> Table:
    """`names` gives, for each new column's name, the column of `other` that it is."""
    starts = list(accumulate((piece.rows for piece in pieces), initial=0))
    if starts[-1] != sum(table.sizes):
        raise InputError(
            f"{other.name} has {starts[-1]:,} rows, but {table.name} has {sum(table.sizes):,}. "
            "Tables are compared row for row, so give ones made from the same input."
        )
    spans = []
    for start, stop in pairwise(accumulate(table.sizes, initial=0)):
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, stop)
        spans.append((tuple(pieces[first:last]), start - starts[first]))
    _require_same_order(table, other, table.pieces.like(spans))
    fields = [other.schema.field(own).with_name(name) for name, own in names.items()]
    return replace(
        table,
        schema=pa.schema([*table.schema, *fields], table.schema.metadata),
        pieces=table.pieces.view(_Widened, table.pieces.like(spans), names),
    )


def _require_same_order(table: Table, other: Source, spans: Partitions[_Stretch]) -> None:
    """Rows keep their order within an output's folder, so it is enough that the keys agree."""
    schemas = table.schema, other.schema
    keys = sorted(
        {key for own in schemas for key in hive.output_keys(own).names if key in own.names}
    )
    comparable = all(key in own.names for key in keys for own in schemas)
    if keys and not (comparable and all(table.pieces.collect(_keys_agree, spans, keys))):
        raise InputError(
            f"The rows of {other.name} and {table.name} are in different orders, because "
            "--partition-by moved them into folders. Give that output alone, as it holds both the "
            "scores and the results."
        )


def _keys_agree(piece: Piece, span: _Stretch, keys: list[str]) -> bool:
    ours, theirs = piece.read(keys), _Widened(piece, span, {key: key for key in keys}).read(keys)
    return all(
        hive.as_text(ours[key]).fill_null("").equals(hive.as_text(theirs[key]).fill_null(""))
        for key in keys
    )


@dataclass(frozen=True)
class _Widened:
    piece: Piece
    span: _Stretch
    names: dict[str, str]

    @property
    def rows(self) -> int:
        return self.piece.rows

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        added = [name for name in columns or self.names if name in self.names]
        if not added:
            return self.piece.read(columns)
        pieces, skipped = self.span
        parts = [piece.read([self.names[name] for name in added]) for piece in pieces]
        other = pa.concat_tables(parts, promote_options="permissive").slice(skipped, self.rows)
        own = None if columns is None else [name for name in columns if name not in self.names]
        table = other.select([]) if own == [] else self.piece.read(own)
        for name in added:  # As fields, which say how a column's numbers are written.
            field = other.schema.field(self.names[name])
            table = table.append_column(field.with_name(name), other[field.name])
        return table if columns is None else table.select(list(columns))

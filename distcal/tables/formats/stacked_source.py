"""The files that a glob matches, one after another, if they are not Parquet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from distcal.errors import InputError
from distcal.storage.paths import Location
from distcal.tables.formats import hive
from distcal.tables.formats.source import Piece, Source
from distcal.tables.formats.tags import tag, tagged

_Run = tuple[Piece, dict[str, pa.Scalar]]
"""Rows of one file, and the values that its folders give them."""


class StackedSource:
    """`files` gives the table in each, by its path from the glob's first wildcard."""

    def __init__(self, name: str, files: dict[str, Source]) -> None:
        self.name, self._sources = name, list(files.values())
        schemas, self._values = zip(
            *(hive.with_columns(file.schema, hive.keys_in(path)) for path, file in files.items()),
            strict=True,
        )
        for source, schema in zip(self._sources, schemas, strict=True):
            _require_alike(self._sources[0], schemas[0], source, schema)
        self._schema = schemas[0]
        self.schema = self._with_notes()
        self.from_text = self._sources[0].from_text
        self.stored_bytes = sum(source.stored_bytes for source in self._sources)
        self.row_bytes = max(source.row_bytes for source in self._sources)

    def cheap_to_reread(self, most_rows: int) -> bool:
        return all(source.cheap_to_reread(most_rows) for source in self._sources)

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[Piece]:
        """Small files share a piece, so that a small table needs no cluster."""
        pieces: list[list[_Run]] = []
        rows_left = 0
        for source, values in zip(self._sources, self._values, strict=True):
            for piece in source.split(most_rows, spool):
                if piece.rows > rows_left:
                    pieces.append([])
                    rows_left = most_rows
                pieces[-1].append((piece, values))
                rows_left -= piece.rows
        self.schema = self._with_notes()
        return [_StackedPiece(tuple(runs), self._schema) for runs in pieces]

    def _with_notes(self) -> pa.Schema:
        notes = [note for source in self._sources for note in tag(source.schema, "notes", [])]
        more = [f"The other files of {self.name} gave {len(notes) - 5:,} more such notes."]
        return tagged(self._schema, notes=notes[:5] + more * (len(notes) > 5))


@dataclass(frozen=True)
class _StackedPiece:
    runs: tuple[_Run, ...]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece, _ in self.runs)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        names = self.schema.names if columns is None else columns
        schema, tables = pa.schema(map(self.schema.field, names)), []
        for piece, values in self.runs:
            stored = [name for name in names if name not in values]
            own = piece.read(stored) if stored else None
            cells = [pa.repeat(values[n], piece.rows) if n in values else own[n] for n in names]  # type: ignore[index]
            tables.append(pa.table(cells, schema=schema))
        return pa.concat_tables(tables)


def _require_alike(first: Source, wanted: pa.Schema, other: Source, found: pa.Schema) -> None:
    if different := set(wanted.names) ^ set(found.names):
        raise InputError(
            f"{first.name} and {other.name} differ in the columns {sorted(different)}. Narrow the "
            "glob to files that have the same columns."
        )
    for place, field in enumerate(wanted):
        theirs = found.field(place if found.names == wanted.names else field.name)
        if first.from_text != other.from_text or not field.equals(theirs, check_metadata=True):
            raise InputError(
                f"{first.name} and {other.name} store the column {field.name!r} differently, in "
                "its type, its decimal mark or its labels. Save the files alike, or if they do "
                "share a decimal mark, give it to --decimal."
            )

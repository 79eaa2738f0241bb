"""The files that a glob matches, one after another, if they are not Parquet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import Location
from distcal.tables.formats import header, hive
from distcal.tables.formats.source import Piece, Source
from distcal.tables.formats.tags import tag, tagged, untagged

_Run = tuple[Piece, dict[str, pa.Scalar]]
"""Rows of one file, and the values that its folders give them."""


class StackedSource:
    """`files` gives the table in each, by its path from the glob's first wildcard."""

    def __init__(self, name: str, files: dict[str, Source], options: Options) -> None:
        self.name, self._sources = name, list(files.values())
        schemas, self._values = zip(
            *(hive.with_columns(file.schema, hive.keys_in(path)) for path, file in files.items()),
            strict=True,
        )
        for source, schema in zip(self._sources, schemas, strict=True):
            _require_alike(self._sources[0], schemas[0], source, schema)
        self._schema = _with_common_marks(self._sources, schemas, options)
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
        worksheet = any(tag(source.schema, "worksheet") for source in self._sources)
        return tagged(self._schema, notes=notes[:5] + more * (len(notes) > 5), worksheet=worksheet)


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
    for field in wanted:
        ours, theirs = (untagged(own, "decimal") for own in (field, _field(found, field.name)))
        if first.from_text != other.from_text or not ours.equals(theirs, check_metadata=True):
            raise InputError(
                f"{first.name} and {other.name} store the column {field.name!r} differently, in "
                "its type or its labels. Save the files alike."
            )


def _with_common_marks(
    sources: Sequence[Source], schemas: Sequence[pa.Schema], options: Options
) -> pa.Schema:
    """Give each column the decimal mark that its files show. One with few rows may show none."""
    common = schemas[0]
    scores = header.score_columns(common.names, options) or range(len(common))
    for place, field in enumerate(schemas[0]):
        marks = (tag(_field(schema, field.name), "decimal") for schema in schemas)
        files = dict(zip(marks, sources, strict=True))
        shown = files.keys() & {".", ","}
        if len(shown) > 1 and place in scores:
            raise InputError(
                f"The column {field.name!r} has decimal points in {files['.'].name} and decimal "
                f"commas in {files[','].name}. Save the files alike."
            )
        if len(files) > 1:
            mark = shown.pop() if len(shown) == 1 else "unknown"
            common = common.set(place, tagged(field, decimal=mark))
    return common


def _field(schema: pa.Schema, name: str) -> pa.Field:
    """A name may be repeated, which the check of the columns reports later."""
    return schema.field(schema.get_all_field_indices(name)[0])

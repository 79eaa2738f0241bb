"""Every input row and column, plus the results, written by the tasks that hold them."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.problem.maps import AffineMap, LogitShift, RisingMap
from distcal.storage.paths import Location, written_whole
from distcal.tables.formats import text
from distcal.tables.formats.source import Piece, Source, Table, read_piece
from distcal.tables.formats.tags import for_output, tag
from distcal.tables.output.destination import Kind
from distcal.tables.output.formulas import guarded, typed_columns
from distcal.tables.output.partitioning import Folders, Keys
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns, require_results_absent

FORMAT_VERSION = 1
FORMAT_KEY = b"distcal.format_version"
_MAP_KEY = b"distcal.affine_map"
_SHIFT_KEY = b"distcal.logit_shift"
_ORDER_KEY = b"distcal.order"
_ASSIGNED_KEY = b"distcal.assigned"
_MOST_REPEATED_BYTES = 20_000  # Every part of a folder has its own copy of the metadata.
MOST_DICTIONARY_ROWS = 50_000


@dataclass(frozen=True)
class _Encoding:
    numbers: list[str]  # the scores and weights, if they were read as text
    types: dict[str, pa.DataType]  # for the other columns that were
    decimal: str
    metadata: dict[bytes, str]
    few_rows: bool  # distinct ones, so that the scores and results repeat
    keys: Keys | None


class Writer:
    """Writes an output into a staging folder."""

    def __init__(
        self,
        folder: Location,
        kind: Kind,
        columns: Columns,
        from_text: bool,
        keys: Keys | None = None,
    ) -> None:
        self._folder, self._kind, self._columns, self._from_text = folder, kind, columns, from_text
        self._parts: list[Location] = []
        self._few_rows, self._keys = False, keys
        self._folders = Folders([], [])

    def admit(self, table: Table) -> None:
        """Refuse keys that cannot be written, before any costly work."""
        if self._keys and not self._folders.names:
            self._folders = self._keys.folders(table)

    @property
    def notes(self) -> list[str]:
        """These say where readers will not see a key as it was. They are known once admitted."""
        return self._folders.notes

    def parts(
        self,
        checked: Checked,
        q: Partitions[Matrix],
        made_by: RisingMap | None = None,
        order: dict[str, Any] | None = None,
    ) -> Partitions[None]:
        """The writes, as a view, so that they can share a pass with other work.

        `order` is the record of each stratum's promise.
        """
        if order and self._kind == "folder" and len(json.dumps(order)) > _MOST_REPEATED_BYTES:
            order = {"see": "summary"}
        skipped, about = checked.skipped, (checked.scan.distinct.estimate, made_by, order)
        if skipped is None:
            return self.every_row(checked.table, checked.inputs, q, *about)
        q = checked.in_place(q, len(self._columns.classes))
        return skipped.by_chunk(self.every_row(skipped.whole, skipped.inputs, q, *about))

    def every_row(
        self,
        table: Table,
        inputs: Partitions[pa.Table],
        q: Partitions[Matrix],
        distinct_rows: int,
        made_by: RisingMap | None = None,
        order: dict[str, Any] | None = None,
    ) -> Partitions[None]:
        """The same for a table with a result in every row. `inputs` are columns already read."""
        columns = self._columns
        self.admit(table)
        _make_folders(self._folder / "parts", self._folders.names)
        suffix, digits = "csv" if self._kind == "csv" else "parquet", max(5, len(str(len(q))))
        self._parts = [
            self._folder / "parts" / f"part-{k:0{digits}}.{suffix}" for k in range(len(q))
        ]
        rows = table.pieces.view(_completed, inputs, table.schema)
        has_commas = (
            tag(table.schema.field(columns.scores[0] if columns.scores else 0), "decimal") == ","
        )
        style = text.Style(";", ",") if has_commas else text.Style()
        if self._kind == "csv":
            rows = rows.view(with_results, q, columns)
            typed = [*typed_columns(table.schema, self._from_text), *columns.added]
            return rows.view(
                _write_csv, columns.numbers, typed, style, table.first_rows, q.like(self._parts)
            )
        numbers = columns.numbers if self._from_text else []
        types = _numeric_types(table, columns, style.decimal) if self._from_text else {}
        self._few_rows = distinct_rows <= MOST_DICTIONARY_ROWS
        metadata = _metadata(made_by) | {_ORDER_KEY: json.dumps(order)}
        assigned = {"column": columns.assigned, "results": columns.results, "by": columns.by}
        metadata[_ASSIGNED_KEY] = json.dumps(columns.assigned and assigned)
        encoding = _Encoding(numbers, types, style.decimal, metadata, self._few_rows, self._keys)
        rows = rows.view(with_results, q, columns)
        return rows.view(_write_parquet, encoding, q.like(self._parts))

    def finish(self, table: Table) -> Location:
        """Once the parts are written: the staged output."""
        if self._kind == "folder":
            return self._folder / "parts"
        if len(self._parts) == 1:
            return self._parts[0]
        joined = self._folder / "joined"
        table.pieces.runner.call(_join, self._parts, joined, self._few_rows).get()
        return joined


def require_writable_as(kind: Kind, source: Source, columns: Columns) -> None:
    require_results_absent(source.name, source.schema.names, columns)
    if kind == "csv":
        text.require_csv_can_hold(source.schema)


def with_results(table: pa.Table, q: Matrix, columns: Columns) -> pa.Table:
    for name, values in zip(columns.results, q, strict=False):
        skipped = np.isnan(values)
        table = table.append_column(name, pa.array(values, mask=skipped if skipped.any() else None))
    if columns.assigned is None:
        return table
    return table.append_column(columns.assigned, assigned_classes(q, columns))


def assigned_classes(q: Matrix, columns: Columns) -> pa.Array:
    """The classes' names, or for one score 1 and 0."""
    skipped = np.isnan(q[-1])
    numbers = np.where(skipped, 0, q[-1]).astype(np.int16)
    names = pa.array(columns.classes if columns.results[1:] else [1, 0])
    return names.take(pa.array(numbers, mask=skipped if skipped.any() else None))


def claimed_assignment(schema: pa.Schema) -> Any:
    """What a written table records of its assigned column, as text, or None."""
    return (schema.metadata or {}).get(_ASSIGNED_KEY)


def claimed_map(name: str, schema: pa.Schema, classes: int) -> RisingMap | None:
    """The map that a written table says made it. Refuses a format from a later release."""
    metadata = schema.metadata or {}
    if int(metadata.get(FORMAT_KEY, 0)) > FORMAT_VERSION:
        raise InputError(f"{name} was written by a later release. Upgrade distcal.")
    try:
        if shift := json.loads(metadata.get(_SHIFT_KEY, "null")):
            return LogitShift(*np.array(shift, np.float64).reshape(2, 1))
        slope, means, shares = json.loads(metadata[_MAP_KEY])
        means, shares = (
            np.array([means, shares], dtype=np.float64)[:, :classes].reshape(2, 1, classes).copy()
        )
        return AffineMap(np.array([float(slope)]), means, shares)
    except (LookupError, TypeError, ValueError):  # It only spares a sort.
        return None


def claimed_order(schema: pa.Schema) -> Any:
    """The record of each stratum's promise in a written table, as text, or None."""
    return (schema.metadata or {}).get(_ORDER_KEY)


def _metadata(made_by: RisingMap | None) -> dict[bytes, str]:
    """Both keys are always set, so that an input's own never passes for the output's."""
    affine = shift = None
    if isinstance(made_by, AffineMap):
        affine = [own[0].tolist() for own in astuple(made_by)]
    elif made_by is not None:
        shift = [own.item() for own in astuple(made_by)]
    return {
        FORMAT_KEY: str(FORMAT_VERSION),
        _MAP_KEY: json.dumps(affine),
        _SHIFT_KEY: json.dumps(shift),
    }


def _make_folders(root: Location, names: Sequence[str]) -> None:
    root.mkdir()
    for name in sorted({str(up) for n in names for up in PurePosixPath(n, "part").parents} - {"."}):
        try:
            (root / name).mkdir()
        except FileExistsError:
            raise InputError(
                f"This disk takes the folder {name} for another that differs only in letter case "
                "or accents. Spell those values alike, or write to another disk."
            ) from None


def _completed(piece: Piece, inputs: pa.Table, schema: pa.Schema) -> pa.Table:
    """All of a piece, reading only the columns that are not already at hand."""
    columns = dict(zip(inputs.column_names, inputs.columns, strict=True))
    if missing := [name for name in schema.names if name not in columns]:
        columns |= zip(missing, piece.read(missing).columns, strict=True)
    return pa.table([columns[name] for name in schema.names], schema=schema)


def _numeric_types(table: Table, columns: Columns, decimal: str) -> dict[str, pa.DataType]:
    """Types for a text table's columns, judged on all of it so that every part agrees."""
    types, inputs = {}, set(columns.inputs)
    if others := [name for name in table.schema.names if name not in inputs]:
        verdicts = table.pieces.view(read_piece, others).collect(text.lossless_types, decimal)
        for name in others:
            if possible := set.intersection(*(verdict[name] for verdict in verdicts)):
                types[name] = pa.int64() if pa.int64() in possible else pa.float64()
    return types


def _parquet_writer(file: IO[bytes], schema: pa.Schema, few_rows: bool) -> pq.ParquetWriter:
    # Building a dictionary for distinct floats, only to give it up, is slow.
    repeating = [field.name for field in schema if few_rows or not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(file, schema, use_dictionary=repeating)


def _as_read(table: pa.Table, names: Sequence[str]) -> pa.Table:
    for name in names:
        place = table.schema.get_field_index(name)
        table = table.set_column(place, name, text.numbers_in(table, name))
    return table


def _write_parquet(table: pa.Table, encoding: _Encoding, path: Location) -> None:
    typed = text.with_types(_as_read(table, encoding.numbers), encoding.types, encoding.decimal)
    typed = typed.replace_schema_metadata({**(table.schema.metadata or {}), **encoding.metadata})

    def write(rows: pa.Table, target: Location) -> None:
        with (
            written_whole(target, drafts=path.parent.parent) as file,
            _parquet_writer(file, rows.schema, encoding.few_rows) as writer,
        ):
            writer.write_table(rows)

    if encoding.keys is None:
        write(pa.table(typed.columns, schema=for_output(typed.schema)), path)
    else:
        for folder, rows in encoding.keys.split(typed, table):
            write(rows, path.parent / folder / path.name)


def _write_csv(
    table: pa.Table,
    numbers: Sequence[str],
    typed: list[str],
    style: text.Style,
    first_row: int,
    path: Location,
) -> None:
    # As text, a float32 would be read back as another number, and a missing code as a real one.
    fields = map(table.schema.field, numbers)
    table = _as_read(table, [f.name for f in fields if f.type == pa.float32() or tag(f, "missing")])
    with written_whole(path, drafts=path.parent.parent) as file:
        if first_row == 0:
            file.write(text.csv_header(guarded(table[:0], typed).column_names, style))
        for batch in table.to_batches(max_chunksize=1 << 16):  # As text, rows are far larger.
            file.write(
                text.csv_lines(guarded(pa.table(batch), typed), style) if len(batch) else b""
            )


def _join(parts: Sequence[Location], path: Location, few_rows: bool) -> None:
    """One file from the parts, holding one of them at a time."""
    with written_whole(path) as joined:
        if parts[0].suffix == ".csv":
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, joined)
            return
        with parts[0].open("rb") as file:
            schema = pq.read_schema(file)
        with _parquet_writer(joined, schema, few_rows) as writer:
            for part in parts:
                with part.open("rb") as file, pq.ParquetFile(file) as reader:
                    writer.write_table(reader.read())

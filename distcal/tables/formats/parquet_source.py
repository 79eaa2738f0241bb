"""A Parquet file, or a folder of them, as pieces."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.execution.sizing import even_spans
from distcal.storage.paths import Location, for_each
from distcal.storage.urls import Url
from distcal.tables.formats import delta, hive
from distcal.tables.formats.listing import Listed, list_files
from distcal.tables.formats.parquet_file import SUMMARY_NAME, is_output_part, opened_parquet
from distcal.tables.formats.source import Piece
from distcal.tables.formats.tags import SPARK_SCHEMA, without
from distcal.tables.formats.text import is_text


class _Span(NamedTuple):
    """Consecutive rows of one row group."""

    path: Location
    unstored: dict[str, Any]
    """The columns that the file does not hold: a partition's value, or ids from this group on."""
    group: int
    start: int
    length: int


@dataclass(frozen=True)
class ParquetPiece:
    spans: tuple[_Span, ...]
    schema: pa.Schema
    coded: Sequence[str] = ()
    """These text columns are read as dictionaries, which spares decoding each row's text."""

    @property
    def rows(self) -> int:
        return sum(span.length for span in self.spans)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        schema = self.schema
        if columns is not None:
            schema = pa.schema([schema.field(name) for name in columns])
        schema = pa.schema(map(self._as_read, schema), schema.metadata)
        tables = []
        for path, spans in groupby(self.spans, attrgetter("path")):
            settings: dict[str, Any] = {"pre_buffer": False, "buffer_size": 1 << 20}
            if self.coded:  # A file may lack a column, as it does a key of its folder.
                with opened_parquet(path) as reader:
                    stored = set(reader.schema_arrow.names)
                    settings["read_dictionary"] = [name for name in self.coded if name in stored]
            with opened_parquet(path, **settings) as reader:
                tables += [_read_span(reader, span, schema) for span in spans]
        return pa.concat_tables(tables)

    def _as_read(self, field: pa.Field) -> pa.Field:
        is_coded = field.name in self.coded
        return field.with_type(pa.dictionary(pa.int32(), pa.string())) if is_coded else field


def with_codes(piece: Piece, names: Sequence[str]) -> Piece:
    """The same rows. From Parquet, any text among these columns then comes as dictionaries."""
    if not isinstance(piece, ParquetPiece):
        return piece
    plain = pa.string(), pa.large_string()
    return replace(piece, coded=[n for n in names if piece.schema.field(n).type in plain])


class ParquetSource:
    """A folder's files come in the order of their paths, with numbers in them read as numbers."""

    from_text = False

    def __init__(self, path: Location, name: str | None = None) -> None:
        self.name = name or str(path)
        if not (listed := list_files(path)):
            raise InputError(f"The folder {self.name} holds no Parquet files. Check the path.")
        declared = None
        if delta.is_delta(listed):
            declared, partitions = delta.live_files(path, self.name, listed)
            listed = list(partitions)
        else:
            partitions = {file: {} for file in listed}
            if listed[0].name:
                delta.require_no_log(path, self.name, listed)
        self._groups: list[_Span] = []
        self.stored_bytes = sum(file.size for file in listed)
        schemas, widest = {}, 0
        for file, schema, groups, width in for_each(_describe, partitions.items(), at=path):
            schemas[file], widest = schema, max(widest, width)
            self._groups += groups
        if isinstance(path, Url) and declared is None:
            _require_complete(listed, schemas)
        self.schema = _common_schema(schemas) if declared is None else declared
        # A column that is stored as a dictionary is far larger once decoded.
        self.row_bytes = max(widest, sum(24 if is_text(kind) else 8 for kind in self.schema.types))

    def cheap_to_reread(self, most_rows: int) -> bool:
        """Large row groups are costly: part of one is reached by decoding all before it."""
        return all(group.length <= 4 * most_rows for group in self._groups)

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[ParquetPiece]:
        pieces: list[list[_Span]] = []
        rows_left = 0
        for group in self._groups:
            for start, length in even_spans(group.length, most_rows):
                if length > rows_left:
                    pieces.append([])
                    rows_left = most_rows
                pieces[-1].append(group._replace(start=start, length=length))
                rows_left -= length
        return [ParquetPiece(tuple(spans), self.schema) for spans in pieces]


def _describe(item: tuple[Listed, dict[str, Any]]) -> tuple[Location, pa.Schema, list[_Span], int]:
    """Return a file's path, its schema, its row groups, and the most bytes that a row takes."""
    listed, logged = item
    with opened_parquet(listed.path) as reader:
        footer = reader.metadata
        schema, index = _with_range_index(reader.schema_arrow, footer.num_rows)
    schema, named = hive.with_columns(schema, hive.keys_in(listed.name))
    partition = named | logged
    spans, widest = [], 0
    for g, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
        spans.append(_Span(listed.path, partition | index, g, 0, group.num_rows))
        index = {name: ids[group.num_rows :] for name, ids in index.items()}
        widest = max(widest, group.total_byte_size // max(group.num_rows, 1000))
    return listed.path, schema, spans, widest


def _with_range_index(schema: pa.Schema, rows: int) -> tuple[pa.Schema, dict[str, range]]:
    """pandas stores evenly spaced ids in the footer alone. Named ones become a column."""
    pandas = schema.pandas_metadata or {}
    match pandas.get("index_columns"):
        case [{"kind": "range", "name": str(name), "start": start, "stop": stop, "step": step}]:
            index = range(start, stop, step)
            # A program that filtered or split the table may have copied the footer.
            if len(index) == rows and name not in schema.names:
                column = dict.fromkeys(["pandas_type", "numpy_type"], "int64")
                pandas["columns"] += [column | {"name": name, "field_name": name, "metadata": None}]
                footer = {b"pandas": json.dumps(pandas | {"index_columns": [name]})}
                schema = schema.with_metadata(schema.metadata | footer)
                return schema.append(pa.field(name, "int64")), {name: index}
    return schema, {}


def _require_complete(files: list[Listed], schemas: dict[Location, pa.Schema]) -> None:
    """Refuse an output with no summary. At a URL its parts arrive first, and its summary last."""
    outputs = {}
    for file in (file for file in files if file.name):
        folder = file.path.parent
        for _ in hive.output_keys(schemas[file.path]):
            folder = folder.parent
        outputs[folder] = file
    for folder, file in outputs.items():
        if is_output_part(file.path) and not (folder / SUMMARY_NAME).exists():
            raise InputError(
                f"{folder} is an incomplete output: it has no {SUMMARY_NAME}, so rows may be "
                "missing. Let the job that writes it finish, or run that job again."
            )


def _common_schema(schemas: dict[Location, pa.Schema]) -> pa.Schema:
    (first_path, common), *others = schemas.items()
    for path, schema in others:
        if different := set(schema.names) ^ set(common.names):
            raise InputError(
                f"{first_path} and {path} differ in the columns {sorted(different)}. Every file "
                "in the folder must have the same columns."
            )
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(
                f"{path} has other column types than {first_path} ({error}). Write every file "
                "with one schema."
            ) from error
    is_promoted = common.types != schemas[first_path].types
    return without(common, [SPARK_SCHEMA]) if is_promoted else common


def _read_span(reader: pq.ParquetFile, span: _Span, schema: pa.Schema) -> pa.Table:
    stored = [name for name in schema.names if name in reader.schema_arrow.names]
    if span.length == reader.metadata.row_group(span.group).num_rows:
        table = reader.read_row_group(span.group, columns=stored, use_threads=False)
    else:
        table = pa.Table.from_batches(_batches_in(reader, span, stored))
    for name in set(schema.names) - set(stored):
        value = span.unstored.get(name)  # A Delta table may have gained the column since.
        if isinstance(value, range):
            column = pa.array(value[span.start :][: span.length])
        elif isinstance(value, pa.Scalar):
            column = pa.repeat(value, span.length)
        else:
            column = pa.repeat(pa.scalar(value, schema.field(name).type), span.length)
        table = table.append_column(name, column)
    if not len(schema):  # It keeps its number of rows.
        return table.select([]).cast(schema)
    return pa.table([_widened(table[field.name], field.type) for field in schema], schema=schema)


def _widened(values: Any, kind: pa.DataType) -> Any:
    """Cast to the table's type. A struct may have gained fields, which Arrow 18 does not fill."""
    if values.type == kind or not values.type.num_fields:
        return values.cast(kind)
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([_widened(chunk, kind) for chunk in values.chunks], kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(values.type):
        own = dict(zip(values.type.names, values.flatten(), strict=True))
        fields = [_widened(own.get(f.name, pa.nulls(len(values), f.type)), f.type) for f in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    if type(values.type) is not type(kind):
        return values.cast(kind)
    item = kind.field(0).type
    if pa.types.is_map(kind):  # Arrow 18 aborts the process if these pairs have a mask.
        pairs = map(_widened, values.values.flatten(), (kind.key_type, kind.item_type))
        items = pa.StructArray.from_arrays(list(pairs), fields=list(item))
    else:
        items = _widened(values.values, item)
    buffers = values.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(values), buffers, -1, values.offset, [items])


def _batches_in(
    reader: pq.ParquetFile, span: _Span, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Stream a span's rows, because a row group may be far larger than a task should hold."""
    skip, wanted = span.start, span.length
    for batch in reader.iter_batches(row_groups=[span.group], columns=columns, use_threads=False):
        if skip < len(batch):
            yield (part := batch.slice(skip, wanted))
            wanted -= len(part)
        skip = max(0, skip - len(batch))
        if not wanted:
            return

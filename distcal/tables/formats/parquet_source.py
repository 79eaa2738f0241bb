"""A Parquet file, or a folder of them, as pieces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.engines.sizing import even_spans
from distcal.errors import InputError
from distcal.storage import Location, for_each
from distcal.tables.formats.listing import Listed, list_files
from distcal.tables.formats.parquet_file import SUMMARY_NAME, is_output_part, opened_parquet
from distcal.tables.text import is_text
from distcal.urls import Url

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _File(NamedTuple):
    path: Location
    folder_values: dict[str, str | None]  # from folders named key=value


class _Span(NamedTuple):
    """Consecutive rows of one row group."""

    file: _File
    group: int
    start: int
    length: int


@dataclass(frozen=True)
class ParquetPiece:
    spans: tuple[_Span, ...]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return sum(span.length for span in self.spans)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        schema = self.schema
        if columns is not None:
            schema = pa.schema([schema.field(name) for name in columns])
        tables = []
        for path in dict.fromkeys(span.file.path for span in self.spans):
            with opened_parquet(path, pre_buffer=False, buffer_size=1 << 20) as reader:
                spans = (span for span in self.spans if span.file.path == path)
                tables += [_read_span(reader, span, schema) for span in spans]
        return pa.concat_tables(tables)


class ParquetSource:
    """A folder's files come in the order of their paths, with numbers in them read as numbers."""

    from_text = False

    def __init__(self, path: Location, name: str | None = None) -> None:
        self.name = name or str(path)
        if not (listed := list_files(path)):
            raise InputError(f"The folder {self.name} holds no Parquet files. Check the path.")
        if isinstance(path, Url):
            _require_complete(listed)
        self._groups: list[_Span] = []
        self.stored_bytes = sum(file.size for file in listed)
        schemas, widest = {}, 0
        for file, schema, groups in for_each(_describe, listed, at=path):
            for key in file.folder_values:
                schema = schema if key in schema.names else schema.append(pa.field(key, "string"))
            schemas[file.path] = schema
            for g, (rows, size) in enumerate(groups):
                self._groups.append(_Span(file, g, 0, rows))
                widest = max(widest, size // max(rows, 1000))
        self.schema = _common_schema(schemas)
        # A column that is stored as a dictionary is far larger once decoded.
        self.row_bytes = max(widest, sum(24 if is_text(kind) else 8 for kind in self.schema.types))

    def cheap_to_reread(self, most_rows: int) -> bool:
        """Part of a row group can only be reached by decoding all that comes before it."""
        return all(group.length <= 4 * most_rows for group in self._groups)

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[ParquetPiece]:
        pieces: list[list[_Span]] = []
        room = 0
        for group in self._groups:
            for start, length in even_spans(group.length, most_rows):
                if length > room:
                    pieces.append([])
                    room = most_rows
                pieces[-1].append(group._replace(start=start, length=length))
                room -= length
        return [ParquetPiece(tuple(spans), self.schema) for spans in pieces]


def _describe(listed: Listed) -> tuple[_File, pa.Schema, list[tuple[int, int]]]:
    """With the rows and the bytes of each row group."""
    pairs = (name.split("=", 1) for name in listed.name.split("/")[:-1] if "=" in name)
    values = {key: None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
    with opened_parquet(listed.path) as reader:
        groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
        sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        return _File(listed.path, values), reader.schema_arrow, sizes


def _require_complete(files: list[Listed]) -> None:
    """At a URL, an output's parts arrive one by one, and its summary last."""
    for folder, file in {file.path.parent: file for file in files if file.name}.items():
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
    return common


def _read_span(reader: pq.ParquetFile, span: _Span, schema: pa.Schema) -> pa.Table:
    stored = [name for name in schema.names if name in reader.schema_arrow.names]
    if span.length == reader.metadata.row_group(span.group).num_rows:
        table = reader.read_row_group(span.group, columns=stored, use_threads=False)
    else:
        table = pa.Table.from_batches(_batches_in(reader, span, stored))
    for name in set(schema.names) - set(stored):
        value = pa.scalar(span.file.folder_values[name], pa.string())
        table = table.append_column(name, pa.repeat(value, span.length))
    return table.select(schema.names).cast(schema)


def _batches_in(
    reader: pq.ParquetFile, span: _Span, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Streams, because a row group may be far larger than a task should hold."""
    skip, wanted = span.start, span.length
    for batch in reader.iter_batches(row_groups=[span.group], columns=columns, use_threads=False):
        if skip < len(batch):
            yield (part := batch.slice(skip, wanted))
            wanted -= len(part)
        skip = max(0, skip - len(batch))
        if not wanted:
            return

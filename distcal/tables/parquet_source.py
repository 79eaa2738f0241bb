"""A Parquet file, or a folder of them, as pieces."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.engines.sizing import even_spans
from distcal.errors import InputError
from distcal.storage import Location
from distcal.tables.text import is_text

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _File(NamedTuple):
    path: Path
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
            streaming = {"pre_buffer": False, "buffer_size": 1 << 20}
            with _readable(path), pq.ParquetFile(path, **streaming) as reader:
                spans = (span for span in self.spans if span.file.path == path)
                tables += [_read_span(reader, span, schema) for span in spans]
        return pa.concat_tables(tables)


class ParquetSource:
    """A folder's files come in the order of their paths, with numbers in them read as numbers."""

    from_text = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._groups: list[_Span] = []
        self.stored_bytes = 0
        schemas, widest = {}, 0
        for file in _list_files(path):
            with _readable(file.path), pq.ParquetFile(file.path) as reader:
                schema, metadata = reader.schema_arrow, reader.metadata
            for key in file.folder_values:
                schema = schema if key in schema.names else schema.append(pa.field(key, "string"))
            schemas[file.path] = schema
            self.stored_bytes += file.path.stat().st_size
            for g in range(metadata.num_row_groups):
                group = metadata.row_group(g)
                self._groups.append(_Span(file, g, 0, group.num_rows))
                widest = max(widest, group.total_byte_size // max(group.num_rows, 1000))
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


def _list_files(root: Path) -> list[_File]:
    if not root.is_dir():
        return [_File(root.absolute(), {})]
    files = []
    for path in sorted(_walk(root, set()), key=_natural_key):
        pairs = (name.split("=", 1) for name in path.relative_to(root).parts[:-1] if "=" in name)
        values = {key: None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
        files.append(_File(path.absolute(), values))
    if not files:
        raise InputError(f"The folder {root} holds no Parquet files. Check the path.")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and skips nothing but hidden names: a missed file is missing rows."""
    if folder.resolve() in seen:
        raise InputError(f"{folder} leads to a folder that was already read. Remove that link.")
    seen.add(folder.resolve())
    for entry in folder.iterdir():
        if entry.name.startswith(("_", ".")):
            continue
        if not entry.exists():
            raise InputError(f"{entry} is a link that leads nowhere. Mend it or remove it.")
        yield from _walk(entry, seen) if entry.is_dir() else [entry]


def _natural_key(path: Path) -> tuple[list[str | int], str]:
    runs = re.split(r"([0-9]+)", path.as_posix())
    return [int(run) if k % 2 else run for k, run in enumerate(runs)], path.as_posix()


def _common_schema(schemas: dict[Path, pa.Schema]) -> pa.Schema:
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


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, not the format
            raise
        raise InputError(
            f"{path} is not a readable Parquet file ({str(error).strip()}). Write it again, or "
            "move it away if it is not part of the table."
        ) from error

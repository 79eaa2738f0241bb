"""Every input row and column, plus the results, written by the tasks that hold them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.tables import text
from distcal.tables.columns import Columns
from distcal.tables.prepare import Table
from distcal.tables.source import Piece

FORMAT_VERSION = 1
FORMAT_KEY = b"distcal.format_version"


def write_parquet_parts(
    table: Table, q: Partitions[Matrix], columns: Columns, from_text: bool, folder: Path
) -> list[Path]:
    types = _numeric_types(table, columns) if from_text else {}
    paths = _part_paths(folder, len(q), "parquet")
    table.pieces.collect(_write_parquet, q, columns, types, q.like(paths))
    return paths


def write_csv_parts(
    table: Table, q: Partitions[Matrix], columns: Columns, folder: Path
) -> list[Path]:
    paths = _part_paths(folder, len(q), "csv")
    table.pieces.collect(_write_csv, q, columns, table.first_rows, q.like(paths))
    return paths


def join_parts(parts: Sequence[Path], path: Path) -> None:
    """One file from the parts, holding one of them at a time."""
    if parts[0].suffix == ".csv":
        with path.open("wb") as joined:
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, joined)
    else:
        schema = pq.read_schema(parts[0])
        with pq.ParquetWriter(path, schema, use_dictionary=_repetitive(schema)) as writer:
            for part in parts:
                with pq.ParquetFile(part) as reader:
                    writer.write_table(reader.read())


def with_results(table: pa.Table, q: Matrix, names: Sequence[str]) -> pa.Table:
    for name, values in zip(names, q, strict=True):
        table = table.append_column(name, pa.array(values))
    return table


def _part_paths(folder: Path, count: int, suffix: str) -> list[Path]:
    folder.mkdir()
    digits = max(5, len(str(count)))
    return [folder / f"part-{index:0{digits}}.{suffix}" for index in range(count)]


def _numeric_types(table: Table, columns: Columns) -> dict[str, pa.DataType]:
    """Types for a text table's columns, judged on all of it so that every part agrees."""
    types = dict.fromkeys(columns.inputs, pa.float64())
    if others := [name for name in table.schema.names if name not in types]:
        verdicts = table.pieces.view(_read, others).collect(text.lossless_types)
        for name in others:
            if possible := set.intersection(*(verdict[name] for verdict in verdicts)):
                types[name] = pa.int64() if pa.int64() in possible else pa.float64()
    return types


def _read(piece: Piece, names: Sequence[str]) -> pa.Table:
    return piece.read(names)


def _write_parquet(
    piece: Piece, q: Matrix, columns: Columns, types: dict[str, pa.DataType], path: Path
) -> None:
    table = with_results(text.with_types(piece.read(), types), q, columns.results)
    metadata = {**(table.schema.metadata or {}), FORMAT_KEY: str(FORMAT_VERSION)}
    table = table.replace_schema_metadata(metadata)
    pq.write_table(table, path, use_dictionary=_repetitive(table.schema))


def _repetitive(schema: pa.Schema) -> list[str]:
    """Columns worth a dictionary. Building one for floats, only to give it up, is slow."""
    return [field.name for field in schema if not pa.types.is_floating(field.type)]


def _write_csv(piece: Piece, q: Matrix, columns: Columns, first_row: int, path: Path) -> None:
    table = with_results(piece.read(), q, columns.results)
    with path.open("wb") as file:
        if first_row == 0:
            file.write(text.csv_header(table.column_names))
        file.write(text.csv_lines(table))

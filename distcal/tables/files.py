"""Opening a table on disk, whatever its format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from distcal.errors import InputError, ResourceError
from distcal.tables.csv_source import CsvSource
from distcal.tables.parquet_source import ParquetSource
from distcal.tables.source import Source


def open_table(path: Path) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a Parquet file or folder, or a CSV file.")
    try:
        return ParquetSource(path) if path.is_dir() or _is_parquet(path) else CsvSource(path)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


@contextmanager
def storage_errors() -> Iterator[None]:
    """Report a failing disk as worth a retry, wherever the task that met it ran."""
    try:
        yield
    except (OSError, pa.ArrowIOError) as error:
        raise ResourceError(
            f"Storage failed: {error}. Check that it has room and that every worker can reach "
            "the input and the output, then run again."
        ) from error


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")

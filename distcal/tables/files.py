"""Opening a table on disk, whatever its format."""

from pathlib import Path

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage import PathName
from distcal.tables.csv_source import CsvSource
from distcal.tables.parquet_source import ParquetSource
from distcal.tables.source import Source


def open_table(given: PathName, options: Options) -> Source:
    path = Path(given)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a Parquet file or folder, or a CSV file.")
    try:
        return ParquetSource(path) if path.is_dir() or _is_parquet(path) else CsvSource(path)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")

"""Opening a stored table, whatever its format."""

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import PathName, locate, shown
from distcal.tables.formats.csv_source import CsvSource
from distcal.tables.formats.detect import format_of
from distcal.tables.formats.parquet_source import ParquetSource
from distcal.tables.formats.sheet_source import SheetSource
from distcal.tables.formats.source import Source
from distcal.tables.formats.stat_source import StatSource


def open_table(given: PathName, options: Options) -> Source:
    path, name = locate(given), shown(given)
    try:
        if not path.exists():
            raise InputError(
                f"{name} does not exist. Give a Parquet file or folder, or a CSV, xlsx, Stata or "
                "SPSS file."
            )
        found = format_of(path, name)
        if found == "Parquet":
            return ParquetSource(path, name)
        if found == "xlsx":
            return SheetSource(path, name, options)
        if found == "text":
            return CsvSource(path, name, options)
        return StatSource(path, name, found, options.encoding)
    except PermissionError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error

"""Opening a stored table, whatever its format."""

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import Location, PathName, locate, shown
from distcal.storage.patterns import Pattern
from distcal.tables.formats import delta
from distcal.tables.formats.csv_source import CsvSource
from distcal.tables.formats.detect import format_of
from distcal.tables.formats.listing import list_files
from distcal.tables.formats.parquet_source import ParquetSource
from distcal.tables.formats.sheet_source import SheetSource
from distcal.tables.formats.source import Source
from distcal.tables.formats.stacked_source import StackedSource
from distcal.tables.formats.stat_source import StatSource


def open_table(given: PathName | Location, options: Options) -> Source:
    path, name = locate(given), shown(given)
    try:
        if pattern := Pattern.of(path):
            return _open_matches(path, name, pattern, options)
        if not path.exists():
            raise InputError(
                f"{name} does not exist. Give a Parquet file or folder, or a CSV, xlsx, Stata or "
                "SPSS file."
            )
        return _open(path, name, options)
    except PermissionError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error


def _open(path: Location, name: str, options: Options) -> Source:
    found = format_of(path, name)
    if found == "Parquet":
        return ParquetSource(path, name)
    if found == "xlsx":
        return SheetSource(path, name, options)
    if found == "text":
        return CsvSource(path, name, options)
    return StatSource(path, name, found, options.encoding)


def _open_matches(glob: Location, name: str, pattern: Pattern, options: Options) -> Source:
    if not (files := list_files(glob)):
        raise InputError(f"{name} matches no file. Check the path.")
    delta.require_no_log(pattern.base, name, files, is_whole=False)
    if format_of(files[0].path, str(files[0].path)) == "Parquet":
        return ParquetSource(glob, name)
    return StackedSource(
        name, {f.name: _open(f.path, str(f.path), options) for f in files}, options
    )

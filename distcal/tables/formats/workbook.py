"""An xlsx workbook's sheets, as rows of text."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distcal.errors import InputError
from distcal.storage.paths import Location
from distcal.tables.formats import caps
from distcal.tables.formats.text_file import Record

_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError
# XML's errors are SyntaxErrors, whichever parser raises them.
_CONTENT_ERRORS = LookupError, SyntaxError, TypeError, ValueError


class Typed(str):
    """The text of a cell that holds a number, so its point is surely a decimal one."""


class Workbook:
    def __init__(self, name: str, book: Any) -> None:
        self._name, self._book = name, book
        self.sheets: list[str] = [sheet.title for sheet in book.worksheets]
        self.visible = [title for title in self.sheets if book[title].sheet_state == "visible"]

    def records(self, title: str, padded: bool = False) -> Iterator[Record]:
        """Yield the rows that are not blank. If `padded`, none is shorter than one before it."""
        sheet, cells, width = self._book[title], 0, 0
        sheet.reset_dimensions()  # Some programs state too few rows.
        for line, row in enumerate(sheet.iter_rows(), 1):
            cells += max(len(row), 1)
            if cells > caps.SHEET_CELLS:
                raise _too_large(self._name, f"{caps.SHEET_CELLS:,} cells in a sheet")
            values = list(map(_text, row))
            while values and not values[-1].strip():
                values.pop()
            if values:
                width = max(width, len(values)) if padded else 0
                yield Record(line, values + [""] * (width - len(values)))


@contextmanager
def open_workbook(path: Location, name: str) -> Iterator[Workbook]:
    import openpyxl  # Only workbooks pay for the import.

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it would not save
        try:
            if sum(e.file_size for e in zipfile.ZipFile(file).infolist()) > caps.WORKBOOK_BYTES:
                raise _too_large(name, f"{caps.WORKBOOK_BYTES // 10**9} GB once unzipped")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield Workbook(name, book)
        except InputError:
            raise
        except (*_ZIP_ERRORS, *_CONTENT_ERRORS) as error:
            if getattr(error, "errno", None):  # the storage failed, not the format
                raise
            raise InputError(
                f"{name} is a zip file, but not a readable xlsx workbook ({error}). Unzip it, or "
                "save it again as xlsx or CSV."
            ) from error


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if value % 1 != 0 or abs(value) >= 1e18:
            return Typed(value)
        padded = re.fullmatch("0+", cell.number_format or "")  # A postcode shows its zeros.
        return Typed(f"{int(value):0{len(padded[0]) if padded else 1}}")
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def _too_large(name: str, limit: str) -> InputError:
    return InputError(f"{name} is over the limit of {limit}. Save it as CSV or Parquet.")

"""A Stata or SPSS file. It is copied to Parquet once, some rows at a time, and read from there.

Values stay as they are stored. Their labels, and the codes that mean "missing", go along as tags.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcal.errors import InputError
from distcal.storage.paths import Location
from distcal.tables.formats.names import listed
from distcal.tables.formats.parquet_source import ParquetSource
from distcal.tables.formats.source import Piece, Spooled
from distcal.tables.formats.tags import tag, tagged
from distcal.tables.formats.text import are_missing_codes

Program = Literal["Stata", "SPSS"]

_VALUES_AT_ONCE = 4_000_000
_GROUP_ROWS = 1 << 16
_TYPES = {"double": pa.float64(), "float": pa.float32(), "string": pa.string()}  # or an integer
_DAY = 86_400_000  # in milliseconds, as are the units and epochs below
_EPOCHS = {"Stata": -3_653 * _DAY, "SPSS": -141_428 * _DAY}  # 1960, and 14 October 1582
_MOMENTS = {  # by how the display format begins
    ("%tc", "%tC"): (pa.timestamp("ms"), 1),
    ("%td", "%d"): (pa.date32(), _DAY),
    ("DATETIME", "YMDHMS"): (pa.timestamp("ms"), 1000),
    ("DATE", "ADATE", "EDATE", "JDATE", "SDATE"): (pa.date32(), 1000),
}
_JULYS = 1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015
_JANUARIES = *range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017
_AFTER_LEAP_SECONDS = sorted([f"{y}-07" for y in _JULYS] + [f"{y}-01" for y in _JANUARIES])


class StatSource:
    from_text = False

    def __init__(self, path: Location, name: str, program: Program, encoding: str | None) -> None:
        self.name, self._path, self._program = name, path, program
        with path.open("rb") as file:  # Only older Stata files leave their encoding unsaid.
            says = program == "SPSS" or re.search(rb"<release>1(1[89]|[2-9]\d)", file.read(40))
        self._encoding = None if says else encoding
        self._described = described = self._read(metadataonly=True)[1]
        self.schema = pa.schema([self._field(column) for column in described.column_names])
        self._coded: Counter[str] = Counter()
        """This counts each column's codes for "missing", once the file has been copied."""
        self._copy = Spooled(".parquet", self._convert)
        self.stored_bytes = path.stat().st_size
        self.row_bytes = sum(
            max(8, width or 0) for width in described.variable_storage_width.values()
        )

    def cheap_to_reread(self, most_rows: int) -> bool:
        return 4 * most_rows >= _GROUP_ROWS

    def split(self, most_rows: int, spool: Callable[[], Location]) -> Sequence[Piece]:
        copy = self._copy.location(spool)
        if count := sum(self._coded.values()):
            note = (
                f"SPSS marks {count:,} of the values in {self.name} as missing, in "
                f"{listed(list(+self._coded), 5)}. They count as missing, except for a level that "
                "the totals name."
            )
            self.schema = tagged(self.schema, notes=[note])
        return ParquetSource(copy).split(most_rows, spool)

    def _field(self, name: str) -> pa.Field:
        described = self._described
        stored = described.readstat_variable_types[name]
        kind, unit = self._moment(name) or (_TYPES.get(stored, pa.int32()), 0)
        ranges = described.missing_ranges.get(name, []) if not unit else []
        return tagged(
            pa.field(name, kind),
            value_labels=list(described.variable_value_labels.get(name, {}).items()),
            missing=[[span["lo"], span["hi"]] for span in ranges],
        )

    def _moment(self, name: str) -> tuple[pa.DataType, int] | None:
        shown = self._display_format(name)
        return next((found for starts, found in _MOMENTS.items() if shown.startswith(starts)), None)

    def _display_format(self, name: str) -> str:
        return (self._described.original_variable_types[name] or "").replace("%-", "%")

    def _convert(self, copy: IO[bytes]) -> None:
        step = max(1, _VALUES_AT_ONCE // len(self.schema))
        done, stated = 0, self._described.number_rows
        self._coded.clear()
        with pq.ParquetWriter(copy, self.schema) as writer:
            while stated is None or done < stated:  # SPSS need not say how many rows there are.
                cells = self._read(row_offset=done, row_limit=step)[0]
                columns = [self._column(field, cells[field.name]) for field in self.schema]
                writer.write_table(pa.table(columns, schema=self.schema), _GROUP_ROWS)
                for field, column in zip(self.schema, columns, strict=True):
                    if tag(field, "missing"):
                        self._coded[field.name] += are_missing_codes(field, column).true_count
                done += len(columns[0])
                if len(columns[0]) < step:
                    break
        if stated is not None and done < stated:
            raise self._unreadable(f"it ends after {done:,} of its {stated:,} rows")

    def _column(self, field: pa.Field, cells: Any) -> pa.Array:
        if field.type == pa.string():
            return pa.array(cells, pa.string(), from_pandas=True)
        values = np.asarray(cells, np.float64)
        if not (moment := self._moment(field.name)):
            return pa.array(values, from_pandas=True).cast(field.type)
        since = np.round(values * moment[1] + _EPOCHS[self._program])
        for span in self._described.missing_ranges.get(field.name, []):  # A code is no date.
            since[(span["lo"] <= values) & (values <= span["hi"])] = np.nan
        if self._display_format(field.name).startswith("%tC"):  # It counts leap seconds.
            starts = np.array(_AFTER_LEAP_SECONDS, "datetime64[ms]").astype(np.int64)
            starts += 1000 * np.arange(len(starts))
            since -= 1000 * np.searchsorted(starts, since, "right")
        whole = pa.array(since, from_pandas=True).cast(pa.int64(), safe=False)
        return whole.cast(pa.timestamp("ms")).cast(field.type)

    def _read(self, **which: Any) -> Any:
        import pyreadstat  # Only these files pay for the import.

        is_spss = self._program == "SPSS"
        read = pyreadstat.read_sav if is_spss else pyreadstat.read_dta
        try:
            with self._path.open("rb") as file:
                return read(
                    file,
                    encoding=self._encoding,
                    user_missing=is_spss,  # Stata's are letters, which no column of numbers holds.
                    disable_datetime_conversion=True,
                    output_format="dict",
                    **which,
                )
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            raise self._unreadable(str(error)) from error

    def _unreadable(self, reason: str) -> InputError:
        return InputError(
            f"{self.name} is not a readable {self._program} file ({reason}). Save it again."
        )

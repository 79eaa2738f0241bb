"""UTF-8 rows as pieces: byte ranges that begin and end on whole records."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from distcal.errors import InputError
from distcal.kernels.arrays import Integers
from distcal.storage.paths import Location
from distcal.tables.formats import caps
from distcal.tables.formats.csv_records import Records, find_records, without_blanks
from distcal.tables.formats.numerals import Mark
from distcal.tables.formats.tags import tagged
from distcal.tables.formats.text_file import UTF8, undecodable


@dataclass(frozen=True)
class CsvLayout:
    schema: pa.Schema
    separator: str
    fields: int
    """Each record has this many fields. Any beyond the schema's are empty."""

    @property
    def keeps_blanks(self) -> bool:
        """In a table of one column, a blank line is how programs write a missing value."""
        return self.fields == 1

    @classmethod
    def of(
        cls, names: Sequence[str], marks: Sequence[Mark | None], separator: str, fields: int
    ) -> "CsvLayout":
        columns = zip(names, marks, strict=True)
        schema = pa.schema([tagged(pa.field(n, pa.string()), decimal=mark) for n, mark in columns])
        return cls(schema, separator, fields)


@dataclass(frozen=True)
class CsvPiece:
    path: Location
    layout: CsvLayout
    start: int
    stop: int
    rows: int
    has_blanks: bool

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.stop - self.start)
        schema, separator = self.layout.schema, self.layout.separator
        places = [schema.get_field_index(name) for name in columns or ()] or range(len(schema))
        wanted = list(map(str, places))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(without_blanks(data, separator) if self.has_blanks else data),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(self.layout.fields))),
                use_threads=False,
                block_size=caps.LINE_BYTES + 2,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )
        return pa.table(table.columns, schema=pa.schema([schema.field(k) for k in places]))


def write_rows(rows: Iterable[Sequence[str]], file: IO[bytes], separator: str) -> None:
    rows = iter(rows)
    while batch := list(islice(rows, 1000)):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(batch)
        file.write(text.getvalue().encode())


def _end_of_rows(path: Location, start: int) -> int:
    """Find where the last line's text ends, before any empty lines."""
    start = max(start, path.stat().st_size - (1 << 16))
    with path.open("rb") as file:
        file.seek(start)
        return start + len(file.read().rstrip(b"\r\n"))


class Splitter:
    """Finds the pieces in one pass over UTF-8 rows, and refuses what a task could not read."""

    def __init__(self, name: str, layout: CsvLayout, block_bytes: int = 1 << 22) -> None:
        self._name, self._layout, self._block_bytes = name, layout, block_bytes
        self._rows = 0
        self.blank_rows = 0
        """This counts rows that hold only separators. Wholly empty lines are not counted."""
        self.last_row: list[str] = []

    def split(self, path: Location, start: int, most_rows: int) -> list[CsvPiece]:
        starts: list[int] = []
        with_blanks: set[int] = set()
        stop = _end_of_rows(path, start)
        for offset, data, records in self._blocks(path, start, stop):
            is_row = (records.extents > 0) | self._layout.keeps_blanks
            numbers = self._rows + np.cumsum(is_row) - 1  # A blank has that of the row before.
            self._check(data, records, numbers)
            starts += (records.starts[is_row & (numbers % most_rows == 0)] + offset).tolist()
            with_blanks.update(np.unique(numbers[~is_row] // most_rows).tolist())
            self._rows += int(is_row.sum())
            self.blank_rows += int(np.count_nonzero(records.fields[~is_row] > 1))
            if is_row.any():
                last = io.StringIO(data[records.starts[is_row][-1] : records.rest].decode(), "")
                self.last_row = next(csv.reader(last, delimiter=self._layout.separator))
        sizes = [min(most_rows, self._rows - first) for first in range(0, self._rows, most_rows)]
        spans = pairwise([*starts, stop])
        return [
            CsvPiece(path, self._layout, *span, sizes[k], k in with_blanks)
            for k, span in enumerate(spans)
        ]

    def _blocks(
        self, path: Location, offset: int, stop: int
    ) -> Iterator[tuple[int, bytes, Records]]:
        rest, ended = b"", offset == stop
        with path.open("rb") as file:
            file.seek(offset)
            while not ended:
                block = file.read(min(self._block_bytes, stop - offset - len(rest)))
                data, ended = rest + (block or b"\n"), not block
                records = find_records(data, self._layout.separator)
                yield offset, data, records
                rest, offset = data[records.rest :], offset + records.rest
                if len(rest) > caps.LINE_BYTES:
                    raise caps.line_too_long(self._row(self._rows))
        if rest:
            raise InputError(
                f"{self._row(self._rows)} opens a quote that is never closed. Close it, and write "
                'a quote inside quoted text as "".'
            )

    def _check(self, data: bytes, records: Records, numbers: Integers) -> None:
        starts, fields, extents, end = records
        try:
            str(memoryview(data)[:end], "utf-8")
        except UnicodeDecodeError as error:
            number = numbers[np.searchsorted(starts, error.start, "right") - 1]
            raise undecodable(self._row(number), UTF8) from error
        for k in np.flatnonzero(np.diff(starts, append=end) > caps.LINE_BYTES):
            raise caps.line_too_long(self._row(numbers[k]))
        width, expected = len(self._layout.schema), self._layout.fields
        for k in np.flatnonzero((extents > 0) & (fields != expected) | (extents > width)):
            text = data[starts[k] : starts[k] + 200].decode(errors="ignore").splitlines()[0]
            found = extents[k] if extents[k] > width else fields[k]
            raise InputError(
                f"{self._row(numbers[k])} has {found} fields, but the header has "
                f"{width if extents[k] > width else expected}: {text!r}. Give every row all its "
                f"fields, put quotes around text that holds {self._layout.separator!r}, and delete "
                "any notes below the table."
            )

    def _row(self, number: int) -> str:
        return f"Row {number + 1:,} of {self._name}"

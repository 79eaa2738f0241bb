"""A CSV file as pieces: byte ranges that begin and end on whole records.

Every column is read as text, so that whatever distcal does not use passes through unchanged.
"""

import codecs
import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, compiled
from distcal.storage import Location

_BLOCK_BYTES = 1 << 22
_QUOTE, _COMMA, _CR, _LF = b'",\r\n'
_RECORD_START, _FIELD_START, _BARE, _QUOTED, _AFTER_QUOTE = range(5)
_REMEDY = "Save it as UTF-8, separated by commas, with the column names on the first line."


@dataclass(frozen=True)
class CsvPiece:
    path: Path
    names: tuple[str, ...]
    start: int
    stop: int
    first_row: int
    rows: int

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.stop - self.start)
        ragged: list[pyarrow.csv.InvalidRow] = []

        def refuse(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=self.names, use_threads=False, block_size=_BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=refuse),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.names, pa.string()),
                    include_columns=list(columns or ()),
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise InputError(f"{self.path} is not readable CSV ({error}). {_REMEDY}") from error
            row = ragged[0]
            raise InputError(
                f"Row {self.first_row + row.number:,} of {self.path} has {row.actual_columns} "
                f"fields, but the header has {row.expected_columns}: {row.text[:200]!r}. Give "
                "every row all its fields, and put quotes around text that holds a comma."
            ) from error


class CsvSource:
    from_text = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                self._names = tuple(next(filter(None, csv.reader(file)), ()))
        except (UnicodeDecodeError, csv.Error) as error:
            raise InputError(f"{path} is neither Parquet nor UTF-8 text. {_REMEDY}") from error
        if len(self._names) < 2:
            found = f"the single column {self._names[0][:80]!r}" if self._names else "nothing"
            raise InputError(f"{path} holds {found}. {_REMEDY}")
        if self._names.count("") > 1:
            raise InputError(f"{path} has several columns with no name. {_REMEDY}")
        self.schema = pa.schema([(name, pa.string()) for name in self._names])
        self.stored_bytes = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(1 << 20)
        lines = max(start.count(b"\n"), start.count(b"\r"), 1)
        self.row_bytes = 2 * len(start) // lines + 4 * len(self._names)  # as bytes, and as columns

    def cheap_to_reread(self, most_rows: int) -> bool:
        return False

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[CsvPiece]:
        starts: list[int] = []
        state, records = _RECORD_START, 0
        decoder = codecs.getincrementaldecoder("utf-8")()
        with self._path.open("rb") as file:
            offset = 3 if file.read(3) == b"\xef\xbb\xbf" else 0
            file.seek(offset)
            while block := file.read(_BLOCK_BYTES):
                try:
                    decoder.decode(block)
                except UnicodeDecodeError as error:
                    before = _record_starts(
                        np.frombuffer(block[: error.start + 1], np.uint8), state
                    )[0]
                    row = records + len(before) - 1
                    raise InputError(
                        f"Row {row:,} of {self.name} is not UTF-8. {_REMEDY}"
                    ) from error
                found, state = _record_starts(np.frombuffer(block, np.uint8), state)
                numbers = np.arange(records, records + len(found))  # the header's is 0
                starts += (
                    found[(numbers > 0) & ((numbers - 1) % most_rows == 0)] + offset
                ).tolist()
                records, offset = records + len(found), offset + len(block)
        rows = records - 1
        if state == _QUOTED:
            raise InputError(
                f"Row {rows:,} of {self.name} opens a quote that is never closed. Close it, and "
                'write a quote inside quoted text as "".'
            )
        spans = zip(starts, [*starts[1:], offset], range(0, rows, most_rows), strict=False)
        return [
            CsvPiece(self._path, self._names, start, stop, first, min(most_rows, rows - first))
            for start, stop, first in spans
        ]


@compiled
def _record_starts(data: NDArray[np.uint8], state: int) -> tuple[Integers, int]:
    """Where records begin. A quoted line break ends nothing, and a blank line is no record."""
    starts = np.empty(len(data) // 2 + 1, np.int64)
    count = 0
    for k, byte in enumerate(data):
        if state == _QUOTED:
            state = _AFTER_QUOTE if byte == _QUOTE else _QUOTED
        elif byte in (_LF, _CR):
            state = _RECORD_START
        else:
            if state == _RECORD_START:
                starts[count] = k
                count += 1
            if byte == _COMMA:
                state = _FIELD_START
            else:
                state = _QUOTED if byte == _QUOTE and state != _BARE else _BARE
    return starts[:count], state

"""A table saved as separated text.

Every column is read as text, so that whatever distcal does not use passes through unchanged.
"""

import codecs
from collections.abc import Callable
from itertools import islice
from typing import IO

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import Location
from distcal.tables.formats import header
from distcal.tables.formats.csv_pieces import CsvLayout, CsvPiece, Splitter, write_rows
from distcal.tables.formats.source import Spooled
from distcal.tables.formats.tags import tagged
from distcal.tables.formats.text_file import UTF8, TextFile

_BLOCK_BYTES = 1 << 22
_GZIP_RATIO = 3  # about what digits shrink by


class CsvSource:
    from_text = True

    def __init__(self, path: Location, name: str, options: Options) -> None:
        self.name = name
        self._file = file = TextFile(path, name, options, header.score_header(options))
        records = list(islice(file.records(file.head), header.SAMPLED_ROWS))
        rows = [record.cells for record in records]
        if not rows:
            raise InputError(f"{name} holds nothing. Check the step that wrote it.")
        at = header.table_header(rows, options)
        self._header_lines, self._sample = records[at].line, rows[at + 1 :]
        self._layout = self._laid_out(rows[at], options)
        self._notes = file.notes + header.title_note(name, rows[:at])
        self.schema = tagged(self._layout.schema, notes=self._notes)
        self._copy = Spooled(".csv", self._convert)
        self.stored_bytes = path.stat().st_size * (_GZIP_RATIO if file.is_gzip else 1)
        line_bytes = sum(map(len, file.head)) // len(file.head)
        self.row_bytes = 2 * line_bytes + 4 * self._layout.fields  # as bytes, and as columns

    def cheap_to_reread(self, most_rows: int) -> bool:
        return False

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[CsvPiece]:
        file = self._file
        if file.is_gzip or file.is_padded or file.encoding != UTF8:
            path, start = self._copy.location(spool), 0
        else:
            with file.unzipped() as stream:
                start = 3 if stream.read(3) == codecs.BOM_UTF8 else 0
            path, start = file.path, start + len("".join(file.head[: self._header_lines]).encode())
        splitter = Splitter(self.name, self._layout, _BLOCK_BYTES)
        pieces = splitter.split(path, start, most_rows)
        if count := splitter.blank_rows:
            note = f"Rows of {self.name} that hold only separators were left out: {count:,}."
            self.schema = tagged(self._layout.schema, notes=[*self._notes, note])
        header.refuse_total_row(self.name, splitter.last_row, self._sample)
        return pieces

    def _laid_out(self, names: list[str], options: Options) -> CsvLayout:
        """Work out the columns. A spare separator may end every row, or the header, or both."""
        sample, separator = self._sample, self._file.separator
        width = header.extent(names)
        width = max(width, min(len(names), max(map(header.extent, sample), default=0)))
        fields = max(width, len(sample[0]) if sample else 0)
        if sum(len(row) == fields for row in sample) <= sum(len(r) == len(names) for r in sample):
            fields = len(names)
        names = header.column_names(names[:width])
        marks = header.decimal_marks(names, sample, options, self._file.default_mark)
        return CsvLayout.of(names, marks, separator, fields)

    def _convert(self, copy: IO[bytes]) -> None:
        """Copy the rows as UTF-8, unzipped and without the space after each separator."""
        file = self._file
        with file.text() as text:
            for _ in range(self._header_lines):
                text.readline()
            if file.is_padded:
                rows = (record.cells for record in file.records(text, self._header_lines))
                write_rows(rows, copy, file.separator)
            else:
                while block := text.read(_BLOCK_BYTES):
                    copy.write(block.encode())

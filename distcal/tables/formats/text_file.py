"""A file of separated text, as it was saved: its compression, encoding and separator."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, NamedTuple, cast

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import Location
from distcal.tables.formats import caps
from distcal.tables.formats.header import SEARCHED_ROWS, Recognise, filled, find_header
from distcal.tables.formats.numerals import Mark, is_numeral

UTF8 = "utf-8-sig"
_WESTERN = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", _WESTERN]
_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\W*$', re.IGNORECASE)


class Record(NamedTuple):
    line: int
    """This is the last line that the record is on, counting from 1."""
    cells: list[str]


class TextFile:
    """A text file with its encoding and separator, which are found from its start alone."""

    def __init__(self, path: Location, name: str, options: Options, recognise: Recognise) -> None:
        self.path, self.name = path, name
        with path.open("rb") as file:
            self.is_gzip = file.read(2) == b"\x1f\x8b"
        with self.unzipped() as file:
            head = file.read(_HEAD_BYTES)
            if len(head) == _HEAD_BYTES and max(map(head.count, b"\n\r")) < 10:  # very long lines
                head += file.read(4 * caps.LINE_BYTES)
            whole = not file.read(1)
        self.encoding = _encoding(name, head, whole, options.encoding)
        self.notes: list[str] = []
        if self.encoding == _WESTERN and options.encoding is None:
            self.notes.append(
                f"{name} is not UTF-8, and was read as Windows-1252. If its text looks wrong, "
                "give --encoding."
            )
        self.head = self._lines(head, whole)
        """These are the file's first lines, with their endings."""
        self.separator, self.is_padded = ",", False
        self._find_separator(_given_separator(options), recognise)

    @contextmanager
    def unzipped(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self.is_gzip else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(
                f"{self.name} is a damaged or incomplete gzip file ({error}). Copy it again."
            ) from error

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with self.unzipped() as file:
            try:
                yield io.TextIOWrapper(file, self.encoding, newline="")
            except UnicodeError as error:
                raise undecodable(self.name, self.encoding) from error

    @property
    def default_mark(self) -> Mark | None:
        """This mark applies if no number shows one. Commas between fields imply a point."""
        return None if self.separator == "," else "unknown"

    def records(self, lines: Iterable[str], lines_before: int = 0) -> Iterator[Record]:
        """Yield the records, except blank ones and the line that tells Excel the separator."""
        csv.field_size_limit(max(csv.field_size_limit(), caps.LINE_BYTES))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_padded)
        try:
            for cells in reader:
                line = lines_before + reader.line_num
                if filled(cells) and not (line == 1 and _EXCEL_HINT.match(self.head[0])):
                    yield Record(line, cells)
        except csv.Error as error:
            line = lines_before + reader.line_num
            raise caps.line_too_long(f"Line {line:,} of {self.name}") from error

    def _lines(self, head: bytes, whole: bool) -> list[str]:
        try:
            text = codecs.getincrementaldecoder(self.encoding)().decode(head, whole)
        except UnicodeError as error:
            raise _not_text(self.name) from error
        if "\0" in text[:8]:
            raise _not_text(self.name)
        lines = io.StringIO(text, newline="").readlines()
        for number, line in enumerate(lines, 1):
            if len(line) > caps.LINE_BYTES:
                raise caps.line_too_long(f"Line {number:,} of {self.name}")
        return lines if whole else lines[:-1]

    def _find_separator(self, given: str | None, recognise: Recognise) -> None:
        """Choose the separator under which the header is known, and most rows are as wide as it.

        One that was named need not be this file's: the table, targets and output share the flag.
        """
        hint = _EXCEL_HINT.match(self.head[0]) if self.head else None
        best = {}
        named = (given or "") + (hint[1] if hint and hint[1] in _SEPARATORS else "")
        for separator in dict.fromkeys(named + _SEPARATORS):
            self.separator = separator
            rows = [r.cells for r in islice(self.records(self.head[:300]), SEARCHED_ROWS)]
            at = find_header(rows, recognise) if rows else 0
            rows = rows[at:] or [[""]]
            header = rows[0]
            if not recognise(header) and _is_within_cells(rows, separator, at == 0):
                best[separator, False] = False, False, 0, 0
                continue
            alike = sum(len(row) == len(header) for row in rows) if len(header) > 1 else 0
            padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
            preferred = separator in named and alike > 1
            best[separator, padded] = recognise(header), preferred, alike, len(header)
        self.separator, self.is_padded = max(best, key=best.__getitem__)


def _is_within_cells(rows: list[list[str]], separator: str, is_top: bool) -> bool:
    """Say whether these lines, from the first that the separator splits, are just one column.

    They are if it splits only one value or scattered ones, or if it is their decimal comma.
    """
    split = [separator.join(row) for row in rows if len(row) > 1]
    is_scattered = 2 * len(split) <= len(rows) and any(len(r) == 1 for r in rows[: len(split)])
    if is_top:  # This is a header such as 0,1, unless it is a title above one column.
        return len(split) == 1 < len(rows)
    return len(set(split)) == 1 or is_scattered or (bool(split) and all(map(is_numeral, split)))


def _given_separator(options: Options) -> str | None:
    given = options.separator
    if given is None:
        return None
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(given.lower(), given)
    if not re.fullmatch(r"[\t\x01\x1f !#$&*,/:;@\\^|~]", separator):
        raise InputError(f"--separator must be one character such as ';', or tab, not {given!r}.")
    return separator


def _encoding(name: str, head: bytes, whole: bool, given: str | None) -> str:
    """Detect UTF or Windows-1252. Among more code pages, a guess would often be wrong."""
    from charset_normalizer import from_bytes  # Parquet jobs do not pay for the import.

    try:
        "".encode(given or "ascii")
    except (LookupError, UnicodeError) as error:
        raise InputError(f"--encoding must be a name such as cp1251, not {given!r}.") from error
    # The sample ends on a whole character, and is judged on whether it decodes, not on its words.
    ends = (n for n in range(len(head) // 4 * 4, 0, -4) if head[n - 1] < 0x30)
    sample = head if whole else head[: next(ends, None)]
    match = from_bytes(sample, 1, 1, 100, _ENCODINGS, preemptive_behaviour=False).best()
    # The table, targets and output share the flag, so it yields to a file that is surely UTF.
    is_plain = whole and head.isascii() and b"\0" not in head
    if given and not (is_plain or (match and match.multi_byte_usage)):
        return given
    if match is None:
        raise _not_text(name)
    return match.encoding.replace("utf_8", UTF8)


def undecodable(place: str, encoding: str) -> InputError:
    return InputError(
        f"{place} is not {encoding.removesuffix('-sig').upper()} throughout. Name its encoding, as "
        "in --encoding cp1252, or save it as UTF-8."
    )


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name} is neither text in a usual encoding nor Parquet, xlsx, Stata or SPSS. If it is "
        "text, give --encoding, or save it as UTF-8."
    )

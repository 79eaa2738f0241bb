"""A table on a worksheet. It is copied to CSV once, and read from there."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO

from distcal.errors import InputError
from distcal.options import Options
from distcal.storage.paths import Location
from distcal.tables.formats import header
from distcal.tables.formats.csv_pieces import CsvLayout, CsvPiece, Splitter, write_rows
from distcal.tables.formats.names import folded, listed
from distcal.tables.formats.numerals import is_doubtful, is_numeral
from distcal.tables.formats.source import Spooled
from distcal.tables.formats.tags import tag, tagged
from distcal.tables.formats.text_file import Record
from distcal.tables.formats.workbook import Typed, Workbook, open_workbook


class SheetSource:
    from_text = True

    def __init__(self, path: Location, name: str, options: Options) -> None:
        self.name, self._path = name, path
        with open_workbook(path, name) as book:
            self._title = _chosen_sheet(name, book, options)
            records = list(islice(book.records(self._title), header.SAMPLED_ROWS))
            notes = [f"The table was read from the sheet {self._title!r} of {name}."]
            notes = notes if options.sheet is None and len(book.sheets) > 1 else []
        if not records:
            raise InputError(f"The sheet {self._title!r} of {name} holds nothing. Check --sheet.")
        rows = [record.cells for record in records]
        at = header.table_header(rows, options)
        self._header_line = records[at].line
        self._used = sorted({k for row in rows[at:] for k, cell in enumerate(row) if cell.strip()})
        names, *self._sample = map(self._cells, records[at:])
        names = header.column_names(names)
        evidence = list(map(_as_evidence, self._sample))
        marks = header.decimal_marks(names, evidence, options, "unknown")
        self._layout = CsvLayout.of(names, marks, ",", len(names))
        self.schema = tagged(self._layout.schema, notes=notes + header.title_note(name, rows[:at]))
        self.schema = tagged(self.schema, worksheet=True)
        self._copy = Spooled(".csv", self._convert)
        self.stored_bytes = 2 * path.stat().st_size
        self.row_bytes = 2 * sum(len(c) for row in rows for c in row) // len(rows) + 6 * len(names)

    def cheap_to_reread(self, most_rows: int) -> bool:
        return False

    def split(self, most_rows: int, spool: Callable[[], Location]) -> list[CsvPiece]:
        splitter = Splitter(self.name, self._layout)
        pieces = splitter.split(self._copy.location(spool), 0, most_rows)
        header.refuse_total_row(self.name, splitter.last_row, self._sample)
        return pieces

    def _convert(self, copy: IO[bytes]) -> None:
        with open_workbook(self._path, self.name) as book:
            write_rows(self._rows(book), copy, ",")

    def _rows(self, book: Workbook) -> Iterator[list[str]]:
        commas = [k for k, field in enumerate(self.schema) if tag(field, "decimal") == ","]
        line = self._header_line
        for record in book.records(self._title):
            if record.line > self._header_line:
                if self._layout.keeps_blanks:
                    yield from [[""]] * (record.line - line - 1)
                line = record.line
                cells = self._cells(record)
                for k in commas:  # Numbers join the text around them, which has decimal commas.
                    cells[k] = cells[k].replace(".", ",") if type(cells[k]) is Typed else cells[k]
                yield cells

    def _cells(self, record: Record) -> list[str]:
        row = record.cells
        cells = [row[k] if k < len(row) else "" for k in self._used]
        if header.filled(cells) < header.filled(row):
            raise InputError(
                f"Row {record.line:,} of the sheet {self._title!r} in {self.name} has a value in a "
                "column with no name. Name the column, or clear the cell."
            )
        return cells


def _as_evidence(row: list[str]) -> list[str]:
    return [cell + "0" if type(cell) is Typed and is_doubtful(cell) else cell for cell in row]


def _chosen_sheet(name: str, book: Workbook, options: Options) -> str:
    if options.sheet is not None:
        for title in book.sheets:  # Excel lets no two differ only in case.
            if title.casefold() == options.sheet.casefold():
                return title
        raise InputError(f"{name} has no sheet {options.sheet!r}. It has {listed(book.sheets)}.")
    heads = {
        title: [record.cells for record in islice(book.records(title), header.SEARCHED_ROWS)]
        for title in book.visible
    }
    recognise = header.score_header(options)
    found = (
        [title for title, rows in heads.items() if any(map(recognise, rows))]
        or [title for title, rows in heads.items() if any(map(_could_be_scores, rows))]
        or [title for title, rows in heads.items() if rows]
    )
    found = [title for title in found if folded(title) not in ("targets", "totals")] or found
    if not found:
        raise InputError(
            f"{name} holds nothing on a visible sheet. Check the file, or give --sheet."
        )
    if len(found) > 1:
        raise InputError(f"In {name}, any of {listed(found)} could be the table. Give --sheet.")
    return found[0]


def _could_be_scores(row: list[str]) -> bool:
    return sum(map(is_numeral, row)) > 1

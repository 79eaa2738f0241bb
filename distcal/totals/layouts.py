"""Totals as people lay them out: a row or a column for each class, among titles and notes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from distcal.errors import InputError
from distcal.notes import Note, coded
from distcal.options import Options
from distcal.tables.formats import caps, header
from distcal.tables.formats.header import Recognise, Row, extent, filled
from distcal.tables.formats.names import as_seen, folded, is_total, listed, without_prefix
from distcal.tables.formats.numerals import is_numeral
from distcal.tables.formats.text import plain_cell
from distcal.tables.formats.text_file import Record
from distcal.tables.levels import Key
from distcal.tables.validation.columns import TO_WEIGHT_ROWS, score_classes
from distcal.totals.margin import Unit

_FOOTNOTE = re.compile(r"(?i)\s*((sources?|notes?|n\.?b)\b|[*#†`]|.*: )")
_NO_VALUE = re.compile(r"(?i)\W*(n/?a|nan|null|none|inf|infinity|x)?\W*$|#")
_UNITS = {"total": Unit.UNKNOWN, "share": Unit.SHARE, "count": Unit.COUNT}
"""The names of a column of totals. If a source has several, the first is read."""
_FIGURES = (*_UNITS, *(_LIMITS := ("low", "high")))
_UNCERTAINTY = re.compile(
    r"(^|[\W_])(se|sd|moe|std\w*|err\w*|ci|cv|var(iance)?|uncertainty|lo|hi|low(er)?|high|upper"
    r"|min|max|[lu]cl|[lu]b|sigma|sem|\w*(lower|upper|error|stdev)\w*)([\W\d_]|$)|±|\+/-"
)


_TO_GIVE_A_RANGE = (
    "To allow for uncertainty, give each class a line with the columns low and high, such as its "
    "total less and plus its margin of error."
)


class Expected(NamedTuple):
    """What a source of totals should hold."""

    by: tuple[str, ...]
    columns: Sequence[str]
    """The table's, which tell a class from a sum or a remark."""
    options: Options
    is_for_weights: bool = False

    @property
    def has_classes(self) -> bool:
        """If not, each level has one figure, and a column named `class` may hold levels."""
        return self.options.score is None and not self.is_for_weights


class Entry(NamedTuple):
    line: int
    """0 if the source has no lines."""
    level: Key
    label: str
    text: str
    column: str = "total"
    """Or `low` or `high`."""
    unit: Unit = Unit.UNKNOWN
    """As its column or its % gives it."""


class Entries(NamedTuple):
    entries: list[Entry]
    notes: list[str]


def totals_header(expected: Expected) -> Recognise:
    by = set(map(folded, expected.by))

    def recognise(row: Row) -> bool:
        names = set(map(folded, row))
        has_figures = not names.isdisjoint(_FIGURES)
        if not expected.has_classes:
            return by <= names and has_figures
        return ("class" in names and has_figures) or (
            bool(by) and by < names and filled(row) > len(by) + 1
        )

    return recognise


def read_entries(name: str, records: Iterable[Record], expected: Expected) -> Entries:
    layout, rows, at, rest = _headed(name, records, expected)
    body = layout.body(rest)
    if not expected.has_classes:
        found = layout.single(body)
    else:
        found = layout.long(body) if "class" in layout.places else layout.wide(body, rows[at + 1 :])
    entries, strata, labels = [], set(), set()
    for entry in found:
        entries.append(entry)
        strata.add(entry.level)
        labels.add(entry.label)
        caps.require_few_strata(name, len(strata))
        caps.require_few_classes(name, len(labels))
    return Entries(entries, coded("file_layout", header.title_note(name, rows[:at])) + layout.notes)


def require_few_strata(name: str, records: Iterable[Record], expected: Expected) -> None:
    """Far quicker than finding that out while reading the totals."""
    layout, _, _, rest = _headed(name, records, expected)
    strata, last = set(), max(layout.by, default=0)
    for _, cells in rest if layout.by else ():
        if len(cells) > last:
            strata.add("\0".join([cells[k] for k in layout.by]))
            caps.require_few_strata(name, len(strata))


def _headed(
    name: str, records: Iterable[Record], expected: Expected
) -> tuple["_Layout", list[list[str]], int, Iterator[Record]]:
    """The layout, the first rows, the header's place among them, and all that is below it."""
    records = iter(records)
    head = list(islice(records, header.SEARCHED_ROWS))
    if not head:
        raise InputError(f"{name} has no header. {_remedy(expected)}")
    rows = [record.cells for record in head]
    at = header.find_header(rows, totals_header(expected))
    return _Layout(name, rows[at], expected), rows, at, chain(head[at + 1 :], records)


class _Layout:
    def __init__(self, name: str, names: Row, expected: Expected) -> None:
        self._name, self._expected, self._options = name, expected, expected.options
        self._spellings: dict[str, str] = {}
        self._read_as: dict[str, str] = {}
        self._fields = len(names)
        self._names = [self._plain(cell) for cell in names[: extent(names)]]
        self.places: dict[str, list[int]] = defaultdict(list)
        for k, cell in enumerate(self._names):
            self.places[folded(cell)].append(k)
        self.by: list[int] = []  # An error in finding them looks here.
        self.by += map(self._place, expected.by)
        self.notes: list[str] = []
        self._has_ranged_totals = False

    def body(self, records: Iterable[Record]) -> Iterator[Record]:
        width = len(self._names)
        for line, cells in records:
            if filled(cells) == 1 and _FOOTNOTE.match("".join(cells)):
                continue
            if extent(cells) > width or len(cells) < width:
                raise self._ragged(line, cells)
            yield Record(line, cells)

    def long(self, body: Iterable[Record]) -> Iterator[Entry]:
        label, figures = self._place("class"), self._figures()
        total = max(figures.values())
        others = self._unused([label, *figures.values()])
        seen: dict[tuple[Key, str], Record] = {}
        for record in body:
            line, cells = record
            entry, *limits = self._entries(record, self._plain(cells[label]), figures)
            if len(cells) > self._fields and total + 1 in others:  # 1,500 as 1 and a remark
                raise self._ragged(line, cells)
            if not entry.label and any(map(is_total, cells)):  # as a pivot table has them
                continue
            if not entry.label:
                raise InputError(f"Line {line:,} of {self._name} names no class. Fill it in.")
            first = seen.setdefault((entry.level, entry.label), record)
            differing = [self._names[k] for k in others if first.cells[k] != cells[k]]
            if differing and not is_total(entry.label):
                raise InputError(
                    f"{self._name} gives class {entry.label!r} twice, on lines {first.line:,} and "
                    f"{line:,}. If {listed(differing)} names strata, give it to --by."
                )
            yield from (entry, *limits)

    def single(self, body: Iterable[Record]) -> Iterator[Entry]:
        """One figure or range for each level."""
        figures = self._figures()
        label = "" if self._expected.is_for_weights else score_classes(self._options)[0]
        if (self._has("total") and self._has("share")) or self._has("class"):
            raise self._unfit()
        self._unused(list(figures.values()))
        seen: dict[Key, int] = {}
        for record in body:
            line, cells = record
            if seen.setdefault(key := self._key(cells), line) != line:
                raise InputError(
                    f"Lines {seen[key]:,} and {line:,} of {self._name} are for the same stratum. "
                    "Fill in or correct its name. If another column names strata, give it to --by."
                )
            yield from self._entries(record, label, figures)

    def _has(self, column: str) -> bool:
        """Besides those that name strata."""
        return bool(set(self.places.get(column, ())) - set(self.by))

    def _figures(self) -> dict[str, int]:
        """The places of the totals, and of a range's ends."""
        there = [*islice(filter(self._has, _UNITS), 1), *filter(self._has, _LIMITS)]
        if not there:
            raise self._unfit()
        return {name: self._place(name) for name in there}

    def _entries(self, record: Record, label: str, figures: dict[str, int]) -> list[Entry]:
        """A line's total, and then the ends of its range. A range leaves the total blank."""
        line, cells = record
        texts = {name: cells[k] for name, k in figures.items()}
        ends = {name: texts[name] for name in _LIMITS if not is_blank(texts.get(name, ""))}
        total, unit = next(
            ((texts[n], _UNITS[n]) for n in _UNITS if n in texts), ("", Unit.UNKNOWN)
        )
        if ends and not is_blank(total) and not self._has_ranged_totals:
            words = f"In {self._name}, a line that gives a range is held to it, not to its total"
            self.notes.append(Note("targets_unused", f"{words}, starting with line {line:,}."))
            self._has_ranged_totals = True
        key = self._key(cells)
        return [
            Entry(line, key, label, text, column, Unit.SHARE if "%" in text else unit)
            for column, text in ({"total": "" if ends else total} | ends).items()
        ]

    def _unused(self, used: list[int]) -> list[int]:
        others = [k for k in range(len(self._names)) if k not in (*used, *self.by)]
        if doubts := _of_uncertainty([self._names[k] for k in others]):
            words = f"In {self._name}, {listed(doubts)} went unused. {_TO_GIVE_A_RANGE}"
            self.notes.append(Note("uncertainty_unused", words))
        return others

    def wide(self, body: Iterable[Record], sample: Sequence[Row]) -> Iterator[Entry]:
        caps.require_few_classes(self._name, len(self._names) - len(self.by))
        rest = [k for k in range(len(self._names)) if k not in self.by]
        rows = [row for row in sample if filled(row) > 1 or any(map(is_numeral, row))]
        known = scored([self._names[k] for k in rest], self._expected)
        titles = [k for k in rest if self._is_title(k, rows, known)]
        labels = {k: self._names[k] for k in rest if k not in titles}
        classes = [k for k, label in labels.items() if not is_total(label)]
        if not rows or len(labels) < 2 or not classes:
            raise self._unfit()
        bare = {k: without_prefix(label, self._options.input_prefix) for k, label in labels.items()}
        if all(bare[k] for k in classes):  # headed as the table's own columns are
            labels = {k: bare[k] or label for k, label in labels.items()}
        if unused := [self._names[k] for k in titles if self._names[k]]:
            words = f"In {self._name}, {listed(unused)} matched no class and went unused."
            doubt = Note("uncertainty_unused", f"{words} {_TO_GIVE_A_RANGE}")
            self.notes.append(doubt if _of_uncertainty(unused) else Note("targets_unused", words))
        first: dict[Key, int] = {}
        for line, cells in body:
            if first and any(is_total(cells[k]) for k in titles):
                continue
            if first.setdefault(key := self._key(cells), line) != line:
                raise InputError(
                    f"Lines {first[key]:,} and {line:,} of {self._name} are both read as totals "
                    f"for the columns {listed(list(labels.values()))}. If a column names strata, "
                    f"give it to --by. {self._remedy()}"
                )
            for k, label in labels.items():
                yield Entry(
                    line, key, label, cells[k], unit=Unit.SHARE if "%" in cells[k] else Unit.UNKNOWN
                )

    def _is_title(self, k: int, rows: Sequence[Row], known: set[str]) -> bool:
        """Whether a column holds something other than totals. `known` are the table's classes."""
        name = self._names[k]
        if len(known) > 1 and name not in known and not is_total(name):
            return True
        cells = [row[k] for row in rows if k < len(row) and not _NO_VALUE.match(row[k])]
        is_words = bool(cells) and not any(re.match(r"\W*\d", cell) for cell in cells)
        return not name or (is_words and name not in known)

    def _plain(self, cell: str) -> str:
        """Names that look the same become the first of them."""
        if cell not in self._read_as:
            text = plain_cell(cell.strip()).strip()
            self._read_as[cell] = self._spellings.setdefault(as_seen(text), text)
        return self._read_as[cell]

    def _key(self, cells: Row) -> Key:
        return tuple(self._plain(cells[k]) for k in self.by)

    def _place(self, wanted: str) -> int:
        places = self.places.get(folded(wanted), [])
        places = [k for k in places if self._names[k] == wanted] or places
        if len(places) != 1:
            raise self._unfit()
        return places[0]

    def _ragged(self, line: int, cells: Row) -> InputError:
        return InputError(
            f"Line {line:,} of {self._name} has {len(cells)} fields, {','.join(cells)[:80]!r}, but "
            f"the header has {len(self._names)}. Give it all its fields, with quotes around a "
            "number that has a comma in it."
        )

    def _unfit(self) -> InputError:
        found = ",".join(self._names)[:80]
        return InputError(f"{self._name} has the header {found!r}. {self._remedy()}")

    def _remedy(self) -> str:
        of_levels = not self._has("class") and any(map(self._has, _UNITS))
        hint = f" {TO_WEIGHT_ROWS}" * (of_levels and self._expected.has_classes)
        return _remedy(self._expected) + hint


def scored(labels: Collection[str], expected: Expected) -> set[str]:
    """The labels that the table has scores for. Beside p_dem and p_rep, `year` is no class."""
    options, prefix = expected.options, expected.options.input_prefix
    taken = {folded(name) for name in (options.weight, *expected.by) if name}
    offered = [name for name in expected.columns if folded(name) not in taken]
    prefixed = [name for name in offered if prefix and without_prefix(name, prefix)]
    found = named_classes(labels, [*prefixed, *(options.columns or ())], prefix)
    return found if len(found) > 1 else named_classes(labels, offered, prefix)


def named_classes(labels: Iterable[str], columns: Iterable[str], prefix: str) -> set[str]:
    names = {folded(without_prefix(name, prefix) or name) for name in columns}
    return {label for label in labels if folded(without_prefix(label, prefix) or label) in names}


def is_blank(cell: str) -> bool:
    return cell.strip() in ("", "NA")  # R writes a blank so.


def _of_uncertainty(names: Sequence[str]) -> list[str]:
    parted = (re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name) for name in names)  # as in totalSE
    return [
        name
        for name, words in zip(names, parted, strict=True)
        if any(_UNCERTAINTY.search(folded(own)) for own in (name, words))
    ]


def _remedy(expected: Expected) -> str:
    by = expected.by
    if not expected.has_classes:
        headers = (",".join([*by, unit]) for unit in ("total", "share"))
        give = "Give" if expected.is_for_weights else "For --score, give"
        return "{} it the header {} for counts, or {} for shares.".format(give, *headers)
    row = f"a row for each {','.join(by)}" if by else "one row of totals"
    return (
        f"Give it the header {','.join([*by, 'class', 'total'])} and a row for each class, or "
        f"a column for each class and {row}. Leave a total blank if it is not known."
    )

"""Which row holds the column names, when a title or a note may stand above it."""

from collections.abc import Callable, Sequence

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.names import folded, is_plain_total, without_prefix
from distcal.tables.formats.numerals import Mark, first_mark, is_numeral

Row = Sequence[str]
Recognise = Callable[[Row], bool]
"""Such a function says whether a row is surely the header."""

SEARCHED_ROWS = 100
SAMPLED_ROWS = 1_000


def filled(row: Row) -> int:
    return len([cell for cell in row if cell.strip()])


def extent(row: Row) -> int:
    """Count the cells up to the last one that has anything in it."""
    return next((k for k in range(len(row), 0, -1) if row[k - 1].strip()), 0)


def find_header(rows: Sequence[Row], recognise: Recognise) -> int:
    """Find the first recognised row, or else the first of the fullest. `rows` must not be empty."""
    rows = rows[:SEARCHED_ROWS]
    for index, row in enumerate(rows):
        if recognise(row):
            return index
    most = max(map(filled, rows))
    # A row of names may lack its first, above an index.
    counts = [filled(row) + (filled(row) > 1 and not row[0].strip()) for row in rows]
    return next(index for index, count in enumerate(counts) if count >= most)


def table_header(rows: Sequence[Row], options: Options) -> int:
    """Find a table's header. Above a single column, only --score tells it from a title."""
    at = find_header(rows, score_header(options))
    if options.score is None or filled(rows[at]) > 1:
        return at
    wanted = folded(options.score), folded(options.input_prefix + options.score)
    named = (k for k, row in enumerate(rows[:SEARCHED_ROWS]) if folded("".join(row)) in wanted)
    return max((k for k in named if not is_numeral("".join(rows[k]))), default=at)


def score_header(options: Options) -> Recognise:
    def recognise(row: Row) -> bool:
        return len(score_columns(row, options)) > 1 and not any(map(is_numeral, row))

    return recognise


def column_names(header: Row) -> list[str]:
    """One column may go without a name, as an index does. Others are named by their place."""
    unnamed = [k for k, name in enumerate(header) if not name.strip()]
    names = list(header)
    for k in unnamed[1:]:
        names[k] = f"column_{k + 1}"
    return names


def decimal_marks(
    names: Row, rows: Sequence[Row], options: Options, default: Mark | None
) -> list[Mark | None]:
    """Give each column the mark that it shows, or else the scores' mark, or else --decimal."""
    own = [first_mark(row[k] for row in rows if k < len(row)) for k in range(len(names))]
    shown = {own[k] for k in score_columns(names, options) or range(len(names))} - {None}
    usual = shown.pop() if len(shown) == 1 else given_mark(options) or default
    return [mark or usual for mark in own]


def given_mark(options: Options) -> Mark | None:
    return None if options.decimal is None else "," if options.decimal == "," else "."


def title_note(name: str, above: Sequence[Row]) -> list[str]:
    lines = [" ".join(filter(None, map(str.strip, row))) for row in above if filled(row)]
    if not lines:
        return []
    count = f"{len(lines)} rows" if len(lines) > 1 else "row"
    return [f"The {count} above the header of {name}, from {lines[0][:60]!r}, went unused."]


def refuse_total_row(name: str, last: Row, earlier: Sequence[Row]) -> None:
    """Refuse a last row of totals: sums of logits or mean probabilities would pass for a case."""
    k = next((k for k, cell in enumerate(last) if cell.strip()), 0)
    if not last or not is_plain_total(last[k]):
        return
    others = [row[k] for row in earlier if k < len(row) and row != last]
    if any(map(is_numeral, last)) and not any(map(is_plain_total, others)):
        raise InputError(
            f"The last row of {name} begins with {last[k]!r}, so it looks like a sum and not a "
            "case. Delete it, or if it is a case, rename it."
        )


def score_columns(names: Row, options: Options) -> list[int]:
    prefix, chosen = options.input_prefix, set(map(folded, options.columns or ()))
    return [
        k
        for k, name in enumerate(names)
        if (prefix and without_prefix(name, prefix)) or (chosen and folded(name) in chosen)
    ]

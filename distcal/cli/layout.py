"""The pieces that every command's closing lines share."""

import textwrap

from distcal.report import wording

_MOST_CLASSES = 12


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return [line.rstrip() for line in lines]


def totals(columns: dict[str, dict[str, float]]) -> list[str]:
    """By class. Of many classes, it shows those that differ most in the first two columns."""
    before, after, *_ = columns.values()
    most_moved = sorted(before, key=lambda c: -abs(after[c] - before[c]))[:_MOST_CLASSES]
    whole = sum(before.values())
    rows = [["class", *columns]] + [
        [wording.name(c), *(wording.total(column[c], whole) for column in columns.values())]
        for c in before
        if c in most_moved
    ]
    hidden = len(before) - len(most_moved)
    return aligned(rows) + [f"and {hidden:,} classes that moved less"] * bool(hidden)


def notes(warnings: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        100, "note".ljust(13), " " * 13, break_on_hyphens=False, break_long_words=False
    )
    return [wrapper.fill(warning) for warning in warnings]

"""The pieces that every command's closing lines share."""

import math
import textwrap

_MOST_CLASSES = 12


def totals(columns: dict[str, dict[str, float]]) -> list[str]:
    """By class. Of many classes, it shows those that differ most in the first two columns."""
    before, after, *_ = columns.values()
    most_moved = sorted(before, key=lambda c: -abs(after[c] - before[c]))[:_MOST_CLASSES]
    places = max(0, 4 - math.floor(math.log10(sum(before.values()))))
    rows = [["class", *columns]] + [
        [c, *(f"{column[c]:,.{places}f}" for column in columns.values())]
        for c in before
        if c in most_moved
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    hidden = len(before) - len(most_moved)
    return lines + [f"and {hidden:,} classes that moved less"] * bool(hidden)


def notes(warnings: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        100, "note".ljust(13), " " * 13, break_on_hyphens=False, break_long_words=False
    )
    return [wrapper.fill(warning) for warning in warnings]

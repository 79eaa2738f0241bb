"""What a job tells its user without stopping. The words may change, but a note's code does not."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

MOST_NAMED = 10
_MOST_LISTED = 200

Code = Literal[
    "file_layout",
    "rows_skipped",
    "rows_repaired",
    "one_hot",
    "targets_unused",
    "targets_dropped",
    "uncertainty_unused",
    "targets_rescaled",
    "targets_with_skipped_rows",
    "totals_blank",
    "strata_free",
    "margin_fitted",
    "margin_restated",
    "units_assumed",
    "order_between_cells",
    "order_not_promised",
    "order_not_recorded",
    "order_relaxed",
    "zeros_raised",
    "strata_raked",
    "low_spread",
    "flattened",
    "not_converged",
    "assigned",
    "missing_answers",
    "design_effect",
    "extreme_weights",
    "thin_levels",
    "estimates",
    "households",
    "resumed",
    "resumable",
    "reused",
    "earlier_output_kept",
    "partition_keys",
    "label_unused",
    "model",
    "other",
]
"""docs/reference.md explains each. `other` is for summaries from before there were codes."""


class Note(str):
    code: Code

    def __new__(cls, code: Code, words: str) -> Self:
        note = super().__new__(cls, words)
        note.code = code
        return note

    def __getnewargs__(self) -> tuple[Code, str]:  # type: ignore[override]
        return self.code, str(self)


def coded(code: Code, notes: Iterable[str]) -> list[str]:
    """Those that have a code keep it."""
    return [note if isinstance(note, Note) else Note(code, note) for note in notes]


def code_of(note: str) -> Code:
    return note.code if isinstance(note, Note) else "other"


def some(items: Sequence[str], counted: bool = True) -> str:
    """The first few, and how many more there are."""
    rest = len(items) - MOST_NAMED
    more = "" if rest <= 0 else f"; and {rest:,} more" if counted else "; and more"
    return "; ".join(items[:MOST_NAMED]) + more


def many(items: Sequence[str]) -> str:
    """For a list that the user has to work through: all of it, within reason."""
    rest = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + f"; and {rest:,} more" * (rest > 0)


def some_of(flags: Any, words: Callable[[int], str]) -> str:
    """Likewise for the places where an array is true. Only those shown are put into words."""
    places = flags.nonzero()[0].tolist()
    return some([*map(words, places[:MOST_NAMED]), *[""] * len(places[MOST_NAMED:])])


def points(share: float) -> str:
    return f"{100 * share:.2g} points" if share < 0.1 else f"{100 * share:.0f} points"

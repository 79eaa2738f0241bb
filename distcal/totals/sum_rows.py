"""Rows and columns of the targets that only add up the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from distcal.errors import InputError
from distcal.tables.formats.names import Names, is_plain_total, is_total
from distcal.tables.levels import Key
from distcal.totals.layouts import Entry, Expected, scored


class Figure(NamedTuple):
    entry: Entry
    value: float
    """NaN if the cell holds no number."""


def without_sums(
    name: str, figures: list[Figure], expected: Expected
) -> tuple[list[Figure], list[str]]:
    """The rest, and notes. The table may truly have a class named Total."""
    # A numeric column's own name may look like that of a sum.
    totals = [
        figure
        for figure in figures
        if figure.entry.column == "total"
        and (any(figure.entry.level[-1:]) or not expected.is_for_weights)
    ]
    kept, notes = _without_sums_of_classes(name, _without_sums_of_levels(totals), expected)
    sums = {_place(f) for f in totals} - {_place(f) for f in kept}
    return [figure for figure in figures if _place(figure) not in sums], notes


def _without_sums_of_classes(
    name: str, figures: list[Figure], expected: Expected
) -> tuple[list[Figure], list[str]]:
    options = expected.options
    table, prefix = Names("The table", expected.columns), options.input_prefix
    labels = {f.entry.label for f in figures}
    known = scored(labels, expected)
    sums = {c for c in labels if is_total(c) and not (prefix and table.find(prefix + c))}
    sums = {c for c in sums if is_plain_total(c) or c not in known}
    if not sums or len(labels - sums) < 2:
        return figures, []
    notes: list[str] = []
    parts: dict[Key, list[float]] = defaultdict(list)
    for entry, value in figures:
        if entry.label not in sums:
            parts[entry.level].append(value)
    for entry, value in figures:
        terms = parts.get(entry.level) if entry.label in sums else None
        if not terms or math.isnan(value + sum(terms)) or _adds_up(value, terms):
            continue
        if entry.label in known:
            sums.remove(entry.label)
            continue
        mismatch = (
            f"Line {entry.line:,} of {name} gives {entry.label!r} as {entry.text.strip()}, but "
            f"the classes beside it sum to {sum(terms):,.10g}"
        )
        has_more = value > sum(terms)  # as when minor parties have no column
        if not (has_more and options.rescale_targets):
            raise InputError(
                f"{mismatch}, and the table has no such class. Check that none is missing, and "
                "correct the sum or delete it."
                + " To use only these classes' proportions, add --rescale-targets."
                * has_more
            )
        notes = notes or [f"{mismatch}. Any such excess is left out, as --rescale-targets asks."]
    return [figure for figure in figures if figure.entry.label not in sums], notes


def _without_sums_of_levels(figures: list[Figure]) -> list[Figure]:
    strata: dict[Key, dict[str, float]] = defaultdict(dict)
    for entry, value in figures:
        strata[entry.level][entry.label] = value
    words = set(filter(is_total, {value for key in strata for value in key}))
    cells = {key: totals for key, totals in strata.items() if words.isdisjoint(key)}
    if not words or not cells:
        return figures
    grouped: dict[tuple[int, ...], dict[Key, list[dict[str, float]]]] = {}
    margins = set()
    for key in strata.keys() - cells.keys():
        fixed = tuple(k for k, value in enumerate(key) if value and value not in words)
        if fixed not in grouped:
            grouped[fixed] = defaultdict(list)
            for cell, totals in cells.items():
                grouped[fixed][tuple(cell[k] for k in fixed)].append(totals)
        parts = grouped[fixed][tuple(key[k] for k in fixed)]
        # Shares do not add up across strata, and a sum may have been left to a formula.
        if any(map(is_plain_total, key)) and not _are_counts(strata[key]):
            margins.add(key)
        if all(_adds_up(v, [part.get(c, 0) for part in parts]) for c, v in strata[key].items()):
            margins.add(key)
    return [figure for figure in figures if figure.entry.level not in margins]


def _are_counts(totals: dict[str, float]) -> bool:
    whole = sum(value for label, value in totals.items() if not is_total(label))
    return whole > 0 and not any(math.isclose(whole, one, rel_tol=0.01) for one in (1, 100))


def _adds_up(total: float, terms: Sequence[float]) -> bool:
    """Within what rounding each of them explains."""
    unit = 1 if all(value % 1 == 0 for value in terms) else 0
    return abs(total - sum(terms)) <= max(0.01 * total, min(unit * len(terms), 0.1 * total))


def _place(figure: Figure) -> tuple[Key, str]:
    return figure.entry.level, figure.entry.label

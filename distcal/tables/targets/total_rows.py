"""Rows and columns of the targets that only add up the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.names import Names, is_plain_total, is_total
from distcal.tables.targets.target_rows import Entry
from distcal.tables.targets.targets import Key, scored


class Amount(NamedTuple):
    entry: Entry
    value: float
    """NaN if the cell holds no number."""


def without_sums(
    name: str, amounts: list[Amount], columns: Sequence[str] | None, options: Options
) -> tuple[list[Amount], list[str]]:
    """The rest, and notes. The table's `columns`, if known, may truly have a class named Total."""
    amounts = _without_sums_of_strata(amounts)
    table, prefix = Names("The table", columns or ()), options.input_prefix
    labels = {f.entry.label for f in amounts}
    known = scored(labels, columns or (), options)
    sums = {c for c in labels if is_total(c) and not (prefix and table.find(prefix + c))}
    sums = {c for c in sums if is_plain_total(c) or c not in known}
    if not sums or len(labels - sums) < 2:
        return amounts, []
    notes: list[str] = []
    parts: dict[Key, list[float]] = defaultdict(list)
    for entry, value in amounts:
        if entry.label not in sums:
            parts[entry.stratum].append(value)
    for entry, value in amounts:
        terms = parts.get(entry.stratum) if entry.label in sums else None
        if not terms or math.isnan(value + sum(terms)) or _adds_up(value, terms):
            continue
        if columns is None or entry.label in known:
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
    return [amount for amount in amounts if amount.entry.label not in sums], notes


def _without_sums_of_strata(amounts: list[Amount]) -> list[Amount]:
    strata: dict[Key, dict[str, float]] = defaultdict(dict)
    for entry, value in amounts:
        strata[entry.stratum][entry.label] = value
    words = set(filter(is_total, {value for key in strata for value in key}))
    cells = {key: totals for key, totals in strata.items() if words.isdisjoint(key)}
    if not words or not cells:
        return amounts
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
    return [amount for amount in amounts if amount.entry.stratum not in margins]


def _are_counts(totals: dict[str, float]) -> bool:
    whole = sum(value for label, value in totals.items() if not is_total(label))
    return whole > 0 and not any(math.isclose(whole, one, rel_tol=0.01) for one in (1, 100))


def _adds_up(total: float, terms: Sequence[float]) -> bool:
    """Within what rounding each of them explains."""
    unit = 1 if all(value % 1 == 0 for value in terms) else 0
    return abs(total - sum(terms)) <= max(0.01 * total, min(unit * len(terms), 0.1 * total))

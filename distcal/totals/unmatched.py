"""Totals that have no rows to meet them, and rows that have no totals: refused, or set aside.

One error says all that is amiss, so that a results file can be mended in one go.
"""

from typing import Any, NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Flags, Matrix
from distcal.notes import Note, some
from distcal.options import Options
from distcal.tables.validation.check import Checked
from distcal.totals.cells import Cells
from distcal.totals.coverage import Coverage
from distcal.totals.left_out import LeftOut, includes, taken_out
from distcal.totals.margin import Margin
from distcal.totals.pairs import likely_pairs

_MOST_LISTED = 1_000


class Settled(NamedTuple):
    margins: list[Margin]
    """Without the totals that were dropped, and blank in the levels that are free."""
    notes: list[str]
    records: list[dict[str, Any]]
    """The summary's `unmatched`."""


def settle_unmatched(
    margins: list[Margin], cells: Cells, checked: Checked, options: Options
) -> Settled:
    drop, free = options.unmatched_targets == "drop", options.missing_strata == "free"
    found = [
        Coverage(margin, cells, levels, checked, len(options.each or ()))
        for margin, levels in zip(margins, cells.levels, strict=True)
    ]
    settled, complaints = Settled(list(margins), [], []), list[str]()
    finer: list[tuple[Coverage, list[LeftOut]]] = []
    for k in sorted(range(len(found)), key=lambda k: -np.count_nonzero(found[k].rows)):
        own, left_out = _without_finer(found[k], finer, settled.notes)
        if own.is_overfull.any() and own.margin.doubt and not own.margin.doubt.is_remote:
            raise InputError(own.margin.doubt.complaint)
        complaints += _complaints(own, drop, free)
        excess, is_free = _excess(own), own.has_no_totals | own.has_no_shares
        if excess.any() or is_free.any():
            settled.records.append(record := _record(own, excess, is_free))
            settled.notes.extend(_notes(own, record))
            left_out += LeftOut.of(own, excess) if drop else []
            own = _set_aside(own)
        settled.margins[k] = own.margin
        finer.append((own, left_out))
    if complaints:
        raise InputError("\n".join(complaints))
    if all(own.margin.is_blank[own.rows[own.is_listed] > 0].all() for own, _ in finer):
        findings = " ".join(_complaints(found[0], drop=False, free=False)[:1])
        raise InputError(f"No row is under any total. {findings} {_pairs(found[0])}".strip())
    return settled


def _without_finer(
    own: Coverage, finer: list[tuple[Coverage, list[LeftOut]]], notes: list[str]
) -> tuple[Coverage, list[LeftOut]]:
    """Less what was left out of the next finer margin that it includes."""
    for fine, left_out in reversed(finer):
        if left_out and includes(own, fine, left_out):
            taken, beyond = taken_out(own, fine, left_out)
            if (losers := taken.sum(axis=1) > 0).any():
                words = (
                    f"{own.margin.name} includes {taken[list(own.once(losers))].sum():,.10g} that "
                    f"were left out of {fine.margin.name}, so they were left out of it too."
                )
                notes.append(Note("targets_dropped", words))
            rest = own.totals - taken
            return own.with_limits(losers, rest, rest), LeftOut.of(own, taken) + beyond
    return own, []


def _excess(own: Coverage) -> Matrix:
    """The part of each total that no rows can meet."""
    excess: Matrix = own.least * own.is_unmet[:, None]
    return excess + (own.least - own.gross_weights[:, None]) * own.is_overfull[:, None]


def _set_aside(own: Coverage) -> Coverage:
    full = own.gross_weights[:, None]
    emptied = own.with_limits(own.is_unmet, 0.0, 0.0).with_limits(own.is_overfull, full, full)
    return emptied.with_limits(own.has_no_shares, -np.inf, np.inf)


def _complaints(own: Coverage, drop: bool, free: bool) -> list[str]:
    table, name, lines = own.checked.table.name, own.margin.name, []
    if not free and own.has_no_totals.any():
        lines.append(
            f"{table} has {own.rows[own.has_no_totals].sum():,.0f} rows in strata with no totals "
            f"in {name}: {_named(own, own.has_no_totals)}. Add their totals, or remove those rows, "
            "or leave them free with --missing-strata free."
        )
    if not drop and own.is_unmet.any():
        lines.append(
            f"{name} has positive totals for strata with no rows in {table}: "
            f"{_named(own, own.is_unmet)}. Make the names agree, or leave those totals out with "
            "--unmatched-targets drop."
        )
    lines = [_overview(own), *lines, *filter(None, [_pairs(own)])] if lines else []
    if not free and (empty := own.has_no_shares).any():
        lines.append(
            f"{name} has totals of 0, which give no shares, for {_strata(own, empty)} with "
            f"{own.rows[empty].sum():,.0f} rows and {_of_weight(own, empty)} of the weight: "
            f"{_named(own, empty)}. Give them a positive total, or leave them free with "
            "--missing-strata free."
        )
    if not drop and own.is_overfull.any():
        cases = _overfull(own)
        more = [f"and {len(cases) - _MOST_LISTED:,} more"] * (len(cases) > _MOST_LISTED)
        lines.append(
            f"The totals in {name} are more than the rows could give in "
            f"{_strata(own, own.is_overfull)}:\n  " + "\n  ".join(cases[:_MOST_LISTED] + more)
        )
        lines.append(
            "Check --weight, or give each stratum's share in a column named share. Or add "
            "--unmatched-targets drop, which leaves out the excess, so that every row there gets 1."
        )
    return lines


def _overview(own: Coverage) -> str:
    ours, theirs = own.rows > 0, own.is_listed
    in_table, in_totals, both, only_ours, only_theirs = (
        len(own.once(where))
        for where in (ours, theirs, ours & theirs, own.has_no_totals, own.is_unmet)
    )
    amount = f", with {_percent(_of_totals(own, own.least * own.is_unmet[:, None]))} of their sum"
    return (
        f"The strata do not match. {own.checked.table.name} has {in_table:,}, {own.margin.name} "
        f"has {in_totals:,}, and {both:,} are in both. Only in the table: {only_ours:,}, with "
        f"{_of_weight(own, own.has_no_totals)} of its weight. Only in the totals: {only_theirs:,}"
        f"{amount * own.are_counts}."
    )


def _record(own: Coverage, excess: Matrix, is_free: Flags) -> dict[str, Any]:
    dropped = list(own.once(excess.sum(axis=1) > 0))
    return {
        "source": own.margin.name,
        "by": list(own.margin.by),
        "dropped_levels": len(dropped),
        "dropped_total": float(excess[dropped].sum()) if own.are_counts else None,
        "dropped_share": _of_totals(own, excess) if own.are_counts else None,
        "free_levels": len(own.once(is_free)),
        "free_rows": int(own.rows[is_free].sum()),
    }


def _notes(own: Coverage, record: dict[str, Any]) -> list[str]:
    name, notes = own.margin.name, list[str]()
    if record["dropped_levels"]:
        amount = "Some totals"
        if own.are_counts:
            amount = f"{record['dropped_total']:,.10g} ({_percent(record['dropped_share'])})"
            amount += " of the counts"
        sentences = [f"{amount} in {name} were left out, as --unmatched-targets asks."]
        if own.is_unmet.any():
            cases = [
                where + f", with {own.least[s].sum():,.10g}" * own.are_counts
                for s, where in own.once(own.is_unmet).items()
            ]
            sentences.append(f"These have no rows: {some(cases)}.")
        if own.is_overfull.any():
            sentences.append(f"These have too few, so every row got 1: {some(_overfull(own))}.")
        notes.append(Note("targets_dropped", " ".join([*sentences, _pairs(own)]).strip()))
    for where, lack in (own.has_no_totals, "no totals"), (own.has_no_shares, "totals of 0"):
        if where.any():
            words = (
                f"{name} has {lack} for {len(own.once(where)):,} of the table's values of "
                f"{','.join(own.margin.by)}, with {own.rows[where].sum():,.0f} rows. They are "
                f"free, as --missing-strata asks: {_named(own, where)}."
            )
            notes.append(Note("strata_free", words))
    return notes


def _overfull(own: Coverage) -> list[str]:
    return [
        f"in {where}, the total is {own.totals[s, 0]:,.10g}, for a weight of "
        f"{own.gross_weights[s]:,.10g}"
        for s, where in own.once(own.is_overfull).items()
    ]


def _pairs(own: Coverage) -> str:
    return likely_pairs(own.own_keys(own.has_no_totals), own.own_keys(own.has_no_rows))


def _named(own: Coverage, where: Flags) -> str:
    return some(list(own.once(where).values()))


def _strata(own: Coverage, where: Flags) -> str:
    return "1 stratum" if (count := len(own.once(where))) == 1 else f"{count:,} strata"


def _of_weight(own: Coverage, where: Flags) -> str:
    return _percent(own.weights[where].sum() / own.weights.sum())


def _of_totals(own: Coverage, part: Matrix) -> float:
    return float(part.sum() / (own.least.sum() or 1.0))


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"

"""Whether the targets fit the table: the same strata, and sums that rounding explains."""

import math
import re
from collections.abc import Sequence

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Vector
from distcal.options import Options
from distcal.tables.columns import Columns, is_numeric
from distcal.tables.scan import Scan, as_matrix
from distcal.tables.source import Piece, Table
from distcal.tables.stratum_index import MOST_NAMED
from distcal.tables.targets import Targets, describe
from distcal.tables.text import is_text

_WEIGHT_NAME = re.compile(r"weight|wgt|^wt|wt$", re.IGNORECASE)


def require_same_strata(table: str, targets: Targets, found: Scan) -> None:
    complaints = []
    if found.strangers:
        names = some([describe(targets.by, key) for key in found.strangers], counted=False)
        complaints.append(
            f"{table} has {found.rows - found.stratum_rows.sum():,} rows in strata with no totals "
            f"in {targets.name}: {names}. Add their totals, or remove those rows."
        )
    unpeopled = np.flatnonzero((found.stratum_rows == 0) & targets.totals.any(axis=1))
    if len(unpeopled):
        names = some([targets.describe(s) for s in unpeopled.tolist()])
        complaints.append(
            f"{targets.name} has positive totals for strata with no rows in {table}: "
            f"{names}. Remove those totals, or make the names agree."
        )
    if complaints:
        raise InputError("\n".join(complaints))


def reconcile(
    table: Table, columns: Columns, targets: Targets, found: Scan, options: Options
) -> list[str]:
    """Notes on how the targets were rescaled, or a refusal if they do not fit the table."""
    rounded: list[str] = []
    forced: list[str] = []
    refused: list[str] = []
    for s in np.flatnonzero(found.stratum_rows).tolist():
        total, weight = math.fsum(targets.totals[s]), float(found.stratum_weights[s])
        stated = f"in stratum {targets.describe(s)} they sum" if targets.by else "they sum"
        stated += f" to {total:,.10g}"
        if total == weight:
            continue
        if reading := _reading(total, weight, len(targets.classes)):
            unit, whole = reading
            if not math.isclose(total, whole, rel_tol=1e-9):
                rounded.append(f"{stated}, not {whole:,.10g} as {unit}")
            continue
        held = f"weights that sum to {weight:,.10g}" if columns.weight else f"{weight:,.0f} rows"
        mismatch = f"{stated}, for {held}"
        (forced if options.rescale_targets and total > 0 else refused).append(mismatch)

    totals = f"The totals in {targets.name}"
    if refused:
        raise InputError(
            f"{totals} do not fit {table.name}: {some(refused)}. "
            f"{_weight_hint(table, columns, targets, found)}Totals must be counts that sum to the "
            "weight of their rows, shares that sum to 1, or percentages that sum to 100. To use "
            "only their proportions, add --rescale-targets."
        )
    reasons = {"rounding explains": rounded, "--rescale-targets asks": forced}
    return [
        f"{totals} were rescaled, as {why}: {some(cases)}."
        for why, cases in reasons.items()
        if cases
    ]


def some(items: Sequence[str], counted: bool = True) -> str:
    rest = len(items) - MOST_NAMED
    more = "" if rest <= 0 else f"; and {rest:,} more" if counted else "; and more"
    return "; ".join(items[:MOST_NAMED]) + more


def _reading(total: float, weight: float, classes: int) -> tuple[str, float] | None:
    """What totals with this sum are and what they should sum to, or None if no reading fits."""
    readings = [
        ("counts", weight, max(1e-4 * weight, classes)),
        ("shares", 1.0, 0.01),
        ("percentages", 100.0, 1.0),
    ]
    fitting = [
        (abs(total - whole) / max(whole, total), unit, whole)
        for unit, whole, slack in readings
        if min(total, whole) > 0 and abs(total - whole) <= slack * (1 + 1e-9)
    ]
    return min(fitting)[1:] if fitting else None


def _weight_hint(table: Table, columns: Columns, targets: Targets, found: Scan) -> str:
    def fits(weight: float) -> bool:
        return _reading(float(targets.totals.sum()), weight, targets.totals.size) is not None

    if columns.weight is not None and fits(found.rows):
        return f"They fit the {found.rows:,} rows unweighted: did you mean to give --weight? "
    unused = [
        field.name
        for field in table.schema
        if field.name not in columns.inputs and (is_numeric(field.type) or is_text(field.type))
    ]
    sums = dict(zip(unused, table.pieces.sum(_sums, unused).get(), strict=True)) if unused else {}
    matching = [name for name, total in sums.items() if total > 0 and fits(total)]
    for name in matching + [name for name in unused if _WEIGHT_NAME.search(name)]:
        return f"The unused column {name!r} sums to {sums[name]:,.10g}: try --weight {name}. "
    return ""


def _sums(piece: Piece, names: Sequence[str]) -> Vector:
    values = as_matrix(piece.read(names), names)
    sums: Vector = np.where(np.isfinite(values), values, 0.0).sum(axis=1)
    return sums

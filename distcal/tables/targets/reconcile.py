"""Whether the targets fit the table: the same strata, and sums that rounding explains."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Vector
from distcal.notes import coded
from distcal.options import Options
from distcal.tables.formats.source import Piece, Table
from distcal.tables.formats.text import is_text
from distcal.tables.targets.stratum_index import MOST_NAMED
from distcal.tables.targets.targets import Key, Targets, describe, is_single
from distcal.tables.validation.columns import Columns, is_numeric
from distcal.tables.validation.scan import Scan, as_matrix
from distcal.tables.validation.skipping import Losses

_WEIGHT_NAME = re.compile(r"weight|wgt|^wt|wt$", re.IGNORECASE)
_WITH_SKIPPED = "counts with the skipped rows"
_TREATMENTS = {
    _WITH_SKIPPED: "count the skipped rows too, so they were scaled down to the rows kept, with "
    "each class's share unchanged. That takes the skipped rows to be like the others",
    "counts": "fit the rows kept, which meet them in full",
    "shares": "are proportions, which hold among the rows kept",
}


class _Interpretation(NamedTuple):
    """What a stratum's totals are, and what they should sum to."""

    unit: str
    whole: float


def require_same_strata(
    table: str, targets: Targets, rows: Integers, unknown: Sequence[Key], unknown_rows: int
) -> None:
    """`rows` are each stratum's. The `unknown` are the first few strata that have no totals."""
    complaints = []
    if unknown:
        names = some([describe(targets.by, key) for key in unknown], counted=False)
        complaints.append(
            f"{table} has {unknown_rows:,} rows in strata with no totals in {targets.name}: "
            f"{names}. Add their totals, or remove those rows, or leave them free with "
            "--missing-strata free."
        )
    least = targets.totals if targets.partial is None else targets.partial.low
    given = least[:, : 1 if is_single(targets.classes) else None]
    unpeopled = np.flatnonzero((rows == 0) & given.any(axis=1))
    if len(unpeopled):
        names = some([targets.describe(s) for s in unpeopled.tolist()])
        complaints.append(
            f"{targets.name} has positive totals for strata with no rows in {table}: "
            f"{names}. Remove those totals, or make the names agree."
        )
    if complaints:
        raise InputError("\n".join(complaints))


def reconcile(
    table: Table,
    columns: Columns,
    targets: Targets,
    found: Scan,
    options: Options,
    losses: Losses | None,
) -> list[str]:
    """Notes on how the targets were rescaled, or a refusal if they do not fit the table."""
    readings = _readings(targets, found, losses)
    _require_settled(targets, readings, found, losses, options.rescale_targets)
    rounded: list[str] = []
    forced: list[str] = []
    refused: list[str] = []
    empty: list[str] = []
    for s, reading in readings.items():
        total, weight = math.fsum(targets.totals[s]), float(found.stratum_weights[s])
        stated = f"in stratum {targets.describe(s)} they sum" if targets.by else "they sum"
        stated += f" to {total:,.10g}"
        if reading:
            unit, whole = reading
            if not math.isclose(total, whole, rel_tol=1e-9):
                rounded.append(f"{stated}, not {whole:,.10g} as {unit}")
            continue
        held = f"weights that sum to {weight:,.10g}" if columns.weight else f"{weight:,.0f} rows"
        if losses and losses.rows[s]:
            held += f" ({weight + losses.weights[s]:,.10g} with the skipped rows)"
        mismatch = f"{stated}, for {held}"
        (empty if total == 0 else forced if options.rescale_targets else refused).append(mismatch)

    totals = f"The totals in {targets.name}"
    assumed = "".join(f"{note} " for note in targets.notes)  # A column left out may be the cause.
    if empty:
        raise InputError(
            f"{totals} do not fit {table.name}: {some(empty)}. {assumed}Totals of 0 have no "
            "proportions. Give those rows a positive total, or remove them."
        )
    if refused:
        raise InputError(
            f"{totals} do not fit {table.name}: {some(refused)}. {assumed}"
            f"{_weight_hint(table, columns, targets, found)}Totals must be counts that sum to the "
            "weight of their rows, shares that sum to 1, or percentages that sum to 100. To use "
            "only their proportions, add --rescale-targets."
        )
    reasons = {"rounding explains": rounded, "--rescale-targets asks": forced}
    notes = [
        f"{totals} were rescaled, as {why}: {some(cases)}."
        for why, cases in reasons.items()
        if cases
    ]
    treated = _treatment(targets, readings, found, losses) if losses else []
    return coded("targets_with_skipped_rows", treated) + coded("targets_rescaled", notes)


def some(items: Sequence[str], counted: bool = True) -> str:
    rest = len(items) - MOST_NAMED
    more = "" if rest <= 0 else f"; and {rest:,} more" if counted else "; and more"
    return "; ".join(items[:MOST_NAMED]) + more


def _readings(
    targets: Targets, found: Scan, losses: Losses | None
) -> dict[int, _Interpretation | None]:
    """For each stratum that has rows, unless its totals plainly fit and so need no word."""
    readings, totals, sums = {}, targets.totals, targets.totals.sum(axis=1)
    fits = [np.isclose(sums, whole, 1e-10, 0) for whole in (found.stratum_weights, 1, 100)]
    plain = np.logical_or.reduce(fits) & (found.stratum_weights > 0) & (losses is None)
    for s in np.flatnonzero((found.stratum_rows > 0) & ~plain).tolist():
        total, weight, gross = math.fsum(totals[s]), float(found.stratum_weights[s]), None
        if losses and losses.rows[s]:
            # A row with no usable weight may have had any, up to the heaviest row's.
            least = weight + float(losses.weights[s])
            gross = min(max(total, least), least + int(losses.unweighed[s]) * losses.heaviest)
        readings[s] = _reading(totals[s], weight, targets.decimals.get(targets.strata[s], 0), gross)
    return readings


def _reading(
    totals: Vector, weight: float, decimals: int, gross: float | None = None
) -> _Interpretation | None:
    """None if no reading fits. `gross` is the weight with that of the skipped rows."""
    if (total := math.fsum(totals)) == weight:
        return _Interpretation("counts", weight)
    # Each count may be off by one unit of the finest digit shown. Past 15, digits are noise.
    exponents = (int(Decimal(f"{value:.15g}").as_tuple().exponent) for value in totals.tolist())
    rounding = len(totals) * 10.0 ** min(-decimals, *exponents)
    readings = [
        ("counts", weight, max(1e-4 * weight, rounding)),
        ("shares", 1.0, 0.01),
        ("percentages", 100.0, 1.0),
    ]
    if gross is not None:
        readings.append((_WITH_SKIPPED, gross, max(1e-4 * gross, rounding)))
    fitting = [
        _Interpretation(unit, whole)
        for unit, whole, slack in readings
        if min(total, whole) > 0 and abs(total - whole) <= slack * (1 + 1e-9)
    ]
    return min(fitting, key=lambda r: round(abs(math.log(total / r.whole)), 9), default=None)


def _require_settled(
    targets: Targets,
    readings: dict[int, _Interpretation | None],
    found: Scan,
    losses: Losses | None,
    rescale: bool,
) -> None:
    """Refuse two readings, unless the table fits only the one taken, or both come to the same."""
    if targets.other_reading is None:
        return
    ours, other = targets.totals, targets.other_reading.other_totals
    other_readings = _readings(replace(targets, totals=other, decimals={}), found, losses)
    fits, other_fits = all(readings.values()), all(other_readings.values())
    same_shares = np.allclose(ours.T * other.sum(axis=1), other.T * ours.sum(axis=1), 1e-12, 0)
    if not ((fits and not other_fits) or (same_shares and (fits or rescale or not other_fits))):
        raise InputError(targets.other_reading.complaint)


def _treatment(
    targets: Targets, readings: dict[int, _Interpretation | None], found: Scan, losses: Losses
) -> list[str]:
    """How the totals were treated, wherever rows were skipped."""
    cases: dict[str, list[str]] = {words: [] for words in _TREATMENTS.values()}
    for s in np.flatnonzero(losses.rows).tolist():
        case = f"{targets.describe(s)}, " if targets.by else ""
        if s not in readings:
            cases.setdefault("are not met where every row was skipped", []).append(case[:-2])
            continue
        reading, kept = readings[s], f"a weight of {found.stratum_weights[s]:,.10g} kept"
        unit = reading.unit if reading and reading.unit in _TREATMENTS else "shares"
        whole = f" of {math.fsum(targets.totals[s]):,.10g}" if unit == _WITH_SKIPPED else ""
        cases[_TREATMENTS[unit]].append(case + kept + whole)
    return [
        f"The totals in {targets.name} {words} ({some(where)})."
        for words, where in cases.items()
        if where
    ]


def _weight_hint(table: Table, columns: Columns, targets: Targets, found: Scan) -> str:
    def fits(weight: float) -> bool:
        return _reading(targets.totals.ravel(), weight, 0) is not None

    if columns.weight is not None and fits(found.rows):
        return f"They fit the {found.rows:,} rows unweighted: try leaving --weight out. "
    unused = [
        field.name
        for field in table.schema
        if field.name not in columns.inputs and (is_numeric(field.type) or is_text(field.type))
    ]
    sums = dict(zip(unused, table.pieces.sum(_sums, unused).get(), strict=True)) if unused else {}
    matching = [name for name, total in sums.items() if total > 0 and fits(total)]
    for name in matching + [name for name in unused if _WEIGHT_NAME.search(name)]:
        flag = f"--weight {shlex.quote(name)}"
        return f"The unused column {name!r} sums to {sums[name]:,.10g}: try {flag}. "
    return ""


def _sums(piece: Piece, names: Sequence[str]) -> Vector:
    values = as_matrix(piece.read(names), names)
    sums: Vector = np.where(np.isfinite(values), values, 0.0).sum(axis=1)
    return sums

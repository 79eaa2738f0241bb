"""A margin's totals, blanks and ranges, as limits in the table's own weights."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.options import Options
from distcal.solvers.margins import Margin
from distcal.tables.targets.reconcile import reconcile, some
from distcal.tables.targets.targets import Targets, is_single
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns

ROUNDING = 1e-4  # of the weight


def as_limits(
    targets: Targets, levels: Integers, checked: Checked, columns: Columns, options: Options
) -> tuple[Margin, Vector, list[str]]:
    """The margin, the weight that each level's last digit stands for, and notes.

    `levels` are those of the scan's cells. Classes come out in the table's order.
    """
    listed, found = len(targets.strata), checked.scan
    count = max(listed, int(levels.max()) + 1)

    def by_level(of_cells: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(levels, of_cells, count).astype(of_cells.dtype)

    rows, weights = by_level(found.stratum_rows), by_level(found.stratum_weights)
    losses = checked.skipped.losses if checked.skipped else None
    gross = weights + (by_level(losses.weights) if losses else 0)
    low = np.zeros((count, len(targets.classes)))
    high, units = np.full_like(low, np.inf), np.zeros(count)

    # Where every total is given, their sum shows their unit, as it does without margins.
    is_complete = ~np.isnan(targets.totals).any(axis=1)
    own, notes = np.flatnonzero(is_complete), []
    complete = targets.subset(own.tolist()).with_rest(gross[own])
    if len(own):
        scan = replace(found, stratum_rows=rows[own], stratum_weights=weights[own])
        if losses:
            counts = "rows", "weights", "unweighed"
            losses = replace(losses, **{n: by_level(getattr(losses, n))[own] for n in counts})  # type: ignore[arg-type]
        notes = reconcile(checked.table, columns, complete, scan, options, losses)
        sums = complete.totals.sum(axis=1)
        units[own] = weights[own] / np.where(sums > 0, sums, 1.0)
        low[own] = high[own] = complete.totals * units[own, None]
    if len(own := np.flatnonzero(~is_complete)):
        partial = targets.subset(own.tolist())
        if partial.other_reading and (not complete.strata or _reads_alike(complete)):
            raise InputError(partial.other_reading.complaint)
        _require_one_unit(partial, complete, gross[np.flatnonzero(is_complete)])
        assert partial.partial is not None
        units[own] = np.where(partial.partial.are_shares, weights[own], 1.0)
        least, most = _as_shares(partial, gross[own], rows[own] > 0)
        low[own], free = least * weights[own, None], np.isinf(most)
        high[own] = np.where(free, np.inf, np.where(free, 0.0, most) * weights[own, None])
    low[weights == 0], high[weights == 0] = 0.0, np.inf
    order = [targets.classes.index(label) for label in columns.classes]
    return (
        Margin(levels, weights, low[:, order], high[:, order]),
        units * _last_digit(targets),
        notes,
    )


def _require_one_unit(partial: Targets, complete: Targets, weights: Vector) -> None:
    """Beside levels that sum to 100, a bare 48 is hardly a count. `weights` are those levels'."""
    assert partial.partial is not None
    low, high, are_shares = partial.partial
    sums, weights = complete.totals.sum(axis=1)[weights > 0], weights[weights > 0]
    are_percentages = (np.abs(sums - 100) <= 1) & (np.abs(sums - weights) > 1)
    not_counts = are_percentages | (sums > 2 * weights) | (2 * sums < weights)
    bare = np.where(are_shares, 0.0, np.maximum(low, np.nan_to_num(high, posinf=0)).max(axis=1))
    if 2 * not_counts.sum() > len(sums) and 0 < bare.max() <= sums.max():
        figure = f"{bare.max():,.10g} stands beside a blank or in a range"
        raise InputError(
            f"The totals in {partial.name} mix units. Where all are given, they are not counts in "
            f"the table's weights, but {partial.about(int(bare.argmax()), figure)}, and would be "
            "read as one. Write shares with %, as in 40%, or give counts throughout."
        )


def _as_shares(
    targets: Targets, weights: Vector, has_rows: NDArray[np.bool_]
) -> tuple[Matrix, Matrix]:
    """The limits of strata that lack some totals. Counts cover any skipped rows too."""
    assert targets.partial is not None
    low, high, are_shares = targets.partial
    figures = np.hstack([low, np.where(np.isinf(high), 0.0, high)])
    largest = np.where(are_shares, 0.0, figures.max(axis=1))
    # Among large counts, a whole 1 is a count too.
    doubtful = (largest > 0) & (largest <= 1) & ((figures % 1).any(axis=1) | (largest.max() <= 1))
    for s in np.flatnonzero(doubtful & (weights > 2)).tolist():
        raise InputError(
            f"The totals in {targets.name} could be counts or shares: "
            + targets.about(s, f"none is above 1, for a weight of {weights[s]:,.10g}")
            + ". With blanks or ranges, no sum shows which. Write shares with %, as in 40%, or "
            "name their column share. For counts, divide by the weight and do the same."
        )
    whole = np.where(are_shares, 1.0, weights)
    least, most = low.sum(axis=1), high.sum(axis=1)
    misfit = has_rows & ((least > whole * (1 + ROUNDING)) | (most < whole * (1 - ROUNDING)))
    if misfit.any():
        cases = [
            targets.about(
                s,
                (f"they need at least {least[s]:,.10g}" if least[s] > whole[s] else "")
                + (f"they allow at most {most[s]:,.10g}" if most[s] < whole[s] else "")
                + (" as shares of 1" if are_shares[s] else f", for a weight of {whole[s]:,.10g}"),
            )
            for s in np.flatnonzero(misfit).tolist()
        ]
        raise InputError(
            f"The totals in {targets.name} do not fit the table: {some(cases)}. With blanks or "
            "ranges, a total is in the table's weights unless it has a % or its column is named "
            "share, where a half is 0.5 or 50%. Check those, and --weight."
        )
    whole = np.clip(whole, least, np.maximum(most, least))  # This moves only by rounding.
    unit = np.where(whole > 0, whole, 1.0)[:, None]
    return low / unit, high / unit


def _reads_alike(targets: Targets) -> bool:
    """Whether these totals are the same under either decimal mark, and so settle nothing."""
    other = targets.other_reading
    return other is not None and np.array_equal(other.other_totals, targets.totals)


def _last_digit(targets: Targets) -> float:
    """The finest that any total shows, or 0 if they were not rounded."""
    given = targets.totals[:, : 1 if is_single(targets.classes) else None]
    given = given[~np.isnan(given)]
    for places in range(max(targets.decimals.values(), default=0), 7):
        if np.allclose(given, given.round(places), 1e-12, 0):
            return 10.0**-places
    return 0.0

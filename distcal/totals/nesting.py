"""Margins that nest, such as precincts in counties, reconciled in the units that they came in.

A precinct's votes are not its rows, and turnout differs between precincts. So shares that agree in
votes disagree once each is stretched over the table's weight. The finest level that has figures
sets its rows' shares. A coarser level is restated as those, plus what it adds in its own units: the
remainder, which belongs to the rows that no finer level covers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.solvers.margins import MarginLimits, sums_by_level
from distcal.totals.class_totals import MatchedMargin, mixed_units
from distcal.totals.units import COUNT_SLACK, LIKE_RATES


class _Inner(NamedTuple):
    """What the finer levels within each coarse level add up to."""

    counts: Matrix
    totals: Matrix  # in the table's weights
    weights: Vector
    sources: list[MatchedMargin]


def restated(margins: Sequence[MatchedMargin], cell_weights: Vector) -> list[MarginLimits]:
    """Each margin's limits. Only those change that hold finer levels counted in their own units."""
    limits, counts = [own.limits for own in margins], [own.counts for own in margins]
    finest_first = sorted(range(len(margins)), key=lambda k: -np.count_nonzero(limits[k].weights))
    for place, k in enumerate(finest_first):
        finer = [
            (margins[m], limits[m], own)
            for m in reversed(finest_first[:place])
            if (own := counts[m]) is not None
        ]
        if (inner := _inner(limits[k], finer, cell_weights)).sources:
            limits[k] = _restated(margins[k], inner)
    return limits


def _inner(
    coarse: MarginLimits,
    finer: Sequence[tuple[MatchedMargin, MarginLimits, Matrix]],
    cell_weights: Vector,
) -> _Inner:
    """The `finer` margins come coarsest first, and each row counts under the first that has it."""
    size, classes = coarse.low.shape
    found = _Inner(np.zeros((size, classes)), np.zeros((size, classes)), np.zeros(size), [])
    cells = np.flatnonzero(cell_weights)
    taken = np.zeros(len(cells), np.bool_)
    for source, fine, counts in finer:
        levels, parents = fine.levels[cells], np.zeros(len(fine.weights), np.int64)
        parents[levels] = coarse.levels[cells]
        used = ~np.isnan(counts).any(axis=1) & (fine.weights > 0)
        if (used[levels] & (parents[levels] != coarse.levels[cells])).any():
            continue  # The two cross.
        used[levels[taken]] = False
        taken |= used[levels]
        found.counts[:] += sums_by_level(parents[used], size, counts[used])
        found.totals[:] += sums_by_level(parents[used], size, fine.low[used])
        found.weights[:] += np.bincount(parents[used], fine.weights[used], size)
        found.sources.extend([source] * bool(used.any()))
    return found


def _restated(coarse: MatchedMargin, inner: _Inner) -> MarginLimits:
    limits, counts, voted = coarse.limits, coarse.counts, inner.counts.sum(axis=1)
    if coarse.has_bare_limits:
        raise mixed_units(coarse.margin, inner.sources[0].margin)
    holds = voted > 0
    rest = np.where(limits.weights > inner.weights * (1 + 1e-12), limits.weights - inner.weights, 0)
    rate = np.where(holds, voted, 1.0) / np.where(holds, inner.weights, 1.0)
    own = np.full(len(rest), np.nan) if counts is None else counts.sum(axis=1)
    counted = holds & (own > 0)
    if counted.any():  # A poll's respondents and an election's votes are not the same thing.
        ratio = own[counted].sum() / (rate * limits.weights)[counted].sum()
        counted &= 1 / LIKE_RATES < ratio < LIKE_RATES
    # Where the level's own count leaves no remainder, its other rows get the finer levels' rate.
    wholes = np.where(counted & (rest > 0) & (own > voted), own, voted + rate * rest)
    scale = np.where(rest > 0, rest, inner.weights) / np.where(rest > 0, wholes - voted, wholes)

    def moved(totals: Matrix) -> Matrix:
        shares = totals / np.where(holds, limits.weights, 1.0)[:, None]
        remainder = shares * wholes[:, None] - inner.counts
        return (inner.totals + remainder * np.where(holds, scale, 1.0)[:, None]).clip(0)

    low = np.where((limits.low > 0) | (limits.high == 0), moved(limits.low), 0.0)
    high = moved(limits.high)
    complete = (limits.low == limits.high).all(axis=1)
    low[complete] *= (limits.weights / low.sum(axis=1).clip(1e-300))[complete, None]
    high[complete] = low[complete]

    # Shares say nothing of their unit, unless they are just those of the finer levels' counts.
    rounding = np.maximum(coarse.digits, COUNT_SLACK * limits.weights)[:, None]
    agrees = ((low - inner.totals <= rounding) & (inner.totals - high <= rounding)).all(axis=1)
    shifts = (np.abs(low - limits.low) > rounding).any(axis=1)
    for level in np.flatnonzero(holds & ~(own > 0) & (rest > 0) & shifts)[:1]:
        finer = inner.sources[0].margin.name
        raise InputError(
            f"{finer} has counts for only some rows of {coarse.margin.describe(level)}, and "
            f"{coarse.margin.name} has shares. What is left for the other rows depends on whether "
            "those are shares of such counts, or of the table's weight. Give both as counts of the "
            "same thing, such as votes, or both as shares of the weight."
        )
    if (covered := holds & ~counted & (rest == 0)).any() and (agrees | ~covered).all():
        counted |= covered
    chosen = counted[:, None]
    return limits._replace(
        low=np.where(chosen, low, limits.low), high=np.where(chosen, high, limits.high)
    )

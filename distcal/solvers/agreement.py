"""Whether two margins agree, and moving a later one until it does.

Two margins can be compared wherever some levels of each cover the same rows. Crossed margins have
one such *block*, the whole table. Precincts and counties have one for each county.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.solvers.margins import Margin, as_one_row_each, rake_to_margins, sums_by_level

AGREED, _FITTED = 1e-12, 1e-14  # as shares


class SharedBlocks(NamedTuple):
    """Two margins, each summed over the blocks that they share. Their `levels` are their own."""

    earlier: Margin
    later: Margin

    @classmethod
    def of(cls, earlier: Margin, later: Margin, cell_weights: Vector) -> "SharedBlocks":
        count, linked = len(earlier.weights), cell_weights > 0
        links = earlier.levels[linked], count + later.levels[linked]
        graph = scipy.sparse.coo_array(
            (np.ones(len(links[0])), links), (count + len(later.weights),) * 2
        )
        blocks, block = scipy.sparse.csgraph.connected_components(graph, directed=False)
        return cls(_summed(earlier, block[:count], blocks), _summed(later, block[count:], blocks))

    @property
    def differences(self) -> Matrix:
        """How far apart the margins are, as a share of each block, in each class."""
        earlier, later = self
        apart = np.maximum(earlier.low - later.high, later.low - earlier.high)
        return earlier.as_shares(apart.clip(0))


def fitted(later: Margin, earlier: Sequence[Margin], own: Matrix) -> Margin:
    """Its levels' totals, raked to the earlier margins' sums wherever they disagree with those.

    `own` are the table's totals in each cell. They stand in for blanks and ranges, of which blanks
    stay free and ranges move no further than they must.
    """
    alone = later._replace(levels=np.arange(len(later.weights)))
    seed = rake_to_margins(as_one_row_each(later.sums(own), FLOOR), [alone], _FITTED).totals
    seed, weights = np.clip(seed, later.low, later.high), own.sum(axis=1)
    moved, binding = later, [np.zeros((1, 1), np.bool_)] * len(earlier)
    while True:  # Moving one class can set another at odds.
        pairs = [SharedBlocks.of(margin, moved, weights) for margin in earlier]
        at_odds = [pair.differences > AGREED for pair in pairs]
        if not any((new & ~old).any() for new, old in zip(at_odds, binding, strict=True)):
            return moved
        binding = list(map(np.logical_or, binding, at_odds))
        sums = [
            Margin(b.levels, a.weights, np.where(at, a.low, 0.0), np.where(at, a.high, np.inf))
            for (a, b), at in zip(pairs, binding, strict=True)
        ]
        totals = rake_to_margins(as_one_row_each(seed, 0.0), sums, _FITTED).totals
        is_total, inside = later.low == later.high, np.clip(totals, later.low, later.high)
        low = np.where(is_total, totals, (later.low + totals - inside).clip(0) * (later.low > 0))
        moved = later._replace(low=low, high=np.where(is_total, low, later.high + totals - inside))


def _summed(margin: Margin, blocks: Integers, count: int) -> Margin:
    low, high = (sums_by_level(blocks, count, limits) for limits in margin.attainable())
    return Margin(blocks, np.bincount(blocks, margin.weights, count).astype(float), low, high)

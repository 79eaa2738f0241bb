"""Whether two margins agree, and moving a later one until it does.

Two margins can be compared wherever some levels of each cover the same rows. Crossed margins have
one such *block*, the whole table. Precincts and counties have one for each county.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.factors import FLOOR, factors_from
from distcal.solvers.margins import (
    MarginLimits,
    as_one_row_each,
    rake_to_margins,
    sums_by_level,
)

AGREED, _FITTED = 1e-12, 1e-14  # as shares
_ALL_THE_WAY = 25.0  # a logarithmic factor that takes a blank or a range to its end


class SharedBlocks(NamedTuple):
    """Two margins, each summed over the blocks that they share. Their `levels` are their own."""

    earlier: MarginLimits
    later: MarginLimits

    @classmethod
    def of(cls, earlier: MarginLimits, later: MarginLimits, cell_weights: Vector) -> "SharedBlocks":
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

    def implied(self, earlier_levels: Integers) -> MarginLimits | None:
        """The blocks' limits, if the two say more together than either does alone."""
        earlier, later = self
        low = np.maximum(earlier.low, later.low)
        high = np.maximum(np.minimum(earlier.high, later.high), low)
        gains = (own.as_shares(own.high - own.low - (high - low)).max() for own in self)
        both = MarginLimits(earlier.levels[earlier_levels], earlier.weights, low, high)
        return both if min(gains) > AGREED else None


def fitted(later: MarginLimits, earlier: Sequence[MarginLimits], own: Matrix) -> MarginLimits:
    """Its levels' totals, raked to the earlier margins' sums wherever they disagree with those.

    `own` are the table's totals in each cell, which stand in for blanks and ranges. Those give way
    first, as far as they can, so that what was stated moves only by the difference that is left.
    """
    moved, weights = later, own.sum(axis=1)
    ways = [np.zeros((1, 1))] * len(earlier)  # in which each block's classes must move
    while True:  # Moving one class can set another at odds.
        pairs = [SharedBlocks.of(margin, moved, weights) for margin in earlier]
        found = [
            np.where(old == 0, (p.differences > AGREED) * np.sign(p.earlier.low - p.later.low), old)
            for p, old in zip(pairs, ways, strict=True)
        ]
        if all((new == old).all() for new, old in zip(found, ways, strict=True)):
            return moved
        ways = found
        sums = [
            MarginLimits(
                b.levels, a.weights, np.where(way, a.low, 0.0), np.where(way, a.high, np.inf)
            )
            for (a, b), way in zip(pairs, ways, strict=True)
        ]
        pull = np.sum([way[p.later.levels] for p, way in zip(pairs, ways, strict=True)], axis=0)
        seed = _as_far_as_allowed(later, later.sums(own), np.sign(pull))
        totals = rake_to_margins(as_one_row_each(seed, 0.0), sums, _FITTED).totals
        is_total, inside = later.low == later.high, np.clip(totals, later.low, later.high)
        low = np.where(is_total, totals, (later.low + totals - inside).clip(0) * (later.low > 0))
        moved = later._replace(low=low, high=np.where(is_total, low, later.high + totals - inside))


def _as_far_as_allowed(margin: MarginLimits, totals: Matrix, ways: Matrix) -> Matrix:
    """Each level's totals within its limits, with classes taken up or down to their ends."""
    respond, tilt = as_one_row_each(totals, FLOOR), factors_from(_ALL_THE_WAY * ways)
    alone = margin._replace(levels=np.arange(len(margin.weights)))
    found = rake_to_margins(lambda factors: respond(factors * tilt), [alone], _FITTED).totals
    return np.clip(found, margin.low, margin.high)


def _summed(margin: MarginLimits, blocks: Integers, count: int) -> MarginLimits:
    low, high = (sums_by_level(blocks, count, limits) for limits in margin.attainable())
    return MarginLimits(blocks, np.bincount(blocks, margin.weights, count).astype(float), low, high)

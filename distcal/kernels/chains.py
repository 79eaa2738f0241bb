"""A class's rows in the sequence of their scores."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Positions, Vector, compiled
from distcal.kernels.strata import numbers_of
from distcal.options import Ties


class Chain(NamedTuple):
    """Positions in an array, from the lowest score to the highest, and by position in a tie."""

    order: Positions
    tie_groups: Integers
    """(start, stop) in `order` of each group of equal scores."""
    ties: Ties

    @classmethod
    def along(cls, order: Positions) -> "Chain":
        return cls(order, np.empty((0, 2), np.int64), "stable")

    @property
    def distinct(self) -> int:
        return len(self.order) - int((np.diff(self.tie_groups) - 1).sum())

    def of_rows(self, kept: Flags) -> "Chain":
        """For some whole strata of a chain that goes through them in turn."""
        places = kept.cumsum() - 1
        groups = self.tie_groups[kept[self.tie_groups[:, 0]]]
        groups = groups + (places[groups[:, :1]] - groups[:, :1])
        return Chain(places[self.order[kept]].astype(np.uint32), groups, self.ties)

    def ranks(self) -> Vector:
        """For each place in the chain, how many distinct scores lie below it."""
        repeats = np.zeros(len(self.order) + 1)
        repeats[self.tie_groups[:, 0] + 1] = 1
        repeats[self.tie_groups[:, 1]] = -1
        ranks: Vector = np.cumsum(1 - repeats[:-1].cumsum()) - 1
        return ranks


def stable_argsort(keys: Vector) -> Positions:
    order = np.argsort(keys)  # Several times faster than a stable sort, and the same without ties.
    ranked = keys[order]
    if (ranked[1:] == ranked[:-1]).any():
        order = np.argsort(keys, kind="stable")
    return order.astype(np.uint32)


def chain_of(keys: Vector, ties: Ties) -> Chain:
    order = stable_argsort(keys)
    return Chain(order, tie_groups_of(keys[order]), ties)


def chain_of_strata(keys: Vector, ties: Ties, ends: Integers) -> Chain:
    """Through each stratum in turn. No group of ties spans two."""
    order, strata = stable_argsort(keys), numbers_of(ends)
    if len(strata):
        order = order[counting_argsort(strata[order])]
    return Chain(order, tie_groups_in(keys[order], ends), ties)


def tie_groups_in(ranked: Vector, ends: Integers) -> Integers:
    changes = np.append(0, ranked[1:] != ranked[:-1])
    changes[ends[:-1]] = 1
    return tie_groups_of(changes.cumsum(dtype=np.float64))


@compiled
def tie_groups_of(ranked: Vector) -> Integers:
    groups, count, start = np.empty((len(ranked) // 2, 2), np.int64), 0, 0
    for k in range(1, len(ranked) + 1):
        if k == len(ranked) or ranked[k] != ranked[start]:
            if k - start > 1:
                groups[count, 0], groups[count, 1] = start, k
                count += 1
            start = k
    return groups[:count].copy()


def counting_argsort(numbers: Positions) -> Positions:
    """A stable sort of small whole numbers, in two passes."""
    counts, order = np.bincount(numbers), np.empty(len(numbers), np.uint32)
    _deal(numbers, counts.cumsum() - counts, order)
    return order


@compiled
def _deal(numbers: Positions, places: Integers, order: Positions) -> None:
    for i in range(len(numbers)):
        order[places[numbers[i]]] = i
        places[numbers[i]] += 1

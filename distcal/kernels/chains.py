"""A class's rows in the sequence of their scores."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Positions, Vector, compiled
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


@compiled
def counting_argsort(numbers: Positions) -> Positions:
    """A stable sort of small whole numbers, in two passes."""
    places = np.zeros(numbers.max() + 2 if len(numbers) else 1, np.int64)
    for number in numbers:
        places[number + 1] += 1
    places, order = places.cumsum(), np.empty(len(numbers), np.uint32)
    for i, number in enumerate(numbers):
        order[places[number]] = i
        places[number] += 1
    return order

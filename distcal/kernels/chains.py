"""A class's rows in the sequence of their scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Positions, Vector, compiled
from distcal.kernels.strata import one_stratum, span
from distcal.options import Ties

Words = NDArray[np.uint64]

_SIGN = np.uint64(1 << 63)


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
    return sorted_in_strata(keys, one_stratum(keys))[0]


def chain_of(keys: Vector, ties: Ties) -> Chain:
    return chain_of_strata(keys, ties, one_stratum(keys))


def chain_of_strata(keys: Vector, ties: Ties, ends: Integers) -> Chain:
    """Through each stratum in turn. No group of ties spans two."""
    order, ranked = sorted_in_strata(keys, ends)
    return Chain(order, tie_groups_in(ranked, ends), ties)


def sorted_in_strata(keys: Vector, ends: Integers) -> tuple[Positions, Vector]:
    """The positions by stratum, key and position, and the keys in that order.

    NumPy sorts numbers several times faster than it finds their order. So each row becomes one
    number, which holds its stratum, as much of its key as fits, and its position.
    """
    keys, place_bits = np.ascontiguousarray(keys, np.float64), len(keys).bit_length()
    words = _packed(keys.view(np.int64), ends, (len(ends) - 1).bit_length(), place_bits)
    words.sort()
    order, ranked, is_sorted = _unpacked(words, keys, place_bits)
    if is_sorted:
        return order, ranked
    finer = np.lexsort((ranked, words >> np.uint64(place_bits)))
    return order[finer], ranked[finer]


@compiled
def _packed(bits: Integers, ends: Integers, stratum_bits: int, place_bits: int) -> Words:
    words, dropped = np.empty(len(bits), np.uint64), np.uint64(stratum_bits + place_bits)
    for s in range(len(ends)):
        first, last = span(ends, s)
        head = np.uint64(s) << np.uint64(63 - stratum_bits) << np.uint64(1)
        for i in range(np.uint64(first), np.uint64(last)):
            # A float is a sign and a size. Unsigned, these rise as it does, and −0 is 0.
            size = np.uint64(bits[i]) & ~_SIGN
            rising = _SIGN - size if bits[i] < 0 else _SIGN + size
            words[i] = head | (rising >> dropped << np.uint64(place_bits)) | i
    return words


@compiled
def _unpacked(words: Words, keys: Vector, place_bits: int) -> tuple[Positions, Vector, bool]:
    """Keys that were cut to the same bits are sorted by insertion, unless that takes too long."""
    order, ranked = np.empty(len(words), np.uint32), np.empty(len(words))
    mask, moves_left = (np.uint64(1) << np.uint64(place_bits)) - np.uint64(1), 4 * len(words)
    for k in range(len(words)):
        order[k] = words[k] & mask
        ranked[k] = keys[order[k]]
    for k in range(1, len(words)):
        at = k
        while at and words[at - 1] ^ words[k] <= mask and ranked[at - 1] > ranked[at]:
            order[at - 1], order[at] = order[at], order[at - 1]
            ranked[at - 1], ranked[at] = ranked[at], ranked[at - 1]
            at, moves_left = at - 1, moves_left - 1
        if moves_left < 0:
            break
    return order, ranked, moves_left >= 0


@compiled
def tie_groups_in(ranked: Vector, ends: Integers) -> Integers:
    groups, count = np.empty((len(ranked) // 2, 2), np.int64), 0
    for s in range(len(ends)):
        start, last = span(ends, s)
        for k in range(start + 1, last + 1):
            if k == last or ranked[k] != ranked[start]:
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

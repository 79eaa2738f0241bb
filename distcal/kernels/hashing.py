"""Hashes of rows: to find identical ones, count distinct ones, and fingerprint a table.

None of it is cryptographic, and no result relies on two hashes differing.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Mergeable, Positions, Vector, compiled

Hashes = NDArray[np.uint64]

_REGISTER_BITS = 14


@dataclass(frozen=True)
class DistinctCounter(Mergeable):
    """A HyperLogLog sketch: mergeable, 16 kB, and good to about 1%."""

    registers: Annotated[NDArray[np.uint8], np.maximum]

    @classmethod
    def of(cls, hashes: Hashes) -> "DistinctCounter":
        lowest = _lowest_in_each_register(hashes)
        ranks = 64 - np.frexp((lowest | np.uint64(1)).astype(np.float64))[1] + 1
        return cls(np.where(lowest == np.iinfo(np.uint64).max, 0, ranks).astype(np.uint8))

    @property
    def estimate(self) -> int:
        size, empty = len(self.registers), int(np.count_nonzero(self.registers == 0))
        harmonic = 0.7213 * size**2 / float(np.exp2(-1.0 * self.registers).sum())
        return round(size * math.log(size / empty) if empty and harmonic < 3 * size else harmonic)


def hash_rows(values: Matrix) -> Hashes:
    hashes = np.zeros(values.shape[1], np.uint64)
    for column in values:
        _absorb(hashes, column.view(np.uint64))
    return hashes


def fingerprint(hashes: Hashes, others: list[Vector], first_row: int) -> int:
    """A sum over rows modulo 2⁶⁴, so any partitioning adds up to the same number."""
    hashes = hashes.copy()
    for column in others:
        _absorb(hashes, column.view(np.uint64))
    _absorb(hashes, np.arange(first_row, first_row + len(hashes), dtype=np.uint64))
    return int(hashes.sum(dtype=np.uint64))


def group_identical(
    values: Matrix, ordered_by: Matrix | None = None
) -> tuple[Positions, Positions]:
    """The first row of each group of identical ones, and each row's group.

    Groups come in the order of their hashes, which the order of the rows does not affect. Those
    are the hashes of `ordered_by`, if it is given.
    """
    hashes = hash_rows(values)
    group, firsts = np.empty(len(hashes), np.uint32), np.empty(len(hashes), np.uint32)
    count = _number_groups(values, hashes, group, firsts)
    order = np.argsort((hashes if ordered_by is None else hash_rows(ordered_by))[firsts[:count]])
    rank = np.empty(count, np.uint32)
    rank[order] = np.arange(count, dtype=np.uint32)
    _renumber(group, rank)
    return firsts[order], group


def group_few(keys: Vector, most: int) -> tuple[Positions, Positions] | None:
    """The same for single numbers, in no set order. Gives up as soon as there are over `most`."""
    group, firsts = np.empty(len(keys), np.uint32), np.empty(most, np.uint32)
    count = _number_groups(keys[None], hash_rows(keys[None]), group, firsts)
    return None if count < 0 else (firsts[:count], group)


@compiled
def _number_groups(values: Matrix, hashes: Hashes, group: Positions, firsts: Positions) -> int:
    """Open addressing, in a table that grows with the groups so that it stays in cache."""
    slots = np.zeros(1024, np.uint32)  # a group's number plus 1
    known = np.empty(len(firsts), np.uint64)
    count = 0
    for i in range(len(hashes)):
        mask = np.uint64(len(slots) - 1)
        at = hashes[i] & mask
        while slots[at]:
            g = slots[at] - 1
            same = known[g] == hashes[i]
            for j in range(len(values) if same else 0):
                same &= values[j, firsts[g]] == values[j, i]
            if same:
                break
            at = (at + np.uint64(1)) & mask
        if slots[at]:
            group[i] = slots[at] - 1
            continue
        if count == len(firsts):
            return -1
        group[i], firsts[count], known[count] = count, i, hashes[i]
        count += 1
        slots[at] = count
        if 4 * count > len(slots):
            slots = _rehashed(known[:count], 4 * len(slots))
    return count


@compiled
def _rehashed(hashes: Hashes, size: int) -> Positions:
    slots, mask = np.zeros(size, np.uint32), np.uint64(size - 1)
    for g in range(len(hashes)):
        at = hashes[g] & mask
        while slots[at]:
            at = (at + np.uint64(1)) & mask
        slots[at] = g + 1
    return slots


@compiled
def _renumber(group: Positions, rank: Positions) -> None:
    for i in range(len(group)):
        group[i] = rank[group[i]]


@compiled
def _lowest_in_each_register(hashes: Hashes) -> Hashes:
    lowest = np.full(1 << _REGISTER_BITS, np.iinfo(np.uint64).max, np.uint64)
    for word in hashes:
        register = word >> np.uint64(64 - _REGISTER_BITS)
        lowest[register] = min(lowest[register], word << np.uint64(_REGISTER_BITS))
    return lowest


@compiled
def _absorb(hashes: Hashes, words: Hashes) -> None:
    """Mix a word into each hash, with the constants of SplitMix64."""
    for i in range(len(hashes)):
        mixed = (hashes[i] ^ words[i]) + np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[i] = mixed ^ (mixed >> np.uint64(31))

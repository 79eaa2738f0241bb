"""Hashes of rows, to find identical ones and to fingerprint a table. Not cryptographic."""

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled

Hashes = NDArray[np.uint64]


def hash_rows(values: Matrix) -> Hashes:
    hashes = np.zeros(values.shape[1], np.uint64)
    for column in values:
        _absorb(hashes, column.view(np.uint64))
    return hashes


def fingerprint(values: Matrix, weight: Vector, first_row: int) -> int:
    """A sum over rows modulo 2⁶⁴, so any partitioning adds up to the same number."""
    hashes = hash_rows(values)
    _absorb(hashes, weight.view(np.uint64))
    _absorb(hashes, np.arange(first_row, first_row + len(weight), dtype=np.uint64))
    return int(hashes.sum(dtype=np.uint64))


def group_identical(values: Matrix) -> tuple[Integers, Integers]:
    """One member of each group of identical rows, and each row's group.

    Groups come in the order of their hashes, which the order of the rows does not affect.
    """
    hashes = hash_rows(values)
    order = np.argsort(hashes)
    opens = np.ones(len(order), dtype=bool)
    opens[1:] = hashes[order[1:]] != hashes[order[:-1]]
    repeats = np.flatnonzero(~opens)
    # Equal hashes only nominate rows: a collision must not merge two that differ.
    opens[repeats] = (values[:, order[repeats]] != values[:, order[repeats - 1]]).any(axis=0)
    group = np.empty(len(order), np.int64)
    group[order] = np.cumsum(opens) - 1
    return order[opens], group


@compiled
def _absorb(hashes: Hashes, words: Hashes) -> None:
    """Mix a word into each hash, with the constants of SplitMix64."""
    for i in range(len(hashes)):
        mixed = (hashes[i] ^ words[i]) + np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[i] = mixed ^ (mixed >> np.uint64(31))

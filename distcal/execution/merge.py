"""Merging identical rows into one with their summed weight, and the way back."""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.execution.partitions import Partitions, partition_count
from distcal.kernels.arrays import Matrix, Positions
from distcal.kernels.hashing import group_identical, hash_rows
from distcal.problem.chunks import Scores


class Merged(NamedTuple):
    """A chunk's distinct rows, in the order of their hashes."""

    scores: Scores
    group: Positions  # for each row that went in, the distinct row that stands for it


class DistinctRows:
    """Merges within each chunk, then between chunks by sending equal hashes to one bucket."""

    def __init__(self, scores: Partitions[Scores], rows_per_task: int, least_buckets: int) -> None:
        self._within = scores.map(_merge)
        sizes = self._within.collect(_distinct_count)
        buckets = max(least_buckets, partition_count(sum(sizes), rows_per_task))
        packets = self._within.map(_split_by_hash, buckets).exchange(buckets)
        self._sizes = packets.map(_packet_sizes)
        self._between = packets.view(Scores.concatenate).map(_merge)
        self.scores: Partitions[Scores] = self._between.view(attrgetter("scores"))
        self.count = sum(self._between.collect(_distinct_count))

    def expand(self, values: Partitions[Matrix]) -> Partitions[Matrix]:
        """From a value for each distinct row to one for each original row."""
        packets = self._between.map(_split_by_source, values, self._sizes)
        return self._within.view(_expand, packets.exchange(len(self._within)))


def _merge(scores: Scores) -> Merged:
    members, group = group_identical(scores.keys)
    weight = np.bincount(group, scores.weight, len(members)).astype(np.float64)
    return Merged(scores.select(members)._replace(weight=weight), group)


def _distinct_count(merged: Merged) -> int:
    return len(merged.scores.weight)


def _split_by_hash(merged: Merged, buckets: int) -> list[Scores]:
    borders = np.array([(b << 64) // buckets for b in range(1, buckets)], np.uint64)
    hashes = hash_rows(merged.scores.keys)
    pieces = np.split(np.arange(len(hashes)), np.searchsorted(hashes, borders))
    return [merged.scores.select(rows) for rows in pieces]


def _packet_sizes(packets: list[Scores]) -> list[int]:
    return [len(packet.weight) for packet in packets]


def _split_by_source(merged: Merged, values: Matrix, sizes: list[int]) -> list[Matrix]:
    return [values.take(rows, axis=1) for rows in np.split(merged.group, np.cumsum(sizes)[:-1])]


def _expand(merged: Merged, packets: list[Matrix]) -> Matrix:
    return np.hstack(packets).take(merged.group, axis=1)

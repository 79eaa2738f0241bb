"""One distributed sort of every class, kept as the routes between row chunks and sorted partitions.

Sorted partition d holds the d-th range of (score, row number) of every class, in three segments a
class: the scores equal to the splitter below, those in between, and those equal to the splitter
above. So a tie group that spans partitions, however large, is made of whole segments.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.execution.disk_cache import DiskCache
from distcal.execution.partitions import Partitions
from distcal.execution.runner import Ref
from distcal.kernels.arrays import Integers, Matrix, Positions, Vector
from distcal.kernels.chains import Chain, chain_of, stable_argsort
from distcal.kernels.sketches import scatter_clipped
from distcal.options import Ties
from distcal.problem.chunks import Chunked, Scores

SEGMENTS = 3
_MOST_LIGHT_VALUES = 200_000  # Sending these costs a worker about as much as one task.
_SAMPLES_PER_SPLITTER = 32  # from each chunk


class Splitters(NamedTuple):
    """Where each sorted partition but the first begins. Both are (classes, partitions − 1)."""

    keys: Matrix
    rows: Integers


class Route(NamedTuple):
    """How a row chunk's values are packed."""

    places: Positions  # into the flattened chunk, by partition, class, and then rank
    sizes: Integers  # (partitions, classes, SEGMENTS)


class SortedPartition(NamedTuple):
    """How a sorted partition reads its packets, once they are joined end to end."""

    chains: list[Chain]  # by class, then segment
    packet_ends: Integers


class SortedColumns:
    def __init__(self, scores: Partitions[Scores], ties: Ties, seed: int, cache: DiskCache) -> None:
        self.count = count = len(scores)
        sizes = scores.collect(_row_count)
        self.is_light = sum(sizes) * scores.subset([0]).sum(_classes).get() <= _MOST_LIGHT_VALUES
        """Whether to spare tasks, by sending each one whole chunks to pick from and unpack."""
        first_rows = scores.like(np.cumsum([0, *sizes[:-1]]).tolist())
        ranks = scores.map(_ranks)
        samples = scores.map(_sample, ranks, first_rows, count, seed)
        splitters = scores.runner.call(_splitters, samples.parts, count)
        self._routes = cache.keep(scores.view(_route, ranks, first_rows, splitters))
        self.layouts = cache.keep(
            scores.map(_pack_keys, self._routes).exchange(count).view(_layout, ties)
        )
        self.score_levels = _score_levels(splitters.get().keys)
        """Levels are (partitions, classes, SEGMENTS). In a class, only tied pieces share one."""
        in_sequence = np.arange(count * SEGMENTS).reshape(count, 1, SEGMENTS)
        self.levels = np.where(ties == "stable", in_sequence, self.score_levels)
        """These are like `score_levels`, but the pieces of a `stable` tie rise too."""
        self.pooled: NDArray[np.bool_] = (self.levels % 2 == 1) & (ties == "equal")
        """This marks the segments whose whole level must end at one value."""

    def to_columns(self, values: Chunked[Matrix]) -> Partitions[Vector]:
        """Send values to the sorted partitions, in the order in which their layouts index them."""
        return self._exchange(self._routes.view(_pack, values)).view(np.concatenate)

    def masses(self, mass: Chunked[Vector]) -> Partitions[list[Vector]]:
        """Return the rows' masses along each segment's chain."""
        per_value = mass.view(np.tile, (self.levels.shape[1], 1))
        return self.layouts.view(_ranked, self.to_columns(per_value))

    @cached_property
    def first_ranks(self) -> Integers:
        """Count, for each segment, the distinct scores of its class that lie below it."""
        levels = self.score_levels
        distinct = np.reshape(self.layouts.collect(_distinct_scores), levels.shape)
        ranks = np.empty_like(levels)
        for j in range(levels.shape[1]):
            in_level = np.zeros(levels[:, j].max() + 1, np.int64)
            np.maximum.at(in_level, levels[:, j], distinct[:, j])
            ranks[:, j] = (in_level.cumsum() - in_level)[levels[:, j]]
        return ranks

    def to_rows(
        self, values: Partitions[Vector], cuts: Vector | Ref[Vector] | None = None
    ) -> Partitions[Matrix]:
        """Send values back to their rows, clipping each segment to its (low, high) in `cuts`."""
        if cuts is None:
            cuts = np.tile([-np.inf, np.inf], (*self.levels.shape, 1))
        packets = self._exchange(self.layouts.view(_split_by_source, values))
        rows = self._routes.view(_unpack, packets, cuts)
        return rows if self.is_light else rows.kept()

    def _exchange(self, packets: Partitions[list[Vector]]) -> Partitions[list[Vector]]:
        if self.is_light:
            return packets.numbers().view(_picked, packets.parts)
        return packets.kept().exchange(self.count)


def _picked(destination: int, sources: list[list[Vector]]) -> list[Vector]:
    return [packets[destination] for packets in sources]


def _classes(scores: Scores) -> int:
    return len(scores.p)


def _row_count(scores: Scores) -> int:
    return len(scores.weight)


def _ranks(scores: Scores) -> Positions:
    return np.stack([stable_argsort(column) for column in scores.keys])


def _sample(
    scores: Scores, ranks: Positions, first_row: int, count: int, seed: int
) -> tuple[Splitters, Vector]:
    """Take evenly spaced order statistics from a random start, with the rows each stands for."""
    rows = ranks.shape[1]
    size = min(_SAMPLES_PER_SPLITTER * count, -(-rows // 4))
    stride = rows / max(size, 1)
    start = np.random.default_rng([seed, first_row]).random()
    picked = ranks[:, ((np.arange(size) + start) * stride).astype(np.int64)].astype(np.int64)
    keys = np.take_along_axis(scores.keys, picked, axis=1)
    return Splitters(keys, picked + first_row), np.full(size, stride)


def _splitters(samples: list[tuple[Splitters, Vector]], count: int) -> Splitters:
    keys = np.hstack([sample.keys for sample, _ in samples])
    rows = np.hstack([sample.rows for sample, _ in samples])
    strides = np.concatenate([stride for _, stride in samples])
    goals = np.arange(1, count) * strides.sum() / count
    order = np.lexsort((rows, keys), axis=1)
    picked = np.stack(
        [ranked[np.searchsorted(strides[ranked].cumsum(), goals)] for ranked in order]
    )
    return Splitters(np.take_along_axis(keys, picked, 1), np.take_along_axis(rows, picked, 1))


def _route(scores: Scores, ranks: Positions, first_row: int, splitters: Splitters) -> Route:
    classes, rows = ranks.shape
    count = splitters.keys.shape[1] + 1
    edges = np.empty((classes, count, SEGMENTS + 1), np.int64)
    for j, order in enumerate(ranks):
        ranked = scores.keys[j, order]
        tie_starts = np.searchsorted(ranked, splitters.keys[j], side="left")
        tie_stops = np.searchsorted(ranked, splitters.keys[j], side="right")
        splits = [
            start + np.searchsorted(order[start:stop], np.uint32(np.clip(row - first_row, 0, rows)))
            for start, stop, row in zip(tie_starts, tie_stops, splitters.rows[j], strict=True)
        ]
        begin, end = np.array([0, *splits]), np.array([*splits, rows])
        head_end = np.minimum([0, *tie_stops], end)
        tail_begin = np.maximum([*tie_starts, rows], head_end)
        edges[j] = np.stack([begin, head_end, tail_begin, end], axis=1)
    places = [
        ranks[j, edges[j, d, 0] : edges[j, d, -1]] + np.uint32(j * rows)
        for d in range(count)
        for j in range(classes)
    ]
    return Route(np.concatenate(places), np.diff(edges).transpose(1, 0, 2).copy())


def _score_levels(splitters: Matrix) -> Integers:
    """Odd levels are the splitters' own scores, and even ones the stretches between them."""
    classes, count = splitters.shape[0], splitters.shape[1] + 1
    rises = np.ones((classes, count + 1), dtype=bool)
    rises[:, 2:-1] = splitters[:, 1:] > splitters[:, :-1]
    borders = 2 * rises.cumsum(axis=1).T - 1
    return np.stack([borders[:-1], borders[:-1] + 1, borders[1:]], axis=2)


def _ranked(layout: SortedPartition, mass: Vector) -> list[Vector]:
    return [mass[chain.order] for chain in layout.chains]


def _distinct_scores(layout: SortedPartition) -> list[int]:
    return [chain.distinct for chain in layout.chains]


def _pack(route: Route, values: Matrix) -> list[Vector]:
    # An array each, not slices of one, so that each is freed or spilled by itself.
    ends = route.sizes.sum(axis=(1, 2)).cumsum()
    return [values.take(places) for places in np.split(route.places, ends[:-1])]


def _pack_keys(scores: Scores, route: Route) -> list[tuple[Vector, Integers]]:
    return list(zip(_pack(route, scores.keys), route.sizes, strict=True))


def _layout(packets: list[tuple[Vector, Integers]], ties: Ties) -> SortedPartition:
    keys = np.concatenate([values for values, _ in packets])
    sizes = np.stack([counts.ravel() for _, counts in packets])
    stops = sizes.cumsum().reshape(sizes.shape)
    chains = []
    for starts, ends in zip((stops - sizes).T, stops.T, strict=True):
        # Packets come in row order, so a stable sort puts equal scores in row order too.
        members = np.concatenate(list(map(np.arange, starts, ends))).astype(np.uint32)
        chain = chain_of(keys[members], ties)
        chains.append(chain._replace(order=members[chain.order]))
    return SortedPartition(chains, stops[:, -1])


def _split_by_source(layout: SortedPartition, values: Vector) -> list[Vector]:
    return [packet.copy() for packet in np.split(values, layout.packet_ends[:-1])]


def _unpack(route: Route, packets: list[Vector], cuts: Vector) -> Matrix:
    out = np.empty(len(route.places))
    start = 0
    for packet, sizes, limits in zip(packets, route.sizes, cuts, strict=True):
        places = route.places[start : start + len(packet)]
        scatter_clipped(packet, places, sizes.ravel(), limits.reshape(-1, 2), out)
        start += len(packet)
    return out.reshape(route.sizes.shape[1], -1)

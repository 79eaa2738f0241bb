"""Bringing each stratum's rows together, and sending results back to where the rows were.

Rows go to bins in the order of (stratum, row). A bin is a batch of whole small strata, or one
slice of a stratum too large for a task.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.engines.sizing import Limits, even_spans
from distcal.kernels.arrays import Integers, Matrix, Positions
from distcal.solvers.engine import Scores

Values = TypeVar("Values", Scores, Matrix)

_BATCHES = 32  # enough to balance the work; each one more is a packet more from every chunk


class Bin(NamedTuple):
    strata: list[int]
    sizes: list[int]
    first_row: int = 0  # within its stratum, for a slice
    is_slice: bool = False


class _Shuffle(NamedTuple):
    """At either end: a permutation into stratum order, and where the packets end."""

    order: Positions
    ends: Integers


def plan_bins(sizes: Integers, limits: Limits) -> list[Bin]:
    batch_rows = min(limits.partition_rows, int(sizes.sum()) // _BATCHES)
    bins: list[Bin] = []
    room = 0
    for stratum in np.flatnonzero(sizes).tolist():
        rows = int(sizes[stratum])
        if rows > limits.one_task_rows:
            spans = even_spans(rows, limits.partition_rows)
            bins += [Bin([stratum], [length], start, True) for start, length in spans]
            room = 0
            continue
        if rows > room:
            bins.append(Bin([], []))
            room = batch_rows
        bins[-1].strata.append(stratum)
        bins[-1].sizes.append(rows)
        room -= rows
    return bins


class Grouping:
    def __init__(self, strata: Partitions[Positions], sizes: Integers, limits: Limits) -> None:
        self.bins = plan_bins(sizes, limits)
        strata = strata.kept()
        starts = np.array([(b.strata[0], b.first_row) for b in self.bins])
        counts = np.array(strata.collect(_counts, starts[:, 0]))
        rows_before = strata.like(counts.cumsum(axis=0) - counts)
        self._sources = strata.map(_route, starts, rows_before)
        self._destinations = self._exchange(strata).map(_arrival)

    def gather(self, values: Partitions[Values]) -> Partitions[Values]:
        """From the input's chunks to the bins."""
        return self._destinations.map(_arranged, self._exchange(values))

    def scatter(self, values: Partitions[Matrix]) -> Partitions[Matrix]:
        """From the bins to the input's chunks."""
        packets = self._destinations.map(_returning, values).exchange(len(self._sources))
        return self._sources.map(_restored, packets)

    def batches(self) -> list[int]:
        return [index for index, b in enumerate(self.bins) if not b.is_slice]

    def sliced(self) -> Iterator[tuple[int, list[int]]]:
        """Each large stratum, and the bins that hold it."""
        found: dict[int, list[int]] = {}
        for index, b in enumerate(self.bins):
            if b.is_slice:
                found.setdefault(b.strata[0], []).append(index)
        yield from found.items()

    def _exchange(self, values: Partitions[Any]) -> Partitions[list[Any]]:
        return self._sources.map(_departing, values).exchange(len(self.bins))


def split_batch(batch: Bin, values: Values) -> Iterator[Values]:
    ends = np.cumsum(batch.sizes)
    for start, stop in zip(ends - batch.sizes, ends, strict=True):
        yield _select(values, np.arange(start, stop))


def _select(values: Any, rows: Positions | Integers) -> Any:
    return values.select(rows) if isinstance(values, Scores) else values.take(rows, axis=-1)


def _by_stratum(strata: Positions) -> Positions:
    narrow = strata.astype(np.uint16) if strata.max(initial=0) < 1 << 16 else strata  # radix sort
    return np.argsort(narrow, kind="stable").astype(np.uint32)


def _counts(strata: Positions, wanted: Integers) -> Integers:
    return np.bincount(strata, minlength=wanted.max() + 1)[wanted]


def _route(strata: Positions, starts: Integers, rows_before: Integers) -> _Shuffle:
    order = _by_stratum(strata)
    low, high = (np.searchsorted(strata[order], starts[:, 0], side) for side in ("left", "right"))
    return _Shuffle(order, np.clip(low + starts[:, 1] - rows_before, low, high)[1:])


def _departing(route: _Shuffle, values: Any) -> list[Any]:
    return [_select(values, rows) for rows in np.split(route.order, route.ends)]


def _arrival(packets: list[Positions]) -> _Shuffle:
    ends = np.cumsum([len(packet) for packet in packets])
    return _Shuffle(_by_stratum(np.concatenate(packets)), ends[:-1])


def _arranged(arrival: _Shuffle, packets: list[Any]) -> Any:
    joined = Scores.concatenate(packets) if isinstance(packets[0], Scores) else np.hstack(packets)
    return _select(joined, arrival.order)


def _unsorted(values: Matrix, order: Positions) -> Matrix:
    restored = np.empty_like(values)
    restored[:, order] = values
    return restored


def _returning(arrival: _Shuffle, values: Matrix) -> list[Matrix]:
    return [part.copy() for part in np.hsplit(_unsorted(values, arrival.order), arrival.ends)]


def _restored(route: _Shuffle, packets: list[Matrix]) -> Matrix:
    return _unsorted(np.hstack(packets), route.order)

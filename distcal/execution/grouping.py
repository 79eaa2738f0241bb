"""Bringing each stratum's rows together, and sending results back to where the rows were.

Rows go to bins in the order of (stratum, row). A bin is a batch of whole strata, or one slice
of a stratum too large for a task.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distcal.execution.disk_cache import DiskCache
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import Limits, even_spans
from distcal.kernels.arrays import Flags, Integers, Matrix, Positions
from distcal.kernels.chains import counting_argsort
from distcal.problem.chunks import Scores

Values = TypeVar("Values", Scores, Matrix)

_BATCHES = 32  # enough to balance the work; each one more is a packet more from every chunk


class Bin(NamedTuple):
    strata: list[int]
    sizes: list[int]
    first_row: int = 0  # within its stratum, for a slice
    is_slice: bool = False


class _Route(NamedTuple):
    """At either end: a permutation into stratum order, and where the packets end."""

    order: Positions
    ends: Integers


class _Packet(NamedTuple):
    strata: Positions
    values: Any


def plan_bins(sizes: Integers, limits: Limits) -> list[Bin]:
    batch_rows = min(
        limits.partition_rows, max(int(sizes.sum()) // _BATCHES, limits.batching.least_rows)
    )
    bins: list[Bin] = []
    rows_left = 0
    for stratum in np.flatnonzero(sizes).tolist():
        rows = int(sizes[stratum])
        if rows > limits.one_task_rows:
            spans = even_spans(rows, limits.partition_rows)
            bins += [Bin([stratum], [length], start, True) for start, length in spans]
            rows_left = 0
            continue
        if rows > rows_left:
            bins.append(Bin([], []))
            rows_left = batch_rows
        bins[-1].strata.append(stratum)
        bins[-1].sizes.append(rows)
        rows_left -= rows
    return bins


class Grouping:
    """A table of one stratum, whose chunks are its slices as they stand."""

    cache = DiskCache()
    stored: Sequence[int] = ()
    """The bins that are written to scratch. Any other is rebuilt from its packets on each read."""

    def __init__(self, sizes: Sequence[int]) -> None:
        starts = accumulate(sizes[:-1], initial=0)
        self.bins = [
            Bin([0], [rows], start, True) for rows, start in zip(sizes, starts, strict=True)
        ]

    def gather(self, values: Partitions[Values]) -> Partitions[Values]:
        """From the input's chunks to the bins."""
        return values

    def scatter(self, values: Partitions[Matrix]) -> Partitions[Matrix]:
        """From the bins to the input's chunks."""
        return values

    def numbered(self) -> Partitions[Positions] | None:
        """Each row's stratum, in the input's chunks, unless there is only one."""
        return None

    def scope(self, stratum: int) -> str:
        """The folder for a large stratum's state, within the job's."""
        return ""

    def batches(self) -> list[int]:
        return [index for index, b in enumerate(self.bins) if not b.is_slice]

    def sliced(self) -> dict[int, list[int]]:
        """Each large stratum, and the bins that hold it."""
        found: dict[int, list[int]] = {}
        for index, b in enumerate(self.bins):
            if b.is_slice:
                found.setdefault(b.strata[0], []).append(index)
        return found


class ShuffledGrouping(Grouping):
    """Strata whose rows may lie anywhere. They travel through the `cache` if that is on a disk."""

    def __init__(
        self,
        strata: Partitions[Positions],
        sizes: Integers,
        limits: Limits,
        cache: DiskCache | None = None,
        many_passes: bool = False,
    ) -> None:
        self.bins, self._strata = plan_bins(sizes, limits), strata
        self.cache = cache or DiskCache()
        self.stored = [i for i, b in enumerate(self.bins) if many_passes or b.is_slice]

    def gather(self, values: Partitions[Values]) -> Partitions[Values]:
        departing = self._departures.view(_departing, self._strata, values)
        packets = self._exchange(departing, len(self.bins), lambda: self._used)
        self._arrivals = self._held(packets.view(_arrival))
        bins = self._held(self._arrivals.view(_arranged, packets))
        stored = dict(
            zip(self.stored, self.cache.keep(bins.subset(self.stored)).parts, strict=True)
        )
        return bins.like(stored.get(i, part) for i, part in enumerate(bins.parts))

    def scatter(self, values: Partitions[Matrix]) -> Partitions[Matrix]:
        """Some values must have been gathered first."""
        returning = self._arrivals.view(_returning, values)
        packets = self._exchange(returning, len(self._strata), lambda: self._used.T)
        return self._departures.view(_restored, packets)

    def numbered(self) -> Partitions[Positions] | None:
        return self._strata

    def scope(self, stratum: int) -> str:
        return f"stratum-{stratum}"

    def _exchange(
        self, packets: Partitions[list[Any]], destinations: int, used: Callable[[], Flags]
    ) -> Partitions[list[Any]]:
        if self.cache.is_on_disk:
            return self.cache.exchange(packets, destinations)
        return packets.kept().exchange(destinations, used())

    def _held(self, values: Partitions[Any]) -> Partitions[Any]:
        return values if self.cache.is_on_disk else values.kept()

    @cached_property
    def _departures(self) -> Partitions[_Route]:
        strata, starts = self._strata, np.array([(b.strata[0], b.first_row) for b in self.bins])
        rows_before: Any = 0
        if starts[:, 1].any():  # A slice begins within its stratum.
            counts = np.array(strata.collect(_counts, starts[:, 0]))
            rows_before = strata.like(counts.cumsum(axis=0) - counts)
        return self._held(strata.view(_departure, starts, rows_before))

    @cached_property
    def _used(self) -> Flags:
        """The pairs that exchange rows. Input that is already grouped has few."""
        return np.array(self._departures.collect(_packet_rows)) > 0


def _select(values: Any, rows: Positions | Integers) -> Any:
    return values.select(rows) if isinstance(values, Scores) else values.take(rows, axis=-1)


def _counts(strata: Positions, wanted: Integers) -> Integers:
    return np.bincount(strata, minlength=wanted.max() + 1)[wanted]


def _departure(strata: Positions, starts: Integers, rows_before: Integers | int) -> _Route:
    edges = np.append(0, np.bincount(strata, minlength=starts[-1, 0] + 1).cumsum())
    low, high = edges[starts[:, 0]], edges[starts[:, 0] + 1]
    ends = np.clip(low + starts[:, 1] - rows_before, low, high)[1:]
    return _Route(counting_argsort(strata), ends)


def _departing(route: _Route, strata: Positions, values: Any) -> list[_Packet | None]:
    return [
        _Packet(strata.take(rows), _select(values, rows)) if len(rows) else None
        for rows in np.split(route.order, route.ends)
    ]


def _packet_rows(route: _Route) -> Integers:
    return np.diff(route.ends, prepend=0, append=len(route.order))


def _sent(packets: list[Any]) -> list[Any]:
    return [packet for packet in packets if packet is not None]


def _arrival(packets: list[_Packet | None]) -> _Route:
    ends = np.cumsum([0 if packet is None else len(packet.strata) for packet in packets])
    strata = np.concatenate([packet.strata for packet in _sent(packets)])
    return _Route(counting_argsort(strata - strata.min()), ends[:-1])


def _arranged(arrival: _Route, packets: list[_Packet | None]) -> Any:
    values = [packet.values for packet in _sent(packets)]
    joined = Scores.concatenate(values) if isinstance(values[0], Scores) else np.hstack(values)
    return _select(joined, arrival.order)


def _unsorted(values: Matrix, order: Positions) -> Matrix:
    places = np.empty_like(order)
    places[order] = np.arange(len(order), dtype=order.dtype)
    return values.take(places, axis=1)  # Gathering is several times quicker than scattering.


def _returning(arrival: _Route, values: Matrix) -> list[Matrix]:
    return [part.copy() for part in np.hsplit(_unsorted(values, arrival.order), arrival.ends)]


def _restored(route: _Route, packets: list[Matrix]) -> Matrix:
    return _unsorted(np.hstack(_sent(packets)), route.order)

"""Bringing each stratum's rows together, and sending results back to where the rows were.

Rows go to bins in the order of (stratum, row). A bin is a batch of whole small strata, or one
slice of a stratum too large for a task.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from distcal.execution.partitions import Partitions
from distcal.execution.sizing import Limits, even_spans
from distcal.kernels.arrays import Integers, Matrix, Positions
from distcal.kernels.chains import counting_argsort
from distcal.problem.chunks import Scores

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
    """Strata whose rows may lie anywhere. Nothing is routed until rows are first gathered."""

    def __init__(self, strata: Partitions[Positions], sizes: Integers, limits: Limits) -> None:
        self.bins, self._strata = plan_bins(sizes, limits), strata

    def gather(self, values: Partitions[Values]) -> Partitions[Values]:
        sources, destinations, used = self._routes
        packets = sources.map(_departing, values).exchange(len(self.bins), used)
        return destinations.map(_arranged, packets)

    def scatter(self, values: Partitions[Matrix]) -> Partitions[Matrix]:
        sources, destinations, used = self._routes
        packets = destinations.map(_returning, values).exchange(len(sources), used.T)
        return sources.view(_restored, packets)

    def numbered(self) -> Partitions[Positions] | None:
        return self._strata

    def scope(self, stratum: int) -> str:
        return f"stratum-{stratum}"

    @cached_property
    def _routes(self) -> tuple[Partitions[_Shuffle], Partitions[_Shuffle], NDArray[np.bool_]]:
        """Both ends, and the pairs that exchange rows. Input that is already grouped has few."""
        strata = self._strata.kept()
        starts = np.array([(b.strata[0], b.first_row) for b in self.bins])
        counts = np.array(strata.collect(_counts, starts[:, 0]))
        sources = strata.map(_route, starts, strata.like(counts.cumsum(axis=0) - counts))
        used = np.array(sources.collect(_packet_rows)) > 0
        packets = sources.map(_departing, strata).exchange(len(self.bins), used)
        return sources, packets.map(_arrival), used


def _select(values: Any, rows: Positions | Integers) -> Any:
    return values.select(rows) if isinstance(values, Scores) else values.take(rows, axis=-1)


def _counts(strata: Positions, wanted: Integers) -> Integers:
    return np.bincount(strata, minlength=wanted.max() + 1)[wanted]


def _route(strata: Positions, starts: Integers, rows_before: Integers) -> _Shuffle:
    order = counting_argsort(strata)
    low, high = (np.searchsorted(strata[order], starts[:, 0], side) for side in ("left", "right"))
    return _Shuffle(order, np.clip(low + starts[:, 1] - rows_before, low, high)[1:])


def _departing(route: _Shuffle, values: Any) -> list[Any]:
    return [_select(values, rows) for rows in np.split(route.order, route.ends)]


def _packet_rows(route: _Shuffle) -> Integers:
    return np.diff(route.ends, prepend=0, append=len(route.order))


def _sent(packets: list[Any]) -> list[Any]:
    return [packet for packet in packets if packet is not None]


def _arrival(packets: list[Positions | None]) -> _Shuffle:
    ends = np.cumsum([0 if packet is None else len(packet) for packet in packets])
    return _Shuffle(counting_argsort(np.concatenate(_sent(packets))), ends[:-1])


def _arranged(arrival: _Shuffle, packets: list[Any]) -> Any:
    packets = _sent(packets)
    joined = Scores.concatenate(packets) if isinstance(packets[0], Scores) else np.hstack(packets)
    return _select(joined, arrival.order)


def _unsorted(values: Matrix, order: Positions) -> Matrix:
    places = np.empty_like(order)
    places[order] = np.arange(len(order), dtype=order.dtype)
    return values.take(places, axis=1)  # Gathering is several times quicker than scattering.


def _returning(arrival: _Shuffle, values: Matrix) -> list[Matrix]:
    return [part.copy() for part in np.hsplit(_unsorted(values, arrival.order), arrival.ends)]


def _restored(route: _Shuffle, packets: list[Matrix]) -> Matrix:
    return _unsorted(np.hstack(_sent(packets)), route.order)

"""The engine for a table in many chunks. No task, nor the client, holds a whole column."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from distcal.execution.clip_join import ClipJoin, RaisedJoin, TieJoin
from distcal.execution.disk_cache import DiskCache
from distcal.execution.hinge_join import HingeJoin
from distcal.execution.partitions import Partitions
from distcal.execution.runner import Ref
from distcal.execution.sort import SortedColumns, SortedPartition
from distcal.execution.whole import run_alone
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.disorder import Before, Disorder, Ends, ends_of, measure
from distcal.kernels.slack import running_fall
from distcal.options import Ties
from distcal.problem.chunks import Chunked, Scores
from distcal.problem.engine import Engine, Order, Projection
from distcal.progress import Observer

T = TypeVar("T")


class PartitionedEngine(Engine):
    def __init__(
        self,
        scores: Partitions[Scores],
        order: Order,
        seed: int = 0,
        cache: DiskCache | None = None,
    ) -> None:
        super().__init__(scores, order)
        self._parts, self._seed, self._cache = scores, seed, cache or DiskCache()

    def keep(self, values: Chunked[T], owner: object = None) -> Chunked[T]:
        return self._cache.keep(cast(Partitions[T], values), owner)

    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        return ClipJoin(self._columns, mass, self._cache)

    def within_ties(self, mass: Chunked[Vector]) -> Projection:
        return TieJoin(self._columns, mass, self._cache)

    def with_slack(self, mass: Chunked[Vector], slack: float, floored: bool) -> Projection:
        layouts = self._columns.layouts
        rises = layouts.view(_rises, layouts.like(self._columns.first_ranks), slack)
        return RaisedJoin(self._columns, mass, self._cache, rises, floored)

    def hinged(self, mass: Chunked[Vector], penalty: float) -> Projection:
        return HingeJoin(self._columns, mass, self._cache, penalty)

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self._parts.runner, function, observe, *args)

    def falling_as(self, values: Chunked[Matrix], mass: Chunked[Vector]) -> Projection:
        columns = self._columns
        falls = columns.layouts.map(_running_falls, *self._in_context(values))
        totals = np.reshape(falls.collect(_last_of_each), columns.levels.shape)
        starts = np.empty_like(totals)
        for j in range(columns.levels.shape[1]):
            starts[:, j] = np.append(0.0, totals[:, j].cumsum()[:-1]).reshape(starts[:, j].shape)
        return RaisedJoin(columns, mass, self._cache, falls.view(_from, falls.like(starts)), True)

    def disorder(self, values: Chunked[Matrix], slack: float = 0.0) -> Disorder:
        return self._columns.layouts.sum(_disorder, *self._in_context(values), slack).get()

    def _in_context(self, values: Chunked[Matrix]) -> tuple[Partitions[Vector], Partitions[Vector]]:
        """Each sorted partition's values, and what lies before each of its segments."""
        columns = self._columns
        arranged, levels = columns.to_columns(values).kept(), columns.score_levels
        ends = np.array(columns.layouts.collect(_ends, arranged)).reshape(*levels.shape, -1)
        before = np.empty((*levels.shape, len(Before._fields)))
        for j in range(levels.shape[1]):
            own = [Ends(*segment) for segment in np.concatenate(ends[:, j])]
            found = _before(own, levels[:, j].ravel(), self.order.ties)
            before[:, j] = np.reshape(found, before[:, j].shape)
        return arranged, arranged.like(map(np.concatenate, before))

    @cached_property
    def _columns(self) -> SortedColumns:
        return SortedColumns(self._parts, self.order.ties, self._seed, self._cache)


def _rises(layout: SortedPartition, first_ranks: Integers, step: float) -> list[Vector]:
    pairs = zip(layout.chains, first_ranks.ravel(), strict=True)
    return [step * (first + chain.ranks()) for chain, first in pairs]


def _running_falls(layout: SortedPartition, values: Vector, before: Vector) -> list[Vector]:
    pairs = zip(layout.chains, before, strict=True)
    return [running_fall(values, chain, Before(*own).last) for chain, own in pairs]


def _last_of_each(falls: list[Vector]) -> list[float]:
    return [own[-1] if len(own) else 0.0 for own in falls]


def _from(falls: list[Vector], starts: Vector) -> list[Vector]:
    return list(map(np.add, falls, starts.ravel()))


def _ends(layout: SortedPartition, values: Vector) -> list[Ends]:
    return [ends_of(values, chain) for chain in layout.chains]


def _before(segments: list[Ends], levels: Integers, ties: Ties) -> list[Before]:
    """For each segment of one class. Those of one level are the pieces of a tie."""
    found = []
    peak = last_peak = last = -np.inf
    for level in np.unique(levels):
        pieces = [segments[s] for s in np.flatnonzero(levels == level)]
        whole_peak = max(piece.peak for piece in pieces)
        tied_peak = whole_peak if ties == "equal" and level % 2 else -np.inf
        for piece in pieces:
            found.append(Before(peak, last_peak, tied_peak, last))
            tied_peak = max(tied_peak, piece.peak) if ties == "stable" else tied_peak
            last = piece.last if piece.last > -np.inf else last
        if whole_peak > -np.inf:
            peak, last_peak = max(peak, whole_peak), max(piece.last_peak for piece in pieces)
    places = np.argsort(np.argsort(levels, kind="stable"))
    return [found[place] for place in places]


def _disorder(layout: SortedPartition, values: Vector, before: Vector, slack: float) -> Disorder:
    pairs = zip(layout.chains, before, strict=True)
    return sum((measure(values, chain, slack, Before(*own)) for chain, own in pairs), Disorder())

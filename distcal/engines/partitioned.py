"""The engine for a table in many chunks. No task, nor the client, holds a whole column."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from distcal.engines.base import BaseEngine
from distcal.engines.clip_join import ClipJoin, SlantedJoin, TieJoin
from distcal.engines.hinge_join import HingeJoin
from distcal.engines.partitions import Partitions
from distcal.engines.runner import Ref
from distcal.engines.shelf import Shelf
from distcal.engines.sort import Layout, SortedColumns
from distcal.engines.whole import run_alone
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.disorder import Before, Disorder, Ends, ends_of, measure
from distcal.kernels.order import Order
from distcal.options import Ties
from distcal.progress import Observer
from distcal.solvers.engine import Chunked, Projection, Scores, Use

T = TypeVar("T")


class PartitionedEngine(BaseEngine):
    def __init__(
        self, scores: Partitions[Scores], order: Order, seed: int = 0, shelf: Shelf | None = None
    ) -> None:
        super().__init__(scores, order, shelf)
        self._seed = seed

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self.scores.runner, function, observe, *args)

    def disorder(self, values: Chunked[Matrix]) -> Disorder:
        columns = self._columns
        arranged, levels = columns.to_columns(values).kept(), columns.score_levels
        ends = np.array(columns.layouts.collect(_ends, arranged)).reshape(*levels.shape, -1)
        before = np.empty((*levels.shape, len(Before._fields)))
        for j in range(levels.shape[1]):
            own = [Ends(*segment) for segment in np.concatenate(ends[:, j])]
            found = _before(own, levels[:, j].ravel(), self.order.ties)
            before[:, j] = np.reshape(found, before[:, j].shape)
        return columns.layouts.sum(_disorder, arranged, self._slack, arranged.like(before)).get()

    def _along_columns(self, mass: Chunked[Vector], use: Use) -> Projection:
        if self.order.penalty is not None:
            return HingeJoin(self._columns, mass, self._shelf, self.order.penalty)
        if self._slack == math.inf:
            return TieJoin(self._columns, mass, self._shelf)
        if self._slack:
            return SlantedJoin(self._columns, mass, self._shelf, self._slant(use))
        return ClipJoin(self._columns, mass, self._shelf)

    @cached_property
    def _columns(self) -> SortedColumns:
        return SortedColumns(self.scores, self.order.ties, self._seed, self._shelf)


def _ends(layout: Layout, values: Vector) -> list[Ends]:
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


def _disorder(layout: Layout, values: Vector, slack: float, before: Vector) -> Disorder:
    pairs = zip(layout.chains, np.concatenate(before), strict=True)
    return sum((measure(values, chain, slack, Before(*own)) for chain, own in pairs), Disorder())

"""What both engines share: choosing the column step that an order needs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar, cast

from distcal.engines.banded import BandProjection
from distcal.engines.banding import find_grid
from distcal.engines.partitions import Partitions
from distcal.engines.runner import Ref
from distcal.engines.shelf import Shelf
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.bands import Banding, Bands
from distcal.kernels.disorder import Disorder
from distcal.kernels.order import Order
from distcal.kernels.slack import exact_step
from distcal.progress import Observer
from distcal.solvers.engine import Chunked, Projection, Scores, Use

T = TypeVar("T")


class BaseEngine(ABC):
    def __init__(
        self, scores: Partitions[Scores], order: Order, shelf: Shelf | None = None
    ) -> None:
        self.scores = scores
        self.order = order
        self._shelf = shelf or Shelf()
        self._slack = order.slack if order.banding is None else math.inf
        """Along the sorted columns."""

    @cached_property
    def banding(self) -> Banding | None:
        if self.order.is_strict and self.order.ties == "free":
            return find_grid(self.scores)
        return self.order.banding

    @cached_property
    def bands(self) -> Partitions[Bands]:
        assert self.banding is not None
        return self._shelf.keep(self.scores.view(attrgetter("keys")).view(self.banding.of))

    def keep(self, values: Chunked[T]) -> Chunked[T]:
        return self._shelf.keep(cast(Partitions[T], values))

    def isotonic(self, mass: Chunked[Vector], use: Use = Use.SIGNED) -> Projection:
        if self.banding is None:
            return self._along_columns(mass, use)
        exact = use is not Use.SWEEP
        between = BandProjection(self.bands, self.banding.count, mass, self._shelf, exact)
        if self.order.ties == "free":
            return between
        # No band parts a tie, and the whole fit is a tie's own fit clipped to its band's cuts.
        within = self._along_columns(mass, use)
        return lambda values: between(within(values))

    @abstractmethod
    def falling_as(self, values: Chunked[Matrix], mass: Chunked[Vector]) -> Projection: ...

    @abstractmethod
    def disorder(self, values: Chunked[Matrix]) -> Disorder: ...

    @abstractmethod
    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]: ...

    @abstractmethod
    def _along_columns(self, mass: Chunked[Vector], use: Use) -> Projection:
        """The projection that needs the columns sorted."""

    def _step(self, use: Use) -> float:
        return exact_step(self._slack, self._rows, outer=use is Use.BOUND)

    @cached_property
    def _rows(self) -> int:
        return self.scores.view(attrgetter("weight")).sum(len).get()

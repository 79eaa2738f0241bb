"""The two halves of a column step: an `Order` says which, and an `Engine` carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.bands import Banding, Bands
from distcal.kernels.disorder import Disorder, KeyRanges
from distcal.kernels.strata import one_stratum
from distcal.options import Promise, Ties
from distcal.problem.chunks import Chunked, Pending, Scores, Selection
from distcal.progress import Observer, ignore

Projection = Callable[[Chunked[Matrix]], Chunked[Matrix]]


class Use(Enum):
    """What a projection is for."""

    SWEEP = auto()
    """The result will be clipped at 0. Only the first call need give the nearest table."""
    BOUND = auto()
    """The result is exact, and will be clipped at 0. Rounding errs toward a looser order."""
    SIGNED = auto()
    """The result is exact, and free to go negative."""


OrderCheck = Literal["map", "levels", "sort"]
SortedDisorder = Callable[[Chunked[Scores], Ties, float], Disorder]
"""Measures some values along the sorted columns of these scores, under a tie rule and a slack."""
T = TypeVar("T")


class OrderMeasure(NamedTuple):
    """How far a table breaks an order. `Disorder` describes the fields."""

    check: OrderCheck
    violations: int = 0
    largest_reversal: float = 0.0
    total_fall: float = 0.0


@dataclass(frozen=True)
class Order(ABC):
    """What is asked of every class's values. `distcal.orders` has a class for each kind."""

    ties: Ties
    slack: float = field(default=0.0, kw_only=True)
    """How far a value may fall from one score to the next."""
    penalty: float = field(default=0.0, kw_only=True)
    """What each unit of fall adds to the cost."""

    bands: int = field(default=0, kw_only=True)
    """How many quantile bands it is kept between, or 0 if it is kept between all scores."""

    promise: ClassVar[Promise]
    is_soft: ClassVar[bool] = False
    """Whether falls are charged for, and not forbidden."""

    @abstractmethod
    def column_step(self, engine: "Engine", mass: Chunked[Vector], use: Use) -> Projection:
        """The projection of every column onto this order, in the norm with these row masses."""

    def fitted_to(self, scores: Chunked[Scores], observe: Observer = ignore) -> "Order":
        """This order on one stratum, whose rows must be as they were given and not yet merged."""
        return self

    def find_banding(self, scores: Chunked[Scores]) -> Banding | None:
        """The bands of scores between which alone order is asked, if there are few enough."""
        return None

    def compared(self, scores: Scores) -> Scores:
        """The scores, keyed so that only rows of different keys must keep their order."""
        return scores

    def measure(
        self, scores: Chunked[Scores], levels: KeyRanges, sort: SortedDisorder
    ) -> OrderMeasure:
        """`levels` are those of the `compared` scores. They may spare the sort."""
        if levels.prove_order(self.ties):
            return OrderMeasure("levels")
        return OrderMeasure("sort", *astuple(sort(scores, self.ties, self.slack))[:3])

    def caveats(self, rows: int, largest_reversal: float) -> list[str]:
        """Notes for the user, where this order means less than it may seem to."""
        return []


class Engine(ABC):
    """A table, and the operations that need its columns sorted. Each keeps the order's tie rule.

    A `mass` gives each row's weight in the norm of a projection.
    """

    def __init__(self, scores: Chunked[Scores], order: Order) -> None:
        self.scores, self.order = scores, order

    def column_step(self, mass: Chunked[Vector], use: Use = Use.SIGNED) -> Projection:
        return self.order.column_step(self, mass, use)

    @cached_property
    def ends(self) -> Chunked[Integers]:
        """Where each stratum's rows end. Only a batch has more than one."""
        return self.scores.view(attrgetter("weight")).view(one_stratum)

    def select(self, selection: Selection) -> "Engine":
        """For some strata of a batch."""
        raise NotImplementedError

    @cached_property
    def banding(self) -> Banding | None:
        return self.order.find_banding(self.scores)

    @cached_property
    def bands(self) -> Chunked[Bands]:
        """Every value's band, if there is a banding."""
        assert self.banding is not None
        return self.keep(self.scores.view(attrgetter("keys")).view(self.banding.of))

    @cached_property
    def row_count(self) -> int:
        return self.scores.view(attrgetter("weight")).sum(len).get()

    def keep(self, values: Chunked[T], owner: object = None) -> Chunked[T]:
        """Compute once what every sweep will read, for as long as its `owner` lives."""
        return values.kept()

    def reflected(
        self, values: Chunked[Matrix], mass: Chunked[Vector], most: Integers
    ) -> tuple[Chunked[Matrix], Flags, Integers]:
        """As `kernels.reflecting.reflect`. It does nothing unless the columns are at hand."""
        return values, np.zeros(len(most), np.bool_), np.zeros_like(most)

    @abstractmethod
    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        """Isotonic regression down every class."""

    @abstractmethod
    def within_ties(self, mass: Chunked[Vector]) -> Projection:
        """The projection onto the tie rule alone."""

    @abstractmethod
    def with_slack(self, mass: Chunked[Vector], slack: float, floored: bool) -> Projection:
        """The projection onto columns that fall by at most `slack`, and if `floored` are ≥ 0."""

    @abstractmethod
    def falling_as(self, values: Chunked[Matrix], mass: Chunked[Vector]) -> Projection:
        """The projection onto columns ≥ 0 that fall nowhere by more than these values do."""

    @abstractmethod
    def hinged(self, mass: Chunked[Vector], penalty: float) -> Projection:
        """The prox of `penalty` times the sum of a column's falls."""

    @abstractmethod
    def disorder(self, values: Chunked[Matrix], slack: float = 0.0) -> Disorder: ...

    @abstractmethod
    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Pending[T]:
        """Finish `function(open_engine, observe, *args)` as one task, with a machine's threads."""


OpenEngine = Callable[[Scores, Order], Engine]
"""Makes an engine for a table that is whole in this process."""

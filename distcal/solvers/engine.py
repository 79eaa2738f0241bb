"""All that a solver may ask of the machinery under it.

A solver holds handles, never arrays. It works on rows through pure functions of one chunk, and on
columns through `Engine.isotonic`. Functions must not change their arguments: a task may run twice.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector
from distcal.kernels.bands import Banding, Bands
from distcal.kernels.disorder import Disorder
from distcal.kernels.order import Order
from distcal.progress import Observer

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class Scores(NamedTuple):
    """A chunk of a checked table."""

    p: Matrix
    """The probabilities to stay near. They never fall as `keys` rise."""
    keys: Matrix
    """The numbers whose order is kept. Usually `p` itself."""
    weight: Vector

    def select(self, rows: Integers | Positions) -> "Scores":
        p = self.p.take(rows, axis=1)
        keys = p if self.keys is self.p else self.keys.take(rows, axis=1)
        return Scores(p, keys, self.weight.take(rows))

    @staticmethod
    def concatenate(chunks: "list[Scores]") -> "Scores":
        p = np.hstack([chunk.p for chunk in chunks])
        shared = all(chunk.keys is chunk.p for chunk in chunks)
        keys = p if shared else np.hstack([chunk.keys for chunk in chunks])
        return Scores(p, keys, np.concatenate([chunk.weight for chunk in chunks]))


class Pending(Protocol[T_co]):
    """A small value. Passing it to a chunk function, unlike `get`, does not wait for it."""

    def get(self) -> T_co: ...


class Chunked(Protocol[T_co]):
    """One value for each chunk of rows.

    Each method calls `function(chunk, *args)` on every chunk. A `Chunked` argument arrives as its
    matching chunk, a `Pending` one as its value, and any other as it is.
    """

    def __len__(self) -> int: ...

    def map(self, function: Callable[..., U], *args: Any) -> "Chunked[U]":
        """Compute the results once, and keep them."""

    def view(self, function: Callable[..., U], *args: Any) -> "Chunked[U]":
        """Keep nothing: compute each result inside whichever task uses it."""

    def sum(self, function: Callable[..., U], *args: Any, fan_in: int = 16) -> Pending[U]:
        """Combine the results with `+`, in a fixed order, holding `fan_in` of them at a time."""

    def numbers(self) -> "Chunked[int]":
        """Each chunk's position."""


Projection = Callable[[Chunked[Matrix]], Chunked[Matrix]]


class Use(Enum):
    """What a projection is for."""

    SWEEP = auto()
    """To be clipped at 0. Only the first call need give the nearest table."""
    BOUND = auto()
    """To be clipped at 0, and exact. Rounding errs toward a looser order."""
    SIGNED = auto()
    """Exact, and free to go negative."""


class Engine(Protocol):
    """A table, and the operations that need its columns in order."""

    @property
    def scores(self) -> Chunked[Scores]: ...

    @property
    def order(self) -> Order: ...

    @property
    def banding(self) -> Banding | None:
        """The order's bands, or a band for each score if scores are few and ties are free."""

    @property
    def bands(self) -> Chunked[Bands]:
        """Every value's, if there is a banding."""

    def keep(self, values: Chunked[U]) -> Chunked[U]:
        """Compute once what will be read on every sweep and never change."""

    def isotonic(self, mass: Chunked[Vector], use: Use = Use.SIGNED) -> Projection:
        """The projection of every column onto its order, in the norm with these row masses.

        Under a penalty, it is the prox.
        """

    def falling_as(self, values: Chunked[Matrix], mass: Chunked[Vector]) -> Projection:
        """Onto the non-negative tables that fall nowhere by more than these values do."""

    def disorder(self, values: Chunked[Matrix]) -> Disorder:
        """Measured along the sorted columns. With bands, it counts only what ties break."""

    def alone(self, function: Callable[..., U], observe: Observer, *args: Any) -> Pending[U]:
        """Finish `function(open_engine, observe, *args)` as one task, with a machine's threads."""


OpenEngine = Callable[[Scores, Order], Engine]
"""Makes an engine for a table that is whole in this process."""

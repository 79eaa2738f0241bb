"""A table in chunks of rows, which is all that a solver knows of a cluster.

A solver holds handles, never arrays. It works on rows through pure functions of one chunk. They
must not change their arguments, because a task may run twice.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector
from distcal.kernels.strata import rows_of, sizes_of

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

    def between(self, start: int, stop: int) -> "Scores":
        p = np.ascontiguousarray(self.p[:, start:stop])
        keys = p if self.keys is self.p else np.ascontiguousarray(self.keys[:, start:stop])
        return Scores(p, keys, self.weight[start:stop])

    @staticmethod
    def concatenate(chunks: "list[Scores]") -> "Scores":
        p = np.hstack([chunk.p for chunk in chunks])
        shared = all(chunk.keys is chunk.p for chunk in chunks)
        keys = p if shared else np.hstack([chunk.keys for chunk in chunks])
        return Scores(p, keys, np.concatenate([chunk.weight for chunk in chunks]))


class Rows(NamedTuple):
    """A chunk of the problem."""

    p: Matrix
    w: Vector
    """Positive, with a mean of 1 over the table."""
    sums: Vector
    """What each row must sum to: 1, but for the storage noise that `p` carries."""
    ends: Integers
    """Where each stratum's rows end."""


class Iterate(NamedTuple):
    """A chunk of ADMM's state."""

    z: Matrix
    """A table that meets the row sums and totals, on the scale of the distance's link."""
    u: Vector  # the rows' multipliers
    c: Matrix  # each stratum's class multipliers, the same in every chunk
    u_sum: Vector  # over the sweeps of the current epoch


class Selection(NamedTuple):
    """Some strata of a batch, which is one chunk."""

    strata: Flags
    rows: Integers | None
    """None for all."""
    ends: Integers

    @classmethod
    def among(cls, chosen: Flags, ends: Integers) -> "Selection":
        if chosen.all():
            return cls(chosen, None, ends)
        return cls(chosen, rows_of(chosen, ends), sizes_of(ends)[chosen].cumsum())

    def of(self, value: Any) -> Any:
        """Of chunked rows, of an array by stratum, or of a named tuple of such arrays."""
        if isinstance(value, np.ndarray):
            return value[self.strata]
        if isinstance(value, tuple):
            return type(value)(*map(self.of, value))
        return value.map(self.of_chunk) if hasattr(value, "map") else value

    def of_chunk(self, chunk: Any) -> Any:
        if self.rows is None:
            return chunk
        if isinstance(chunk, Scores):
            return chunk.select(self.rows)
        if isinstance(chunk, Rows):
            return Rows(*map(self.of_chunk, chunk[:3]), ends=self.ends)  # type: ignore[misc]
        if isinstance(chunk, Iterate):
            z, u, u_sum = map(self.of_chunk, (chunk.z, chunk.u, chunk.u_sum))
            return Iterate(z, u, chunk.c[self.strata], u_sum)
        return chunk.take(self.rows, axis=-1)

    def placed(self, whole: NDArray[np.float64], own: NDArray[np.float64]) -> NDArray[np.float64]:
        """A copy of the batch's values, with these for the selected rows."""
        result = whole.copy()
        result[..., self.rows] = own
        return result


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

    def kept(self) -> "Chunked[T_co]":
        """The same values, computed once."""

    def subset(self, indices: Iterable[int]) -> "Chunked[T_co]": ...

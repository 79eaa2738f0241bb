"""What every kernel shares: array types, compiler settings, and how summaries merge."""

import dataclasses
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from distcal.machine_code import SourceCache

Vector = NDArray[np.float64]
Matrix = NDArray[np.float64]
"""Always (classes, rows) and C-contiguous, so that one class is one stretch of memory."""
Positions = NDArray[np.uint32]
"""Unsigned, which halves the memory and spares Numba its check for negative indices."""
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
PerStratum = NDArray[np.void]
"""A structured array, with a record for each stratum."""

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile with Numba. No fast-math: the same input must give the same bits on any worker."""
    kernel = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # Nowhere to write the cache, so each process compiles for itself.
        kernel._cache = SourceCache(function)  # `cache=True` would put Numba's own here.
    # Numba would send a worker the function's code, to be compiled again. This sends its name.
    kernel.__reduce_ex__ = lambda protocol: function.__qualname__
    return cast(Function, kernel)


def shared(function: Function) -> Function:
    """Leave a function as Python, and let compiled functions call it too."""
    return cast(Function, register_jitable(error_model="numpy")(function))


class Mergeable:
    """A dataclass that summarises a chunk. Two add field by field, to summarise both chunks.

    A field is merged by `+`, or by the function in its annotation, as in `Annotated[float, max]`.
    One that is None on either side stays None.
    """

    def __add__(self, other: Self) -> Self:
        merged = {}
        for field in dataclasses.fields(cast(Any, self)):
            (merge,) = getattr(field.type, "__metadata__", [operator.add])
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            merged[field.name] = None if mine is None or theirs is None else merge(mine, theirs)
        return type(self)(**merged)


def add_each(mine: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(operator.add, mine, theirs))

"""Array types and the compiler settings that every kernel shares."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Matrix = NDArray[np.float64]
"""Always (classes, rows) and C-contiguous, so that one class is one stretch of memory."""
Positions = NDArray[np.uint32]
"""Unsigned, which halves the memory and spares Numba its check for negative indices."""
Integers = NDArray[np.int64]

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile with Numba. No fast-math: the same input must give the same bits on any worker."""
    settings = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **settings)(function))
    except RuntimeError:  # Nowhere to write the cache, so each process compiles for itself.
        return cast(Function, numba.njit(**settings)(function))

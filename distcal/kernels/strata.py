"""Chunks that hold several strata. Each one's rows lie together, and `ends` says where they end.

A chunk of one large stratum is the same with one end. Figures for strata have them along their
first axis.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Positions, shared

NO_NUMBERS: Positions = np.empty(0, np.uint32)
"""In place of each row's stratum, this says that there is only one."""


@shared
def span(ends: Integers, stratum: int) -> tuple[int, int]:
    return ends[stratum - 1] if stratum else 0, ends[stratum]


@shared
def stratum_of(numbers: Positions, row: int) -> int:
    return np.int64(numbers[row]) if len(numbers) else 0  # type: ignore[return-value]


def one_stratum(rows: NDArray[Any]) -> Integers:
    return np.array([rows.shape[-1]])


def sizes_of(ends: Integers) -> Integers:
    sizes = ends.copy()
    sizes[1:] -= ends[:-1]
    return sizes


def numbers_of(ends: Integers) -> Positions:
    """Each row's stratum."""
    return NO_NUMBERS if len(ends) == 1 else by_row(np.arange(len(ends), dtype=np.uint32), ends)


def by_row(figures: NDArray[Any], ends: Integers) -> NDArray[Any]:
    """Each stratum's figure, or its figure for each class, shaped to combine with its rows."""
    return figures.T if len(ends) == 1 else np.repeat(figures.T, sizes_of(ends), axis=-1)


def rows_of(chosen: Flags, ends: Integers) -> Integers:
    return np.flatnonzero(np.repeat(chosen, sizes_of(ends)))


def reduced(how: np.ufunc, values: NDArray[Any], ends: Integers, initial: float) -> NDArray[Any]:
    """Over each stratum's rows. Only a chunk of one stratum may be empty."""
    if len(ends) == 1:
        return np.asarray(how.reduce(values, axis=-1, initial=initial))[None]
    return np.ascontiguousarray(how.reduceat(values, ends - sizes_of(ends), axis=-1).T)


def where(chosen: Flags, these: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """`np.where` for figures of any shape, with a choice for each stratum."""
    return np.where(chosen.reshape(-1, *[1] * (these.ndim - 1)), these, others)

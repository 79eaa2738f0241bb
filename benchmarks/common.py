"""The table that the benchmarks share, and a stopwatch."""

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from distcal.kernels.arrays import Matrix

T = TypeVar("T")

SHARES = np.array([0.18, 0.22, 0.27, 0.33])


def softmax_table(rows: int, classes: int = 4, seed: int = 0) -> Matrix:
    """Rows × classes of softmax(1.5 × standard normal), all distinct."""
    table = np.exp(1.5 * np.random.default_rng(seed).standard_normal((rows, classes)))
    table /= table.sum(axis=1, keepdims=True)
    return table


def timed(work: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result

"""Spreading a kernel over threads. Its result never depends on how many there are."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

_LEAST_VALUES = 200_000  # Under this, waking a thread costs more than it saves.

_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("pool", default=None)


@contextmanager
def using(threads: int) -> Iterator[None]:
    with ThreadPoolExecutor(threads) as pool:
        token = _pool.set((pool, threads) if threads > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)


def spread(work: Callable[[slice], None], count: int, values: int) -> None:
    """Call `work` on slices that together cover `count` independent items."""
    shared = _pool.get()
    if shared is None or values < _LEAST_VALUES:
        work(slice(0, count))
        return
    pool, threads = shared
    edges = sorted({count * k // threads for k in range(threads + 1)})
    first, *others = (slice(start, stop) for start, stop in pairwise(edges))
    waiting = [pool.submit(work, part) for part in others]
    work(first)
    for future in waiting:
        future.result()

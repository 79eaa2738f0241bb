"""Telling a job's observer when Numba compiles, which happens only on a first run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numba.core import event

from distcal.progress import Observer, Progress

COMPILING = Progress("compiling")


def reported_to(observe: Observer) -> AbstractContextManager[Any]:
    """For compiling in this process."""
    listening: AbstractContextManager[Any]
    listening = event.install_listener("numba:compile", _Listener(lambda: observe(COMPILING)))
    return listening


class _Listener(event.Listener):  # type: ignore[misc]
    def __init__(self, tell: Callable[[], None]) -> None:
        self._tell = tell

    def on_start(self, event: Any) -> None:
        self._tell()

    def on_end(self, event: Any) -> None:
        pass

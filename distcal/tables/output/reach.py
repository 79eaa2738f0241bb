"""Proof, before any work, that every worker of a joined cluster sees the files that we do.

A command may make its folders before it joins the cluster or after, and often in another module.
So both are noted in the context, and whichever comes second makes the check.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from distcal.engines.runner import Runner
from distcal.engines.workers import Workers
from distcal.errors import InputError
from distcal.storage import Location, written_whole
from distcal.tables.formats.listing import digest
from distcal.tables.output.folders import temporary_folder

OUTPUT, CHECKPOINT = "the output", "the checkpoint"
_MOST_BYTES_COMPARED = 1 << 22
_REMEDY = "Use a URL, or a disk that every worker mounts at the same path."


class _Need(NamedTuple):
    role: str
    folder: Location
    shown: Location


_NEEDS: ContextVar[tuple[_Need, ...]] = ContextVar("needs", default=())
_WORKERS: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextmanager
def needing(role: str, folder: Location, shown: Location | None = None) -> Iterator[None]:
    """Workers will write in `folder`. An error names it by its `role`, and as `shown`."""
    need = _Need(role, folder, shown or folder)
    if (workers := _WORKERS.get()) is not None:
        _require_shared(workers, need)
    with _set(_NEEDS, (*_NEEDS.get(), need)):
        yield


@contextmanager
def checking(runner: Runner) -> Iterator[None]:
    """`runner` is on a cluster that was joined."""
    workers = Workers.of(runner)
    for need in _NEEDS.get():
        _require_shared(workers, need)
    with _set(_WORKERS, workers):
        yield


def needed(role: str) -> Location | None:
    return next((need.folder for need in reversed(_NEEDS.get()) if need.role == role), None)


def require_same_table(runner: Runner, table: Location) -> None:
    ours = digest(table, _MOST_BYTES_COMPARED)
    _require(Workers.of(runner), f"read the input {table}", ours.__eq__, _digest_if_present, table)


def _require_shared(workers: Workers, need: _Need) -> None:
    """Each worker must find a folder that we just made, and we must find what it puts there."""
    with temporary_folder(need.folder, ".reach") as probe:
        _touch(probe / "client")
        task = f"write {need.role} {need.shown}"
        _require(workers, task, lambda name: (probe / name).exists(), _answer, probe)


def _require(
    workers: Workers,
    task: str,
    is_ours: Callable[[str], bool],
    look: Callable[[Location], str | None],
    place: Location,
) -> None:
    answers = workers.ask(task, look, place)
    if strangers := [who for who, seen in answers.items() if seen is None or not is_ours(seen)]:
        raise InputError(
            f"{workers.named(strangers)} cannot {task}: it does not see there what this process "
            f"sees. {_REMEDY}"
        )


def _digest_if_present(table: Location) -> str | None:
    return digest(table, _MOST_BYTES_COMPARED) if table.exists() else None


def _answer(probe: Location) -> str | None:
    if not (probe / "client").exists():
        return None
    _touch(answer := probe / uuid.uuid4().hex)
    return answer.name


def _touch(path: Location) -> None:
    with written_whole(path):
        pass


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

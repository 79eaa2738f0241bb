"""Proof, before any work, that every worker of a joined cluster sees the files that we do."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from distcal.errors import InputError
from distcal.execution.runner import Runner
from distcal.storage.folders import temporary_folder
from distcal.storage.leftovers import admit_others
from distcal.storage.paths import Location, write_bytes
from distcal.storage.patterns import Pattern
from distcal.tables.formats.listing import digest

if TYPE_CHECKING:
    from distcal.execution.workers import Workers

_MOST_BYTES_COMPARED = 1 << 22
_REMEDY = "Use a URL, or a disk that every worker mounts at the same path."


class SharedFolder(NamedTuple):
    """A folder in which workers will write."""

    folder: Location
    name: str
    """Errors call the folder by this name."""


def require_shared(runner: Runner, shared: SharedFolder) -> None:
    """Each worker must find a folder that we just made, and we must find what it puts there."""
    with temporary_folder(shared.folder, ".reach") as probe:
        write_bytes(probe / "client", b"")
        task = f"write {shared.name}"
        if isinstance(probe, Path) and not all(
            _workers(runner).ask(task, _may_enter, probe).values()
        ):
            admit_others(probe)  # Workers may run as another user.
        _require(runner, task, lambda name: (probe / name).exists(), _answer, probe)


def require_same_table(runner: Runner, table: Location) -> None:
    ours = digest(table, _MOST_BYTES_COMPARED)
    _require(runner, f"read the input {table}", ours.__eq__, _digest_if_present, table)


def _require(
    runner: Runner,
    task: str,
    is_ours: Callable[[str], bool],
    look: Callable[[Location], str | None],
    place: Location,
) -> None:
    workers = _workers(runner)
    answers = workers.ask(task, look, place)
    if failed := [who for who, seen in answers.items() if seen is None or not is_ours(seen)]:
        raise InputError(
            f"{workers.named(failed)} cannot {task}: it does not see there what this process "
            f"sees. {_REMEDY}"
        )


def _workers(runner: Runner) -> "Workers":
    from distcal.execution.dask_runner import DaskRunner  # Only a job on a cluster pays for it.
    from distcal.execution.workers import Workers

    assert isinstance(runner, DaskRunner)
    return Workers(runner.client)


def _may_enter(folder: Path) -> bool:
    return os.access(folder, os.X_OK)


def _digest_if_present(table: Location) -> str | None:
    return digest(table, _MOST_BYTES_COMPARED) if table.exists() or Pattern.of(table) else None


def _answer(probe: Location) -> str | None:
    if not (probe / "client").exists():
        return None
    write_bytes(answer := probe / uuid.uuid4().hex, b"")
    return answer.name

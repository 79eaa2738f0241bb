"""Proof, before any work, that every worker of a joined cluster sees the files that we do."""

import uuid
from collections.abc import Callable
from typing import NamedTuple

from distcal.errors import InputError
from distcal.execution.runner import Runner
from distcal.execution.workers import Workers
from distcal.storage.folders import temporary_folder
from distcal.storage.paths import Location, written_whole
from distcal.tables.formats.listing import digest

_MOST_BYTES_COMPARED = 1 << 22
_REMEDY = "Use a URL, or a disk that every worker mounts at the same path."


class SharedFolder(NamedTuple):
    """A folder in which workers will write."""

    folder: Location
    name: str
    """What an error calls it."""


def require_shared(runner: Runner, shared: SharedFolder) -> None:
    """Each worker must find a folder that we just made, and we must find what it puts there."""
    with temporary_folder(shared.folder, ".reach") as probe:
        _touch(probe / "client")
        task = f"write {shared.name}"
        _require(Workers.of(runner), task, lambda name: (probe / name).exists(), _answer, probe)


def require_same_table(runner: Runner, table: Location) -> None:
    ours = digest(table, _MOST_BYTES_COMPARED)
    _require(Workers.of(runner), f"read the input {table}", ours.__eq__, _digest_if_present, table)


def _require(
    workers: Workers,
    task: str,
    is_ours: Callable[[str], bool],
    look: Callable[[Location], str | None],
    place: Location,
) -> None:
    answers = workers.ask(task, look, place)
    if outsiders := [who for who, seen in answers.items() if seen is None or not is_ours(seen)]:
        raise InputError(
            f"{workers.named(outsiders)} cannot {task}: it does not see there what this process "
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

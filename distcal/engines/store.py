"""Solver state in a folder that every worker can reach.

    <scope>/state.json                  the last snapshot's facts, and the name of its folder
    <scope>/<name>/<part>-<chunk>.npy   its arrays

The record is replaced only when its arrays are whole, so a kill at any moment leaves a good one.
"""

import io
import json
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.solvers.engine import Chunked
from distcal.solvers.journal import Journal, Parts, Snapshot
from distcal.storage import Location, discard, write_bytes, written_whole


@dataclass(frozen=True)
class Store:
    scratch: Location | None = None
    """Removed when the run ends. State there only spares a lost worker the replay."""
    checkpoint: Location | None = None
    seconds_between_saves: float = 30.0
    """Within one task. Across partitions every save is made, since it also frees the scheduler."""

    def within(self, scope: str) -> "Store":
        scratch, checkpoint = (
            path / scope if path else None for path in (self.scratch, self.checkpoint)
        )
        return Store(scratch, checkpoint, self.seconds_between_saves)

    def journal(self, chunks: Partitions[Any]) -> Journal:
        remote = chunks.runner.name != "local"
        folder = self.checkpoint or (self.scratch if remote else None)
        if folder is None:
            return Journal()
        return _FolderJournal(folder, chunks, 0.0 if remote else self.seconds_between_saves)


class _FolderJournal(Journal):
    def __init__(self, folder: Location, chunks: Partitions[Any], pause: float) -> None:
        self._folder, self._record = folder, folder / "state.json"
        self._numbers = chunks.numbers()
        self._remote = chunks.runner.name != "local"
        self._pause, self._due = pause, time.monotonic() + pause
        self._latest: dict[str, Location] = {}

    def load(self) -> Snapshot | None:
        if not self._record.exists():
            return None
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            folder = self._latest["saved"] = self._folder / record["folder"]
            _require_whole(folder, record["parts"], len(self._numbers))
        except (ValueError, KeyError, EOFError, FileNotFoundError) as error:
            raise damaged(self._folder, error) from error
        for other in self._folder.iterdir():
            if other.is_dir() and other != folder:
                discard(other)
        parts = self._read(folder, record["parts"])
        return Snapshot(record["facts"], parts if self._remote else _held(parts))

    def save(self, snapshot: Snapshot, skippable: bool) -> Parts:
        if skippable and time.monotonic() < self._due:
            return snapshot.parts
        folder = self._write(snapshot.parts)
        record = {"folder": folder.name, "parts": list(snapshot.parts), "facts": snapshot.facts}
        write_bytes(self._record, json.dumps(record).encode())
        self._supersede("saved", folder)
        self._due = time.monotonic() + self._pause
        return self._read(folder, list(snapshot.parts)) if self._remote else snapshot.parts

    def anchor(self, parts: Parts) -> Parts:
        if not self._remote:
            return parts
        self._supersede("anchored", folder := self._write(parts))
        return self._read(folder, list(parts))

    def _write(self, parts: Parts) -> Location:
        folder = self._folder / uuid.uuid4().hex[:12]
        folder.mkdir(parents=True)
        if parts:
            self._numbers.collect(save_arrays, folder, list(parts), *parts.values())
        return folder

    def _read(self, folder: Location, names: list[str]) -> dict[str, Chunked[Any]]:
        return {name: self._numbers.view(_path, folder, name).view(_load) for name in names}

    def _supersede(self, kind: str, folder: Location) -> None:
        if kind in self._latest:
            discard(self._latest[kind])
        self._latest[kind] = folder


def damaged(place: Location, error: Exception) -> InputError:
    return InputError(
        f"The checkpoint is damaged at {place} ({error}). Delete its folder to start afresh."
    )


def save_arrays(chunk: int, folder: Location, names: list[str], *arrays: Any) -> None:
    for name, array in zip(names, arrays, strict=True):
        if isinstance(path := _path(chunk, folder, name), Path):
            np.save(path, array)
        else:
            with written_whole(path) as file:
                np.save(file, array)


def _load(path: Location) -> Any:
    if isinstance(path, Path):
        return np.load(path)
    stored = io.BytesIO(path.read_bytes())  # one request, where NumPy would make hundreds
    try:
        return np.load(stored)
    except (ValueError, EOFError) as error:
        raise damaged(path, error) from error


def _require_whole(folder: Location, names: list[str], chunks: int) -> None:
    """A file on a disk may have been cut short. At a URL it is whole or absent."""
    present = set(folder.iterdir()) if names else set()
    for path in (_path(chunk, folder, name) for name in names for chunk in range(chunks)):
        if path not in present:
            raise FileNotFoundError(f"{path.name} is missing")
        if isinstance(path, Path):
            np.load(path, mmap_mode="r")


def _path(chunk: int, folder: Location, name: str) -> Location:
    return folder / f"{name}-{chunk}.npy"


def _held(parts: Parts) -> Parts:
    return {name: part.map(np.asarray) for name, part in parts.items()}

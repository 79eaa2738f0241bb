"""Solver state in a folder that every worker can reach.

    <scope>/state.json                  the last snapshot's facts, its folder, and checksums
    <scope>/<name>/<part>-<chunk>.npy   its arrays

The record is replaced only when its arrays are whole, so a kill at any moment leaves a good one.
"""

import io
import json
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distcal.defaults import SECONDS_BETWEEN_SAVES
from distcal.errors import InputError
from distcal.problem.chunks import Chunked
from distcal.solvers.journal import Journal, Parts, Snapshot
from distcal.storage.folders import publish_bytes
from distcal.storage.paths import Location, discard, written_whole


@dataclass(frozen=True)
class Store:
    """Where a job's solvers save their state."""

    scratch: Location | None = None
    """It is removed when the run ends. State there only spares a lost worker the replay."""
    checkpoint: Location | None = None
    seconds_between_saves: float = SECONDS_BETWEEN_SAVES
    """This holds within one task. Across partitions every save is made, to free the scheduler."""

    def within(self, scope: str) -> "Store":
        scratch, checkpoint = (
            path / scope if path and scope else path for path in (self.scratch, self.checkpoint)
        )
        return Store(scratch, checkpoint, self.seconds_between_saves)

    def beside(self, name: str) -> "Store":
        """For another solve of the same rows. A journal clears the folders within its own."""
        scratch, checkpoint = (
            path.with_name(f"{path.name}.{name}") if path and name else path
            for path in (self.scratch, self.checkpoint)
        )
        return Store(scratch, checkpoint, self.seconds_between_saves)

    def journal(self, chunks: Chunked[Any], remote: bool) -> Journal:
        """`remote` says that the chunks are on a cluster, and not in this process."""
        folder = self.checkpoint or (self.scratch if remote else None)
        if folder is None:
            return Journal()
        seconds = 0.0 if remote else self.seconds_between_saves
        return _FolderJournal(folder, chunks, remote, seconds, self.checkpoint is not None)


class _FolderJournal(Journal):
    def __init__(
        self, folder: Location, chunks: Chunked[Any], remote: bool, pause: float, outlasts_job: bool
    ) -> None:
        self.outlasts_job = outlasts_job
        self._folder, self._record = folder, folder / "state.json"
        self._numbers, self._remote = chunks.numbers(), remote
        self._pause, self._due = pause, time.monotonic() + pause
        self._latest: dict[str, Location] = {}

    def load(self) -> Snapshot | None:
        if not self._record.exists():
            return None
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            folder = self._latest["saved"] = self._folder / record["folder"]
            facts, names = record["facts"], record["parts"]
            if verified := "checksum" in record or "files" in record:  # Format 1 has neither.
                stated = record.pop("checksum")
                found = self._numbers.sum(_checksums, folder, names).get()
                if stated != _checksum_of(record) or found != record["files"]:
                    raise ValueError("a checksum does not match")
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise damaged(self._folder, error) from error
        for other in self._folder.iterdir():
            if other.is_dir() and other != folder:
                discard(other)
        parts = self._read(folder, names)
        if not self._remote:  # The next save discards the files.
            parts = {name: part.kept() for name, part in parts.items()}
        return Snapshot(facts, parts, verified)

    def save(self, snapshot: Snapshot, skippable: bool) -> Parts:
        if skippable and time.monotonic() < self._due:
            return snapshot.parts
        (folder, files), names = self._write(snapshot.parts), list(snapshot.parts)
        record = {"folder": folder.name, "parts": names, "facts": snapshot.facts, "files": files}
        publish_bytes(
            self._record, json.dumps(record | {"checksum": _checksum_of(record)}).encode()
        )
        self._supersede("saved", folder)
        self._due = time.monotonic() + self._pause
        return self._read(folder, names) if self._remote else snapshot.parts

    def anchor(self, parts: Parts) -> Parts:
        if not self._remote:
            return parts
        self._supersede("anchored", folder := self._write(parts)[0])
        return self._read(folder, list(parts))

    def _write(self, parts: Parts) -> tuple[Location, list[int]]:
        """A new folder with these arrays, and their files' checksums."""
        folder = self._folder / uuid.uuid4().hex[:12]
        folder.mkdir(parents=True)
        return folder, self._numbers.sum(save_arrays, folder, list(parts), *parts.values()).get()

    def _read(self, folder: Location, names: list[str]) -> Parts:
        return {name: self._numbers.view(_path, folder, name).view(_load) for name in names}

    def _supersede(self, kind: str, folder: Location) -> None:
        if kind in self._latest:
            discard(self._latest[kind])
        self._latest[kind] = folder


class BatchJournal:
    """One journal for the strata of a task, which stores their last snapshots together."""

    def __init__(self, store: Store, here: Chunked[Any], strata: int) -> None:
        self._journal, self._here = store.journal(here, remote=False), here
        self.members: list[Journal] = [self._journal] * strata
        """Each stratum's. Only one with a task to itself is worth saving part-way."""
        self._packed = [_PackedJournal(here) for _ in range(strata)] * (strata > 1)
        if not (store.checkpoint and self._packed):
            self._packed = []
            return
        self.members = list(self._packed)
        if (saved := self._journal.load()) is not None:
            file = io.BytesIO(saved.parts["strata"].sum(bytes).get())
            for member, record in zip(self._packed, saved.facts["strata"], strict=True):
                member.facts, member.arrays = record[0], {name: np.load(file) for name in record[1]}

    def save(self) -> None:
        if not self._packed:
            return
        file = io.BytesIO()
        for member in self._packed:
            for array in member.arrays.values():
                np.save(file, array)
        records = [(member.facts, list(member.arrays)) for member in self._packed]
        packed = self._here.view(lambda _: np.frombuffer(file.getbuffer(), np.uint8))
        self._journal.save(Snapshot({"strata": records}, {"strata": packed}), skippable=False)


class _PackedJournal(Journal):
    def __init__(self, here: Chunked[Any]) -> None:
        self._here = here
        self.facts: dict[str, Any] | None = None
        self.arrays: dict[str, Any] = {}

    def load(self) -> Snapshot | None:
        parts = {name: self._here.map(lambda _, a: a, array) for name, array in self.arrays.items()}
        return None if self.facts is None else Snapshot(self.facts, parts)

    def save(self, snapshot: Snapshot, skippable: bool) -> Parts:
        if not skippable:
            self.facts = snapshot.facts
            self.arrays = {name: p.sum(np.asarray).get() for name, p in snapshot.parts.items()}
        return snapshot.parts


def damaged(place: Location, error: Exception) -> InputError:
    return InputError(
        f"The checkpoint is damaged at {place} ({error}). Delete its folder to start afresh."
    )


def _path(chunk: int, folder: Location, name: str) -> Location:
    return folder / f"{name}-{chunk}.npy"


def save_arrays(chunk: int, folder: Location, names: list[str], *arrays: Any) -> list[int]:
    checksums = []
    for name, array in zip(names, arrays, strict=True):
        np.save(encoded := io.BytesIO(), array)
        with written_whole(_path(chunk, folder, name)) as file:
            file.write(encoded.getbuffer())
        checksums.append(zlib.crc32(encoded.getbuffer()))
    return checksums


def _checksums(chunk: int, folder: Location, names: list[str]) -> list[int]:
    return [zlib.crc32(_path(chunk, folder, name).read_bytes()) for name in names]


def _checksum_of(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _load(path: Location) -> Any:
    try:  # At a URL, NumPy would make hundreds of requests where one will do.
        return np.load(path if isinstance(path, Path) else io.BytesIO(path.read_bytes()))
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(path, error) from error

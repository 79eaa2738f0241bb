"""Keeping what never changes in scratch files, when a cluster's memory cannot hold it.

Dask spills what was used least recently, and every sweep uses everything in turn. So it would
write the same unchanged arrays out again on each one. A cached value is written once, and mapped
into memory by the tasks that use it.
"""

import mmap
import pickle
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from distcal.execution.partitions import Partitions
from distcal.storage.paths import Location

T = TypeVar("T")

_ALIGNMENT = 64


class _Cached(NamedTuple):
    """All of a value but its arrays' bytes, which are all that the file holds."""

    path: Path
    skeleton: bytes
    spans: list[tuple[int, int]]


@dataclass(frozen=True)
class DiskCache:
    folder: Location | None = None
    """Reached by every worker, and removed by whoever made it. Only a disk can be mapped, so with a
    URL, as with None, values stay with Dask."""

    def keep(self, values: Partitions[T], owner: object = None) -> Partitions[T]:
        """The same values, computed once. Their files go when `owner` does, if there is one."""
        if not isinstance(self.folder, Path):
            return values.kept()
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = [self.folder / uuid.uuid4().hex for _ in values.parts]
        if owner is not None:
            weakref.finalize(owner, _remove, paths)
        return values.map(_write_cached, values.like(paths)).view(_map_cached)


def _write_cached(value: Any, path: Path) -> _Cached:
    buffers: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    spans = []
    # Renamed into place: if this task runs again, another may still have the first file mapped.
    with (draft := path.with_name(uuid.uuid4().hex)).open("wb") as file:
        for buffer in buffers:
            start = file.tell()
            spans.append((start, start + file.write(buffer.raw())))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
    draft.replace(path)
    return _Cached(path, skeleton, spans)


def _map_cached(cached: _Cached) -> Any:
    with cached.path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(
        cached.skeleton, buffers=[mapped[start:stop] for start, stop in cached.spans]
    )


def _remove(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)

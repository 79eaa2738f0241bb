"""Keeping values in scratch files, so that the workers' memory does not grow with the table.

Dask spills what was used least recently, and every pass uses everything in turn. So it would write
the same arrays out again on each one. A value here is written once, and read where it is used.
"""

import mmap
import pickle
import struct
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
        if not self.is_on_disk:
            return values.kept()
        paths = self._new_paths(len(values))
        if owner is not None:
            weakref.finalize(owner, _remove, paths)
        return values.map(_write_cached, values.like(paths)).view(fetched)

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.folder, Path)

    def stashed(self, value: Any) -> Any:
        """For a task to return in place of a large value. `fetched` gives the value back."""
        return _write_cached(value, *self._new_paths(1)) if self.is_on_disk else value

    def exchange(self, packets: Partitions[list[Any]], destinations: int) -> Partitions[list[Any]]:
        """As `Partitions.exchange`, with a file for each source and no task for a packet.

        The result depends on no earlier task, so a lost worker loses none of it.
        """
        (stem,) = self._new_paths(1)
        packets.collect(_write_packets, stem, packets.numbers())
        return packets.like(range(destinations)).view(_read_packets, stem, len(packets))

    def _new_paths(self, count: int) -> list[Path]:
        assert isinstance(self.folder, Path)
        self.folder.mkdir(parents=True, exist_ok=True)
        return [self.folder / uuid.uuid4().hex for _ in range(count)]


def _write_packets(packets: list[Any], stem: Path, source: int) -> None:
    """The file begins with the offset of each packet."""
    offsets = []
    with (draft := stem.with_name(uuid.uuid4().hex)).open("wb") as file:
        file.seek(8 * len(packets))
        for packet in packets:
            offsets.append(file.tell())
            pickle.dump(packet, file, protocol=5)
        file.seek(0)
        file.write(struct.pack(f"<{len(offsets)}q", *offsets))
    draft.replace(f"{stem}-{source}")


def _read_packets(destination: int, stem: Path, sources: int) -> list[Any]:
    packets = []
    for source in range(sources):
        with Path(f"{stem}-{source}").open("rb") as file:
            file.seek(8 * destination)
            file.seek(*struct.unpack("<q", file.read(8)))
            packets.append(pickle.load(file))
    return packets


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


def fetched(cached: Any) -> Any:
    if not isinstance(cached, _Cached):
        return cached
    with cached.path.open("rb") as file:
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(
        cached.skeleton, buffers=[mapped[start:stop] for start, stop in cached.spans]
    )


def _remove(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)

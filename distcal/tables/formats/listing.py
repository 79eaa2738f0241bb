"""The files of a table, and digests that tell whether they are still the same."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from distcal.errors import InputError
from distcal.storage.paths import Location, for_each
from distcal.storage.patterns import Pattern
from distcal.storage.urls import Url
from distcal.tables.formats.spark_log import SPARK_LOG, committed

DELTA_LOG = "_delta_log"
_LOGS = (DELTA_LOG, "_sidecars", ".hoodie")  # These say which rows a table has.
_END_BYTES = 1 << 16


class Listed(NamedTuple):
    path: Location
    name: str
    """This is the path below the table's folder or glob. It is empty for a lone file."""
    size: int
    version: str | None
    """This changes whenever the file is written. It is None if the store keeps no such record."""


def list_files(root: Location) -> list[Listed]:
    """List a table's files in the order of their paths, reading numbers in them as numbers."""
    pattern = Pattern.of(root)
    files = _matched(pattern) if pattern else _below(root)
    if files and files[0].name:
        files = _committed(pattern.base if pattern else root, files, is_whole=not pattern)
    return sorted(files, key=_natural_key)


def log_places(folder: Location, names: Iterable[str]) -> list[tuple[Location, str, str]]:
    """Find the folders that could have a log of these files: their own, and a partition's table.

    Each comes with the way down to it from `folder`, and the way down from it to `folder`.
    """
    parents = {up for name in names for up in PurePosixPath(name).parents if "=" not in up.name}
    places = [(folder / str(up), f"{up}/", "") if up.name else (folder, "", "") for up in parents]
    way = ""
    while ("=" in folder.name or folder.name == "data") and folder.parent != folder:
        way, folder = f"{folder.name}/{way}", folder.parent
        places.append((folder, "", way))
    return places


def _committed(folder: Location, files: list[Listed], is_whole: bool) -> list[Listed]:
    """Leave out the files that a Spark stream wrote but did not commit."""
    places = log_places(folder, (file.name for file in files))
    are_streams = for_each(_is_stream, [place for place, _, _ in places], at=folder)
    for place, down, up in compress(places, are_streams):
        own = {up + f.name.removeprefix(down): f for f in files if f.name.startswith(down)}
        left_out = own.keys() - committed(place, own, is_whole and not up)
        stray = {own[name].name for name in left_out}
        files = [file for file in files if file.name not in stray]
        if not files:
            raise InputError(
                f"{place / SPARK_LOG} lists none of these files, so Spark never committed them. "
                "Let the stream finish a batch, or copy the files to another folder."
            )
    return files


def _is_stream(folder: Location) -> bool:
    with suppress(InputError, PermissionError):  # Access may end at the folder that was given.
        return (folder / SPARK_LOG).is_dir()
    return False


def _below(root: Location) -> list[Listed]:
    if isinstance(root, Url):
        found = (Listed(root / file[0] if file[0] else root, *file) for file in root.files())
        return [file for file in found if _is_visible(file.name)]
    if root.is_dir():
        return [_on_disk(path, path.relative_to(root).as_posix()) for path in _walk(root, set())]
    return [_on_disk(root, "")]


def digest(root: Location, most_bytes: int, this_copy: bool = False) -> str:
    """Hash every file's name, size and bytes, if the table has at most `most_bytes`.

    Of a larger table, only the ends of the first and last files are read. `this_copy` adds each
    file's version then, so that no change goes unseen, but a copy counts as another table.
    """
    files = list_files(root)
    is_small = sum(file.size for file in files) <= most_bytes
    hashed = hashlib.sha256()
    for file in files:
        hashed.update(repr((file.name, file.size)).encode())
        if is_small or (this_copy and file.version is None):
            with file.path.open("rb") as stream:
                while block := stream.read(1 << 20):
                    hashed.update(block)
        elif this_copy:
            hashed.update(repr(file.version).encode())
        elif file is files[0] or file is files[-1]:
            with file.path.open("rb") as stream:
                hashed.update(stream.read(_END_BYTES))
                stream.seek(max(file.size - _END_BYTES, 0))
                hashed.update(stream.read())
    return hashed.hexdigest()[:32]


def _matched(pattern: Pattern) -> list[Listed]:
    if isinstance(base := pattern.base, Url):
        return [f for f in _below(base) if pattern.covers(f.name)] if base.is_dir() else []
    files: dict[str, Listed] = {}  # `**` matches a file, and also the folders above it.
    for match in map(Path, map(str, pattern.matches())):
        if _is_visible(match.relative_to(base).as_posix()):
            for path in _walk(match, set()) if match.is_dir() else [_not_dangling(match)]:
                name = path.relative_to(base).as_posix()
                files[name] = _on_disk(path, name)
    return list(files.values())


def _on_disk(path: Path, name: str) -> Listed:
    status = path.stat()  # A copy may keep the time of modification, but not that of change.
    version = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return Listed(path.absolute(), name, status.st_size, version)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield every file that is not hidden, following links: a missed file means missing rows."""
    if folder.resolve() in seen:
        raise InputError(f"{folder} leads to a folder that was already read. Remove that link.")
    seen.add(folder.resolve())
    for entry in folder.iterdir():
        if _is_hidden(entry.name):
            continue
        yield from _walk(entry, seen) if entry.is_dir() else [_not_dangling(entry)]


def _not_dangling(entry: Path) -> Path:
    if not entry.exists():
        raise InputError(f"{entry} is a link that leads nowhere. Mend it or remove it.")
    return entry


def _is_visible(name: str) -> bool:
    return name == "." or not any(map(_is_hidden, name.split("/")))


def _is_hidden(name: str) -> bool:
    """As in Spark, `_g=1` is a partition. Hadoop marks a folder on S3 with `_$folder$`."""
    is_marked = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return (is_marked and not name.startswith(_LOGS)) or name.endswith("_$folder$")


def _natural_key(file: Listed) -> tuple[list[str | int], str]:
    runs = re.split(r"([0-9]+)", file.name)
    return [int(run) if k % 2 else run for k, run in enumerate(runs)], file.name

"""Working folders, and what can be known of a path before writing to it."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

import locket  # type: ignore[import-untyped]

from distcal.errors import InputError
from distcal.storage.leftovers import private_folder
from distcal.storage.paths import Location, clipped, discard, entries, write_bytes
from distcal.storage.urls import Url

Place = TypeVar("Place", bound=Location)


@contextmanager
def temporary_folder(parent: Place, stem: str, job: Location | None = None) -> Iterator[Place]:
    """Make a folder, and remove it at the end with any new parents on a disk that stayed empty.

    On a disk it is private, and what killed runs left beside it is removed first. A URL has no
    locks to tell dead runs by, so there only those with the same `job` (a checkpoint) are.
    """
    if job is not None and isinstance(parent, Url):
        stem += f".{hashlib.sha256(os.fsencode(str(job))).hexdigest()[:8]}"
        with suppress(PermissionError):  # A folder may be writable but not readable.
            for entry in entries(parent):
                if entry.name.startswith(f"{stem}.") and entry.name.endswith(".partial"):
                    discard(entry)
    folder: Location = parent / f"{stem}.{uuid.uuid4().hex[:12]}.partial"
    if isinstance(folder, Url):
        try:
            folder.mkdir(parents=True)
            yield cast(Place, folder)
        finally:
            discard(folder)
        return
    made = [up for up in folder.parents if not up.exists()]
    try:
        with private_folder(folder) as inside:
            yield cast(Place, inside)
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def publish_bytes(path: Location, data: bytes) -> None:
    """Write a file whole, so that a later run removes the draft if this one is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(path, Url):
        write_bytes(path, data)
        return
    with temporary_folder(path.parent, f".{clipped(path.name, 100)}") as drafts:
        write_bytes(path, data, drafts)


@contextmanager
def locked(path: Location) -> Iterator[None]:
    """One process at a time checks or replaces `path`, on a disk. A killed one holds no lock."""
    if not isinstance(path, Path) or not path.parent.is_dir():
        yield
        return
    lock = path.with_name(f".{clipped(path.name, 100)}.lock")
    while True:
        with lock.open("ab") as opened, locket.lock_file(lock):
            try:  # Each holder removes the file, and a lock on a removed file keeps nobody out.
                if not os.path.samestat(os.fstat(opened.fileno()), lock.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    lock.unlink()


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def require_writable(path: Location) -> None:
    if isinstance(path, Url):
        _try_writing_beside(path)
        return
    parent = next((folder for folder in path.parents if folder.exists()), None)
    if parent is None or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path} cannot be written: {parent} is not a writable folder.")


def within(inner: Location, outer: Location) -> bool:
    if isinstance(inner, Path):
        real = os.path.realpath
        return isinstance(outer, Path) and Path(real(inner)).is_relative_to(real(outer))
    return isinstance(outer, Url) and inner.is_relative_to(outer)


def _try_writing_beside(url: Url) -> None:
    """Write a probe and delete it, because no store says beforehand what it will allow."""
    if url.is_pattern:
        raise InputError(f"{url} cannot be written: fsspec takes *, ? and [ for a pattern.")
    if (folder := url.parent) is url:
        raise InputError(f"{url} is the top of its store. Give a name inside it.")
    while not folder.is_in_bucket and folder.parent is not folder and not folder.exists():
        folder = folder.parent
    try:
        write_bytes(probe := folder / f".{uuid.uuid4().hex[:12]}.partial", b"")
    except FileNotFoundError:
        raise InputError(
            f"{url} cannot be written: its bucket does not exist. Create it, or check the URL."
        ) from None
    except InputError as error:
        raise InputError(f"{url} cannot be written. {error}") from None
    probe.unlink()

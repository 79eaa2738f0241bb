"""Working folders, and what can be known of a path before writing to it."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distcal.errors import InputError


@contextmanager
def temporary_folder(parent: Path, stem: str, job: Path | None = None) -> Iterator[Path]:
    """Removed at the end, with any folders above it that it made and that stayed empty.

    What a killed attempt left is removed first, if it had the same `job` (its checkpoint).
    """
    if job is not None:
        stem += f".{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}"
        for stale in parent.glob(f"{glob.escape(stem)}.*.partial"):
            shutil.rmtree(stale, ignore_errors=True)
    folder = parent / f"{stem}.{uuid.uuid4().hex[:12]}.partial"
    made = [path for path in folder.parents if not path.exists()]
    try:
        folder.mkdir(parents=True)
        yield folder
    finally:
        with suppress(OSError):  # Under another name, tasks still running cannot add to it.
            folder = folder.rename(folder.with_suffix(".old.partial"))
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for path in made:
                path.rmdir()


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def require_writable(path: Path) -> None:
    parent = next((folder for folder in path.parents if folder.exists()), None)
    if parent is None or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path} cannot be written: {parent} is not a writable folder.")


def within(inner: Path, outer: Path) -> bool:
    return inner.resolve().is_relative_to(outer.resolve())

"""Paths, and files that appear whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from distcal.errors import InputError, ResourceError

PathName = str | os.PathLike[str]
Location = Path
"""Where a file or a folder is. It means the same on every worker."""


def locate(path: PathName) -> Location:
    if "://" in os.fspath(path):
        raise InputError(f"{path} is a URL. Give a path on a disk that every worker can reach.")
    return Path(path).resolve()


def locate_if_given(path: PathName | None) -> Location | None:
    return None if path is None else locate(path)


@contextmanager
def written_whole(path: Location, drafts: Location | None = None) -> Iterator[IO[bytes]]:
    """The file appears complete or not at all, even if two tasks write it at once."""
    draft = (drafts or path.parent) / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Report a failing disk as worth a retry, wherever the task that met it ran."""
    try:
        yield
    except OSError as error:
        raise ResourceError(
            f"Storage failed: {error}. Check that it has room and that every worker can reach "
            "the input and the output, then run again."
        ) from error

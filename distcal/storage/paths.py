"""Paths and URLs, and files that appear whole."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from distcal.errors import DistcalError, ResourceError
from distcal.storage.redaction import redacted, redacted_url
from distcal.storage.urls import Url

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 10

PathName = str | os.PathLike[str]
Location = Path | Url
"""A location is where a file or a folder is. It means the same on every worker."""


def locate(path: PathName | Location) -> Location:
    if isinstance(path, Url):
        return path
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return Url.parse(text)
    # A `Path` would raise RuntimeError for a name that only begins with ~, or a loop of links.
    return Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111


def locate_if_given(path: PathName | None) -> Location | None:
    return None if path is None else locate(path)


def clipped(name: str, most_bytes: int) -> str:
    """The start of a name. A disk limits a name's bytes, and not its characters."""
    return os.fsencode(name)[:most_bytes].decode(errors="ignore")


def shown(path: PathName | Location) -> str:
    """Return a path as it was written, less any password or signature, for messages and records."""
    return str(path) if isinstance(path, Url) else redacted_url(os.fspath(path))


@contextmanager
def written_whole(
    path: Location, drafts: Location | None = None, durable: bool = False
) -> Iterator[IO[bytes]]:
    """The file appears complete or not at all, even if two tasks write it at once.

    Until then it is private, and in `drafts`, a folder of the same store. If `durable`, it survives
    a power cut.
    """
    if isinstance(path, Url):
        with path.written_whole(drafts if isinstance(drafts, Url) else path.parent) as file:
            yield file
        return
    folder = drafts if isinstance(drafts, Path) else path.parent
    draft = folder / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        draft.touch(exist_ok=False)  # This shows what the umask or a default ACL would give.
        usual = stat.S_IMODE(draft.stat().st_mode)
        draft.unlink()
        with open(draft, "xb", opener=partial(os.open, mode=usual & stat.S_IRWXU)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            inherit_access(draft, path)
        elif usual != stat.S_IMODE(draft.stat().st_mode):
            draft.chmod(usual)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def inherit_access(new: Path, old: Path) -> None:
    """Give `new` the mode and the group of `old`, which it is to replace, if that exists."""
    try:
        wanted = old.stat()
    except FileNotFoundError:
        return
    found, mode = new.stat(), stat.S_IMODE(wanted.st_mode)
    if found.st_gid != wanted.st_gid:
        try:
            os.chown(new, -1, wanted.st_gid)
        except OSError:  # We are not in that group, and ours must not gain its rights.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if mode != stat.S_IMODE(found.st_mode):  # A disk that has no modes may refuse the call.
        new.chmod(mode)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Report a failing disk as worth a retry, wherever the task that met it ran."""
    try:
        yield
    except OSError as error:
        raise ResourceError(
            f"Storage failed: {redacted(str(error))}. Check that it has room and that every "
            "worker can reach the input and the output, then run again."
        ) from error


def write_bytes(path: Location, data: bytes, drafts: Location | None = None) -> None:
    with written_whole(path, drafts, durable=True) as file:
        file.write(data)


def move(file: Location, target: Location) -> None:
    """Move a file within one disk or store. The target appears whole."""
    if isinstance(file, Path) and isinstance(target, Path):
        inherit_access(file, target)
    file.replace(cast(Any, target))


def entries(folder: Location) -> list[Location]:
    """List a folder. The list is empty if there is no such folder."""
    return [*folder.iterdir()] if folder.is_dir() else []


def discard(folder: Location) -> None:
    """Remove a folder of ours, as far as its storage allows: a failure here spoils no result."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with suppress(OSError, DistcalError):
            folder.remove_tree()


def for_each(function: Callable[[T], R], items: Iterable[T], at: Location) -> list[R]:
    """Requests to an object store are mostly waiting, so many are made at once."""
    if isinstance(at, Path) or not at.is_in_bucket:
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))

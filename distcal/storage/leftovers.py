"""Private folders on a disk, and the removal of what killed runs left.

    <stem>.<id>.partial/            the *shell*, which only its owner may enter
    <stem>.<id>.partial/lock        held for as long as the run lives
    <stem>.<id>.partial/<secret>/   where the run works

What is made inside has the usual modes, so a rename publishes it.
"""

import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import locket  # type: ignore[import-untyped]

from distcal.errors import DistcalError
from distcal.storage.paths import Location, discard, entries

_SHELL = re.compile(r".*\.[0-9a-f]{12}(\.old)?\.partial", re.DOTALL)
_LOCK, _INCOMING, _OUTGOING = "lock", "incoming", "outgoing"
_PASS_THROUGH = stat.S_IXGRP | stat.S_IXOTH


@contextmanager
def private_folder(shell: Path) -> Iterator[Path]:
    """Make `shell`, and give the folder inside it. Dead runs' shells beside it are removed."""
    for other in _shells(shell.parent):
        # A run locks before it makes its folder, so a shell with no folder may be a live run's.
        with suppress(OSError, locket.LockError):
            if (other / _LOCK).is_file() and any(entry.is_dir() for entry in other.iterdir()):
                with locket.lock_file(other / _LOCK, timeout=0):
                    pass
                _remove(other)
    is_sheltered = any(map(_is_ours, shell.parents))
    try:
        shell.mkdir(stat.S_IRWXU | _PASS_THROUGH * is_sheltered, parents=True)
        with locket.lock_file(shell / _LOCK):
            (folder := shell / uuid.uuid4().hex).mkdir()
            yield folder
    finally:
        _remove(shell)


def admit_others(folder: Path) -> None:
    """Let in other users who are told this path. They cannot list its shells to find it."""
    for shell in filter(_is_ours, folder.parents):
        shell.chmod(stat.S_IMODE(shell.stat().st_mode) | _PASS_THROUGH)


def swap_folder(staged: Path, output: Path) -> None:
    """Replace a folder with one from a private folder. The caller holds the output's lock."""
    incoming = staged.rename(staged.with_name(_INCOMING))
    (old := staged.with_name(_OUTGOING) / output.name).parent.mkdir()
    try:
        if output.exists():
            output.rename(old)
        incoming.rename(output)
    finally:
        if old.exists() and not output.exists():
            old.rename(output)


def undo_broken_swap(output: Path) -> None:
    """Put back a folder that a killed run had moved aside. The caller holds the output's lock."""
    for shell in () if output.exists() else _shells(output.parent):
        for old in _sole_copies(shell):
            if old.name == output.name and not output.exists():
                old.rename(output)


def discard_idle(parent: Location, names: re.Pattern[str], seconds: float) -> list[Location]:
    """Remove the folders so named that nothing has written to for so long, and list them.

    This is for folders that must outlive their run, so that no lock can show which are wanted.
    """
    removed, since = [], time.time() - seconds
    failures = OSError, DistcalError, NotImplementedError  # Some stores keep no times.
    with suppress(*failures):
        for folder in entries(parent):
            with suppress(*failures):
                if names.fullmatch(folder.name) and all(at < since for at in _writes(folder)):
                    discard(folder)
                    removed += [folder] * (not folder.exists())
    return removed


def _writes(folder: Location) -> Iterator[float]:
    if isinstance(folder, Path):
        return (path.lstat().st_mtime for path in [folder, *folder.rglob("*")])
    return ((folder / name).modified() for name, *_ in folder.files())


def _sole_copies(shell: Path) -> list[Path]:
    """Outputs that were moved aside, and whose replacement never took their place."""
    return [
        old for new in shell.glob(f"*/{_INCOMING}") for old in new.parent.glob(f"{_OUTGOING}/*")
    ]


def _shells(parent: Path) -> list[Path]:
    return list(filter(_is_ours, parent.glob("*.partial")))


def _is_ours(path: Path) -> bool:
    """Whether it is a shell of this user's. Another user's could hold links that lead anywhere."""
    if _SHELL.fullmatch(path.name):
        with suppress(OSError):
            found = path.lstat()
            return stat.S_ISDIR(found.st_mode) and (os.name == "nt" or found.st_uid == os.geteuid())
    return False


def _remove(shell: Path) -> None:
    """As far as the disk allows. The lock goes last, so that a later run can finish the work."""
    with suppress(OSError):
        if _sole_copies(shell):
            return
        with suppress(OSError):  # Under another name, tasks still running cannot add to it.
            name = shell.name.removesuffix(".partial").removesuffix(".old")
            shell = shell.rename(shell.with_name(f"{name}.old.partial"))
        for folder in filter(Path.is_dir, shell.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        if not any(map(Path.is_dir, shell.iterdir())):
            shutil.rmtree(shell)

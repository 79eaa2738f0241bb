"""Globs, such as `scores/year=202*/*.parquet`, which stand for every file that they match."""

import glob
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from distcal.storage.folders import within
from distcal.storage.paths import Location
from distcal.storage.urls import Url


@dataclass(frozen=True)
class Pattern:
    """As in a shell, `**` is any number of folders. A matched folder stands for all below it."""

    base: Location
    """This is the folder above the first wildcard."""
    parts: tuple[str, ...]

    @classmethod
    def of(cls, path: Location) -> "Pattern | None":
        """Return None for a plain path. A name that exists is plain, whatever its characters."""
        if isinstance(path, Url) and re.match(r"https?:|.*(\?|::)", str(path)):
            return None  # These cannot be listed, or have a query.
        base, parts = path, list[str]()
        while glob.has_magic(str(base)) and base.parent != base and not base.exists():
            base, parts = base.parent, [base.name, *parts]
        return cls(base, tuple(parts)) if any(map(glob.has_magic, parts)) else None

    def covers(self, name: str) -> bool:
        """Say whether a path below `base` is matched, or lies in a folder that is."""
        return _begins_with(name.split("/"), self.parts)

    def matches(self) -> list[Location]:
        if isinstance(base := self.base, Url):
            files = base.files() if base.is_dir() else []
            names = [name for name, *_ in files if self.covers(name)]
        else:  # `Path.glob` does not follow links through `**`, and so would miss rows.
            names = glob.glob("/".join(self.parts), root_dir=base, recursive=True)  # noqa: PTH207
        return [base / name for name in names]


def lies_in(path: Location, table: Location) -> bool:
    """Say whether a file at `path` would be part of a table, which may be a glob."""
    if (pattern := Pattern.of(table)) is None:
        return within(path, table)
    name = Path(os.path.relpath(str(path), str(pattern.base))).as_posix()
    return within(path, pattern.base) and pattern.covers(name)


def overlap(written: Location, read: Location) -> bool:
    """Say whether writing one would change the other, which may be a glob."""
    pattern = Pattern.of(read)
    paths = [read] if pattern is None else pattern.matches()
    return lies_in(written, read) or any(within(path, written) for path in paths)


def _begins_with(names: list[str], parts: tuple[str, ...]) -> bool:
    if not parts:
        return True
    if parts[0] == "**":
        return any(_begins_with(names[k:], parts[1:]) for k in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], parts[0]) and _begins_with(names[1:], parts[1:])

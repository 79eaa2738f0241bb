"""The package's own source, and digests of it, which tell two builds of one version apart."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parent
_SOURCE_NAME = re.compile(r"(\w+/)*\w+\.(py|pyi|html|css)")  # Not an editor's backups.
_IMPORT = re.compile(r"from (distcal[\w.]*) import (\([^)]*|.*)")  # Parsing would slow every start.


def _read(name: str) -> bytes:
    return (_ROOT / name).read_bytes().replace(b"\r\n", b"\n")


def _digest(sources: Iterable[tuple[str, bytes]]) -> str:
    digest = hashlib.sha256()
    for name, text in sorted(sources):
        digest.update(f"{name} {len(text)}\n".encode() + text)
    return digest.hexdigest()[:16]


# Read as the package is imported. After an upgrade, a running process still has the old code.
_NAMES = (path.relative_to(_ROOT).as_posix() for path in _ROOT.rglob("*.*"))
_SOURCES = {name: _read(name) for name in _NAMES if _SOURCE_NAME.fullmatch(name)}

BUILD = _digest(_SOURCES.items())
"""The same for a checkout and its wheel, on any system."""


def reach(module: str) -> set[str]:
    """A module and those of the package that it imports, directly or not."""
    found, waiting = set(), {module}
    while waiting:
        found.add(module := waiting.pop())
        if _file_of(module):
            waiting |= _imported_by(module) - found
    return found


@cache
def reach_digest(module: str) -> str:
    return _digest((name, _SOURCES[name]) for name in map(_file_of, reach(module)) if name)


def is_unchanged(module: str) -> bool:
    """Whether a module's reach is on disk as it was when the package was imported."""
    try:
        return all(name and _read(name) == _SOURCES[name] for name in map(_file_of, reach(module)))
    except OSError:
        return False


def _file_of(module: str) -> str | None:
    package, *parts = module.split(".")
    names = "/".join(parts) + ".py", "/".join([*parts, "__init__.py"])
    return next((name for name in names if name in _SOURCES and package == "distcal"), None)


@cache
def _imported_by(module: str) -> set[str]:
    """An imported name is a module, or else belongs to the one that it is imported from."""
    return {
        f"{origin}.{name}" if _file_of(f"{origin}.{name}") else origin
        for origin, names in _IMPORT.findall(_SOURCES[str(_file_of(module))].decode())
        for name in re.findall(r"\w+", names)
    }

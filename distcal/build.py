"""The package's own source, and digests of it, which tell two builds of one version apart."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

_ROOT = Path(__file__).parent
_SOURCE_NAME = re.compile(r"(\w+/)*\w+\.(py|pyi|html|css)")  # Not an editor's backups.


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

"""A copy of a file, in a form that tasks can read in pieces."""

import uuid
from collections.abc import Callable
from typing import IO

from distcal.storage import Location, written_whole


class Spooled:
    """Written when first wanted, and once for each job's folder."""

    def __init__(self, suffix: str, write: Callable[[IO[bytes]], None]) -> None:
        self._name, self._write = f"input-{uuid.uuid4().hex[:12]}{suffix}", write

    def location(self, spool: Callable[[], Location]) -> Location:
        path = spool() / self._name
        if not path.exists():
            with written_whole(path) as file:
                self._write(file)
        return path

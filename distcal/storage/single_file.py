"""Results that are one small file. They appear whole, and replace nothing unasked."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from distcal.errors import InputError
from distcal.storage.folders import locked, publish_bytes, require_writable
from distcal.storage.paths import Location, PathName, locate, shown, storage_errors
from distcal.storage.patterns import overlap
from distcal.storage.urls import Url


@dataclass(frozen=True)
class SingleFile:
    path: Location
    flag: str
    overwrite: bool

    def require_free(self, inputs: Sequence[PathName | Location] = ()) -> None:
        """Refuse, before any work, what could not or should not be written afterwards."""
        path = self.path
        with storage_errors():
            require_writable(path)
            if path.is_dir():
                raise InputError(f"{path} is a folder. Give {self.flag} the path of a file.")
            for read in map(locate, inputs):
                if overlap(path, read):
                    raise InputError(
                        f"Writing {path} would change the input {read}. Choose another path."
                    )
            if path.exists() and not self.overwrite:
                raise InputError(f"{path} exists. Add --overwrite, or choose another {self.flag}.")

    def write(self, content: bytes) -> None:
        with storage_errors():
            require_writable(self.path)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path):
                self.require_free()  # Another job may have written it meanwhile.
                publish_bytes(self.path, content)


def side_file(
    path: PathName | None, flag: str, suffix: str, overwrite: bool, others: Iterable[Any]
) -> SingleFile | None:
    """Check an optional output now. `others` are the other paths that the job reads or writes."""
    if path is None:
        return None
    file = SingleFile(locate(path), flag, overwrite)
    if file.path.suffix.lower() != suffix:
        raise InputError(f"{flag} must name a file that ends in {suffix}, not {shown(path)}.")
    file.require_free([other for other in others if isinstance(other, str | os.PathLike | Url)])
    return file

"""A result that is one small file. It appears whole, and replaces nothing unasked."""

from collections.abc import Sequence
from dataclasses import dataclass

from distcal.errors import InputError
from distcal.storage import Location, PathName, locate, storage_errors, write_bytes
from distcal.tables.output.folders import locked, require_writable, within


@dataclass(frozen=True)
class SingleFile:
    path: Location
    flag: str
    overwrite: bool

    def require_free(self, inputs: Sequence[PathName] = ()) -> None:
        """Refuse, before any work, what could not or should not be written afterwards."""
        path = self.path
        with storage_errors():
            require_writable(path)
            for read in map(locate, inputs):
                if within(path, read):
                    raise InputError(
                        f"Writing {path} would change the input {read}. Choose another path."
                    )
            if path.is_dir():
                raise InputError(f"{path} is a folder. Give {self.flag} the path of a file.")
            if path.exists() and not self.overwrite:
                raise InputError(f"{path} exists. Add --overwrite, or choose another {self.flag}.")

    def write(self, content: bytes) -> None:
        with storage_errors():
            require_writable(self.path)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path):
                self.require_free()  # Another job may have written it meanwhile.
                write_bytes(self.path, content)

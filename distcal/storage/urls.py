"""A file or a folder at an fsspec URL, with the methods of `Path` that distcal uses.

A bare `UPath` prints its password, answers from listings that another process has made stale,
takes a lost store for an absent file, and creates a bucket when asked for a folder.
"""

import glob
import io
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, cast

from distcal.storage.redaction import redacted_url
from distcal.storage.url_errors import explained

if TYPE_CHECKING:
    from upath import UPath

_READ_AHEAD = 1 << 20  # S3's default of 50 MB would fetch every column to read one
_VERSION_FIELDS = ("ETag", "etag", "mtime")


class Stat(NamedTuple):
    st_size: int


@dataclass(frozen=True, repr=False)
class Url:
    _path: "UPath"
    _text: str = field(compare=False)
    """This is the URL as the user wrote it. A `UPath` may forget the host."""

    @classmethod
    def parse(cls, text: str) -> "Url":
        from upath import UPath  # Only jobs with URLs pay for the import.

        text = text if "?" in text or text.endswith("://") else text.removesuffix("/")
        with explained(text):
            return cls(UPath(text), text)

    def __str__(self) -> str:
        return redacted_url(self._text)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        return Url(self._path / name, f"{self._text.removesuffix('/')}/{name}")

    @property
    def parent(self) -> "Url":
        if self._path.parent == self._path:
            return self
        return Url(self._path.parent, self._text.removesuffix(f"/{self._path.name}"))

    @property
    def name(self) -> str:
        return str(self).partition("?")[0].partition("::")[0].rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def is_relative_to(self, other: "Url") -> bool:
        return self._path.is_relative_to(other._path)

    @property
    def is_pattern(self) -> bool:
        return glob.has_magic(self._path.path)

    @property
    def is_in_bucket(self) -> bool:
        """Say whether this is on an object store, where a folder is only a prefix of names."""
        from upath.implementations.cloud import CloudPath

        return isinstance(self._path, CloudPath)

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> Stat:
        with self._store() as (fs, key):
            return Stat(fs.size(key))

    def modified(self) -> float:
        """When a file was last written, in seconds since 1970."""
        with self._store() as (fs, key):
            return float(fs.modified(key).timestamp())

    def iterdir(self) -> list["Url"]:
        with self._store() as (fs, key):
            paths = {path.rstrip("/") for path in fs.ls(key, detail=False)} - {key.rstrip("/")}
        return [self / path.rpartition("/")[2] for path in sorted(paths)]

    def files(self) -> list[tuple[str, int, str | None]]:
        """List each file's relative name, size and version, all from one listing of the store."""
        with self._store() as (fs, key):
            if (info := fs.info(key))["type"] == "file":
                return [("", info["size"], _version(info))]
            prefix = f"{key.rstrip('/')}/"
            return [
                (name.removeprefix(prefix), info["size"] or fs.size(name), _version(info))
                for name, info in fs.find(key, detail=True).items()
                if name.startswith(prefix) and not name.endswith("/")
            ]

    def remove_tree(self) -> None:
        with self._store() as (fs, key):
            fs.rm(key, recursive=True)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        if not self.is_in_bucket:
            with self._store() as (fs, key):
                fs.makedirs(key, exist_ok=True)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            with self._store() as (fs, key):
                fs.rm_file(key)

    def replace(self, target: "Url") -> None:
        """Move a file within its store. On an object store that is a copy, which appears whole."""
        with self._store() as (fs, key):
            if self.is_in_bucket:  # `mv` would first list both, in case they are folders.
                fs.cp_file(key, target._path.path)
                fs.rm_file(key)
            else:
                fs.mv(key, target._path.path)

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """Open the file for reading. To write, use `written_whole`."""
        if mode != "rb":
            raise ValueError(f"A URL cannot be opened with mode {mode!r}.")
        with self._store() as (fs, key):
            return io.BufferedReader(_Reader(fs.open(key, mode, _READ_AHEAD), self._text))

    def read_bytes(self) -> bytes:
        with self._store() as (fs, key):
            return bytes(fs.cat_file(key))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    @contextmanager
    def written_whole(self, drafts: "Url") -> Iterator[IO[bytes]]:
        """An object appears only when its upload ends, so only other stores need a draft."""
        draft = self if self.is_in_bucket else drafts / f".{uuid.uuid4().hex[:12]}.partial"
        with draft._store() as (fs, key):
            file = fs.open(key, "wb")
        try:
            yield cast(IO[bytes], _Upload(file, self._text))
            with explained(self._text):
                file.close()
            if draft is not self:
                draft.replace(self)
        except BaseException:
            with suppress(Exception):  # The first failure is the one to report.
                if draft is self:
                    file.closed = True  # Or collecting it would end the upload.
                    file.discard()
                else:
                    file.close()
                    draft.unlink()
            raise

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError), self._store() as (fs, key):
            return str(fs.info(key)["type"])
        return None

    @contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        with explained(self._text):
            self._path.fs.invalidate_cache()
            yield self._path.fs, self._path.path


def _version(info: dict[str, Any]) -> str | None:
    return next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), None)


class _Reader(io.RawIOBase):
    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url = file, url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        with explained(self._url):
            self._file.seek(offset, whence)
            return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        with explained(self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        with explained(self._url):
            return bytes(self._file.read())

    def close(self) -> None:
        super().close()
        with explained(self._url):
            self._file.close()


class _Upload(io.RawIOBase):
    """A file being uploaded. Closing it publishes nothing, as a failing library may close it."""

    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url = file, url

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        with explained(self._url):
            self._file.write(data)
        return memoryview(data).nbytes

"""A table that can be read in pieces, each by the task that needs it."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from distcal.execution.disk_cache import DiskCache
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import Limits
from distcal.kernels.arrays import Integers
from distcal.storage.paths import Location, written_whole
from distcal.tables.validation.faults import RowNumbers


class Piece(Protocol):
    """A piece is a run of a table's rows. For a file, it holds only where to find them."""

    @property
    def rows(self) -> int: ...

    def read(self, columns: Sequence[str] | None = None) -> pa.Table: ...


class Source(Protocol):
    name: str
    """Messages call the table by this name."""
    schema: pa.Schema
    from_text: bool
    """This is true if the columns are text because the format has no types."""
    stored_bytes: int
    row_bytes: int
    """One row takes about this much memory."""

    def cheap_to_reread(self, most_rows: int) -> bool:
        """Say whether reading a piece again costs less than keeping it."""

    def split(self, most_rows: int, spool: Callable[[], Location]) -> Sequence[Piece]:
        """Cut the table into pieces, in row order, none of them empty.

        `spool` makes a folder that every worker reaches and that lasts as long as the job, for a
        file that cannot be read in pieces as it is.
        """


@dataclass(frozen=True)
class Table:
    """A table in pieces, on the runner that will work on it."""

    name: str
    schema: pa.Schema
    pieces: Partitions[Piece]
    sizes: Sequence[int]
    limits: Limits
    cheap_to_reread: bool = True
    origins: Partitions[Integers] | None = None
    """If rows were skipped, this gives each remaining row's place in the user's table."""

    cache: DiskCache = field(default=DiskCache(), kw_only=True)

    @property
    def first_rows(self) -> Partitions[int]:
        return self.pieces.like(accumulate(self.sizes[:-1], initial=0))

    @property
    def row_numbers(self) -> Partitions[RowNumbers]:
        """Messages use these numbers, because they must count rows as the user does."""
        return self.first_rows if self.origins is None else self.origins


@dataclass(frozen=True)
class ArrowPiece:
    table: pa.Table

    @property
    def rows(self) -> int:
        return int(self.table.num_rows)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self.table if columns is None else self.table.select(list(columns))


def read_piece(piece: Piece, names: Sequence[str]) -> pa.Table:
    return piece.read(names)


def slice_of(table: pa.Table, start: int, length: int) -> ArrowPiece:
    # A copy, because pickling a slice would ship all of the table behind it.
    whole = length == table.num_rows
    return ArrowPiece(table if whole else table.take(np.arange(start, start + length)))


class Spooled:
    """A copy of a file that tasks can read in pieces. It is written when first wanted."""

    def __init__(self, suffix: str, write: Callable[[IO[bytes]], None]) -> None:
        self._name, self._write = f"input-{uuid.uuid4().hex[:12]}{suffix}", write

    def location(self, spool: Callable[[], Location]) -> Location:
        path = spool() / self._name
        if not path.exists():
            with written_whole(path) as file:
                self._write(file)
        return path

"""Setting bad rows aside, and putting empty results in their places."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.options import InputKind
from distcal.tables.formats.source import Piece, Table
from distcal.tables.validation.scan import Raw, bad_rows, bad_weights


@dataclass(frozen=True)
class Losses(Mergeable):
    """What the skipped rows held, in each stratum."""

    rows: Integers
    weights: Vector
    unweighed: Integers
    """The rows whose weight is itself the trouble."""
    heaviest: Annotated[float, max]
    """Of all rows."""


class Skipped:
    """`whole` and `inputs` are of all rows. A piece with no good row leaves no chunk."""

    def __init__(
        self,
        whole: Table,
        inputs: Partitions[pa.Table],
        raw: Partitions[Raw],
        kind: InputKind,
        strata: int,
    ) -> None:
        self.whole, self.inputs = whole, inputs
        self._places = raw.map(_places, kind)
        losses = raw.sum(_losses, self._places, strata)
        self._counts: list[int] = self._places.collect(len)
        self._chunks = [k for k, size in enumerate(whole.sizes) if self._counts[k] < size]
        self.rows, self.losses = sum(self._counts), losses.get()

    def kept_table(self) -> Table:
        whole = self.whole
        numbers = self._places.view(_row_numbers, whole.first_rows, whole.pieces.like(whole.sizes))
        return replace(
            whole,
            pieces=whole.pieces.view(_KeptRows, self._places).subset(self._chunks),
            sizes=[whole.sizes[k] - self._counts[k] for k in self._chunks],
            origins=numbers.subset(self._chunks),
        )

    def kept(self, values: Partitions[Any]) -> Partitions[Any]:
        """Of each piece's `Raw` or Arrow table."""
        return values.view(_without, self._places).subset(self._chunks)

    def restored(self, q: Partitions[Matrix], classes: int) -> Partitions[Matrix]:
        """Results for every piece of `whole`, with NaN in the skipped rows."""
        parts = dict(zip(self._chunks, q.parts, strict=True))
        spread = q.like(parts.get(k, np.empty((classes, 0))) for k in range(len(self._counts)))
        return spread.view(_with_gaps, self._places)

    def by_chunk(self, writes: Partitions[None]) -> Partitions[None]:
        """Work on every piece of `whole`, shared out among the chunks that were kept."""
        edges = [0, *self._chunks[1:], len(writes)]
        return writes.like(writes.parts[a:b] for a, b in pairwise(edges)).view(_all_done)


@dataclass(frozen=True)
class _KeptRows:
    piece: Piece
    places: Integers

    @property
    def rows(self) -> int:
        return self.piece.rows - len(self.places)

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return _without(self.piece.read(columns), self.places)


def _places(raw: Raw, kind: InputKind) -> Integers:
    return np.flatnonzero(bad_rows(raw, kind))


def _losses(raw: Raw, places: Integers, strata: int) -> Losses:
    unweighed = bad_weights(raw.weight)
    weight = np.where(unweighed, 0.0, raw.weight)
    of = raw.strata[places]
    return Losses(
        np.bincount(of, minlength=strata)[:strata],
        np.bincount(of, weight[places], strata)[:strata].astype(np.float64),
        np.bincount(of[unweighed[places]], minlength=strata)[:strata],
        float(weight.max()),
    )


def _without(values: Any, places: Integers) -> Any:
    if not len(places):
        return values
    if not isinstance(values, Raw):
        return values.take(np.delete(np.arange(len(values)), places))
    kept = np.delete(np.arange(len(values.weight)), places)
    return Raw(values.values.take(kept, axis=1), values.weight[kept], values.strata[kept])


def _row_numbers(places: Integers, first_row: int, rows: int) -> Integers:
    return np.delete(np.arange(first_row, first_row + rows), places)


def _with_gaps(q: Matrix, places: Integers) -> Matrix:
    return np.insert(q, places - np.arange(len(places)), np.nan, axis=1) if len(places) else q


def _all_done(writes: list[None]) -> None:
    pass

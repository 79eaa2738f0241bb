"""The first pass: check the rows, and sum every column of weights into the margins' cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector, add_each
from distcal.kernels.hashing import DistinctCounter, fingerprint, group_identical, hash_rows
from distcal.kernels.sums import sums_by
from distcal.notes import MOST_NAMED, coded, some
from distcal.options import OnBadRow
from distcal.solvers.replicates import are_multipliers
from distcal.solvers.weighting import Units
from distcal.tables.formats import caps
from distcal.tables.formats.parquet_source import with_codes
from distcal.tables.formats.source import Piece, Table, read_piece
from distcal.tables.formats.tags import tag
from distcal.tables.levels import Key, describe
from distcal.tables.validation.columns import require_numeric
from distcal.tables.validation.faults import Faults
from distcal.totals.margin import Margin
from distcal.weighting.survey import RowReader, SurveyColumns, SurveyRows, is_missing

MOST_SUMS = 100_000_000  # cells × columns of weights, which one process holds
_ROWS_JUDGED = 4_000  # to tell whole replicate weights from multipliers


@dataclass(frozen=True)
class Pooled:
    """Sums for each distinct column of keys."""

    keys: Matrix
    sums: Matrix

    @classmethod
    def of(cls, keys: NDArray[Any], sums: Iterable[Vector]) -> "Pooled":
        firsts, group = group_identical(keys := np.ascontiguousarray(keys, np.float64))
        return cls(keys[:, firsts], np.array([sums_by(group, len(firsts), own) for own in sums]))

    def __add__(self, other: "Pooled") -> "Pooled":
        return self.of(np.hstack([self.keys, other.keys]), np.hstack([self.sums, other.sums]))


def _within_limits(cells: Pooled) -> Pooled:
    if (count := cells.keys.shape[1]) > (most := min(caps.STRATA, MOST_SUMS // len(cells.sums))):
        raise InputError(
            f"The margins cross in at least {count:,} cells, and the limit for this job is "
            f"{most:,}. Merge some levels, leave a margin out, or give fewer --replicates at once."
        )
    return cells


@dataclass(frozen=True)
class _Strays(Mergeable):
    """A margin's levels that have rows and no line."""

    rows: int
    first_few: Annotated[list[Key], lambda a, b: sorted({*a, *b})[: MOST_NAMED + 1]]


@dataclass(frozen=True)
class _Count(Mergeable):
    cells: Annotated[Pooled, lambda a, b: _within_limits(a + b)]
    """By levels: the rows, each column of weights, and the main weight times each x and x²."""
    fingerprint: Annotated[int, lambda a, b: (a + b) % 2**64]
    distinct: DistinctCounter
    faults: Faults
    strays: Annotated[tuple[_Strays, ...], add_each]
    signed: Annotated[bool, max]
    judged: Annotated[Matrix, lambda a, b: np.hstack([a, b])]
    """Every column of weights, in evenly spaced rows."""


@dataclass(frozen=True)
class Census:
    """A checked table, and its cells."""

    table: Table
    columns: SurveyColumns
    inputs: Partitions[pa.Table]
    rows: Partitions[SurveyRows]
    offsets: Integers
    levels: Integers
    """Margins × cells: the total that each cell counts toward."""
    sums: Matrix
    fingerprint: int
    distinct_rows: int
    notes: list[str]
    signed: bool
    """Whether some replicate weight is negative."""

    @property
    def cells(self) -> Units:
        """The cells as units, under the margins that are not numeric."""
        count, margins = self.levels.shape[1], len(self.levels) - len(self.columns.numeric)
        start, x = self.sums[1 : 1 + len(self.columns.results)], np.empty((0, count))
        return Units(int(self.offsets[-1]), self.levels[:margins], np.arange(count), start, x)

    @property
    def moments(self) -> Matrix:
        """2 × numeric margins × cells: the sums of the main weight times x, and times x²."""
        return self.sums[1 + len(self.columns.results) :].reshape(2, -1, self.levels.shape[1])

    @property
    def before(self) -> Vector:
        """Each total, under the main starting weight."""
        totals = self.by_total(self.sums[1])
        for own, moment in zip(self.levels[len(self.cells.levels) :], self.moments[0], strict=True):
            totals[own] = self.by_total(moment)[own]
        return totals

    def by_total(self, of_cells: Matrix) -> Matrix:
        """Sum a value of each cell into each of its totals."""
        values = np.tile(of_cells, len(self.levels))
        return sums_by(self.levels.ravel(), int(self.offsets[-1]), values)


def take_census(
    table: Table, columns: SurveyColumns, margins: Sequence[Margin], on_bad_row: OnBadRow
) -> Census:
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.plain.numbers)
    levels = [name for name in columns.categories if name not in columns.plain.numbers]
    inputs = table.pieces.view(with_codes, levels).view(read_piece, columns.plain.inputs)
    spacing = (sum(table.sizes) // _ROWS_JUDGED) | 1

    def counted(reader: RowReader) -> tuple[Partitions[SurveyRows], _Count]:
        rows = inputs.view(reader.rows)
        rows = rows.kept() if len(rows) == 1 or not table.cheap_to_reread else rows
        return rows, rows.sum(_count, table.pieces, table.first_rows, reader, spacing).get()

    # A clean table takes one pass. Only one whose levels are spelled otherwise pays for more.
    reader = RowReader.of(table.name, table.schema, columns, margins)
    rows, found = counted(reader)
    indices = [
        index.respelled(inputs.collect(index.spellings, table.first_rows)) or index
        if strays.rows
        else index
        for index, strays in zip(reader.indices, found.strays, strict=True)
    ]
    if indices != reader.indices:
        rows, found = counted(replace(reader, indices=indices))

    faults, kept, every = found.faults, int(found.cells.sums[0].sum()), sum(table.sizes)
    if on_bad_row == "refuse" or not faults.skippable:
        faults.refuse(table.name)
    _require_listed(table.name, margins, found.strays)
    if not kept:
        raise InputError(f"{table.name} has no rows but bad ones: {faults.in_brief()}.")
    if not (np.isfinite(found.cells.sums).all() and found.cells.sums[1].any()):
        raise InputError(
            f"The weights of {table.name} sum to 0, or its numbers are too large to add up. Check "
            "--weight."
        )
    if columns.replicates:
        _require_whole_weights(columns, found.judged)
    notes = coded("file_layout", tag(table.schema, "notes", []))
    notes += [note for margin in margins for note in margin.notes]
    if kept < every:
        notes.append(faults.as_note(every - kept, every))
    cells = found.cells.keys.astype(np.int64), found.cells.sums
    seen = found.fingerprint, found.distinct.estimate
    return Census(table, columns, inputs, rows, reader.offsets, *cells, *seen, notes, found.signed)


def _count(
    rows: SurveyRows, piece: Piece, first_row: int, reader: RowReader, spacing: int
) -> _Count:
    units, faults = rows.units, Faults()
    strays = [_Strays(0, [])] * len(reader.indices)
    kept = np.bincount(units.cell, None if rows.bad is None else ~rows.bad)
    if rows.bad is not None:
        table = piece.read(reader.columns.plain.inputs)
        faults, cells = reader.faults(rows, table, first_row), table.take(rows.firsts)
        for m, index in enumerate(reader.indices):
            if (unlisted := rows.unlisted[m]).any():
                unlisted = unlisted & ~np.any([is_missing(cells[name]) for name in index.by], 0)
                named = index.unknown_strata(cells, (unlisted * index.unknown).astype(np.uint32))
                strays[m] = _Strays(int(unlisted[units.cell].sum()), named)
    with np.errstate(over="ignore", invalid="ignore"):  # It is refused once it is all summed.
        moment = units.start[0] * units.x
        terms = *units.start, *moment, *(moment * units.x)
        sums = np.array([kept, *(sums_by(units.cell, len(kept), own) for own in terms)])
    levels = units.levels.astype(np.float64)
    hashes = hash_rows(levels)[units.cell] ^ hash_rows(units.start)
    hashes += hash_rows(units.x) if len(units.x) else 0
    return _Count(
        _within_limits(Pooled.of(levels[:, kept > 0], sums[:, kept > 0])),
        fingerprint(hashes, [], first_row),
        DistinctCounter.of(hashes),
        faults,
        tuple(strays),
        units.signed,
        units.start[:, -first_row % spacing :: spacing].copy(),
    )


def _require_whole_weights(columns: SurveyColumns, weights: Matrix) -> None:
    main, replicates = weights[0], weights[1:]
    if (found := are_multipliers(main, replicates)).any():
        names = [repr(columns.replicates[k]) for k in np.flatnonzero(found)]
        raise InputError(
            f"These replicates hold multipliers of {columns.weight!r}, and not whole weights: "
            f"{some(names)}. They average {replicates[found].mean():.3g} and do not follow "
            f"{columns.weight!r}, which averages {main.mean():.3g}, so they would give wrong "
            f"standard errors. Multiply each by {columns.weight!r}, row by row. If they are whole "
            "weights on another scale, scale them to its sum instead."
        )


def _require_listed(table: str, margins: Sequence[Margin], strays: Sequence[_Strays]) -> None:
    complaints = [
        f"{table} has {own.rows:,} row{'s' * (own.rows > 1)} in levels that have no total in "
        f"{margin.name}: {some([describe(margin.by, key) for key in own.first_few], False)}."
        for margin, own in zip(margins[1:], strays[1:], strict=True)
        if own.rows
    ]
    if complaints:
        remedy = "Make the names agree, or add those levels. A blank total leaves one free."
        raise InputError("\n".join([*complaints, remedy]))

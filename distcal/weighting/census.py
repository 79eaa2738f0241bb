"""The first pass: check the rows, and sum every column of weights into the margins' cells."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Positions, Vector, add_each
from distcal.kernels.hashing import DistinctCounter, fingerprint, group_identical, hash_rows
from distcal.kernels.sums import sums_by
from distcal.notes import MOST_NAMED, coded, some
from distcal.options import OnBadRow
from distcal.solvers.replicates import are_multipliers
from distcal.solvers.units import Units
from distcal.tables.formats import caps
from distcal.tables.formats.parquet_source import with_codes
from distcal.tables.formats.source import Piece, Table, read_piece
from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_printable
from distcal.tables.levels import Key, describe
from distcal.tables.validation.columns import require_numeric
from distcal.tables.validation.faults import Faults
from distcal.totals.margin import Margin
from distcal.weighting.columns import SurveyColumns
from distcal.weighting.design import Design
from distcal.weighting.method import WeightingOptions
from distcal.weighting.survey import RowReader, SurveyRows

MOST_SUMS = 100_000_000  # cells × columns of weights, which one process holds
_ROWS_JUDGED = 4_000  # to tell whole replicate weights from multipliers
_MULTIPLIERS_SLACK, _FEW_PIECES = 4, 4
_BUCKETS_A_PIECE = 32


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
            f"{most:,}. Merge some levels, leave a margin out, or use fewer replicates."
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
    """Every given column of weights, in evenly spaced rows."""
    missing: Counter[str]
    buckets: Integers | None


@dataclass(frozen=True)
class Census:
    """A checked table, and its cells."""

    table: Table
    columns: SurveyColumns
    design: Design | None
    margins: Sequence[Margin]
    """With their gaps. People's come first, and each kind begins with its strata's sizes."""
    inputs: Partitions[pa.Table]
    rows: Partitions[SurveyRows]
    units: Partitions[Units]
    """Those rows, or their households."""
    offsets: Integers
    levels: Integers
    """Margins × cells: the total that each cell counts toward."""
    plain: int
    """How many margins have no x."""
    sums: Matrix
    counts: Vector
    """The rows of each total, or its households."""
    gaps: Flags
    blanks: Flags
    """The totals that take missing answers: the gaps, and the margins' own lines for them."""
    missing: dict[str, int]
    """By column, the rows that fall in a gap."""
    buckets: Integers | None
    """The rows in each, if households are to be gathered."""
    fingerprint: int
    distinct_rows: int
    notes: list[str]
    signed: bool
    """Whether some replicate weight is negative."""
    households: int | None = None

    @property
    def cells(self) -> Units:
        """The cells as units, under the margins that have no x."""
        count, start = self.levels.shape[1], self.sums[1 : 2 + len(self.columns.replicates)]
        return Units(len(self.gaps), self.levels[: self.plain], np.arange(count), start, start[:0])

    @property
    def moments(self) -> Matrix:
        """2 × margins with an x × cells: the sums of the main weight times x, and times x²."""
        return self.sums[2 + len(self.columns.replicates) :].reshape(2, -1, self.levels.shape[1])

    @cached_property
    def before(self) -> Vector:
        """Each total, under the main starting weight."""
        totals = self.by_total(self.sums[1])
        for own, moment in zip(self.levels[self.plain :], self.moments[0], strict=True):
            totals[own] = self.by_total(moment)[own]
        return totals

    @cached_property
    def stratum(self) -> Integers:
        """Each total's. It is −1 for one that has no rows and names no stratum."""
        strata = self.margins[0]
        places, width = {key: s for s, key in enumerate(strata.keys)}, len(strata.by)
        found = np.array([places.get(key[:width], -1) for own in self.margins for key in own.keys])
        found[self.levels] = self.levels[0]
        return found

    def by_total(self, of_cells: Matrix) -> Matrix:
        """Sum a value of each cell into each of its totals."""
        values = np.tile(of_cells, len(self.levels))
        return sums_by(self.levels.ravel(), int(self.offsets[-1]), values)

    def by_kind(self) -> list["Census"]:
        """As people, and then as households if any margin counts those. Each is a census alone."""
        people = sum(not margin.households for margin in self.margins)
        if people == len(self.margins):
            return [self]
        numeric, weights = people - self.plain, self.sums[: 2 + len(self.columns.replicates)]
        of_people = np.vstack([weights, *self.moments[:, :numeric]])
        of_households = np.vstack([weights[0], self.moments[0, numeric], weights[2:]])
        return [
            self._part(0, people, self.plain, of_people),
            self._part(people, len(self.margins), len(self.margins) - people, of_households),
        ]

    def _part(self, first: int, last: int, plain: int, sums: Matrix) -> "Census":
        own = slice(self.offsets[first], self.offsets[last])
        return replace(
            self,
            margins=self.margins[first:last],
            offsets=self.offsets[first : last + 1] - own.start,
            levels=self.levels[first:last] - own.start,
            plain=plain,
            sums=sums,
            counts=self.counts[own],
            gaps=self.gaps[own],
            blanks=self.blanks[own],
        )

    def replicate(self, column: int) -> str:
        """What messages call a column of weights after the first."""
        dropped = self.design and self.design.dropped_by(column - 1)
        name = f"the replicate {self.columns.replicates[column - 1]!r}"
        return f"{name} (which drops {dropped})" if dropped else name


def read_inputs(table: Table, columns: SurveyColumns) -> Partitions[pa.Table]:
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.plain.numbers)
    for name in columns.plain.by:
        if not is_printable(kind := table.schema.field(name).type):
            raise InputError(
                f"Column {name!r} of {table.name} is of type {kind}. Give text or numbers."
            )
    levels = [name for name in columns.categories if name not in columns.plain.numbers]
    inputs = table.pieces.view(with_codes, levels).view(read_piece, columns.plain.inputs)
    return inputs.kept() if len(inputs) == 1 else inputs


def take_census(
    table: Table,
    inputs: Partitions[pa.Table],
    columns: SurveyColumns,
    margins: Sequence[Margin],
    method: WeightingOptions,
    design: Design | None,
    on_bad_row: OnBadRow,
) -> Census:
    spacing = (sum(table.sizes) // _ROWS_JUDGED) | 1
    # Finding PSUs is slow, and made replicates take no room.
    is_small = len(inputs) <= (1 if design is None else _FEW_PIECES)

    def counted(reader: RowReader) -> tuple[Partitions[SurveyRows], _Count]:
        rows = inputs.view(reader.rows, table.first_rows)
        rows = rows.kept() if is_small or not table.cheap_to_reread else rows
        return rows, rows.sum(
            _count, table.pieces, table.first_rows, reader, spacing, len(rows)
        ).get()

    # A clean table takes one pass. Only one whose levels are spelled otherwise pays for more.
    reader, whole = RowReader.of(table.name, table.schema, columns, margins, method, design)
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
    if columns.given and method.replicate_kind is None:
        _require_whole_weights(columns, found.judged)
    if method.replicate_kind == "multipliers":
        _require_multipliers(found.cells.sums[1 : 2 + len(columns.given)].sum(axis=1))
    notes = coded("file_layout", tag(table.schema, "notes", []))
    notes += [note for margin in margins for note in margin.notes]
    if kept < every:
        notes.append(faults.as_note(every - kept, every))
    levels, totals = found.cells.keys.astype(np.int64), int(reader.offsets[-1])
    gaps, blanks = np.zeros(totals, bool), np.zeros(totals, bool)
    for m, own in enumerate(reader.blanks):
        if own is not None:
            gaps[reader.offsets[m] + len(margins[m].keys) : reader.offsets[m + 1]] = True
            blanks[reader.offsets[m] + own] = True
    return Census(
        table=table,
        columns=columns,
        design=design,
        margins=whole,
        inputs=inputs,
        rows=rows,
        units=rows.view(_units),
        offsets=reader.offsets,
        levels=levels,
        plain=reader.first_numeric,
        sums=found.cells.sums,
        counts=sums_by(levels.ravel(), totals, np.tile(found.cells.sums[0], len(levels))),
        gaps=gaps,
        blanks=blanks | gaps,
        missing={n: found.missing[n] for n in columns.plain.inputs if found.missing[n]},
        buckets=found.buckets,
        fingerprint=found.fingerprint,
        distinct_rows=found.distinct.estimate,
        notes=notes + (design.notes if design else []),
        signed=found.signed,
    )


def bucket_of(rows: SurveyRows, buckets: int) -> Positions:
    """A household's members fall in one bucket. Bad rows are spread over all of them."""
    assert rows.households is not None
    # Buckets follow the hashes' order, as groups do, so grouping a bin stays within the cache.
    half = np.uint64(32)
    found = ((hash_rows(rows.households) >> half) * np.uint64(buckets) >> half).astype(np.uint32)
    if rows.bad is not None:
        found[rows.bad] = np.flatnonzero(rows.bad) % buckets
    return found


def _units(rows: SurveyRows) -> Units:
    return rows.units


def _count(
    rows: SurveyRows, piece: Piece, first_row: int, reader: RowReader, spacing: int, pieces: int
) -> _Count:
    units, faults = rows.units, Faults()
    strays = [_Strays(0, [])] * len(reader.indices)
    kept = np.bincount(units.cell, None if rows.bad is None else ~rows.bad)
    if rows.bad is not None:
        table = piece.read(reader.columns.plain.inputs)
        faults, cells = reader.faults(rows, table, first_row), table.take(rows.firsts)
        for m, (index, unlisted) in enumerate(zip(reader.indices, rows.unlisted, strict=True)):
            if unlisted.any():
                named = index.unknown_strata(cells, (unlisted * index.unknown).astype(np.uint32))
                strays[m] = _Strays(int(unlisted[units.cell].sum()), named)
    with np.errstate(over="ignore", invalid="ignore"):  # It is refused once it is all summed.
        moment = units.start[0] * units.x
        sums = [sums_by(units.cell, len(kept), own) for own in units.start]
        if units.draws is not None:
            sums += list(units.drawn_sums([(units.cell, len(kept), np.ones(1))])[0])
        sums += [sums_by(units.cell, len(kept), own) for own in (*moment, *(moment * units.x))]
    levels = units.levels.astype(np.float64)
    hashes = hash_rows(levels)[units.cell] ^ hash_rows(units.start)
    hashes += hash_rows(units.x) if len(units.x) else 0
    buckets = None
    if rows.households is not None:
        count = _BUCKETS_A_PIECE * pieces
        buckets = np.bincount(bucket_of(rows, count), minlength=count)
        hashes += hash_rows(rows.households)
    return _Count(
        _within_limits(Pooled.of(levels[:, kept > 0], np.array([kept, *sums])[:, kept > 0])),
        fingerprint(hashes, [], first_row),
        DistinctCounter.of(hashes),
        faults,
        tuple(strays),
        units.signed,
        units.start[:, -first_row % spacing :: spacing].copy(),
        Counter({name: int(kept[own].sum()) for name, own in rows.missing.items()}),
        buckets,
    )


def _require_multipliers(sums: Vector) -> None:
    if not 1 / _MULTIPLIERS_SLACK < (mean := sums[1:].mean() / sums[0]) < _MULTIPLIERS_SLACK:
        raise InputError(
            f"The replicates average {mean:.3g}, but multipliers average about 1. If they are "
            "whole weights, leave out --replicate-kind."
        )


def _require_whole_weights(columns: SurveyColumns, weights: Matrix) -> None:
    main, replicates = weights[0], weights[1:]
    if (found := are_multipliers(main, replicates)).any():
        names = [repr(columns.given[k]) for k in np.flatnonzero(found)]
        raise InputError(
            f"These replicates hold multipliers of {columns.weight!r}, and not whole weights: "
            f"{some(names)}. They average {replicates[found].mean():.3g} and do not follow "
            f"{columns.weight!r}, which averages {main.mean():.3g}, so they would give wrong "
            f"standard errors. Multiply each by {columns.weight!r}, or give --replicate-kind "
            "multipliers. If they are whole weights after all, give --replicate-kind weights."
        )


def _require_listed(table: str, margins: Sequence[Margin], strays: Sequence[_Strays]) -> None:
    complaints = [
        f"{table} has {own.rows:,} row{'s' * (own.rows > 1)} in levels that have no total in "
        f"{margin.name}: {some([describe(margin.by, key) for key in own.first_few], False)}."
        for margin, own in zip(margins[1:], strays[1:], strict=True)
        if own.rows and not margin.is_blank.all()
    ]
    if complaints:
        remedy = "Make the names agree, or add those levels. A blank total leaves one free."
        raise InputError("\n".join([*complaints, remedy]))

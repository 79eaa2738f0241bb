"""Bringing each household's members together, wherever they lie, and sending their weights back."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.grouping import ShuffledGrouping
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Positions, Vector
from distcal.kernels.chains import counting_argsort
from distcal.kernels.hashing import group_identical
from distcal.kernels.sums import sums_by
from distcal.notes import Note
from distcal.solvers.resampling import Draws, Scheme
from distcal.solvers.units import Households, Units
from distcal.weighting.census import Census, bucket_of
from distcal.weighting.solving import Calibration
from distcal.weighting.survey import SurveyRows

MOST_MEMBERS = 2_000_000  # beyond the usual rows of a task


class _Members(NamedTuple):
    """A bin's rows, household by household."""

    units: Households
    answers: Matrix
    order: Positions
    """Each one's place as it arrived."""
    split: dict[int, tuple[int, Vector]]
    """By margin, the households whose members are in different levels, and the first of them."""


@dataclass(frozen=True)
class _Layout:
    """What a task needs of the census. A row travels as its household, cell, weights and x."""

    levels: Integers
    blanks: Flags
    waves: Integers
    """Each cell's value of --each. A household is a new one in each."""
    first: int
    """The first margin that counts households."""
    columns: int
    numeric: int
    scheme: Scheme | None

    def packed(self, rows: SurveyRows, answers: Matrix | None) -> Matrix:
        units, known = rows.units, self.levels.shape[1]
        assert rows.households is not None
        _, group = group_identical(np.hstack([self.levels, units.levels]).astype(np.float64))
        places = np.zeros(len(group))  # A cell that has only bad rows may take any place.
        places[group[:known]] = np.arange(known)
        words = rows.households if rows.bad is None else np.nan_to_num(rows.households)
        parts = [words, places[group[known:]][units.cell], units.start, units.x[: self.numeric]]
        psus = [] if units.draws is None else [units.draws.psu]
        return np.vstack([*parts, *psus, *([] if answers is None else [answers])])

    def members(self, values: Matrix) -> _Members:
        keys = values[:2]
        if self.waves.any():
            keys = np.vstack([keys, self.waves[values[2].astype(np.int64)]])
        firsts, household = group_identical(keys)
        order, edges = counting_argsort(household), np.append(0, np.bincount(household).cumsum())
        ends = np.cumsum([1, self.columns, self.numeric, self.scheme is not None])
        cell, start, x, psu, answers = np.split(values[2:].take(order, axis=1), ends)
        draws = Draws(self.scheme, psu[0].astype(np.int64)) if self.scheme else None
        shape = len(self.blanks), self.levels, cell[0].astype(np.int64)
        units = Households(*shape, start, x, draws, edges=edges)
        shares, split = [], {}
        for m in [0] * bool(self.levels[0].any()) + list(range(self.first, len(self.levels))):
            level = self.levels[m][units.cell]
            counted = _counted(units, self.blanks[level])
            least = units.over_members(np.minimum, np.where(counted, level, np.inf))
            if (
                apart := least < units.over_members(np.maximum, np.where(counted, level, -1))
            ).any():
                split[m] = int(apart.sum()), values[:2, firsts[apart.argmax()]]
            if m:
                sizes = units.over_members(np.add, counted.astype(np.float64))
                shares.append(counted / units.in_rows(sizes.clip(1)))
        return _Members(replace(units, x=np.vstack([x, *shares])), answers, order, split)


def _counted(units: Households, is_blank: Flags) -> Flags:
    """The members who stand for a household: those who answered for it, or else all of them."""
    weighs = units.start[0] > 0
    answered = weighs & ~is_blank
    has_answer = units.in_rows(units.over_members(np.logical_or, answered))
    return np.asarray(np.where(has_answer, answered, weighs))


@dataclass(frozen=True)
class _Count(Mergeable):
    households: int
    uneven: int
    """Those whose members start at different weights."""
    moments: Matrix
    """By cell, for each margin of households: Σ x, Σ d·x and Σ d·x²."""
    split: Annotated[
        dict[int, tuple[int, Vector]],
        lambda a, b: b | {m: (n + b.get(m, [0])[0], first) for m, (n, first) in a.items()},
    ]


@dataclass(frozen=True)
class Gathering:
    """A table's rows by household, and their way back."""

    grouping: ShuffledGrouping
    members: Partitions[_Members]
    numeric: int

    @property
    def answers(self) -> Partitions[Matrix]:
        return self.members.view(_answers)

    def weighted(
        self, census: Census, solved: Calibration
    ) -> tuple[Partitions[SurveyRows], Partitions[Matrix]]:
        """The table's rows, with what each counts for in its household, and their weights."""
        results = self.members.view(_results, census.units, solved, self.numeric)
        returned = self.grouping.scatter(results)
        rows = census.rows.view(_with_shares, returned, solved.written, self.numeric)
        return rows, census.rows.view(_weights, returned, solved.written)


def gather(census: Census, answers: Partitions[Matrix] | None) -> tuple[Census, Gathering]:
    """`answers` are any further values that should travel with the rows."""
    table, columns, sizes = census.table, census.columns, census.buckets
    assert sizes is not None
    most = MOST_MEMBERS + table.limits.partition_rows
    if sizes.max() > most:
        raise InputError(
            f"Some values of {columns.household!r} have about {sizes.max():,} rows together, too "
            "many for households. Give --household the column that identifies each one."
        )
    keys = [key[: len(columns.each)] for key in census.margins[0].keys]
    places = {key: k for k, key in enumerate(dict.fromkeys(keys))}
    first, numeric = census.plain + len(columns.numeric), len(columns.numeric)
    layout = _Layout(
        levels=census.levels,
        blanks=census.blanks,
        waves=np.array([places[key] for key in keys])[census.levels[0]],
        first=first,
        columns=1 + len(columns.given),
        numeric=numeric,
        scheme=census.design.scheme if census.design else None,
    )
    buckets, limits = (
        census.rows.view(bucket_of, len(sizes)),
        replace(table.limits, one_task_rows=most),
    )
    limits = replace(limits, partition_rows=max(table.sizes))
    grouping = ShuffledGrouping(buckets, sizes, limits, table.cache)
    arrived = grouping.gather(census.rows.view(layout.packed, answers))
    members = table.cache.keep(arrived.view(layout.members))
    found = members.sum(_count, numeric).get()
    for m, (count, household) in sorted(found.split.items())[:1]:
        raise _split(census, m, count, household)

    sums, counts = census.sums.copy(), census.counts.copy()
    census = replace(census, sums=sums, counts=counts, units=members.view(_units))
    census.moments[:, numeric:] = found.moments[1:]
    for m, own in enumerate(found.moments[0], first):
        span = slice(*census.offsets[m : m + 2])
        counts[span] = sums_by(census.levels[m], len(counts), own)[span].round()
    notes = [*census.notes, *_notes(census, found)]
    census = replace(census, notes=notes, households=found.households)
    return census, Gathering(grouping, members, numeric)


def _count(members: _Members, numeric: int) -> _Count:
    units, cells = members.units, members.units.levels.shape[1]
    (least, most), x = units.extent, units.x[numeric:]
    terms = x, units.start[0] * x, units.start[0] * x * x
    moments = np.array([sums_by(units.cell, cells, own) for term in terms for own in term])
    households, uneven = int((most > 0).sum()), int((least < most * (1 - 1e-6)).sum())
    return _Count(households, uneven, moments.reshape(3, len(x), cells), members.split)


def _notes(census: Census, found: _Count) -> list[str]:
    name, notes = census.columns.household, []
    if found.households == census.sums[0].sum():
        notes.append(f"No two rows have the same {name!r}, so every household has one member.")
    if found.uneven:
        notes.append(
            f"In {found.uneven:,} of {found.households:,} households, the members start at "
            "different weights. They share a factor, so their weights still differ."
        )
    return [Note("households", words) for words in notes]


def _split(census: Census, m: int, count: int, household: Vector) -> InputError:
    name, strata = census.columns.household, census.margins[0].by
    labels = census.rows.collect(_label, census.inputs, name, household)
    example = next(label for label in labels if label is not None)
    asked = census.margins[m].by[len(strata) :] or strata
    finding = (
        f"In {count:,} household{'s' * (count > 1)}, such as {name}={example!r}, the members "
        f"differ in {', '.join(map(repr, asked))}"
    )
    if asked == strata:
        return InputError(
            f"{finding}, and strata are weighted apart. If {name!r} starts again in each stratum, "
            "make it unique. Otherwise leave out --by, and name its columns in each --margin."
        )
    return InputError(
        f"{finding}, so {census.margins[m].name} cannot count households. Give all members one "
        "value, or leave it blank in all but one. If it counts people, give it to --margin."
    )


def _label(rows: SurveyRows, inputs: pa.Table, name: str, household: Vector) -> str | None:
    assert rows.households is not None
    (found,) = np.nonzero((rows.households == household[:, None]).all(axis=0))
    return str(inputs[name][found[0]]) if len(found) else None


def _units(members: _Members) -> Units:
    return members.units


def _answers(members: _Members) -> Matrix:
    return members.answers


def _results(members: _Members, units: Units, solved: Calibration, numeric: int) -> Matrix:
    values = np.vstack([solved.of_units(units), units.x[numeric:]])
    results = np.empty_like(values)
    results[:, members.order] = values
    return results


def _with_shares(rows: SurveyRows, returned: Matrix, written: int, numeric: int) -> SurveyRows:
    x = np.vstack([rows.units.x[:numeric], returned[written:]])
    return rows._replace(units=replace(rows.units, x=x))


def _weights(rows: SurveyRows, returned: Matrix, written: int) -> Matrix:
    return (
        returned[:written] if rows.bad is None else np.where(rows.bad, np.nan, returned[:written])
    )

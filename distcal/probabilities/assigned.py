"""How far assigned classes are from the totals of their probabilities. Nothing here draws them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa

from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector
from distcal.kernels.rounding import Labels
from distcal.notes import Note
from distcal.problem.chunks import Scores
from distcal.solvers.margins import sums_by_level
from distcal.tables.formats.text import plain_cell
from distcal.tables.levels import Levels, as_labels, loosely
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.scan import Raw

_NEARLY_WHOLE = 1e-3  # the furthest from a whole number that the tolerance may excuse


class Levelling(NamedTuple):
    """A margin's levels, or the strata."""

    names: Levels
    levels: Integers
    """Each cell's. Those that have no name are numbered after the others."""


def finest_of(margins: list[Levelling], rows: Integers) -> int:
    """The first of those with most levels. `rows` are each cell's."""
    return int(np.argmax([len(np.unique(margin.levels[rows > 0])) for margin in margins]))


@dataclass(frozen=True)
class Expected(Mergeable):
    """What the probabilities add up to in each cell."""

    totals: Matrix  # cells × classes
    heaviest: Annotated[Vector, np.maximum]
    noise: Annotated[float, max]
    """The most by which a row's sum misses 1."""

    @classmethod
    def of(cls, scores: Scores, raw: Raw, q: Matrix, cells: int) -> "Expected":
        strata, heaviest = raw.strata.astype(np.int64), np.zeros(cells)
        np.maximum.at(heaviest, strata, scores.weight)
        totals = sums_by_level(strata, cells, (q * scores.weight).T)
        return cls(np.nan_to_num(totals), heaviest, float(np.nan_to_num(abs(q.sum(0) - 1).max())))


def weights_by_class(
    labels: Labels, weight: Vector | None, strata: Positions, shape: tuple[int, int]
) -> Matrix:
    """As cells × classes."""
    cells, classes = shape
    places = np.where(labels < 0, cells * classes, strata.astype(np.int64) * classes + labels)
    return np.bincount(places, weight, cells * classes + 1)[:-1].reshape(shape).astype(np.float64)


def impossible_rows(q: Matrix, labels: Labels) -> int:
    """Those that were given a class whose probability is 0."""
    own = q[labels, np.arange(len(labels))]
    return int(np.count_nonzero((labels >= 0) & ~(own > 0)))


class _Errors(NamedTuple):
    """In one margin, as levels × classes."""

    errors: Matrix
    bounds: Matrix
    allowed: Matrix
    """The bounds, with what noise in the rows' sums may add."""


@dataclass(frozen=True)
class Assigned:
    """A total's error is under one row's weight in the strata, or in the finest margin's levels.

    In another margin's level, each cell may add one row for every class but one.
    """

    expected: Expected
    counted: Matrix
    margins: list[Levelling]
    rows: Integers
    columns: Columns
    tol: float
    faults: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        checked: Checked,
        q: Partitions[Matrix],
        margins: list[Levelling],
        columns: Columns,
        tol: float,
    ) -> "Assigned":
        """Of the column in a written table."""
        rows, name = checked.scan.stratum_rows, str(columns.assigned)
        labels = checked.read([name]).view(_labels, columns)
        found = checked.scores.sum(_Written.of, checked.raw, q, labels, len(rows)).get()
        faults = {
            f"rows have no class in {name!r}": found.unlabelled,
            f"rows have a class in {name!r} whose probability is 0": found.impossible,
        }
        words = tuple(f"{count:,} {fault}" for fault, count in faults.items() if count)
        return cls(found.expected, found.counted, margins, rows, columns, tol, words)

    @property
    def record(self) -> dict[str, Any]:
        """The summary's `assigned`."""
        margins: list[dict[str, Any]] = [
            {
                "by": list(margin.names.by),
                "max_error": float(own.errors.max()),
                "bound": float(own.bounds.max()),
            }
            for margin, own in zip(self.margins, self._errors, strict=True)
        ]
        totals = self.counted[self.rows > 0].sum(axis=0).tolist()
        return {
            "column": self.columns.assigned,
            "totals": dict(zip(self.columns.classes, totals, strict=True)),
            "max_error": max(own["max_error"] for own in margins),
            "margins": margins,
            "holds": not self.broken,
        }

    @property
    def broken(self) -> list[str]:
        """Each promise that does not hold, in words."""
        return [*self.faults] + [
            self._miss(k, int(s))
            for k, own in enumerate(self._errors)
            for s in np.flatnonzero((own.errors > own.allowed).any(axis=1))
        ]

    @property
    def notes(self) -> list[str]:
        """The worst miss, if it is of more than one row."""
        k = int(np.argmax([own.errors.max() for own in self._errors]))
        if (errors := self._errors[k].errors).max() <= self.expected.heaviest.max():
            return []
        words = f"At worst, {self._miss(k, int(errors.max(axis=1).argmax()))}."
        if self.margins[1:]:
            finest = self.margins[finest_of(self.margins, self.rows)].names
            words += f" Only the levels of {finest.name} are met to within one row."
        return [Note("assigned", words)]

    @cached_property
    def _errors(self) -> list[_Errors]:
        expected, finest, found = self.expected, finest_of(self.margins, self.rows), []
        for k, (_, levels) in enumerate(self.margins):
            count = int(levels.max()) + 1
            wanted, counted = (
                sums_by_level(levels, count, own) for own in (expected.totals, self.counted)
            )
            weights, bounds = wanted.sum(axis=1, keepdims=True), np.zeros(count)
            noise = (expected.noise + 1e-12) * weights
            near = np.minimum(self.tol * weights + noise, _NEARLY_WHOLE)
            is_whole = (np.abs(wanted - wanted.round()) <= near) & (self.columns.weight is None)
            if k == finest:
                np.maximum.at(bounds, levels, expected.heaviest)
            else:
                bounds = (wanted.shape[1] - 1) * np.bincount(levels, expected.heaviest, count)
            limits = np.where(is_whole & (k == finest), 0.0, bounds[:, None])
            errors = np.abs(counted - np.where(is_whole, wanted.round(), wanted))
            found.append(_Errors(errors, limits, limits + noise))
        return found

    def _miss(self, k: int, s: int) -> str:
        names, errors = self.margins[k].names, self._errors[k].errors[s]
        finding = (
            f"the rows assigned to {self.columns.classes[errors.argmax()]!r} miss its total by "
            f"{errors.max():,.4g}"
        )
        return names.about(s, finding) if s < len(names.keys) else f"in a free level, {finding}"


@dataclass(frozen=True)
class _Written(Mergeable):
    expected: Expected
    counted: Matrix
    unlabelled: int
    impossible: int

    @classmethod
    def of(cls, scores: Scores, raw: Raw, q: Matrix, labels: Labels, cells: int) -> "_Written":
        return cls(
            Expected.of(scores, raw, q, cells),
            weights_by_class(labels, scores.weight, raw.strata, (cells, len(q))),
            int(np.count_nonzero(labels < 0)),
            impossible_rows(q, labels),
        )


def _labels(table: pa.Table, columns: Columns) -> Labels:
    """A column that another program has saved again may spell 1 as 1.0, or as true."""
    names = columns.classes if columns.results[1:] else ["1", "0", "true", "false"]
    exact = {name: j % len(columns.classes) for j, name in enumerate(names)}
    loose = {loosely(name): j for name, j in exact.items()}
    texts, places = as_labels(table.column(0))
    numbers = [exact.get(plain_cell(t), exact.get(t, loose.get(loosely(t), -1))) for t in texts]
    return np.array(numbers, np.int16).take(places)

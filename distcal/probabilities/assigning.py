"""`--assign`: one class for each row, drawn where the rows lie, so that nothing is shuffled.

Each chunk decides all but a few rows of each stratum. Those go up a tree to be rounded with other
chunks', and only their classes come back. Where margins cross, the rows that the cells leave are
rounded within the levels of the finest margin.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.errors import CertificateError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Positions, Vector
from distcal.kernels.rounding import Flight, Labels, Undecided, fly, fly_table, land
from distcal.options import Options
from distcal.probabilities.assigned import (
    Assigned,
    Expected,
    Levelling,
    finest_of,
    impossible_rows,
    weights_by_class,
)
from distcal.problem.chunks import Scores
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.scan import Raw

_MOST_FAN_IN = 64


def assign(
    checked: Checked,
    q: Partitions[Matrix],
    margins: list[Levelling],
    columns: Columns,
    options: Options,
) -> tuple[Partitions[Matrix], Assigned]:
    """The results with the classes' numbers as one more row, and how well those meet the totals."""
    cells, table = len(checked.scan.stratum_rows), checked.table
    rounder = _Rounder(len(columns.classes), cells, options.seed, columns.weight is not None)
    chunks = table.cache.keep(checked.scores.view(rounder.first, checked.raw, q, q.numbers()))
    expected = chunks.view(attrgetter("expected")).total()

    levels = margins[finest_of(margins, checked.scan.stratum_rows)].levels
    drift = (options.tol + expected.noise) * np.bincount(levels, expected.totals.sum(axis=1))
    # Rows that have no weight are a cell of their own, after the others, and so a level too.
    landing = np.append(levels, len(drift)), np.append(rounder.classes * drift, 0.0)
    fan_in = int(np.clip(table.limits.partition_rows // (2 * cells), 2, _MOST_FAN_IN))

    def decided(flights: Partitions[Flight], depth: int) -> Partitions[Labels]:
        left, starts = flights.view(attrgetter("left")).parts, range(0, len(flights), fan_in)
        pooled = flights.like(left[k : k + fan_in] for k in starts).view(Undecided.joined)
        if len(pooled) == 1:
            above = pooled.map(rounder.last, *landing)
        else:
            higher = table.cache.keep(pooled.view(rounder.fly, depth, pooled.numbers()))
            above = table.cache.keep(decided(higher, depth + 1))
        counts = flights.collect(_rows_left)
        ends = np.concatenate([np.cumsum(counts[k : k + fan_in]) for k in starts]).tolist()
        theirs = flights.like(above.parts[k // fan_in] for k in range(len(flights)))
        return flights.view(_completed, theirs, flights.like(ends))

    labels = decided(chunks.view(attrgetter("flight")), 1)
    counted = chunks.sum(rounder.counted, labels).get()
    found = Assigned(expected, counted, margins, checked.scan.stratum_rows, columns, options.tol)
    return q.view(_with_labels, labels), found


class _Chunk(NamedTuple):
    """All that later steps need, so that none of them reads the table."""

    flight: Flight
    expected: Expected
    strata: Positions
    weight: Vector | None


@dataclass(frozen=True)
class _Rounder:
    classes: int
    cells: int
    seed: int
    is_weighted: bool

    def first(self, scores: Scores, raw: Raw, q: Matrix, number: int) -> _Chunk:
        flight = fly_table(q, scores.weight, raw.strata, self.cells, self._random(0, number))
        expected = Expected.of(scores, raw, q, self.cells)
        return _Chunk(flight, expected, raw.strata, scores.weight if self.is_weighted else None)

    def fly(self, rows: Undecided, depth: int, number: int) -> Flight:
        return fly(rows, self.classes, self._random(depth, number))

    def last(self, rows: Undecided, levels: Integers, slack: Vector) -> Labels:
        flight = fly(rows, self.classes, random := self._random())
        left = flight.left._replace(strata=levels[flight.left.strata].astype(np.uint32))
        return flight.completed(land(left, self.classes, slack, random))

    def counted(self, chunk: _Chunk, labels: Labels) -> Matrix:
        return weights_by_class(labels, chunk.weight, chunk.strata, (self.cells, self.classes))

    def _random(self, *place: int) -> np.random.Generator:
        """A stream for each place in the tree, whichever worker runs it and however often."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(0, *place)))


def _rows_left(flight: Flight) -> int:
    return len(flight.places)


def _completed(flight: Flight, pooled: Labels, end: int) -> Labels:
    return flight.completed(pooled[end - len(flight.places) : end])


def _with_labels(q: Matrix, labels: Labels) -> Matrix:
    if impossible_rows(q, labels):
        raise CertificateError(
            "A row was assigned a class that has no probability. This is a bug in distcal; please "
            "report it."
        )
    return np.vstack([q, np.where(labels < 0, np.nan, labels)])

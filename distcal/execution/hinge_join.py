"""The hinge penalty's prox across sorted partitions, exactly.

Given the duals at its two ends, a partition's own fit is the whole column's. Those duals come from
a coarse column, which may bend only at a few chosen places in each partition. The partitions then
fit, and name the bends that decide their end values. Once all of those had been chosen, the
coarse column has the true values on both sides of every border, and so the true duals.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.execution.disk_cache import DiskCache
from distcal.execution.sort import SEGMENTS, SortedColumns, SortedPartition
from distcal.kernels.arrays import Integers, Matrix, Positions, Vector
from distcal.kernels.hinge import String, duals_of, pull_taut
from distcal.problem.chunks import Chunked

# Counted from either end, the bends to choose besides the deciding ones. They save rounds.
_NEARBY = np.unique((1.25 ** np.arange(100)).astype(np.int64)) - 1


class _Stretch(NamedTuple):
    """One class in one partition."""

    order: Positions
    mass: Vector


class _Fits(NamedTuple):
    """A partition's fit. The lists are by class."""

    values: Vector
    bends: list[Integers]
    """The coarse column may bend at these places in the next round."""
    exact: bool


class HingeJoin:
    def __init__(
        self, columns: SortedColumns, mass: Chunked[Vector], cache: DiskCache, penalty: float
    ) -> None:
        self._columns, self._penalty = columns, penalty
        self._stretches = cache.keep(columns.layouts.view(_stretches, columns.masses(mass)), self)
        nowhere: list[Integers] = [np.empty(0, np.int64)] * columns.levels.shape[1]
        self._bends = [nowhere] * columns.count

    def __call__(self, given: Chunked[Matrix]) -> Chunked[Matrix]:
        stretches, chosen = self._stretches, self._bends
        values = self._columns.to_columns(given).kept()
        while True:
            places = values.like(map(tuple, chosen))
            buckets = stretches.map(_buckets, values, places).parts
            borders = values.runner.call(_borders, buckets, self._penalty)
            fits = stretches.map(_fit, values, places, borders, values.numbers(), self._penalty)
            found = fits.view(attrgetter("bends", "exact")).collect(tuple)
            self._bends = [bends for bends, _ in found]
            if all(exact for _, exact in found):
                return self._columns.to_rows(fits.view(attrgetter("values")))
            pairs = zip(chosen, self._bends, strict=True)
            chosen = [list(map(np.union1d, old, new)) for old, new in pairs]  # It grows, so ends.


def _stretches(layout: SortedPartition, masses: list[Vector]) -> list[_Stretch]:
    classes = (slice(s, s + SEGMENTS) for s in range(0, len(masses), SEGMENTS))
    return [
        _Stretch(np.concatenate([c.order for c in layout.chains[own]]), np.concatenate(masses[own]))
        for own in classes
    ]


def _buckets(
    stretches: list[_Stretch], values: Vector, places: tuple[Integers, ...]
) -> list[Matrix]:
    """Sum, for each class, the weighted values and the mass between the chosen places."""
    return [
        np.add.reduceat([mass * values[order], mass], [0, *own], axis=1)
        if len(order)
        else np.empty((2, 0))
        for (order, mass), own in zip(stretches, places, strict=True)
    ]


def _borders(buckets: list[list[Matrix]], penalty: float) -> Vector:
    """Return (partitions, classes, 4): the duals at a stretch's two ends, then the values there."""
    found = np.empty((len(buckets), len(buckets[0]), 4))
    for j, column in enumerate(zip(*buckets, strict=True)):
        totals, mass = np.hstack(column)
        string = pull_taut(totals, mass, penalty)
        duals = np.append(0.0, duals_of(string, totals, mass, penalty))
        values = np.append(string.expanded(), 0.0)  # one more, for an empty stretch at the end
        edges = np.cumsum([0, *(part.shape[1] for part in column)])
        starts, stops = edges[:-1], edges[1:]
        found[:, j] = np.stack([duals[starts], duals[stops], values[starts], values[stops - 1]], 1)
    return found


def _fit(
    stretches: list[_Stretch],
    values: Vector,
    places: tuple[Integers, ...],
    borders: Vector,
    partition: int,
    penalty: float,
) -> _Fits:
    fit, bends, exact = np.empty_like(values), [], True
    for (order, mass), chosen, own in zip(stretches, places, borders[partition], strict=True):
        string = pull_taut(mass * values[order], mass, penalty, *own[:2])
        if len(order):  # Equal but for rounding, which would part a block that spans a border.
            string.values[[0, -1]] = own[2:]
        fit[order] = string.expanded()
        deciding, nearby = _near_ends(string)
        bends.append(np.union1d(deciding, nearby))
        exact &= bool(np.isin(deciding, chosen).all())
    return _Fits(fit, bends, exact)


def _near_ends(string: String) -> tuple[Integers, Integers]:
    """Return the first and last bend on each side of the tube, and a thinning sample of others."""
    inner, falls = string.ends[:-1], string.duals[:-1] > 0
    deciding = [side[end] for side in (inner[falls], inner[~falls]) for end in (0, -1) if len(side)]
    steps = _NEARBY[len(inner) > _NEARBY]
    return np.array(deciding, np.int64), np.append(inner[steps], inner[::-1][steps])

"""The engine for a table in many chunks. No task, nor the client, holds a whole column."""

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from distcal.engines.partitions import Partitions
from distcal.engines.runner import Ref
from distcal.engines.shelf import Shelf
from distcal.engines.sort import SEGMENTS, Layout, SortedColumns
from distcal.engines.whole import run_alone
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.cuts import Sketch, find_cuts, sketch
from distcal.kernels.isotonic import Blocks, fit_chain
from distcal.kernels.order import count_violations
from distcal.options import Ties
from distcal.progress import Observer
from distcal.solvers.engine import Chunked, Projection, Scores

T = TypeVar("T")


class SegmentFits(NamedTuple):
    """A sorted partition's segments, each fitted as if it were alone."""

    values: Vector
    blocks: list[Blocks]


class PartitionedEngine:
    def __init__(
        self, scores: Partitions[Scores], ties: Ties, seed: int = 0, shelf: Shelf | None = None
    ) -> None:
        self.scores = scores
        self.ties = ties
        self._seed = seed
        self._shelf = shelf or Shelf()

    def keep(self, values: Chunked[T]) -> Chunked[T]:
        return self._shelf.keep(cast(Partitions[T], values))

    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        return _Projection(self._columns, mass, self._shelf)

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self.scores.runner, function, observe, *args)

    def order_violations(self, values: Chunked[Matrix]) -> int:
        columns = self._columns
        arranged = columns.to_columns(values).kept()
        peaks = np.array(columns.layouts.collect(_peaks, arranged)).reshape(columns.levels.shape)
        floors = self.scores.like(_floors(peaks, columns.levels, columns.pooled))
        return columns.layouts.sum(_violations, arranged, floors).get()

    @cached_property
    def _columns(self) -> SortedColumns:
        return SortedColumns(self.scores, self.ties, self._seed, self._shelf)


class _Projection:
    def __init__(self, columns: SortedColumns, mass: Chunked[Vector], shelf: Shelf) -> None:
        self._columns = columns
        per_cell = mass.view(np.tile, (columns.levels.shape[1], 1))
        self._masses = shelf.keep(columns.layouts.view(_ranked, columns.to_columns(per_cell)), self)
        # Cuts move little between sweeps, so sketches sharp at the last ones usually suffice.
        self._last_cuts: Vector = np.empty((*columns.levels.shape, 0))

    def __call__(self, values: Chunked[Matrix]) -> Chunked[Matrix]:
        columns, focus = self._columns, self._last_cuts
        fits = columns.layouts.map(_fit_segments, columns.to_columns(values), self._masses)
        while True:
            sketches = fits.map(_sketches, fits.like(focus))
            found = fits.runner.call(_find_cuts, sketches.parts, columns.levels, columns.pooled)
            cuts, exact = found.get()
            if exact:
                self._last_cuts = cuts
                return columns.to_rows(fits.view(attrgetter("values")), cuts)
            focus = np.concatenate([focus, cuts], axis=-1)  # Sharp in more places each time: ends.


def _ranked(layout: Layout, mass: Vector) -> list[Vector]:
    return [mass[chain.order] for chain in layout.chains]


def _fit_segments(layout: Layout, values: Vector, masses: list[Vector]) -> SegmentFits:
    fit = np.empty_like(values)
    pairs = zip(layout.chains, masses, strict=True)
    return SegmentFits(fit, [fit_chain(values, chain, mass, fit) for chain, mass in pairs])


def _sketches(fits: SegmentFits, focus: Vector) -> list[Sketch]:
    return list(map(sketch, fits.blocks, focus.reshape(len(fits.blocks), -1)))


def _find_cuts(
    sketches: list[list[Sketch]], levels: Integers, pooled: NDArray[np.bool_]
) -> tuple[Vector, bool]:
    """(low, high) for every segment of every class, and whether all of them are exact."""
    cuts, exact = np.empty((*levels.shape, 2)), True
    for j in range(levels.shape[1]):
        column = [cells for part in sketches for cells in part[j * SEGMENTS : (j + 1) * SEGMENTS]]
        found = find_cuts(column, levels[:, j].ravel(), pooled[:, j].ravel())
        cuts[:, j] = np.stack([found.low, found.high], axis=1).reshape(-1, SEGMENTS, 2)
        exact &= found.exact
    return cuts, exact


def _peaks(layout: Layout, values: Vector) -> list[float]:
    return [values[chain.order].max(initial=-np.inf) for chain in layout.chains]


def _floors(peaks: Vector, levels: Integers, pooled: NDArray[np.bool_]) -> Vector:
    """For each segment, the highest value elsewhere that its own must reach."""
    floors = np.empty_like(peaks)
    for j in range(levels.shape[1]):
        below = np.full(levels[:, j].max() + 2, -np.inf)  # below[k]: the peak of levels under k
        np.maximum.at(below, levels[:, j] + 1, peaks[:, j])
        floors[:, j] = np.maximum.accumulate(below)[levels[:, j] + pooled[:, j]]
    return floors


def _violations(layout: Layout, values: Vector, floors: Vector) -> int:
    pairs = zip(layout.chains, floors.ravel(), strict=True)
    return sum(count_violations(values, chain, floor) for chain, floor in pairs)

"""Column steps across sorted partitions, in which the whole fit is each local fit clipped."""

from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.execution.disk_cache import DiskCache
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Ref
from distcal.execution.sort import SEGMENTS, SortedColumns, SortedPartition
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.isotonic import Blocks, fit_chain, fit_ties
from distcal.kernels.sketches import Sketch, find_cuts, sketch
from distcal.kernels.slack import fit_raised, lower
from distcal.problem.chunks import Chunked

_ALONE = -1


class SegmentFits(NamedTuple):
    """A sorted partition's segments, each fitted as if it were alone."""

    values: Vector
    blocks: list[Blocks]


class ClipJoin:
    """Projects onto strict order, by fitting each segment alone and then clipping the fits."""

    def __init__(self, columns: SortedColumns, mass: Chunked[Vector], cache: DiskCache) -> None:
        self._columns = columns
        self._masses = cache.keep(columns.masses(mass), self)
        self._joined = np.zeros_like(columns.levels)
        """Within a class, the segments that share a number here are fitted together."""
        # Cuts move little between sweeps, so sketches sharp at the last ones usually suffice.
        self._last_cuts: Any = np.empty((*columns.levels.shape, 0))

    def __call__(self, values: Chunked[Matrix]) -> Chunked[Matrix]:
        columns, fits = self._columns, self._fit(self._columns.to_columns(values))
        task = self._last_cuts, columns.levels, columns.pooled, self._joined
        if columns.is_light:  # One task then finds the cuts, and this process need not wait.
            self._last_cuts = fits.runner.call(_exact_cuts_here, fits.parts, *task)
        else:
            self._last_cuts = _exact_cuts(fits, *task)
        return self._finish(fits.view(attrgetter("values")), self._last_cuts)

    def _fit(self, values: Partitions[Vector]) -> Partitions[SegmentFits]:
        return self._columns.layouts.map(_fit_segments, values, self._masses)

    def _finish(self, fits: Partitions[Vector], cuts: Vector | Ref[Vector]) -> Chunked[Matrix]:
        return self._columns.to_rows(fits, cuts)


class RaisedJoin(ClipJoin):
    """Lets values fall a little. `rises` are by segment, and run on from one to the next."""

    def __init__(
        self,
        columns: SortedColumns,
        mass: Chunked[Vector],
        cache: DiskCache,
        rises: Partitions[list[Vector]],
        floored: bool,
    ) -> None:
        super().__init__(columns, mass, cache)
        self._rises, self._floored = cache.keep(rises, self), floored

    def _fit(self, values: Partitions[Vector]) -> Partitions[SegmentFits]:
        layouts = self._columns.layouts
        return layouts.map(_fit_raised, values, self._masses, self._rises, self._floored)

    def _finish(self, fits: Partitions[Vector], cuts: Vector | Ref[Vector]) -> Chunked[Matrix]:
        columns, own = self._columns, fits.like([cuts] * len(fits)).view(getitem, fits.numbers())
        return columns.to_rows(columns.layouts.view(_lowered, fits, self._rises, own))


class TieJoin(ClipJoin):
    """Applies the tie rule alone. Only the pieces of a tie that spans partitions need joining."""

    def __init__(self, columns: SortedColumns, mass: Chunked[Vector], cache: DiskCache) -> None:
        super().__init__(columns, mass, cache)
        self._joined = np.where(columns.score_levels % 2, columns.score_levels, _ALONE)

    def _fit(self, values: Partitions[Vector]) -> Partitions[SegmentFits]:
        return self._columns.layouts.map(_fit_ties, values, self._masses)


def _fit_segments(layout: SortedPartition, values: Vector, masses: list[Vector]) -> SegmentFits:
    fit = np.empty_like(values)
    pairs = zip(layout.chains, masses, strict=True)
    return SegmentFits(fit, [fit_chain(values, chain, mass, fit) for chain, mass in pairs])


def _fit_ties(layout: SortedPartition, values: Vector, masses: list[Vector]) -> SegmentFits:
    fit, blocks = np.empty_like(values), []
    for s, (chain, mass) in enumerate(zip(layout.chains, masses, strict=True)):
        if s % SEGMENTS == 1:
            fit_ties(values, chain, mass, fit)
            blocks.append(Blocks(np.empty(0), np.empty(0)))
        else:  # all of one score
            blocks.append(fit_chain(values, chain, mass, fit))
    return SegmentFits(fit, blocks)


def _fit_raised(
    layout: SortedPartition,
    values: Vector,
    masses: list[Vector],
    rises: list[Vector],
    floored: bool,
) -> SegmentFits:
    fit = np.empty_like(values)
    segments = zip(layout.chains, masses, rises, strict=True)
    return SegmentFits(fit, [fit_raised(values, *segment, floored, fit) for segment in segments])


def _lowered(layout: SortedPartition, fit: Vector, rises: list[Vector], cuts: Vector) -> Vector:
    out = np.empty_like(fit)
    for segment in zip(layout.chains, rises, cuts.reshape(-1, 2), strict=True):
        lower(fit, *segment, out)
    return out


def _exact_cuts(fits: Partitions[SegmentFits], focus: Vector, *shape: Any) -> Vector:
    while True:
        sketches = fits.map(_sketches, fits.like(focus)).parts
        cuts, exact = fits.runner.call(_find_cuts, sketches, *shape).get()
        if exact:
            return cuts
        focus = np.concatenate([focus, cuts], axis=-1)  # Sharp in more places each time: it ends.


def _exact_cuts_here(fits: list[SegmentFits], *task: Any) -> Vector:
    return _exact_cuts(Partitions(InlineRunner(), fits), *task)


def _sketches(fits: SegmentFits, focus: Vector) -> list[Sketch]:
    return list(map(sketch, fits.blocks, focus.reshape(len(fits.blocks), -1)))


def _find_cuts(
    sketches: list[list[Sketch]], levels: Integers, pooled: NDArray[np.bool_], joined: Integers
) -> tuple[Vector, bool]:
    """Find (low, high) for every segment of every class, and say whether all of them are exact."""
    cuts, exact = np.tile([-np.inf, np.inf], (*levels.shape, 1)), True
    for j in range(levels.shape[1]):
        for group in set(joined[:, j].ravel()) - {_ALONE}:
            parts, segments = np.nonzero(joined[:, j] == group)
            own = [sketches[d][j * SEGMENTS + s] for d, s in zip(parts, segments, strict=True)]
            found = find_cuts(own, levels[parts, j, segments], pooled[parts, j, segments])
            cuts[parts, j, segments] = np.stack([found.low, found.high], axis=1)
            exact &= found.exact
    return cuts, exact

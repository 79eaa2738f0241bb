"""Finding knots for the strata that were solved by row, so that new rows can follow them."""

from typing import NamedTuple

import numpy as np

from distcal.execution.grouping import Bin
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Recipe
from distcal.execution.whole import banded_strata
from distcal.kernels.arrays import Integers, Matrix
from distcal.kernels.bands import Banding, Bands
from distcal.kernels.strata import rows_of
from distcal.orders.banding import find_bands
from distcal.probabilities.matched import MatchedTable
from distcal.problem.chunks import Scores
from distcal.problem.formula import Form
from distcal.problem.solved_map import SolvedMap
from distcal.problem.strata_maps import MapPart, StrataMaps
from distcal.solvers.recovery import Background, Recovery, Results

_GROUP_STRATA, _GROUP_PAIRS = (
    2_000,
    250_000,
)  # Each stratum needs a number for each pair of classes.


class _Knotted(NamedTuple):
    """What `Recovery` found for some strata."""

    maps: list[MapPart]
    refined: int
    thinned: bool
    q: Matrix | None = None
    """A batch's results, if any were refined."""


class KnotFinder(NamedTuple):
    unit: float
    bands: int
    refine: bool

    def in_every_bin(
        self, matched: MatchedTable, q: Partitions[Matrix], solved: StrataMaps, known: Background
    ) -> tuple[list[_Knotted], Partitions[Matrix]]:
        """What was found, and the bins' results with any refinement."""
        grouping, scores, tables = matched.strata.grouping, matched.strata.binned, list(q.parts)
        needs_knots, batches, found = np.isin(solved.forms, [Form.AFFINE, Form.BY_ROW]), [], []

        def parts_in(strata: list[int]) -> tuple[tuple[Integers, SolvedMap, Background], ...]:
            parts = solved.parts(needs_knots & np.isin(np.arange(len(needs_knots)), strata))
            return tuple((at, own, _select(known, at)) for at, own in parts)

        for i in grouping.batches():
            if parts := parts_in(grouping.bins[i].strata):
                task = scores.parts[i], q.parts[i], grouping.bins[i], parts
                batches.append(q.runner.call(self._in_batch, *task))
                tables[i] = Recipe(_refined_or, batches[-1], q.parts[i])
        for s, slices in grouping.sliced().items():
            for at, own, background in parts_in([s]):
                rows = scores.subset(slices)
                banding = find_bands(rows, self.bands) if own.rules.banded else None
                results = rows.view(self._in_slice, q.subset(slices), banding)
                recovery = Recovery(results, own, background, self.refine)
                found.append(
                    _Knotted([(at, recovery.map)], int(recovery.refined.sum()), recovery.thinned)
                )
                for i, part in zip(slices, recovery.table.parts, strict=True):  # type: ignore[attr-defined]
                    tables[i] = part
        return found + q.like(batches).collect(_without_results), q.like(tables)

    def _in_slice(self, scores: Scores, q: Matrix, banding: Banding | None) -> Results:
        bands = None if banding is None else banding.of(scores.keys)
        return as_results(scores, q, self.unit, bands, np.zeros(len(scores.weight), np.int64))

    def _in_batch(
        self,
        scores: Scores,
        q: Matrix,
        batch: Bin,
        parts: tuple[tuple[Integers, SolvedMap, Background], ...],
    ) -> _Knotted:
        sizes, table, maps, refined, thinned = np.array(batch.sizes), q.copy(), [], 0, False
        most = int(np.clip(_GROUP_PAIRS // len(q) ** 2, 1, _GROUP_STRATA))
        for strata, solved, known in parts:
            for group in np.split(np.arange(len(strata)), range(most, len(strata), most)):
                chosen = np.isin(batch.strata, strata[group])
                own, ends = (
                    scores.select(at := rows_of(chosen, sizes.cumsum())),
                    sizes[chosen].cumsum(),
                )
                bands = banded_strata(own, ends, self.bands) if solved.rules.banded else None
                numbers = np.arange(len(group)).repeat(sizes[chosen])
                rows = as_results(own, q.take(at, axis=1), self.unit, bands, numbers)
                here: Partitions[Results] = Partitions(InlineRunner(), [rows])
                found = Recovery(here, solved.select(group), _select(known, group), self.refine)
                maps.append((strata[group], found.map))
                refined, thinned = refined + int(found.refined.sum()), thinned or found.thinned
                table[:, at] = found.table.sum(np.asarray).get()
        return _Knotted(maps, refined, thinned, table if refined else None)


def _select(known: Background, strata: Integers) -> Background:
    return Background(*(None if array is None else array[strata] for array in known))  # type: ignore[arg-type]


def as_results(
    scores: Scores, q: Matrix, unit: float, bands: Bands | None, strata: Integers
) -> Results:
    keys = scores.keys if unit == 1 else scores.keys / unit
    compared = keys if bands is None else bands.astype(np.float64)
    return Results(scores.p, keys, compared, scores.weight, q, strata)


def _refined_or(batch: _Knotted, q: Matrix) -> Matrix:
    return q if batch.q is None else batch.q


def _without_results(batch: _Knotted) -> _Knotted:
    return batch._replace(q=None)

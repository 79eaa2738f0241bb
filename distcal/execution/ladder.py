"""Giving each stratum the strongest order that does no harm.

A job has a ladder of one or more rungs, from the strongest order down to raking. Each rung is
solved for the strata that are left, and kept for those that it does not harm.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.execution import placement
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting, Solved
from distcal.execution.runner import InlineRunner
from distcal.kernels.arrays import Flags, Integers, Matrix, PerStratum, Vector
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Scores
from distcal.progress import ignore
from distcal.solvers.evidence import EVIDENCE, as_bits
from distcal.solvers.harm import TOLERANCE, Forecast, Harm
from distcal.storage.journals import Store

Attempt = Callable[[Setting, Flags, str], Solved]
"""Solves the chosen strata, saving any state under a name. Other strata's results are unused."""

_SCREENED_VALUES, _SAMPLE_VALUES, _LEAST_SAMPLE_ROWS = 40_000, 10_000, 1_000
_AFFINE_GAP, _SAMPLE_GAP = 0.99, 0.01  # The affine table meets the first.
_ROWS_PER_SAMPLED, _GROWTH, _MOST_SAMPLE_VALUES = 100, 4, 500_000
_DOUBT = 0.15  # In the smallest sample, only harm so far past the tolerance spares the solve.


@dataclass(frozen=True)
class Ladder:
    rungs: list[Setting]
    is_auto: bool
    """If not, only a loss of spread gives an order up, as --on-flatten asks."""

    def descend(
        self, scores: Partitions[Scores], sizes: Integers, classes: int, solve: Attempt
    ) -> Solved:
        """`scores` are the chunks of one stratum, or one chunk of strata with these `sizes`."""
        last, left = len(self.rungs) - 1, np.ones(len(sizes), np.bool_)
        if last == 0:
            return solve(self.rungs[0], left, "")
        # With two classes the first rung is raking, so there is nothing to compare.
        raked = solve(self.rungs[last], left, "raked") if self.is_auto and classes > 2 else None
        judge = _Judge(scores, sizes, raked, self.is_auto, self.rungs[0].options.min_spread)
        harms, result = np.zeros((len(sizes), 2), np.int8), None
        for k, rung in enumerate(self.rungs[:last]):
            for s in np.flatnonzero(left & (sizes * classes > _SCREENED_VALUES)) if raked else ():
                harms[s, k] = judge.on_a_sample(int(s), rung, classes)
            attempts: list[tuple[Setting, str]] = [(rung, rung.options.promise)]
            if k == 0:
                # Strict order is dearest where it does most harm. So it is first solved briefly,
                # and then in full only where that stopped early and showed no other harm.
                attempts.insert(0, (replace(rung, is_brief=raked is not None), ""))
            tried = left & (harms[:, k] == Harm.NONE)
            for setting, name in attempts:
                if tried.any():
                    found = solve(setting, tried, name)
                    harms[tried, k] = judge.harms(found, TOLERANCE)[tried]
                    result = _merged(result, found, k, tried, sizes)
                    tried = tried & (harms[:, k] == Harm.CONVERGENCE) & found.evidence["cut_short"]
            if not (left := left & (harms[:, k] != Harm.NONE)).any():
                break
        else:
            raked = raked or solve(self.rungs[last], left, "raked")
            result = _merged(result, raked, last, left, sizes)
        assert result is not None
        result.evidence["harms"] = harms
        if judge.raked_scatter is not None:
            result.evidence["raked_scatter"] = judge.raked_scatter
        return result


class _Judge:
    """Measures a rung's results against the scores, with any `raked` table as the truth."""

    def __init__(
        self,
        scores: Partitions[Scores],
        sizes: Integers,
        raked: Solved | None,
        must_converge: bool,
        min_spread: float,
    ) -> None:
        self._scores, self._sizes, self._min_spread = scores, sizes, min_spread
        self._ends, self._must_converge = sizes.cumsum() if len(sizes) > 1 else None, must_converge
        self._truth = raked.q if raked else scores.view(attrgetter("p"))
        self._input: Forecast | None = None
        self.raked_scatter: Vector | None = None
        if raked:
            # The scores' own forecast. Its sums are of the raked table, for its spread.
            self._input = scores.sum(_of_the_scores, raked.q, self._ends).get()
            self.raked_scatter = self._input.scatter

    def harms(self, found: Solved, tolerance: float) -> NDArray[np.int8]:
        own = self._scores.sum(Forecast.of, found.q, self._truth, self._ends).get()
        reference = self.raked_scatter
        if reference is None:
            known = found.evidence["raked_scatter"]
            reference = np.where(np.isnan(known), own.sums.scatters[:, 0], known)
        unfinished = self._must_converge & ~found.evidence["certified"]
        faults = {
            Harm.CONVERGENCE: unfinished & ~found.evidence["cut_short"],
            Harm.SPREAD: ~own.keeps_spread(reference, self._min_spread),
        }
        if self._input is not None:
            faults[Harm.ACCURACY] = ~own.is_as_accurate_as(self._input, tolerance)
        harms = np.select(list(faults.values()), list(faults), unfinished * Harm.CONVERGENCE)
        return harms.astype(np.int8)

    def on_a_sample(self, stratum: int, rung: Setting, classes: int) -> int:
        """The harm that a rung does to a sample. More rows only bind an order more tightly."""
        scores, rows = self._scores, int(self._sizes[stratum])
        end = None if self._ends is None else int(self._ends[stratum])
        span = slice(None) if end is None else slice(end - rows, end)
        least = max(_SAMPLE_VALUES // classes, _LEAST_SAMPLE_ROWS)
        size = min(max(rows // _ROWS_PER_SAMPLED, least), 2 * _GROWTH * least)
        while True:
            tolerance = TOLERANCE * (1 + _DOUBT * (least / size) ** 2)
            drawn = self._truth, scores.numbers(), span, size / rows, rung.options.seed
            task = scores.sum(_drawn, *drawn), rung, tolerance
            if (harm := scores.runner.call(_harm_to_sample, *task).get()) is not None:
                return harm
            size *= _GROWTH
            if size > rows // _GROWTH**2 or size * classes > _MOST_SAMPLE_VALUES:
                return Harm.NONE


def _of_the_scores(scores: Scores, raked: Matrix, ends: Integers | None) -> Forecast:
    own = Forecast.of(scores, scores.p, raked, ends)
    return replace(Forecast.of(scores, raked, raked, ends), losses=own.losses)


def _drawn(
    scores: Scores, truth: Matrix, chunk: int, span: slice, rate: float, seed: int
) -> list[tuple[Scores, Matrix]]:
    rows = np.arange(len(scores.weight))[span]
    rows = rows[np.random.default_rng([seed, chunk]).random(len(rows)) < rate]
    return [(scores.select(rows), truth.take(rows, axis=1))]


def _harm_to_sample(
    parts: list[tuple[Scores, Matrix]], rung: Setting, tolerance: float
) -> int | None:
    """None if a larger sample might show harm. Its totals are its rows' in the raked table."""
    sample = Scores.concatenate(list(map(itemgetter(0), parts)))
    truth, weight = np.hstack(list(map(itemgetter(1), parts))), sample.weight
    if not weight.sum() ** 2 > _LEAST_SAMPLE_ROWS / 10 * (weight**2).sum():
        return Harm.NONE  # A few heavy rows are no sample.
    scores, totals = Partitions[Any](InlineRunner(), [sample]), weighted_sums(truth, weight)
    extent = Extent(len(weight), float(weight.sum()), len(weight))
    raked = Solved(scores.like([truth]), np.zeros(1, EVIDENCE), [])
    judge = _Judge(scores, np.array([len(weight)]), raked, True, rung.options.min_spread)

    def harm_at(gap: float) -> int:
        options = replace(rung.options, gap=gap, partition_rows=None)
        setting = replace(rung, options=options, is_brief=True)
        found = placement.solve(scores, extent, totals / totals.sum(), setting, Store(), ignore)
        return int(judge.harms(found, tolerance)[0])

    if harm_at(_AFFINE_GAP) == Harm.NONE or (harm := harm_at(_SAMPLE_GAP)) == Harm.CONVERGENCE:
        return Harm.NONE
    # With more rows, the best table in strict order comes nearer to the affine one.
    return None if harm == Harm.NONE and rung.options.promise == "strict" else harm


def _merged(
    earlier: Solved | None, found: Solved, rung: int, chosen: Flags, sizes: Integers
) -> Solved:
    """The `found` results for the chosen strata, and the earlier ones for the others."""
    evidence: PerStratum = np.array(found.evidence, EVIDENCE)
    evidence["rung"] = rung
    if earlier is None:
        return found._replace(evidence=evidence)
    before = earlier.evidence
    evidence["resumed_at"] = np.maximum(evidence["resumed_at"], before["resumed_at"])
    # Raking comes last in any path, so there the steps that were given up can be listed too.
    evidence["path"] |= before["path"] * (evidence["path"] & as_bits(["rake"]) > 0)
    if chosen.all():
        return found._replace(evidence=evidence)
    q = found.q.map(_where, earlier.q, np.repeat(chosen, sizes))
    own = [(at[chosen[at]], part.select(np.flatnonzero(chosen[at]))) for at, part in found.maps]
    return Solved(q, np.where(chosen, evidence, before), earlier.maps + own)


def _where(q: Matrix, others: Matrix, rows: Flags) -> Matrix:
    return np.where(rows, q, others)

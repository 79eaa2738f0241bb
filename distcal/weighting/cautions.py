"""Notes on weights that meet their totals, but need a second look."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.notes import MOST_NAMED, Note, some
from distcal.report.weights import amount
from distcal.solvers.weight_bounds import room_needed
from distcal.solvers.weighting import Link
from distcal.weighting.census import Census
from distcal.weighting.failures import outward
from distcal.weighting.measuring import Weighed, kish
from distcal.weighting.population_totals import PopulationTotals

LARGE_EFFECT, MANY_MEDIANS = 2.0, 6.0
FEW_ROWS, FEW_IF_DOUBLED = 10, 30
_MOST_CULPRITS, _MOST_CELLS = 3, 5_000
_USUAL_BOUND = 4  # times the median
_ROOM = 1.2  # times the tightest bound
_WORTH_TRIMMING = 0.9  # of the largest weight
_VANISHED = 0.01  # of the factor of their stratum


def missing_answers(census: Census, population: PopulationTotals, after: Vector) -> list[str]:
    counts, notes = [], []
    asked = {name for m in census.margins if not m.households for name in (*m.by, m.numeric)}
    rows = {name: count for name, count in census.missing.items() if name in asked}
    rise = _rise(census, population, after)
    for margin, own in zip(population.margins, population.spans, strict=True):
        gaps = np.flatnonzero(population.gaps[own]) + own.start
        name = margin.numeric or ",".join(margin.by[len(census.margins[0].by) :])
        if margin.households and len(gaps):
            counts.append(f"{name!r} in {census.counts[gaps].sum():,.0f} households")
        elif listed := int(census.counts[gaps[~census.gaps[gaps]]].sum()):
            rows[name] = rows.get(name, 0) + listed
        strata = population.limits.stratum[gaps]
        if len(silent := strata[census.counts[gaps] == census.counts[strata]]):
            places = some([census.margins[0].describe(s) for s in silent.tolist()])
            notes.append(
                f"No one answered {name!r} in {places}, so {margin.name} is not met there."
            )
        if (np.abs(rise[gaps]) < _VANISHED).any():
            notes.append(
                f"Rows with no answer for {name!r} weigh almost nothing, since the other margins "
                f"leave them no room. Leave out a margin that overlaps {margin.name}, or fill in "
                "those answers."
            )
    counts[:0] = [f"{name!r} in {count:,} row{'s' * (count > 1)}" for name, count in rows.items()]
    if counts:
        notes.insert(
            0,
            f"Answers are missing for {', '.join(counts)}. Those rows have weights too, and each "
            "margin's shares hold among those who answered.",
        )
    return [Note("missing_answers", words) for words in notes]


def _rise(census: Census, population: PopulationTotals, after: Vector) -> Vector:
    """Each total's factor, over its stratum's. It is 1 where that means nothing."""
    expected = (
        census.before
        * (after / np.where(census.before, census.before, 1))[population.limits.stratum]
    )
    return np.divide(after, expected, out=np.ones(len(after)), where=expected != 0)


@dataclass(frozen=True)
class Cautions:
    census: Census
    population: PopulationTotals
    link: Link
    found: Weighed
    typical: Vector
    """For each stratum, the unit of `found.median`."""

    def notes(self, sums: Matrix) -> list[str]:
        """`sums` are each stratum's arguments of `kish`, before and then after."""
        return [*self._design_effect(sums), *self._extreme_weights(), *self._thin_levels()]

    def _design_effect(self, sums: Matrix) -> list[Note]:
        """Strata are judged alone, since they may be countries of very different sizes."""
        was, effect = kish(*sums[:3])[0], kish(*sums[3:])[0]
        if not len(large := np.flatnonzero(effect >= LARGE_EFFECT)):
            return []
        large, strata = large[np.argsort(-effect[large], kind="stable")], self.census.margins[0]
        figures = [
            f"{effect[s]:.2f} (from {was[s]:.2f})" + f" for {strata.describe(s)}" * bool(strata.by)
            for s in large.tolist()
        ]
        # A level costs about its share of the weight, times how far its rows were raised.
        stratum, after = self.population.limits.stratum, self.found.totals[0]
        cost = after / np.where(after[stratum] > 0, after[stratum], np.inf) * (self._rise - 1)
        cause = self._culprits(np.isin(stratum, large), cost)
        if (was[large] > 0.8 * effect[large]).all():
            cause = "Most of that comes with the starting weights."
        words = (
            f"Kish's design effect is {some(figures)}, so the weights cost over half of the "
            f"sample's precision. {cause} {self._remedy}"
        )
        return [Note("design_effect", words)]

    def _extreme_weights(self) -> list[Note]:
        stratum, found = self.population.limits.stratum, self.found
        times = found.largest / (self.typical[stratum] * found.median)
        if times.max() < MANY_MEDIANS:
            return []
        t, strata = int(times.argmax()), self.census.margins[0]
        cause = self._culprits(times >= max(MANY_MEDIANS, times[t] / 2), self._rise)
        words = (
            f"A weight of {amount(found.largest[t])} is {times[t]:,.0f} times the median"
            + f" for {strata.describe(stratum[t])}" * bool(strata.by)
            + f". {cause} {self._remedy}"
        )
        return [Note("extreme_weights", words)]

    def _thin_levels(self) -> list[Note]:
        population, rows, after = self.population, self.census.counts, self.found.totals[0]
        is_few = (rows < FEW_ROWS) | ((rows < FEW_IF_DOUBLED) & (self._rise >= 2))
        is_thin = is_few & (rows > 0) & population.are_stated_levels & (population.limits.low > 0)
        if not len(thin := np.flatnonzero(is_thin)):
            return []
        thin = thin[np.argsort(-self._rise[thin], kind="stable")]
        words = (
            f"{len(thin):,} level{'s rest' if thin[1:].size else ' rests'} on few rows: "
            + self._listed(thin, lambda t: f"{rows[t]:,.0f} for {amount(after[t])}")
            + ". Merge each with a neighbour, or in --margin give it a blank total or a range."
        )
        return [Note("thin_levels", words)]

    def _culprits(self, among: Flags, blame: Vector) -> str:
        raised = np.flatnonzero(among & self.population.are_stated_levels & (self._rise > 1.2))
        if not len(raised):
            return "No one level was raised much, so look at the starting weights."
        worst = raised[np.argsort(-blame[raised], kind="stable")][:_MOST_CULPRITS]
        return f"It comes most from {self._listed(worst, lambda t: f'×{self._rise[t]:.3g}')}."

    def _listed(self, totals: Integers, detail: Callable[[int], str]) -> str:
        named = [f"{self.population.named(t)} ({detail(t)})" for t in totals[:MOST_NAMED]]
        return some(named + [""] * len(totals[MOST_NAMED:]))

    @cached_property
    def _rise(self) -> Vector:
        return _rise(self.census, self.population, self.found.totals[0])

    @cached_property
    def _remedy(self) -> str:
        """A bound that would make a difference, if the levels leave room for one."""
        found, link, sums = self.found, self.link, self.census.sums
        # With a start of 1 for each row, a bound on the factors is one on the weights.
        high = self._roomy(sums[:1], _USUAL_BOUND * found.median * self.typical.max())
        if high < _WORTH_TRIMMING * found.largest.max():
            flag = f"--weight-bounds {max(link.lightest, 0):.10g},{high:.10g}"
            return f"Try {flag}, or merge small levels."
        if (high := self._roomy(sums[1:2], 0.0)) < _WORTH_TRIMMING * found.most_factor[0]:
            return f"Try --bounds {max(link.low, 0):.10g},{high:.10g}, or merge small levels."
        return (
            "The totals leave little room for --bounds or --weight-bounds, so merge small levels, "
            "or in --margin give them ranges."
        )

    def _roomy(self, start: Matrix, least: float) -> float:
        """A round HIGH for the factors of cells with these weights, well above what they need."""
        population, cells = self.population, replace(self.census.cells, start=start)
        limits, before = population.limits.freed(~population.are_counts), cells.sums(start[0])
        levels = (limits.low > 0) & (before > 0)
        if not levels.any():
            return outward(least or np.inf, 1, 2)
        needed = (self.found.totals[0][levels] / before[levels]).max()
        if start.size <= _MOST_CELLS and not population.floats.any():
            room = room_needed(cells, limits, np.unique(cells.levels[0]), 0.0, 1, needed)
            needed = np.fmax(needed, room.max())
        return outward(max(_ROOM * needed, least), 1, 2)

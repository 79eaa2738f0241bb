"""From margins as they were given to counts that agree: their units, their sums and their rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.sums import sums_by
from distcal.notes import Note, some
from distcal.solvers.agreement import AGREED, SharedBlocks
from distcal.solvers.margins import MarginLimits
from distcal.solvers.weighting import TotalLimits
from distcal.totals.margin import Margin, Unit
from distcal.totals.units import TO_STATE_UNITS, Groups, Plausibility, require_settled_mark
from distcal.weighting.census import Census
from distcal.weighting.population_totals import PopulationTotals

_ROUNDED_SUM = 1e-3  # the most that rounding is taken to explain
_MOST_ROUNDS = 100


def settle_totals(margins: Sequence[Margin], census: Census, rescale: bool) -> PopulationTotals:
    def refusal(reading: Sequence[Margin]) -> str | None:
        try:
            _Settlement(reading, census, rescale).population()
        except InputError as error:
            return str(error)
        return None

    def judge(reading: Sequence[Margin]) -> Plausibility:
        if refusal(reading):
            return Plausibility.REFUSED
        return _Settlement(reading, census, False).plausibility()

    def differ() -> bool:
        return not (own := refusal(margins)) or own != refusal([m.other_reading for m in margins])

    require_settled_mark(margins, judge, differ)
    return _Settlement(margins, census, rescale).population()


class _Settlement:
    def __init__(self, margins: Sequence[Margin], census: Census, rescale: bool) -> None:
        self._census, self._rescale, self._strata = census, rescale, margins[0]
        low, high = np.hstack([(margin.low[:, 0], margin.high[:, 0]) for margin in margins])
        stratum = np.zeros(len(low), np.int64)
        stratum[census.levels] = census.levels[0]
        self._peopled = census.by_total(census.sums[0]) > 0
        self._weights = census.by_total(census.sums[1])[: len(self._strata.keys)]
        limits, sizes = TotalLimits(low, high, np.ones(len(low)), stratum), self._weights.copy()
        # The steps below fill in its arrays.
        self._population = population = PopulationTotals(
            margins,
            census.offsets,
            limits,
            sizes,
            np.zeros(len(sizes), bool),
            [0.0] * len(margins),
            [],
        )
        self._groups = {
            m: Groups(margin, stratum[own], self._weights, self._peopled[own])
            for m, (margin, own) in enumerate(zip(margins, population.spans, strict=True))
            if m and margin.numeric is None
        }

    def plausibility(self) -> Plausibility:
        """Margins agree, and their counts are whole people or else sum to the table's weight."""
        try:
            size = self.population().sizes.sum()
        except InputError:
            return Plausibility.ODD
        counted = [own for m, own in self._groups.items() if not self._are_shares(m)]
        for own in counted:
            fits = own.units(self._weights)[own.is_complete] == Unit.WEIGHT
            if (own.margin.figures % 1).any() and not fits.all():
                return Plausibility.ODD
        # Design weights roughly show the population's size, and the rows alone do not.
        is_near = self._census.columns.weight and 0.5 < size / self._weights.sum() < 2
        return Plausibility.BORNE_OUT if counted and is_near else Plausibility.LIKELY

    def population(self) -> PopulationTotals:
        population = self._population
        margins, (low, high, scale, stratum) = population.margins, population.limits
        self._require_rows()
        low[~self._peopled], high[~self._peopled] = -np.inf, np.inf
        counted, shares = list(self._groups), self._in_shares()
        for m in reversed([m for m in counted if m not in shares]):  # so that the first decides
            self._require_counts(m)
            sums = self._sums(m)
            population.sizes[~np.isnan(sums)] = sums[~np.isnan(sums)]
        for m in shares:
            self._to_counts(m)
        for m, own in enumerate(population.spans):  # A mean is of a whole too.
            means = (margins[m].units == Unit.SHARE) & self._peopled[own] & (m not in counted)
            self._fix_sizes(stratum[own][means])
        self._agree(counted)
        for m in reversed([0, *counted]):
            sums = self._sums(m)
            population.sizes[~np.isnan(sums)] = sums[~np.isnan(sums)]
            population.is_sized[~np.isnan(sums)] = True
        for m in counted:
            self._require_some_left(m)
        self._require_weight()

        scale[:] = np.where(low > 0, low, np.where(high < np.inf, high, population.sizes[stratum]))
        numeric = range(len(counted) + 1, len(margins))
        for m, squares in zip(numeric, self._census.moments[1], strict=True):
            own, size = population.spans[m], population.sizes[stratum[population.spans[m]]]
            is_mean = (margins[m].units == Unit.SHARE) & self._peopled[own]
            self._multiply(own, np.where(is_mean, size, 1.0))
            typical = np.sqrt(
                _ratio(self._census.by_total(squares)[own], self._weights[stratum[own]])
            )
            given = np.abs(np.nan_to_num([low[own], high[own]], posinf=0, neginf=0)).max(axis=0)
            scale[own] = np.maximum(given, size * typical)
        scale[scale == 0] = 1.0
        return population

    def _exact(self, m: int) -> Vector:
        """Margin m's totals, with NaN for a blank or a range."""
        own = self._population.spans[m]
        low, high = (limit[own] for limit in self._population.limits[:2])
        return np.where(self._peopled[own], np.where(low == high, low, np.nan), 0.0)

    def _by_stratum(self, m: int, values: NDArray[Any]) -> Vector:
        own = self._population.spans[m]
        return sums_by(self._population.limits.stratum[own], len(self._weights), values)

    def _sums(self, m: int) -> Vector:
        """In each stratum. It is NaN where some total is not given, or there is no row."""
        has_rows = self._peopled[: len(self._weights)]
        return np.where(has_rows, self._by_stratum(m, self._exact(m)), np.nan)

    def _are_shares(self, m: int) -> bool:
        """Whether the margin says so, or sums to 1 or 100 in every stratum."""
        groups = self._groups[m]
        if groups.stated.any() or groups.margin.by == self._strata.by:  # the latter: the size
            return bool((groups.margin.units == Unit.SHARE).any())
        units = groups.units()[self._peopled[: len(self._weights)]]
        return bool(np.isin(units, [Unit.SHARE, Unit.PERCENT]).all())

    def _in_shares(self) -> list[int]:
        """Beside counts, a sum of 100 is a count too, unless its figures say otherwise."""
        shares = [m for m in self._groups if self._are_shares(m)]
        hundreds = []
        for m, groups in self._groups.items():
            margin, units = groups.margin, groups.units()
            stated = margin.units[margin.figures.any(axis=1)] == Unit.SHARE
            if stated.any() and not stated.all():
                raise InputError(
                    f"{margin.name} has both counts and percentages. Give it one kind."
                )
            others = [other in shares for other in self._groups if other != m]
            groups.require_plain_counts(units, bool(others) and all(others))
            hundreds += [m] * (m in shares and not stated.any() and Unit.PERCENT in units)
        if len(shares) < len(self._groups):
            return [m for m in shares if m not in hundreds]
        whole = not any((self._groups[m].margin.figures % 1).any() for m in hundreds)
        if hundreds and whole and not np.allclose(self._weights[self._weights > 0], 100):
            words = (
                f"The totals in {self._groups[hundreds[0]].margin.name} sum to about 100, so they "
                "were taken for percentages. If they are counts, name their column count."
            )
            self._population.notes.append(Note("units_assumed", words))
        return shares

    def _fix_sizes(self, strata: Integers) -> None:
        """A share is of a whole. Where no levels fix that, the stratum's own total does."""
        population = self._population
        for groups in self._groups.values():
            strata = strata[~groups.is_complete[strata]]
        population.limits.low[strata] = population.limits.high[strata] = population.sizes[strata]

    def _to_counts(self, m: int) -> None:
        population, sums, units = self._population, self._sums(m), self._groups[m].units()
        margin, own, complete = population.margins[m], population.spans[m], ~np.isnan(sums)
        percent = units == Unit.PERCENT
        unfit = complete & (units == Unit.COUNT)
        for s in np.flatnonzero(unfit & ((sums == 0) | (not self._rescale)))[:1]:
            raise InputError(
                f"The shares in {margin.name} sum to {sums[s]:.4%}{self._within(s)}, and not to "
                "100%. Correct them, or add --rescale-targets to use them as proportions."
            )
        stratum = population.limits.stratum[own]
        limits = margin.figures.max(axis=1)
        for level in np.flatnonzero((limits > 1) & ~complete[stratum])[:1]:
            raise InputError(
                f"{margin.name} has the share {limits[level]:g} for {margin.describe(level)}, "
                "which is above 1. Write it with %, or name the column total if it is a count."
            )
        if (off := np.nan_to_num(np.abs(sums / np.where(percent, 100, 1) - 1))).max() > 1e-9:
            s = int(off.argmax())
            words = f"The shares in {margin.name} sum to {sums[s]:.6g}{self._within(s)}"
            population.notes.append(
                Note("targets_rescaled", f"{words}, and were scaled to a whole.")
            )
        self._multiply(own, (population.sizes / np.where(complete, sums, 1.0))[stratum])
        self._fix_sizes(np.flatnonzero(self._peopled[: len(sums)]))

    def _multiply(self, own: slice, factors: Vector) -> None:
        for limit in self._population.limits[:2]:
            np.multiply(limit[own], factors, out=limit[own], where=np.isfinite(limit[own]))

    def _agree(self, counted: list[int]) -> None:
        """Scale later margins to earlier ones, wherever some levels of each cover the same rows."""
        population, moved = self._population, np.ones(self._population.offsets[-1])
        pairs = {(a, b): self._blocks(a, b) for b in counted for a in counted if a < b}
        for round_ in range(_MOST_ROUNDS):  # A margin may cross two earlier ones.
            worst = 0.0
            for (a, b), blocks in pairs.items():
                count = 1 + max(own.max() for own in blocks)
                first, second = map(sums_by, blocks, [count] * 2, map(self._exact, (a, b)))
                apart = np.nan_to_num(_ratio(np.abs(first - second), np.maximum(first, second)))
                if not round_ and apart.max() > (1 - 1e-12 if self._rescale else _ROUNDED_SUM):
                    k = int(apart.argmax())
                    raise self._disagreement(
                        (a, b), [own == k for own in blocks], first[k], second[k]
                    )
                factors = np.where(apart > 0, _ratio(first, second), 1.0)[blocks[1]]
                self._multiply(population.spans[b], factors)
                moved[population.spans[b]] *= factors
                worst = max(worst, apart.max())
            if worst <= AGREED:
                break
        for m in counted:
            most = population.moved[m] = float(np.abs(moved[population.spans[m]] - 1).max())
            if most > 1e-9:
                reason = "rounding explains" if most <= _ROUNDED_SUM else "--rescale-targets asks"
                words = (
                    f"{population.margins[m].name} was scaled by up to {100 * most:.2g}% to agree "
                    f"with the margins before it, as {reason}."
                )
                population.notes.append(Note("margin_fitted", words))

    def _blocks(self, *pair: int) -> list[Integers]:
        """The block of each level, in each of two margins."""
        population, census, both = self._population, self._census, []
        for m in pair:
            nothing = np.zeros((len(population.margins[m].keys), 1))
            both.append(
                MarginLimits(
                    census.levels[m] - population.offsets[m], nothing[:, 0], nothing, nothing
                )
            )
        return [side.levels for side in SharedBlocks.of(both[0], both[1], census.sums[0])]

    def _disagreement(
        self, pair: tuple[int, int], members: list[NDArray[np.bool_]], first: float, second: float
    ) -> InputError:
        population = self._population
        a, b = (population.margins[m] for m in pair)
        levels, stratum = (
            np.flatnonzero(members[0]),
            population.limits.stratum[population.spans[pair[0]]],
        )
        where = self._within(s := stratum[levels[0]])
        if len(levels) < ((stratum == s) & self._peopled[population.spans[pair[0]]]).sum():
            side, own = min((a, members[0]), (b, members[1]), key=lambda side: side[1].sum())
            where = (
                f" for the rows of {some([side.describe(k) for k in np.flatnonzero(own).tolist()])}"
            )
        remedy = "Correct one, or add --rescale-targets to scale later margins to the first."
        if not (first and second):
            remedy = "Correct one."
        elif np.isclose([first, second], 100, 0.02).any():
            remedy += " Beside counts, write percentages with %."
        return InputError(
            f"The margins have different sums{where}: {first:,.10g} in {a.name}, but "
            f"{second:,.10g} in {b.name}. {remedy}"
        )

    def _require_rows(self) -> None:
        low, high = self._population.limits[:2]
        if len(empty := np.flatnonzero(~self._peopled & ((low > 0) | (high < 0)))):
            raise InputError(
                f"{self._census.table.name} has no rows for levels that have a total: "
                f"{self._population.some_named(empty)}. No weight can make up for that. Merge each "
                "with another level, in the table and the margin, or make the names agree."
            )

    def _require_counts(self, m: int) -> None:
        """Refuse what may be shares with a slip in them, as the weights would be far too small."""
        groups = self._groups[m]
        margin, sums, figures = groups.margin, groups.sums, groups.margin.figures
        if groups.stated.any() or not groups.is_complete.any():
            return
        rows = self._census.by_total(self._census.sums[0])[: len(sums)]
        own = groups.is_complete & (groups.units(self._weights) != Unit.WEIGHT)
        near_100 = own & (np.abs(sums - 100) <= 10) & ((rows > sums) | (figures % 1).any())
        if figures.max() <= 1 and (figures % 1).any() and self._weights.max() > 2:
            one, finding = 1, "none is above 1, but they sum to"
        elif (near_100 == groups.is_complete).all() and not self._are_shares(m):
            one, finding = 100, "they sum to"
        else:
            return
        s = int(np.nan_to_num(np.abs(sums - one), nan=-1).argmax())
        raise InputError(
            f"The totals in {margin.name} could be counts or shares: {finding} {sums[s]:.6g}"
            f"{self._within(s)}. Make them sum to {one}. {TO_STATE_UNITS}"
        )

    def _require_some_left(self, m: int) -> None:
        """Raking would only approach the 0 that is left for a free level, and say nothing."""
        population = self._population
        own, low = population.spans[m], population.limits.low[population.spans[m]]
        taken = self._by_stratum(m, low.clip(0))
        has_free = self._by_stratum(
            m, (low <= 0) & (population.limits.high[own] > 0) & self._peopled[own]
        )
        full = (
            population.is_sized
            & (has_free > 0)
            & (taken > 0)
            & (taken >= population.sizes * (1 - 1e-9))
        )
        for s in np.flatnonzero(full)[:1]:
            raise InputError(
                f"The totals in {population.margins[m].name} take {taken[s]:,.10g} of a "
                f"population of {population.sizes[s]:,.10g}{self._within(s)}, which leaves nothing "
                "for its blank levels. Lower them, or give those levels a total of 0 to weight "
                "their rows 0."
            )

    def _require_weight(self) -> None:
        population, census, cells = self._population, self._census, self._census.cells
        is_open = ~population.shut[cells.levels].any(axis=0)
        needed = (population.limits.low > 0) | (population.limits.high < 0)
        if not population.sizes.any():
            raise InputError("Every total is 0. Give totals with a positive sum.")
        for name, start in zip([None, *census.columns.replicates], cells.start, strict=True):
            if len(lost := np.flatnonzero(needed & (census.by_total(abs(start) * is_open) == 0))):
                cause = f"weighs 0 in the replicate {name!r}" if name else "starts at a weight of 0"
                if (census.by_total(start)[lost] > 0).any():
                    cause += ", or lies in another level whose total is 0"
                raise InputError(
                    f"Levels that have a total get no weight, since each of their rows {cause}: "
                    f"{population.some_named(lost)}. Merge each with another level"
                    + (", or use replicates that drop no row, such as Fay's." if name else ".")
                )

    def _within(self, stratum: int) -> str:
        return f" for {self._strata.describe(stratum)}" if self._strata.by else ""


def _ratio(top: Matrix, bottom: Matrix) -> Matrix:
    return top / np.where(bottom == 0, np.inf, bottom)

"""From margins as they were given to counts that agree: their units, their sums and their rows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.sums import sums_by
from distcal.notes import MOST_NAMED, Note, many, some
from distcal.solvers.agreement import AGREED, SharedBlocks
from distcal.solvers.margins import MarginLimits
from distcal.solvers.weighting import TotalLimits
from distcal.totals.margin import Margin, Unit
from distcal.totals.units import TO_STATE_UNITS, Groups, Plausibility, require_settled_mark
from distcal.weighting.census import Census
from distcal.weighting.population_totals import PopulationTotals

_ROUNDED_SUM = 1e-3  # the most that rounding is taken to explain
_MOST_ROUNDS = 100


def settle_totals(census: Census, rescale: bool) -> PopulationTotals:
    """People and households are settled apart. Shares of one follow any counts of the other."""
    kinds = [_settled(own, rescale) for own in census.by_kind()]
    if len(kinds) == 1:
        return kinds[0][0].with_parts()
    (people, people_in_shares), (households, households_in_shares) = kinds
    if households_in_shares and people.stated:
        households = households.floating()
    elif people_in_shares:
        people = people.floating()
    return people.with_parts() + households.with_parts()


def _settled(census: Census, rescale: bool) -> tuple[PopulationTotals, bool]:
    """Also says whether all the totals were shares."""
    margins = census.margins

    def settle(reading: Sequence[Margin], rescale: bool) -> _Settlement:
        try:
            return _Settlement(reading, census, census.gaps, rescale)
        except InputError:
            # A free line for missing answers is a gap, if the other lines leave it nothing.
            free = census.blanks & np.concatenate([own.is_blank[:, 0] for own in reading])
            if (free != census.gaps).any():
                with suppress(InputError):
                    return _Settlement(reading, census, free, rescale)
            raise

    def refusal(reading: Sequence[Margin]) -> str | None:
        try:
            settle(reading, rescale)
        except InputError as error:
            return str(error)
        return None

    def judge(reading: Sequence[Margin]) -> Plausibility:
        if refusal(reading):
            return Plausibility.REFUSED
        try:
            return settle(reading, False).plausibility()
        except InputError:
            return Plausibility.ODD

    def differ() -> bool:
        return not (own := refusal(margins)) or own != refusal([m.other_reading for m in margins])

    require_settled_mark(margins, judge, differ)
    found = settle(margins, rescale)
    return found.population, found.is_in_shares


class _Settlement:
    """Making one settles the totals, or refuses them."""

    def __init__(
        self, margins: Sequence[Margin], census: Census, gaps: Flags, rescale: bool
    ) -> None:
        self._census, self._rescale, self._strata = census, rescale, margins[0]
        low, high = np.hstack([(margin.low[:, 0], margin.high[:, 0]) for margin in margins])
        stratum, has_rows = census.stratum.clip(0), census.counts > 0
        self._weights = census.by_total(census.sums[1])[: len(self._strata.keys)]
        limits, sizes = TotalLimits(low, high, np.ones(len(low)), stratum), self._weights.copy()
        # The steps below fill in its arrays.
        self.population = population = PopulationTotals(
            margins=margins,
            offsets=census.offsets,
            limits=limits,
            sizes=sizes,
            is_sized=np.zeros(len(sizes), bool),
            gaps=gaps & has_rows,
            floats=np.zeros(len(low), bool),
            moved=[0.0] * len(margins),
            notes=[],
        )
        self._peopled = has_rows & ~gaps
        self._unasked = np.zeros(len(low), bool)
        """Totals in a stratum where no one answered. They give its size, and are then left free."""
        for m, own in enumerate(population.spans):
            answered, absent = (
                self._by_stratum(m, rows[own]) for rows in (self._peopled, gaps & has_rows)
            )
            silent = (answered == 0) & (absent > 0)
            self._unasked[own] = silent[stratum[own]] & ~gaps[own] & (census.stratum[own] >= 0)
        self._peopled |= self._unasked
        self._groups = {
            m: Groups(margin, stratum[own], self._weights, self._peopled[own])
            for m, (margin, own) in enumerate(zip(margins, population.spans, strict=True))
            if m and margin.numeric is None
        }
        self._settle()

    def plausibility(self) -> Plausibility:
        """Margins agree, and their counts are whole people or else sum to the table's weight."""
        size = self.population.sizes.sum()
        counted = [own for m, own in self._groups.items() if not self._are_shares(m)]
        for own in counted:
            fits = own.units(self._weights)[own.is_complete] == Unit.WEIGHT
            if (own.margin.figures % 1).any() and not fits.all():
                return Plausibility.ODD
        # Design weights roughly show the population's size, and the rows alone do not.
        is_near = self._census.columns.weight and 0.5 < size / self._weights.sum() < 2
        return Plausibility.BORNE_OUT if counted and is_near else Plausibility.LIKELY

    def _settle(self) -> None:
        population = self.population
        margins, (low, high, scale, stratum) = population.margins, population.limits[:4]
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
        self._size_gaps()
        low[self._unasked], high[self._unasked] = -np.inf, np.inf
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
        are_means = all((margins[m].units == Unit.SHARE).any() for m in numeric)
        self.is_in_shares = len(margins) > 1 and shares == counted and are_means

    def _size_gaps(self) -> None:
        """Where answers are missing, the totals are shares of the stratum's size."""
        population = self.population
        low, high, _, stratum, _ = population.limits
        strata = stratum[population.gaps]
        if len(unsized := np.flatnonzero(population.gaps & ~population.is_sized[stratum])):
            m = int(np.searchsorted(population.offsets, unsized[0], "right")) - 1
            raise InputError(
                f"Some rows have no answer for {population.margins[m].name}"
                f"{self._within(*np.unique(stratum[unsized]))}. Its totals would then hold as "
                "shares, but no margin gives the population's size. Add a margin that does, or "
                "leave those rows out with --on-bad-row skip."
            )
        low[strata] = high[strata] = population.sizes[strata]

    def _exact(self, m: int) -> Vector:
        """Margin m's totals, with NaN for a blank or a range."""
        own = self.population.spans[m]
        low, high = (limit[own] for limit in self.population.limits[:2])
        return np.where(self._peopled[own], np.where(low == high, low, np.nan), 0.0)

    def _by_stratum(self, m: int, values: NDArray[Any]) -> Vector:
        own = self.population.spans[m]
        return sums_by(self.population.limits.stratum[own], len(self._weights), values)

    def _sums(self, m: int) -> Vector:
        """In each stratum. It is NaN where some total is not given, or there is no row."""
        has_rows = self._by_stratum(m, self._peopled[self.population.spans[m]]) > 0
        return np.where(has_rows, self._by_stratum(m, self._exact(m)), np.nan)

    def _are_shares(self, m: int) -> bool:
        """Whether the margin says so, or sums to 1 or 100 in every stratum."""
        groups = self._groups[m]
        if groups.stated.any() or groups.margin.by == self._strata.by:  # the latter: the size
            return bool((groups.margin.units == Unit.SHARE).any())
        units = groups.units()[groups.sums_of(groups.has_rows) > 0]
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
            self.population.notes.append(Note("units_assumed", words))
        return shares

    def _fix_sizes(self, strata: Integers) -> None:
        """A share is of a whole. Where no levels fix that, the stratum's own total does."""
        population = self.population
        for groups in self._groups.values():
            strata = strata[~groups.is_complete[strata]]
        population.limits.low[strata] = population.limits.high[strata] = population.sizes[strata]

    def _to_counts(self, m: int) -> None:
        population, sums, units = self.population, self._sums(m), self._groups[m].units()
        margin, own, complete = population.margins[m], population.spans[m], ~np.isnan(sums)
        percent = units == Unit.PERCENT
        unfit = complete & (units == Unit.COUNT)
        if len(wrong := np.flatnonzero(unfit & ((sums == 0) | (not self._rescale)))):
            raise InputError(
                f"The shares in {margin.name} sum to {sums[wrong[0]]:.4%}{self._within(wrong[0])}, "
                f"and not to 100%.{self._likewise(wrong[1:])} Correct them, or add "
                "--rescale-targets to use them as proportions."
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
        for limit in self.population.limits[:2]:
            np.multiply(limit[own], factors, out=limit[own], where=np.isfinite(limit[own]))

    def _agree(self, counted: list[int]) -> None:
        """Scale later margins to earlier ones, wherever some levels of each cover the same rows."""
        population, moved = self.population, np.ones(self.population.offsets[-1])
        pairs = {(a, b): self._blocks(a, b) for b in counted for a in counted if a < b}
        for round_ in range(_MOST_ROUNDS):  # A margin may cross two earlier ones.
            worst = 0.0
            for (a, b), blocks in pairs.items():
                count = 1 + max(own.max() for own in blocks)
                first, second = map(sums_by, blocks, [count] * 2, map(self._exact, (a, b)))
                apart = np.nan_to_num(_ratio(np.abs(first - second), np.maximum(first, second)))
                too_far = apart > (1 - 1e-12 if self._rescale else _ROUNDED_SUM)
                if not round_ and too_far.any():
                    k, strata = int(apart.argmax()), population.limits.stratum[population.spans[a]]
                    members, wrong = [own == k for own in blocks], strata[too_far[blocks[0]]]
                    raise self._disagreement((a, b), members, first[k], second[k], wrong)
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
        population, census, both = self.population, self._census, []
        for m in pair:
            nothing = np.zeros((len(population.margins[m].keys), 1))
            both.append(
                MarginLimits(
                    census.levels[m] - population.offsets[m], nothing[:, 0], nothing, nothing
                )
            )
        # Rows that answered only one of the two can make up a difference between their blocks.
        first, second = (~self._peopled)[census.levels[list(pair)]]
        is_loose = np.zeros(len(self._weights), bool)
        is_loose[census.levels[0][first != second]] = True
        is_loose[population.limits.stratum[self._unasked]] = True
        sides = SharedBlocks.of(both[0], both[1], census.sums[0] * ~(first | second))
        strata = [population.limits.stratum[population.spans[m]] for m in pair]
        return [
            np.where(is_loose[own], own, len(is_loose) + side.levels)
            for own, side in zip(strata, sides, strict=True)
        ]

    def _disagreement(
        self,
        pair: tuple[int, int],
        members: list[Flags],
        first: float,
        second: float,
        strata: Integers,
    ) -> InputError:
        population = self.population
        a, b = (population.margins[m] for m in pair)
        levels, stratum = (
            np.flatnonzero(members[0] & self._peopled[population.spans[pair[0]]]),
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
            f"{second:,.10g} in {b.name}.{self._likewise(np.setdiff1d(strata, s))} {remedy}"
        )

    def _require_rows(self) -> None:
        low, high = self.population.limits[:2]
        if len(empty := np.flatnonzero(~self._peopled & ((low > 0) | (high < 0)))):
            strata = self._census.stratum[empty]
            raise InputError(
                f"{self._census.table.name} has no rows for levels that have a total: "
                f"{self.population.some_named(empty)}."
                f"{self._likewise(np.setdiff1d(strata, [-1, *strata[:MOST_NAMED]]))} No weight can "
                "make up for that. Merge each with another level, in the table and the margin, or "
                "make the names agree."
            )

    def _require_counts(self, m: int) -> None:
        """Refuse what may be shares with a slip in them, as the weights would be far too small."""
        groups = self._groups[m]
        margin, sums, figures = groups.margin, groups.sums, groups.margin.figures
        if groups.stated.any() or not groups.is_complete.any():
            return
        rows = self._census.counts[: len(sums)]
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
        population = self.population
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
                f"for its blank levels.{self._likewise(np.flatnonzero(full)[1:])} Lower them, or "
                "give those levels a total of 0 to weight their rows 0."
            )

    def _require_weight(self) -> None:
        population, census, cells = self.population, self._census, self._census.cells
        is_open = ~population.shut[cells.levels].any(axis=0)
        needed = (population.limits.low > 0) | (population.limits.high < 0)
        if not population.sizes.any():
            raise InputError("Every total is 0. Give totals with a positive sum.")
        for column, start in enumerate(cells.start):
            if len(lost := np.flatnonzero(needed & (census.by_total(abs(start) * is_open) == 0))):
                cause = (
                    f"weighs 0 in {census.replicate(column)}"
                    if column
                    else "starts at a weight of 0"
                )
                if (census.by_total(start)[lost] > 0).any():
                    cause += ", or lies in another level whose total is 0"
                strata = population.limits.stratum[lost]
                fay = ", or use replicates that drop no row, such as Fay's"
                raise InputError(
                    f"Levels that have a total get no weight, since each of their rows {cause}: "
                    f"{population.some_named(lost)}."
                    f"{self._likewise(np.setdiff1d(strata, strata[:MOST_NAMED]))} Merge each with "
                    f"another level{fay * bool(column and census.columns.given)}."
                )

    def _within(self, *strata: int) -> str:
        return f" for {many([*map(self._strata.describe, strata)])}" if self._strata.by else ""

    def _likewise(self, strata: Integers) -> str:
        return f" It is the same{self._within(*strata)}." if len(strata) else ""


def _ratio(top: Matrix, bottom: Matrix) -> Matrix:
    return top / np.where(bottom == 0, np.inf, bottom)

"""Settling what a margin's figures are: counts, shares or percentages, and 1,234 or 1.234.

Figures come in *groups* that make up a whole: a level's classes, or for survey weights a stratum's
levels. A complete group's sum shows its unit. The others take theirs from signs, column names and
the groups around them. Where two readings are plausible and differ, the margin is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Vector
from distcal.totals.margin import Margin, Unit

Flags = NDArray[np.bool_]

COUNT_SLACK = 1e-4
"""The part by which counts may miss their rows' weight, besides what their digits explain."""
LIKE_RATES = 2.0
"""Sources count the same thing if their counts for each unit of weight are within this factor."""
_SHARE_SLACK, _MOST_ROUNDING = 0.01, 0.0201  # of the whole
_MOST_PLACES = 15  # Past them, digits are noise.
TO_STATE_UNITS = (
    "Write shares with %, as in 40%, or name their column share. For counts, name it count."
)


@dataclass(frozen=True)
class Groups:
    """A margin's figures, by the whole that they make up. Results have a value for each group."""

    margin: Margin
    of_levels: Integers
    """Each level's group."""
    weights: Vector
    """Of each group's rows."""
    has_rows: Flags
    """For each level. One with no rows is 0, whatever it says."""

    def sums_of(self, by_level: NDArray[np.generic]) -> Vector:
        return np.bincount(self.of_levels, by_level * self.has_rows, len(self.weights)).astype(
            float
        )

    def largest_of(self, by_level: Vector | Integers) -> Vector:
        largest = np.zeros(len(self.weights))
        np.maximum.at(largest, self.of_levels, by_level)
        return largest

    @cached_property
    def is_complete(self) -> Flags:
        gaps = self.sums_of(~self.margin.is_complete)
        return np.asarray((self.sums_of(self.has_rows) > 0) & (gaps == 0))

    @cached_property
    def sums(self) -> Vector:
        """NaN unless the group is complete."""
        sums = self.sums_of(np.nan_to_num(self.margin.totals).sum(axis=1))
        return np.where(self.is_complete, sums, np.nan)

    @cached_property
    def stated(self) -> Integers:
        """The unit that a sign or a column's name gives."""
        return self.largest_of(self.margin.units).astype(np.int64)

    @property
    def look_like_counts(self) -> Flags:
        """The complete groups that are not plainly shares or percentages."""
        near_one = (np.abs(self.sums - 1) < 0.1) | (np.abs(self.sums - 100) < 10)
        shares = (self.stated == Unit.SHARE) | (near_one & (self.stated != Unit.COUNT))
        return np.asarray(self.is_complete & ~shares)

    def are_mostly(self, chosen: Flags) -> bool:
        """Whether these are at least half of the complete groups."""
        return bool(chosen.any() and 2 * chosen.sum() >= self.is_complete.sum())

    @cached_property
    def digits(self) -> Vector:
        """What the last digit of the group's finest figure stands for."""
        totals, places = np.nan_to_num(self.margin.totals), self.margin.decimals.copy()
        left = np.arange(len(totals))
        for count in range(_MOST_PLACES):
            own = totals[left]
            with np.errstate(over="ignore", invalid="ignore"):
                left = left[(np.abs(own.round(count) - own) > 1e-14 * np.abs(own)).any(axis=1)]
            places[left] = np.maximum(places[left], count + 1)
        return 10.0 ** -self.largest_of(places)

    def units(self, weights: Vector | None = None, gross: Vector | None = None) -> Integers:
        """The unit whose whole is nearest to each sum, of those that rounding could explain.

        Counts are told apart by the `weights` that they should sum to, and by those with the
        skipped rows. A group that is not complete has the unit that was stated.
        """
        last_digits = self.digits * self.sums_of(self.has_rows) * len(self.margin.classes)
        wholes, slacks = {}, {}
        for unit, whole in {Unit.WEIGHT: weights, Unit.GROSS_WEIGHT: gross}.items():
            if whole is not None:
                wholes[unit], slacks[unit] = whole, np.maximum(COUNT_SLACK * whole, last_digits)
        for unit, one in (Unit.SHARE, 1.0), (Unit.PERCENT, 100.0):
            wholes[unit] = np.full(len(self.sums), one)
            slacks[unit] = (0.499 * last_digits).clip(_SHARE_SLACK * one, _MOST_ROUNDING * one)
        whole, slack = np.array(list(wholes.values())), np.array(list(slacks.values()))
        fits = (np.abs(self.sums - whole) <= slack * (1 + 1e-9)) & (
            np.minimum(self.sums, whole) > 0
        )
        ratios = np.divide(self.sums, whole, out=np.ones(whole.shape), where=fits)
        nearest = np.where(fits, np.abs(np.log(ratios)).round(9), np.inf).argmin(axis=0)
        units = np.where(fits.any(axis=0), np.array(list(wholes))[nearest], Unit.COUNT)
        return np.where(self.is_complete, units, self.stated)

    def require_plain_counts(self, units: Integers, others_are_shares: bool) -> None:
        """Bare figures beside blanks, or in ranges, are counts. Refuse any that may well not be.

        `units` are this margin's, and `others_are_shares` speaks of the job's other margins.
        """
        margin, is_bare = self.margin, ~self.is_complete & (self.stated == Unit.UNKNOWN)
        bare = self.largest_of(margin.figures.max(axis=1)) * is_bare
        if not bare.any():
            return
        has_fractions = self.largest_of((margin.figures % 1).max(axis=1)) > 0
        # Among large counts, a whole 1 is a count too.
        small = (bare > 0) & (bare <= 1) & (has_fractions | (bare.max() <= 1)) & (self.weights > 2)
        known = units[self.is_complete | (self.stated == Unit.SHARE)]
        shares = np.isin(known, [Unit.SHARE, Unit.PERCENT]).sum()
        if small.any():
            group = int(small.argmax())
            finding = f"none is above 1, for a weight of {self.weights[group]:,.10g}"
        elif bare.max() <= 100 and (2 * shares > len(known) if len(known) else others_are_shares):
            group = int(bare.argmax())
            finding = f"{bare[group]:.10g} has no %, but the other totals are shares"
        else:
            return
        level = int(np.argmax((self.of_levels == group) & margin.figures.any(axis=1)))
        raise InputError(
            f"The totals in {margin.name} could be counts or shares: {margin.about(level, finding)}"
            f". With blanks or ranges, no sum shows which. {TO_STATE_UNITS}"
        )


def are_shares(units: Integers) -> bool:
    """Whether most groups that have a unit are shares."""
    shares = np.isin(units, [Unit.SHARE, Unit.PERCENT]).sum()
    return bool(2 * shares > np.count_nonzero(units))


class Plausibility(IntEnum):
    """Of one way to read 1,234."""

    REFUSED = 0
    ODD = 1
    """It needs --rescale-targets, or counts fractions of people."""
    LIKELY = 2
    BORNE_OUT = 3


def require_settled_mark(
    margins: Sequence[Margin],
    judge: Callable[[Sequence[Margin]], Plausibility],
    differ: Callable[[], bool],
) -> None:
    """Refuse margins in which 1,234 is in doubt, unless the usual reading is the more plausible.

    The other reading is never taken unasked. A tie does not matter unless the two `differ`.
    """
    doubts = [margin.doubt for margin in margins if margin.doubt]
    if not doubts:
        return
    usual, other = map(judge, (margins, [margin.other_reading for margin in margins]))
    if all(doubt.is_remote for doubt in doubts) and usual >= Plausibility.LIKELY:
        return
    is_doubted = usual < Plausibility.LIKELY and not all(doubt.is_remote for doubt in doubts)
    if usual < other or ((usual == other or is_doubted) and differ()):
        raise InputError(doubts[0].complaint)

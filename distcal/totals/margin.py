"""The one model of known totals: a lower and an upper limit for each level and class."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix
from distcal.tables.levels import Key, Levels, describe


class Unit(IntEnum):
    """What some figures are. A source can state only the first three."""

    UNKNOWN = 0
    SHARE = 1
    COUNT = 2
    """Of anything, such as votes or people."""
    PERCENT = 3
    """Written with no sign."""
    WEIGHT = 4
    """Counts that sum to the weight of their rows."""
    GROSS_WEIGHT = 5
    """Counts that sum to that weight with the skipped rows."""


class Doubt(NamedTuple):
    """The limits if 1,234 is read the other way, where a source does not show which is right."""

    low: Matrix
    high: Matrix
    complaint: str
    is_remote: bool
    """Whether programs write the usual reading, as they do 1.234 between commas."""


@dataclass(frozen=True)
class Margin(Levels):
    """One source's totals, as it gave them. The limits of a total are equal.

    The margins of survey weights, and those of one score, have a single class.
    """

    classes: list[str]
    low: Matrix  # levels × classes, and −inf where there is none
    high: Matrix
    units: Integers
    """The `Unit` that a sign or a column's name gives each level."""
    decimals: Integers
    """The most that each level's figures were written with. Their values lose trailing zeros."""
    notes: Sequence[str] = ()
    """What was assumed in reading it."""
    doubt: Doubt | None = None
    numeric: str | None = None
    """For survey weights, the column whose total this is. The levels are then the strata."""
    households: bool = False
    """For survey weights, whether it counts households and not rows."""

    @classmethod
    def blank(cls, levels: Levels, classes: list[str]) -> "Margin":
        free = np.full((len(levels.keys), len(classes)), np.inf)
        none = np.zeros(len(free), np.int64)
        return cls(levels.name, levels.by, levels.keys, classes, -free, free, none, none)

    @property
    def totals(self) -> Matrix:
        """With NaN for a blank or a range."""
        return np.where(self.low == self.high, self.low, np.nan)

    @property
    def is_complete(self) -> NDArray[np.bool_]:
        """Whether each level has a total for every class."""
        return np.asarray((self.low == self.high).all(axis=1))

    @property
    def is_blank(self) -> NDArray[np.bool_]:
        return np.isinf(self.low) & np.isinf(self.high)

    @property
    def figures(self) -> Matrix:
        """Both limits side by side, with 0 for none."""
        return np.nan_to_num(np.hstack([self.low, self.high]), posinf=0, neginf=0)

    @property
    def other_reading(self) -> "Margin":
        if self.doubt is None:
            return self
        low, high = self.doubt[:2]
        return replace(self, low=low, high=high, decimals=0 * self.decimals, doubt=None)

    @property
    def facts(self) -> list[Any]:
        """All that it says, for JSON."""
        figures = b"".join(array.tobytes() for array in (self.low, self.high, self.units))
        return [self.by, self.keys, self.classes, self.numeric, hashlib.sha256(figures).hexdigest()]

    def select(self, levels: Any = slice(None), classes: Any = slice(None)) -> "Margin":
        """These levels and classes, in the order given."""
        rows, columns = np.arange(len(self.keys))[levels], np.arange(len(self.classes))[classes]
        at, doubt = np.ix_(rows, columns), self.doubt
        return replace(
            self,
            keys=[self.keys[s] for s in rows.tolist()],
            classes=[self.classes[j] for j in columns.tolist()],
            low=self.low[at],
            high=self.high[at],
            units=self.units[rows],
            decimals=self.decimals[rows],
            doubt=doubt and doubt._replace(low=doubt.low[at], high=doubt.high[at]),
        )

    def with_free_levels(self, keys: Sequence[Key]) -> "Margin":
        """With these after its own, and no limits for them."""
        more, doubt = Margin.blank(Levels(self.name, self.by, list(keys)), self.classes), self.doubt
        if doubt is not None:
            low, high = np.vstack([doubt.low, more.low]), np.vstack([doubt.high, more.high])
            doubt = doubt._replace(low=low, high=high)
        return replace(
            self,
            keys=[*self.keys, *keys],
            low=np.vstack([self.low, more.low]),
            high=np.vstack([self.high, more.high]),
            units=np.append(self.units, more.units),
            decimals=np.append(self.decimals, more.decimals),
            doubt=doubt,
        )

    def sorted(self) -> "Margin":
        return self.select(sorted(range(len(self.keys)), key=self.keys.__getitem__))

    def describe(self, level: int) -> str:
        place = describe(self.by, self.keys[level])
        if self.numeric is None:
            return place or "the whole table"
        return f"the total of {self.numeric!r}" + f" for {place}" * bool(place)

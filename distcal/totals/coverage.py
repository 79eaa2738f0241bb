"""Which of a margin's levels have rows, and which of the table's have totals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.tables.formats.names import folded
from distcal.tables.levels import Key, Levels, describe
from distcal.tables.validation.check import Checked
from distcal.totals.margin import Margin, Unit
from distcal.totals.units import COUNT_SLACK, Groups


@dataclass(frozen=True)
class Coverage:
    """Arrays have an entry for each of the margin's levels, and then for each that it lacks."""

    margin: Margin
    cells: Levels
    levels: Integers
    """Each cell's."""
    checked: Checked
    repeated: int
    """How many of the margin's first columns are those of --each."""

    @cached_property
    def count(self) -> int:
        return max(len(self.margin.keys), int(self.levels.max()) + 1)

    @cached_property
    def keys(self) -> list[Key]:
        names = list(map(folded, self.cells.by))
        places = [names.index(folded(name)) for name in self.margin.by]
        levels, firsts = np.unique(self.levels, return_index=True)
        unlisted = (self.cells.keys[k] for k in firsts[levels >= len(self.margin.keys)].tolist())
        return [*self.margin.keys, *(tuple(key[k] for k in places) for key in unlisted)]

    @cached_property
    def rows(self) -> Vector:
        return self._sums(self.checked.scan.stratum_rows)

    @cached_property
    def weights(self) -> Vector:
        return self._sums(self.checked.scan.stratum_weights)

    @cached_property
    def gross_weights(self) -> Vector:
        """With those of the skipped rows."""
        skipped = self.checked.skipped
        return self.weights + (self._sums(skipped.losses.weights) if skipped else 0)

    @cached_property
    def totals(self) -> Matrix:
        """With NaN where there is none."""
        return self._padded(self.margin.totals, np.nan)

    @cached_property
    def least(self) -> Matrix:
        """The totals, or their lower limits."""
        return self._padded(self.margin.low.clip(0), 0.0)

    @cached_property
    def is_listed(self) -> Flags:
        return np.arange(self.count) < len(self.margin.keys)

    @cached_property
    def is_complete(self) -> Flags:
        return np.asarray(~np.isnan(self.totals).any(axis=1))

    @cached_property
    def has_no_rows(self) -> Flags:
        """Not even skipped ones."""
        skipped = self.checked.skipped
        return np.asarray(self.rows + (self._sums(skipped.losses.rows) if skipped else 0) == 0)

    @property
    def has_no_totals(self) -> Flags:
        return ~self.is_listed & (self.rows > 0)

    @property
    def has_no_shares(self) -> Flags:
        """Its rows have weight, and every class has a total of 0."""
        several = len(self.margin.classes) > 1
        return several & self.is_complete & ~self.least.any(axis=1) & (self.weights > 0)

    @property
    def is_unmet(self) -> Flags:
        """It has a positive total, and no rows."""
        return self.has_no_rows & self.least.any(axis=1)

    @property
    def is_overfull(self) -> Flags:
        """One score's count is more than its rows could give if each had a probability of 1."""
        most = self.gross_weights * (1 + COUNT_SLACK) + 0.5
        single = len(self.margin.classes) == 1 and self.are_counts
        return single & (self.totals[:, 0] > most) & (self.rows > 0)

    @cached_property
    def are_counts(self) -> bool:
        """Whether the margin's figures add up across its levels, as shares do not."""
        if len(self.margin.classes) == 1:
            return not (self.margin.units == Unit.SHARE).any()
        count = len(self.margin.keys)
        groups = Groups(self.margin, np.arange(count), self.weights[:count], self.rows[:count] > 0)
        return groups.are_mostly(groups.look_like_counts)

    def with_limits(self, where: Flags, low: Matrix | float, high: Matrix | float) -> "Coverage":
        """The same, with other limits in these levels."""
        margin = self.margin
        at = where[: len(margin.keys), None]

        def changed(old: Matrix, new: Matrix | float) -> Matrix:
            return np.where(at, new[: len(at)] if isinstance(new, np.ndarray) else new, old)

        doubt = margin.doubt and margin.doubt._replace(
            low=changed(margin.doubt.low, low), high=changed(margin.doubt.high, high)
        )
        low, high = changed(margin.low, low), changed(margin.high, high)
        return replace(self, margin=replace(margin, low=low, high=high, doubt=doubt))

    def once(self, where: Flags) -> dict[int, str]:
        """These levels, with their names. Those that --each repeats are given once."""
        skipped, by = self.repeated, self.margin.by
        repeats: dict[Key, list[int]] = defaultdict(list)
        for s in np.flatnonzero(where).tolist():
            repeats[self.keys[s][skipped:]].append(s)
        return {
            first: (describe(by[skipped:], key) if others else describe(by, self.keys[first]))
            or "the whole table"
            for key, (first, *others) in repeats.items()
        }

    def own_keys(self, where: Flags) -> Sequence[Key]:
        """Of these levels, without the columns of --each."""
        return [self.keys[s][self.repeated :] for s in self.once(where)]

    def _sums(self, by_cell: Vector | Integers) -> Vector:
        return np.bincount(self.levels, by_cell, self.count).astype(float)

    def _padded(self, listed: Matrix, value: float) -> Matrix:
        return np.pad(listed, [(0, self.count - len(listed)), (0, 0)], constant_values=value)

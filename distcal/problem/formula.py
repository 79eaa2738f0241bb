"""The few numbers that give a stratum's results from its scores."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix
from distcal.kernels.bands import Cuts
from distcal.kernels.factors import FLOOR, factors_from
from distcal.problem.maps import LogitShift


class Form(IntEnum):
    """How a stratum's rows are mapped. Files store these numbers."""

    UNSEEN = 0
    """The stratum had no rows."""
    UNMOVED = 1
    """It was under no total."""
    RAKED = 2
    FLOORED = 3
    """Raked, with every score counted as at least the floor."""
    AFFINE = 4
    KNOTS = 5
    """Each row is solved within intervals: those of its bands, or else those that knots give."""
    SHIFTED = 6
    SHIFTED_FLOORED = 7
    BY_ROW = 8
    """No small function gives the results, so they are kept by row. Files hold knots instead."""


class Formula(NamedTuple):
    """What gives each stratum's table from its scores, as a solver knows it."""

    forms: NDArray[np.uint8]
    numbers: Matrix
    cuts: Cuts
    """Empty unless some stratum's rows are solved between cuts."""

    @classmethod
    def of(cls, forms: Any, numbers: Matrix, cuts: Cuts | None = None) -> "Formula":
        cuts = np.empty((*numbers.shape, 0)) if cuts is None else cuts
        return cls(np.full(len(numbers), forms, np.uint8), numbers, cuts)

    @classmethod
    def joined(cls, parts: Sequence["Formula"]) -> "Formula":
        width = max(part.cuts.shape[2] for part in parts)
        forms, numbers, cuts = zip(*(part._widened(width) for part in parts), strict=True)
        return cls(np.concatenate(forms), np.concatenate(numbers), np.concatenate(cuts))

    @classmethod
    def stored(cls, facts: list[Any] | None) -> "Formula | None":
        return None if facts is None else cls.of(facts[0], *map(np.array, facts[1:]))

    @property
    def facts(self) -> list[Any]:
        """For JSON."""
        return [array.tolist() for array in self]

    def select(self, strata: Flags | Integers) -> "Formula":
        return Formula(self.forms[strata], self.numbers[strata], self.cuts[strata])

    def placed(self, chosen: Flags, own: "Formula") -> "Formula":
        """With `own` in place of the chosen strata's."""
        places = np.where(chosen, len(chosen) + chosen.cumsum() - 1, np.arange(len(chosen)))
        return Formula.joined([self, own]).select(places)

    def _widened(self, width: int) -> "Formula":
        return (
            self
            if self.cuts.shape[2]
            else self._replace(cuts=np.zeros((*self.numbers.shape, width)))
        )


def logit_shift(forms: NDArray[np.uint8], logs: Matrix) -> LogitShift:
    # No factor may be 0, and the ratio of two must stay finite.
    first, second = np.maximum(factors_from(logs), FLOOR**15).T[:2]
    return LogitShift(first / second, FLOOR * (forms == Form.SHIFTED_FLOORED))

"""A survey's known totals, once they are matched to its table."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Vector
from distcal.notes import MOST_NAMED, some
from distcal.solvers.weighting import TotalLimits
from distcal.totals.margin import Margin


@dataclass(frozen=True)
class PopulationTotals:
    """The totals of every margin, end to end, as the job will meet them."""

    margins: Sequence[Margin]
    offsets: Integers
    limits: TotalLimits
    sizes: Vector
    """Of each stratum's population, or else of its starting weights."""
    is_sized: NDArray[np.bool_]
    """Where the totals fix that size."""
    moved: list[float]
    """The most by which each margin was scaled, to agree with those before it."""
    notes: list[str]

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.offsets.tolist())]

    @property
    def are_counts(self) -> NDArray[np.bool_]:
        return np.repeat([m.numeric is None for m in self.margins], np.diff(self.offsets))

    @property
    def shut(self) -> NDArray[np.bool_]:
        """The levels whose rows must all weigh 0."""
        return np.where(self.are_counts, self.limits.high == 0, False)

    def named(self, total: int) -> str:
        m = int(np.searchsorted(self.offsets, total, "right")) - 1
        level = self.margins[m].describe(total - self.offsets[m])
        return f"{level} in {self.margins[m].name}" if m else f"the size of {level}"

    def some_named(self, totals: Integers) -> str:
        return some([self.named(t) for t in totals[:MOST_NAMED]] + [""] * len(totals[MOST_NAMED:]))

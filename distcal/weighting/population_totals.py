"""A survey's known totals, once they are matched to its table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from distcal.kernels.arrays import Flags, Integers, Vector
from distcal.notes import MOST_NAMED, some
from distcal.solvers.dual_newton import Sparse
from distcal.solvers.weighting import Parts, TotalLimits
from distcal.totals.margin import Margin


@dataclass(frozen=True)
class PopulationTotals:
    """The totals of every margin, end to end, as the job will meet them."""

    margins: Sequence[Margin]
    offsets: Integers
    limits: TotalLimits
    sizes: Vector
    """Of each stratum's population, or else of its starting weights."""
    is_sized: Flags
    """Where the totals fix that size."""
    gaps: Flags
    """The totals of those who did not answer."""
    floats: Flags
    """The totals that are shares of a size which other margins decide."""
    moved: list[float]
    """The most by which each margin was scaled, to agree with those before it."""
    notes: list[str]

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.offsets.tolist())]

    @property
    def stated(self) -> list[int]:
        """The margins that the user gave, which are all but the strata's sizes."""
        return [m for m, margin in enumerate(self.margins) if not margin.is_blank.all()]

    @property
    def are_levels(self) -> Flags:
        return self._where(lambda margin: margin.numeric is None)

    @property
    def are_stated_levels(self) -> Flags:
        return self._where(lambda margin: margin.numeric is None and not margin.is_blank.all())

    @property
    def are_counts(self) -> Flags:
        """Of rows."""
        return self._where(lambda margin: margin.numeric is None and not margin.households)

    def _where(self, test: Callable[[Margin], bool]) -> Flags:
        return np.repeat([*map(test, self.margins)], np.diff(self.offsets))

    @property
    def shut(self) -> Flags:
        """The levels whose rows must all weigh 0."""
        return np.where(self.are_levels, self.limits.high == 0, False)

    def named(self, total: int) -> str:
        m = int(np.searchsorted(self.offsets, total, "right")) - 1
        margin = self.margins[m]
        level = margin.describe(total - self.offsets[m])
        if margin.is_blank.all():
            return f"the {'households' if margin.households else 'size'} of {level}"
        return f"{level} in {margin.name}"

    def some_named(self, totals: Integers) -> str:
        return some([self.named(t) for t in totals[:MOST_NAMED]] + [""] * len(totals[MOST_NAMED:]))

    def floating(self) -> "PopulationTotals":
        """With its totals as shares of whatever size the weights come to."""
        is_size = np.arange(self.offsets[-1]) < len(self.sizes)
        unsized = np.zeros_like(self.is_sized)
        return replace(self, limits=self.limits.freed(is_size), is_sized=unsized, floats=~is_size)

    def with_parts(self) -> "PopulationTotals":
        """With each margin's totals as shares of those who answered it."""
        limits, count = self.limits, len(self.gaps)
        margin = np.repeat(np.arange(len(self.margins)), np.diff(self.offsets))
        group, binds = margin * len(self.sizes) + limits.stratum, limits.binds
        inverse = 1 / np.where(self.sizes > 0, self.sizes, np.inf)[limits.stratum]
        gaps, floats = np.flatnonzero(self.gaps), binds[self.floats[binds]]

        def matrix(rows: Integers, columns: Integers, width: int) -> Sparse:
            return scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), (count, width))

        members, absent = (matrix(own, group[own], group.max() + 1) for own in (binds, gaps))
        slopes = matrix(floats, limits.stratum[floats], count) - members @ absent.T
        slopes = scipy.sparse.diags_array(inverse) @ slopes
        base = np.ones(count)
        base[floats] = 0.0
        return replace(self, limits=limits._replace(parts=Parts(base, slopes.tocsr(), base)))

    def __add__(self, households: "PopulationTotals") -> "PopulationTotals":
        """The totals of people and then of households. Both have their parts."""
        first, second = self.limits.parts, households.limits.parts
        assert first is not None
        assert second is not None
        base = np.append(first.base, second.base)
        parts = Parts(base, scipy.sparse.block_diag([first.slopes, second.slopes], "csr"), base)
        pairs: Any = zip(self.limits[:4], households.limits[:4], strict=True)
        low, high, scale, stratum = (np.append(*pair) for pair in pairs)
        return replace(
            self,
            margins=[*self.margins, *households.margins],
            offsets=np.append(self.offsets, self.offsets[-1] + households.offsets[1:]),
            limits=TotalLimits(low, high, scale, stratum, parts),
            gaps=np.append(self.gaps, households.gaps),
            floats=np.append(self.floats, households.floats),
            moved=self.moved + households.moved,
            notes=self.notes + households.notes,
        )

"""Order with slack ε. A value plus ε times its score's rank never falls, so PAV serves."""

import math
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Vector
from distcal.kernels.isotonic import Blocks, fit_above, fit_chain
from distcal.kernels.order import Chain


class Slant(NamedTuple):
    step: float
    floored: bool
    """Whether values must be at least 0, which is a rising floor once they are slanted."""

    @classmethod
    def of(cls, slack: float, rows: int, floored: bool, outer: bool) -> "Slant":
        """Round the slack so that taking the slant off again is exact.

        Rounded down, no fall exceeds the slack by even a bit. Rounded up, a bound stays true.
        """
        unit = math.ulp(2 * (2 + slack * rows))
        return cls((math.ceil if outer else math.floor)(slack / unit) * unit, floored)

    def rise(self, chain: Chain, first_rank: int | np.integer = 0) -> Vector:
        return self.step * (first_rank + chain.ranks())

    def fit(
        self, values: Vector, chain: Chain, ranked_mass: Vector, rise: Vector, out: Vector
    ) -> Blocks:
        """As `fit_chain`. The fit and its blocks are still slanted by `rise`."""
        out[chain.order] = values[chain.order] + rise
        if self.floored:
            return fit_above(out, chain, ranked_mass, rise, out)
        return fit_chain(out, chain, ranked_mass, out)


def unslant(fit: Vector, chain: Chain, rise: Vector, cuts: Vector | None, out: Vector) -> None:
    """Clip a slanted fit to its (low, high) cuts, if any, and take the rise off."""
    ranked = fit[chain.order]
    out[chain.order] = (ranked if cuts is None else np.clip(ranked, *cuts)) - rise

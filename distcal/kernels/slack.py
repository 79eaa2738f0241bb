"""Order in which values may fall. Adding the falls allowed so far restores it, so PAV serves.

That running sum is a chain's `rise`. It turns the floor of 0 into a rising floor.
"""

import math

import numpy as np

from distcal.kernels.arrays import Vector
from distcal.kernels.chains import Chain
from distcal.kernels.isotonic import Blocks, fit_above, fit_chain


def exact_step(slack: float, rows: int, outer: bool) -> float:
    """The slack, rounded so that taking its rise off again is exact.

    Rounded down, no fall exceeds the slack by even a bit. Rounded up, a bound stays true.
    """
    unit = math.ulp(2 * (2 + slack * rows))
    return (math.ceil if outer else math.floor)(slack / unit) * unit


def running_fall(values: Vector, chain: Chain, last: float = -np.inf) -> Vector:
    """The rise that allows just the falls that these values make, after the value `last`."""
    return np.maximum(-np.diff(values[chain.order], prepend=last), 0.0).cumsum()


def fit_raised(
    values: Vector, chain: Chain, ranked_mass: Vector, rise: Vector, floored: bool, out: Vector
) -> Blocks:
    """As `fit_chain`. The fit and its blocks still have the rise in them."""
    out[chain.order] = values[chain.order] + rise
    if floored:
        return fit_above(out, chain, ranked_mass, rise, out)
    return fit_chain(out, chain, ranked_mass, out)


def lower(fit: Vector, chain: Chain, rise: Vector, cuts: Vector | None, out: Vector) -> None:
    """Clip a raised fit to its (low, high) cuts, if any, and take the rise off."""
    ranked = fit[chain.order]
    out[chain.order] = (ranked if cuts is None else np.clip(ranked, *cuts)) - rise

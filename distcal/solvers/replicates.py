"""Whether replicates hold whole weights, or multipliers of the main weight.

Every scheme multiplies the main weight by numbers that average about 1 and do not depend on it. So
whole weights have about its mean, and rise with it. Multipliers have a mean near 1, and do not.
"""

import numpy as np
import scipy
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Vector

_CHANCE = 1e-5  # that whole weights, by luck, seem not to rise with the main one
_PLAIN_GAP = np.log(8)  # One replicate's mean does not stray so far by luck.
_LEAST_SPREAD = 1e-3  # of the main weight's logarithm, below which it may be rounding


def are_multipliers(main: Vector, replicates: Matrix) -> NDArray[np.bool_]:
    """For each replicate. It is False where the rows cannot tell."""
    main, replicates = main[main > 0], replicates[:, main > 0]
    found = np.zeros(len(replicates), np.bool_)
    if not len(main) or not len(judged := np.flatnonzero(replicates.sum(axis=1) > 0)):
        return found
    means = replicates[judged].mean(axis=1)

    def nearer_one(mean: Vector) -> Vector:
        gap: Vector = np.abs(np.log(mean / main.mean())) - np.abs(np.log(mean))
        return gap

    slopes, tied = np.array([_dependence(main, own) for own in replicates[judged]]).T
    flat = (slopes < 0.5) & (np.abs(np.log(means)) < np.log(2))
    found[judged] = (nearer_one(means) > _PLAIN_GAP) | (flat & (tied > 0))
    if not found.any():  # Together, they may show what none does alone.
        luck = max(0.5, 4 * np.log(means).std()) / np.sqrt(len(means))
        found[:] = nearer_one(means.mean()) > luck or _are_flat(slopes[~np.isnan(slopes)])
    elif found.mean() > 0.5:  # Then less proof will do for the rest.
        found[judged] |= flat | (tied > 0)
    return found


def _dependence(main: Vector, replicate: Vector) -> tuple[float, bool]:
    """Its slope on the main weight, in logarithms, and whether it has far fewer distinct values."""
    x, y = np.log(main[replicate > 0]), np.log(replicate[replicate > 0])
    if x.std() < _LEAST_SPREAD:
        return np.nan, False
    slope = ((x - x.mean()) * y).mean() / x.var()
    return float(slope), 3 * len(np.unique(y)) <= len(np.unique(x))


def _are_flat(slopes: Vector) -> bool:
    """Student's test against a slope of 1. Rows come in clusters, so replicates are its units."""
    if len(slopes) < 3 or slopes.mean() >= 0.5:
        return False
    error = slopes.std(ddof=1) / np.sqrt(len(slopes))
    return bool(1 - slopes.mean() > error * scipy.special.stdtrit(len(slopes) - 1, 1 - _CHANCE))

"""The formula q = slope·(p − mean) + share.

It is always feasible, is optimal when its slope is 1, and nears the optimum as rows multiply.
"""

from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.solvers.moments import Moments


@dataclass(frozen=True)
class AffineMap:
    slope: float
    means: Vector
    shares: Vector
    limiting_class: int | None
    """The class whose lowest score the map takes to 0, if that holds the slope under 1."""

    def apply(self, p: Matrix) -> Matrix:
        # Each operation is monotone in floating point too, so the order survives exactly.
        q = p - self.means[:, None]
        q *= self.slope
        q += self.shares[:, None]
        return np.maximum(q, 0.0, out=q)


def affine_map(moments: Moments, shares: Vector) -> AffineMap:
    """The steepest such map, up to slope 1, that leaves no value negative."""
    means = np.clip(moments.mean, moments.minimum, moments.maximum)  # exact in a constant column
    depth = means - moments.minimum
    slopes = np.divide(shares, depth, out=np.ones_like(depth), where=depth > shares)
    tightest = int(slopes.argmin())
    slope = float(slopes[tightest])
    return AffineMap(slope, means, shares, tightest if slope < 1 else None)

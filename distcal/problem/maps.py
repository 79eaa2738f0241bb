"""Results that are one rising function of each class's own score, and so need no sort to check."""

from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.sums import Moments


@dataclass(frozen=True)
class AffineMap:
    """q = slope·(p − mean) + share. It is always feasible.

    In squared distance it is optimal when its slope is 1, and nears the optimum as rows multiply.
    """

    slope: float
    means: Vector
    shares: Vector
    limiting_class: int | None
    """The class whose lowest score the map takes to 0, if that holds the slope under 1."""

    @property
    def rises(self) -> bool:
        return self.slope >= 0

    def apply(self, p: Matrix) -> Matrix:
        q = np.empty_like(p)
        _apply(p, self.slope, self.means, self.shares, q)
        return q


@dataclass(frozen=True)
class LogitShift:
    """Raking for two classes: the first one's odds are multiplied by `factor`."""

    factor: float
    floor: float = 0.0

    @property
    def rises(self) -> bool:
        return self.factor > 0

    def apply(self, p: Matrix) -> Matrix:
        # Each operation is monotone in floating point too, so the order survives exactly.
        with np.errstate(divide="ignore", over="ignore"):
            against = np.maximum(1 - p, self.floor) / np.maximum(p, self.floor)
            q: Matrix = 1 / (1 + against * np.array([[1 / self.factor], [self.factor]])[: len(p)])
        return q


RisingMap = AffineMap | LogitShift


def affine_map(moments: Moments, shares: Vector) -> AffineMap:
    """The steepest such map, up to slope 1, that leaves no value negative."""
    means = moments.clipped_mean
    depth = means - moments.minimum
    slopes = np.divide(shares, depth, out=np.ones_like(depth), where=depth > shares)
    tightest = int(slopes.argmin())
    slope = float(slopes[tightest])
    return AffineMap(slope, means, shares, tightest if slope < 1 else None)


@compiled
def _apply(p: Matrix, slope: float, means: Vector, shares: Vector, q: Matrix) -> None:
    # Each operation is monotone in floating point too, so the order survives exactly.
    for j in range(len(p)):
        mean, share = means[j], shares[j]
        for i in range(p.shape[1]):
            q[j, i] = max((p[j, i] - mean) * slope + share, 0.0)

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
    limiting_class: int = -1
    """The class whose lowest score the map takes to 0, if that holds the slope under 1."""

    @property
    def rises(self) -> bool:
        return self.slope >= 0

    def apply(self, p: Matrix) -> Matrix:
        q = np.empty_like(p)
        apply_affine(p, self.slope, self.means, self.shares, q)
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
        return shift_logits(p, self.factor, self.floor)


RisingMap = AffineMap | LogitShift


def affine_map(moments: Moments, shares: Vector) -> AffineMap:
    slope, limiting = steepest_slope(moments.clipped_mean - moments.minimum, shares)
    return AffineMap(slope, moments.clipped_mean, shares, limiting)


@compiled
def steepest_slope(depth: Vector, shares: Vector) -> tuple[float, int]:
    """Up to 1, with no value negative. `depth` is from each class's mean to its lowest score."""
    slope, limiting = 1.0, -1
    for j in range(len(shares)):
        if depth[j] > shares[j] and shares[j] / depth[j] < slope:
            slope, limiting = shares[j] / depth[j], j
    return slope, limiting


@compiled
def apply_affine(p: Matrix, slope: float, means: Vector, shares: Vector, q: Matrix) -> None:
    # Each operation is monotone in floating point too, so the order survives exactly.
    for j in range(len(p)):
        mean, share = means[j], shares[j]
        for i in range(p.shape[1]):
            q[j, i] = max((p[j, i] - mean) * slope + share, 0.0)


@compiled
def shift_logits(p: Matrix, factor: float, floor: float) -> Matrix:
    # Each operation is monotone in floating point too, so the order survives exactly.
    q = np.empty_like(p)
    for j in range(len(p)):
        against = factor if j else 1 / factor
        for i in range(p.shape[1]):
            q[j, i] = 1 / (1 + max(1 - p[j, i], floor) / max(p[j, i], floor) * against)
    return q

"""Results that are one rising function of each class's own score, and so need no sort to check."""

from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector, compiled
from distcal.kernels.strata import NO_NUMBERS, by_row, stratum_of
from distcal.kernels.sums import Moments


@dataclass(frozen=True)
class AffineMap:
    """q = slope·(p − mean) + share, in each stratum. It is always feasible.

    In squared distance it is optimal when its slope is 1, and nears the optimum as rows multiply.
    """

    slopes: Vector
    means: Matrix
    shares: Matrix

    @classmethod
    def steepest(cls, moments: Moments, shares: Matrix) -> "AffineMap":
        """With a slope of up to 1, and no value negative."""
        return cls(_slope_limits(moments, shares).min(axis=1), moments.clipped_mean, shares)

    @property
    def rises(self) -> bool:
        return bool(self.slopes.min() >= 0)

    def apply(self, p: Matrix, strata: Positions = NO_NUMBERS) -> Matrix:
        return _affine(np.ascontiguousarray(p), self.slopes, self.means, self.shares, strata)

    @property
    def offsets(self) -> Vector:
        offsets: Vector = (self.shares - self.slopes[:, None] * self.means).sum(axis=1)
        return offsets

    def row_sums(self, p: Matrix, ends: Integers) -> Vector:
        """Of the table that `apply` would give."""
        sums: Vector = by_row(self.slopes, ends) * p.sum(axis=0) + by_row(self.offsets, ends)
        return sums

    def select(self, chosen: Flags) -> "AffineMap":
        return AffineMap(self.slopes[chosen], self.means[chosen], self.shares[chosen])


@dataclass(frozen=True)
class LogitShift:
    """Raking for two classes: in each stratum, the first one's odds are multiplied by a factor."""

    factors: Vector
    floors: Vector

    @property
    def rises(self) -> bool:
        return bool(self.factors.min() > 0)

    def apply(self, p: Matrix, strata: Positions = NO_NUMBERS) -> Matrix:
        return _shifted(np.ascontiguousarray(p), self.factors, self.floors, strata)


RisingMap = AffineMap | LogitShift


def limiting_classes(moments: Moments, shares: Matrix) -> Integers:
    """The class whose lowest score holds the affine slope under 1, or −1 if none does."""
    limits = _slope_limits(moments, shares)
    return np.where(limits.min(axis=1) < 1, limits.argmin(axis=1), -1)


def _slope_limits(moments: Moments, shares: Matrix) -> Matrix:
    depth = moments.clipped_mean - moments.minimum
    return np.divide(shares, depth, out=np.ones(shares.shape), where=depth > shares)


# In both kernels each operation is monotone in floating point too, so the order survives exactly.


@compiled
def _affine(p: Matrix, slopes: Vector, means: Matrix, shares: Matrix, strata: Positions) -> Matrix:
    q = np.empty(p.shape)
    for j in range(len(p)):
        for i in range(p.shape[1]):
            s = stratum_of(strata, i)
            q[j, i] = max((p[j, i] - means[s, j]) * slopes[s] + shares[s, j], 0.0)
    return q


@compiled
def _shifted(p: Matrix, factors: Vector, floors: Vector, strata: Positions) -> Matrix:
    q = np.empty(p.shape)
    for j in range(len(p)):
        for i in range(p.shape[1]):
            s = stratum_of(strata, i)
            against = factors[s] if j else 1 / factors[s]
            q[j, i] = 1 / (1 + max(1 - p[j, i], floors[s]) / max(p[j, i], floors[s]) * against)
    return q

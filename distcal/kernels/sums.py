"""Sums over rows. They avoid BLAS, whose rounding depends on its number of threads.

Each keeps a tile of partial sums. That lets the compiler use vector instructions without
reordering anything, and keeps rounding from growing with the number of rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled, shared

TILE = 512
CONSTANT_VARIANCE = 1e-28  # what rounding a mean leaves of a constant column


@shared
def dot(left: Vector, right: Vector) -> float:
    return float(weighted_sums(left.reshape(1, -1), right)[0])


@shared
def weighted_sums(values: Matrix, weight: Vector) -> Vector:
    """`values @ weight`."""
    return clipped_sums(values, weight, -np.inf)


@compiled
def clipped_sums(values: Matrix, weight: Vector, floor: float) -> Vector:
    """`maximum(values, floor) @ weight`."""
    totals = np.empty(len(values))
    lanes = np.empty(min(TILE, len(weight)))
    for j in range(len(values)):
        lanes[:] = 0.0
        for start in range(0, len(weight), TILE):
            column, weights = values[j, start : start + TILE], weight[start : start + TILE]
            for i in range(len(weights)):
                lanes[i] += weights[i] * (floor if column[i] < floor else column[i])
        totals[j] = lanes.sum()
    return totals


@compiled
def scatters(values: Matrix, centres: Vector, weight: Vector) -> Vector:
    """`(values − centres)² @ weight`, with a centre for each class."""
    totals = np.empty(len(values))
    lanes = np.empty(min(TILE, len(weight)))
    for j in range(len(values)):
        lanes[:] = 0.0
        centre = centres[j]
        for start in range(0, len(weight), TILE):
            column, weights = values[j, start : start + TILE], weight[start : start + TILE]
            for i in range(len(weights)):
                lanes[i] += weights[i] * (column[i] - centre) ** 2
        totals[j] = lanes.sum()
    return totals


@compiled
def half_squares(p: Matrix, q: Matrix, weight: Vector) -> float:
    """½ Σ weight·‖q − p‖²."""
    lanes = np.zeros(min(TILE, len(weight)))
    for j in range(len(p)):
        for start in range(0, len(weight), TILE):
            tile = slice(start, start + TILE)
            before, after, weights = p[j, tile], q[j, tile], weight[tile]
            for i in range(len(weights)):
                lanes[i] += weights[i] * (after[i] - before[i]) ** 2
    return 0.5 * float(lanes.sum())


@compiled
def mass_and_total_above(values: Matrix, weight: Vector, floors: Vector) -> Matrix:
    """For each class, the weight and the weighted sum of the values above its floor."""
    result = np.empty((2, len(values)))
    mass, total = np.empty(min(TILE, len(weight))), np.empty(min(TILE, len(weight)))
    for j in range(len(values)):
        mass[:], total[:] = 0.0, 0.0
        floor = floors[j]
        for start in range(0, len(weight), TILE):
            column, weights = values[j, start : start + TILE], weight[start : start + TILE]
            for i in range(len(weights)):
                counted = weights[i] if column[i] > floor else 0.0
                mass[i] += counted
                total[i] += counted * column[i]
        result[0, j], result[1, j] = mass.sum(), total.sum()
    return result


@dataclass(frozen=True)
class Moments:
    """Mergeable statistics of a table's columns. The extremes cover rows of weight 0 too."""

    rows: int
    weight: float
    mean: Vector
    scatter: Vector  # Σ weight·(value − mean)²
    minimum: Vector
    maximum: Vector

    @classmethod
    def of(cls, values: Matrix, weight: Vector) -> "Moments":
        total = float(weight.sum())
        mean = weighted_sums(values, weight) / (total or 1.0)
        return cls(
            rows=len(weight),
            weight=total,
            mean=mean,
            scatter=scatters(values, mean, weight),
            minimum=values.min(axis=1, initial=np.inf),
            maximum=values.max(axis=1, initial=-np.inf),
        )

    @property
    def clipped_mean(self) -> Vector:
        """Exact in a constant column, where rounding could put the mean outside the values."""
        return np.clip(self.mean, self.minimum, self.maximum)

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        step, part = other.mean - self.mean, other.weight / (weight or 1.0)
        return Moments(
            rows=self.rows + other.rows,
            weight=weight,
            mean=self.mean + step * part,
            scatter=self.scatter + other.scatter + step**2 * self.weight * part,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
        )


def sums_by(group: Integers | Positions, count: int, terms: Vector) -> Vector:
    """Each group's sum. Terms in groups numbered `count` or above are left out."""
    if count == 1 and not group.any():  # This sum is pairwise, so quicker and more accurate.
        return np.array([terms.sum()])
    return np.bincount(group, terms, count)[:count].astype(np.float64)


def spread_ratio(scatter: Any, reference: Any, weight: Any) -> Any:
    """The ratio of standard deviations, from summed squares. It is 1 if the reference is flat."""
    varies = reference > CONSTANT_VARIANCE * weight
    return np.sqrt(np.where(varies, scatter, 1.0) / np.where(varies, reference, 1.0))

"""Sums over rows. They avoid BLAS, whose rounding depends on its number of threads.

Each keeps a tile of partial sums. That lets the compiler use vector instructions without
reordering anything, and keeps rounding from growing with the number of rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled, shared
from distcal.kernels.strata import one_stratum, reduced, sizes_of, span

TILE = 512
CONSTANT_VARIANCE = 1e-28  # what rounding a mean leaves of a constant column


def dot(left: Vector, right: Vector) -> float:
    return float(dots(left, right, one_stratum(right))[0])


def weighted_sums(values: Matrix, weight: Vector) -> Vector:
    """`values @ weight`."""
    sums: Vector = stratum_totals(values, weight, one_stratum(weight))[0]
    return sums


def dots(left: Vector, right: Vector, ends: Integers) -> Vector:
    """`dot` in each stratum."""
    return stratum_totals(left.reshape(1, -1), right, ends)[:, 0]


def stratum_totals(values: Matrix, weight: Vector, ends: Integers) -> Matrix:
    """`weighted_sums` in each stratum."""
    return clipped_sums(values, weight, -np.inf, ends)


@shared
def drained(lanes: Vector, rows: int) -> float:
    """The sum of the lanes that so many rows used. They are left at 0."""
    a = b = c = d = 0.0  # Four sums overlap in time, where one would wait for itself.
    for i in range(np.uint64(0), np.uint64(min(rows, TILE)), np.uint64(4)):
        four = i, i + np.uint64(1), i + np.uint64(2), i + np.uint64(3)
        a, b, c, d = a + lanes[four[0]], b + lanes[four[1]], c + lanes[four[2]], d + lanes[four[3]]
        lanes[four[0]] = lanes[four[1]] = lanes[four[2]] = lanes[four[3]] = 0.0
    return (a + b) + (c + d)


@compiled
def clipped_sums(values: Matrix, weight: Vector, floor: float, ends: Integers) -> Matrix:
    """`maximum(values, floor) @ weight` in each stratum."""
    totals, lanes = np.empty((len(ends), len(values))), np.zeros(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for j in range(len(values)):
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                column, weights = values[j, tile], weight[tile]
                for i in range(len(weights)):
                    lanes[i] += weights[i] * (floor if column[i] < floor else column[i])
            totals[s, j] = drained(lanes, last - first)
    return totals


@compiled
def scatters(values: Matrix, centres: Matrix, weight: Vector, ends: Integers) -> Matrix:
    """`(values − centres)² @ weight`, with a centre for each stratum and class."""
    totals, lanes = np.empty((len(ends), len(values))), np.zeros(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for j in range(len(values)):
            centre = centres[s, j]
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                column, weights = values[j, tile], weight[tile]
                for i in range(len(weights)):
                    lanes[i] += weights[i] * (column[i] - centre) ** 2
            totals[s, j] = drained(lanes, last - first)
    return totals


def half_squares(p: Matrix, q: Matrix, weight: Vector, ends: Integers) -> Vector:
    """½ Σ weight·‖q − p‖² in each stratum."""
    squares = scatters(q - p, np.zeros((len(ends), len(p))), weight, ends)
    halves: Vector = 0.5 * squares.sum(axis=1)
    return halves


@compiled
def mass_and_total_above(
    values: Matrix, weight: Vector, floors: Matrix, ends: Integers
) -> NDArray[np.float64]:
    """2 × strata × classes: the weight and the weighted sum of the values above each floor."""
    result, mass, total = np.empty((2, len(ends), len(values))), np.zeros(TILE), np.zeros(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for j in range(len(values)):
            floor = floors[s, j]
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                column, weights = values[j, tile], weight[tile]
                for i in range(len(weights)):
                    counted = weights[i] if column[i] > floor else 0.0
                    mass[i] += counted
                    total[i] += counted * column[i]
            result[0, s, j] = drained(mass, last - first)
            result[1, s, j] = drained(total, last - first)
    return result


@dataclass(frozen=True)
class Moments:
    """Mergeable statistics of each stratum's columns. The extremes cover rows of weight 0 too."""

    rows: Integers
    weight: Vector
    mean: Matrix
    scatter: Matrix  # Σ weight·(value − mean)²
    minimum: Matrix
    maximum: Matrix

    @classmethod
    def of(cls, values: Matrix, weight: Vector, ends: Integers) -> "Moments":
        total = reduced(np.add, weight, ends, 0.0)
        mean = stratum_totals(values, weight, ends) / np.where(total > 0, total, 1.0)[:, None]
        return cls(
            rows=sizes_of(ends),
            weight=total,
            mean=mean,
            scatter=scatters(values, mean, weight, ends),
            minimum=reduced(np.minimum, values, ends, np.inf),
            maximum=reduced(np.maximum, values, ends, -np.inf),
        )

    @property
    def clipped_mean(self) -> Matrix:
        """Exact in a constant column, where rounding could put the mean outside the values."""
        return np.clip(self.mean, self.minimum, self.maximum)

    def __add__(self, other: "Moments") -> "Moments":
        weight, step = self.weight + other.weight, other.mean - self.mean
        part = (other.weight / np.where(weight > 0, weight, 1.0))[:, None]
        return Moments(
            rows=self.rows + other.rows,
            weight=weight,
            mean=self.mean + step * part,
            scatter=self.scatter + other.scatter + step**2 * self.weight[:, None] * part,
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

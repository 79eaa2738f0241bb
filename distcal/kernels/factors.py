"""Moving probabilities by factors: raking, Kullback-Leibler divergence, and its row step."""

import math

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.sums import TILE

FLOOR = 1e-15
"""A score counts as at least this in the divergence, so that every total can be reached."""
LOG_CEILING = 1e-4
"""No value can pass its row's sum. Saying so keeps a wild multiplier from overflowing."""


@compiled
def raked(p: Matrix, factors: Vector, floor: float) -> tuple[Matrix, Vector]:
    """Rows of max(p, floor)·factors, divided by their sums, and those sums.

    A row with no probability in any class that has a factor stays as it is.
    """
    q, sums = np.empty_like(p), np.zeros(p.shape[1])
    for j in range(len(p)):
        for i in range(len(sums)):
            q[j, i] = max(p[j, i], floor) * factors[j]
            sums[i] += q[j, i]
    for j in range(len(p)):
        for i in range(len(sums)):
            q[j, i] = q[j, i] / sums[i] if sums[i] > 0 else p[j, i]
    return q, sums


@compiled
def softmax_slopes(q: Matrix, weight: Vector) -> Matrix:
    """Σ weight·(diag q − q qᵀ): how the totals of rows that sum to 1 follow the log factors."""
    classes = len(q)
    slopes, pulled = np.zeros((classes, classes)), np.empty(min(TILE, len(weight)))
    for start in range(0, len(weight), TILE):
        weights = weight[start : start + TILE]
        for j in range(classes):
            own = q[j, start : start + TILE]
            for i in range(len(weights)):
                pulled[i] = weights[i] * own[i]
            for k in range(j):
                other, overlap = q[k, start : start + TILE], 0.0
                for i in range(len(weights)):
                    overlap += pulled[i] * other[i]
                # The diagonal is built from these too, since q − q² cancels when q is near 1.
                slopes[j, k] = slopes[k, j] = slopes[j, k] - overlap
                slopes[j, j] += overlap
                slopes[k, k] += overlap
    return slopes


@compiled
def divergence(p: Matrix, q: Matrix, weight: Vector) -> float:
    """Σ weight·(q·log(q / p) − q + p)."""
    lanes = np.zeros(min(TILE, len(weight)))
    for j in range(len(p)):
        for start in range(0, len(weight), TILE):
            tile = slice(start, start + TILE)
            before, after, weights = p[j, tile], q[j, tile], weight[tile]
            for i in range(len(weights)):
                gain = (
                    after[i] * math.log(after[i] / max(before[i], FLOOR)) if after[i] > 0 else 0.0
                )
                lanes[i] += weights[i] * (gain + (before[i] - after[i]))
    return float(lanes.sum())


@compiled
def relaxed_softmax(x: Matrix, z: Matrix, relaxation: float, sums: Vector) -> Matrix:
    """The rows with these sums whose logarithms are a blend of x and z, but for a constant."""
    q, top, total = np.empty_like(x), np.full(len(sums), -np.inf), np.zeros(len(sums))
    for j in range(len(x)):
        for i in range(len(sums)):
            q[j, i] = relaxation * min(x[j, i], LOG_CEILING) + (1 - relaxation) * z[j, i]
            top[i] = max(top[i], q[j, i])
    for j in range(len(x)):
        for i in range(len(sums)):
            q[j, i] = math.exp(q[j, i] - top[i])
            total[i] += q[j, i]
    for j in range(len(x)):
        for i in range(len(sums)):
            q[j, i] *= sums[i] / total[i]
    return q


@compiled
def relax_and_normalise(
    x: Matrix, z: Matrix, relaxation: float, shift: Vector, reach: Vector, sums: Vector
) -> tuple[Matrix, Vector]:
    """The same as logarithms, after adding shift·reach, and the constant that each row took."""
    y, top, total = np.empty_like(x), np.full(len(sums), -np.inf), np.zeros(len(sums))
    for j in range(len(x)):
        for i in range(len(sums)):
            y[j, i] = relaxation * min(x[j, i], LOG_CEILING) + (1 - relaxation) * z[j, i]
            y[j, i] += shift[j] * reach[i]
            top[i] = max(top[i], y[j, i])
    for j in range(len(x)):
        for i in range(len(sums)):
            total[i] += math.exp(y[j, i] - top[i])
    for i in range(len(sums)):
        top[i] = math.log(sums[i] / total[i]) - top[i]
    for j in range(len(x)):
        for i in range(len(sums)):
            y[j, i] += top[i]
    return y, top


@compiled
def rising_exp(y: Matrix) -> Matrix:
    """exp(y), to 2e-15. Rounding y first keeps the order, which the last bit of exp may not."""
    q = np.empty_like(y)
    for j in range(len(y)):
        for i in range(y.shape[1]):
            q[j, i] = math.exp(np.rint(min(y[j, i], LOG_CEILING) * 2.0**48) / 2.0**48)
    return q

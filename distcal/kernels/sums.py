"""Sums over rows. They avoid BLAS, whose rounding depends on its number of threads.

Each keeps a tile of partial sums. That lets the compiler use vector instructions without
reordering anything, and keeps rounding from growing with the number of rows.
"""

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled

TILE = 512


def dot(left: Vector, right: Vector) -> float:
    return float(weighted_sums(left[None], right)[0])


def weighted_sums(values: Matrix, weight: Vector) -> Vector:
    """`values @ weight`."""
    return clipped_sums(values, weight, -np.inf)


@compiled
def clipped_sums(values: Matrix, weight: Vector, floor: float) -> Vector:
    """`maximum(values, floor) @ weight`."""
    totals = np.empty(len(values))
    lanes = np.empty(TILE)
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
    lanes = np.empty(TILE)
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
def cost(p: Matrix, q: Matrix, weight: Vector) -> float:
    """½ Σ weight·‖q − p‖²."""
    lanes = np.zeros(TILE)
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
    mass, total = np.empty(TILE), np.empty(TILE)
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

"""Projection of each row onto the non-negative vectors with a given sum."""

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled


def project_rows(values: Matrix, sums: Vector) -> Matrix:
    projected: Matrix = np.maximum(values - thresholds(values, sums), 0.0)
    return projected


@compiled
def thresholds(values: Matrix, sums: Vector) -> Vector:
    """For each row, the θ at which Σ max(value − θ, 0) is the row's positive sum.

    Michelot's method: θ rises as values fall below it, so it ends within one pass a class.
    """
    classes, rows = values.shape
    result = np.empty(rows)
    for i in range(rows):
        threshold, previous = -np.inf, classes + 1
        while True:
            total, above = 0.0, 0
            for j in range(classes):
                if values[j, i] > threshold:
                    total += values[j, i]
                    above += 1
            if above >= previous or above == 0:
                break
            threshold, previous = (total - sums[i]) / above, above
        result[i] = threshold
    return result

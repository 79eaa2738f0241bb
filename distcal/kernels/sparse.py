"""Sparse symmetric systems, by the factors L·D·Lᵀ, with no pivoting.

It is written out because the bits of SciPy's factors depend on BLAS's threads. A matrix is given by
its upper triangle, in compressed columns.
"""

import numpy as np

from distcal.kernels.arrays import Integers, Vector, compiled

_LOST = 1e-15  # A pivot that is only this part of its terms is rounding.


@compiled
def elimination_tree(starts: Integers, rows: Integers) -> tuple[Integers, Integers]:
    """Each unknown's parent, and where each column of L starts."""
    count = len(starts) - 1
    parent, seen, ends = np.full(count, -1), np.full(count, -1), np.zeros(count + 1, np.int64)
    for k in range(count):
        seen[k] = k
        for i in rows[starts[k] : starts[k + 1]]:
            while seen[i] != k:
                seen[i], ends[i + 1] = k, ends[i + 1] + 1
                parent[i] = k if parent[i] < 0 else parent[i]
                i = parent[i]
    return parent, ends.cumsum()


@compiled
def factor(
    starts: Integers,
    rows: Integers,
    values: Vector,
    signs: Vector,
    parent: Integers,
    columns: Integers,
) -> tuple[Integers, Vector, Vector]:
    """The rows and values of L, and D, which is kept to these `signs`. L is found row by row."""
    count = len(signs)
    below, lower, pivots = np.empty(columns[-1], np.int64), np.empty(columns[-1]), np.empty(count)
    ends, row, seen = columns.copy(), np.zeros(count), np.full(count, -1)
    order = np.empty(count, np.int64)
    for k in range(count):
        seen[k], first = k, count
        for at in range(starts[k], starts[k + 1]):
            i, depth = rows[at], 0
            row[i] = values[at]
            while seen[i] != k:
                seen[i], order[depth] = k, i
                i, depth = parent[i], depth + 1
            for step in range(depth - 1, -1, -1):  # Children must come before their parents.
                first -= 1
                order[first] = order[step]
        pivot, size, row[k] = row[k], abs(row[k]), 0.0
        for i in order[first:]:
            entry, row[i] = row[i], 0.0
            places, ratios = below[columns[i] : ends[i]], lower[columns[i] : ends[i]]
            for m in range(len(places)):
                row[np.uint64(places[m])] -= ratios[m] * entry
            ratio = entry / pivots[i]
            below[ends[i]], lower[ends[i]] = k, ratio
            pivot, size, ends[i] = pivot - ratio * entry, size + abs(ratio * entry), ends[i] + 1
        pivots[k] = signs[k] * max(abs(pivot), _LOST * size, 1e-200)
    return below, lower, pivots


@compiled
def substitute(
    columns: Integers, below: Integers, lower: Vector, pivots: Vector, right: Vector
) -> Vector:
    x = right.copy()
    for k in range(len(x)):
        for at in range(columns[k], columns[k + 1]):
            x[below[at]] -= lower[at] * x[k]
    for k in range(len(x) - 1, -1, -1):
        total = x[k] / pivots[k]
        for at in range(columns[k], columns[k + 1]):
            total -= lower[at] * x[below[at]]
        x[k] = total
    return x

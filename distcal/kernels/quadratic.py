"""Small, dense quadratic programmes, by Goldfarb and Idnani's dual active-set method.

It is written out because LAPACK's bits depend on its threads, and because a general solver takes
longer to set up than this takes to finish.
"""

import math

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled

_DEPENDENT = 1e-22  # A normal with only this part of its square outside the others' span is in it.
_STEPS_PER_UNKNOWN = 20


@compiled
def inverse_root(matrix: Matrix) -> Matrix:
    """The inverse R of a positive definite matrix's Cholesky factor, so that RᵀR inverts it."""
    count = len(matrix)
    rest, root = matrix.copy(), np.eye(count)
    for k in range(count):
        scale = 1 / math.sqrt(max(rest[k, k], 1e-14 * matrix[k, k]))
        for m in range(count):
            rest[k, m] *= scale
            root[k, m] *= scale
        for j in range(k + 1, count):
            times = rest[k, j]
            for m in range(np.uint64(j), np.uint64(count)):
                rest[j, m] -= times * rest[k, m]
            for m in range(k + 1):
                root[j, m] -= times * root[k, m]
    return root


@compiled
def product(left: Matrix, right: Matrix) -> Matrix:
    """`left.T @ right`."""
    out = np.zeros((left.shape[1], right.shape[1]))
    for k in range(len(left)):
        for j in range(len(out)):
            times = left[k, j]
            for m in range(right.shape[1] if times else 0):
                out[j, m] += times * right[k, m]
    return out


@compiled
def least_within(
    root: Matrix, start: Vector, at: Integers, by: Matrix, limits: Vector, tolerance: float
) -> tuple[Vector, Vector, bool]:
    """The x nearest to `start` with Σₘ by[k, m]·x[at[k, m]] ≤ limits[k], its multipliers, and
    whether it was found. `root` is the `inverse_root` of the Hessian that measures nearness.

    Each step takes in the constraint that is most violated, and lets go of any whose multiplier
    falls to 0 on the way. The first rows of `basis` span the normals of the active constraints,
    and `triangle` holds those normals in that basis, one to a row.
    """
    count = len(start)
    x, basis, triangle = start.copy(), root.copy(), np.zeros((count + 1, count))
    multipliers, active = np.zeros(len(limits)), np.zeros(count + 1, np.int64)
    held, new, trade = 0, -1, np.zeros(count)
    for _ in range(_STEPS_PER_UNKNOWN * (count + 5)):
        if new < 0:
            worst = tolerance
            for k in range(len(limits)):
                excess = _applied(at[k], by[k], x) - limits[k]
                if excess > worst and not multipliers[k]:
                    new = k
                    worst = excess
            if new < 0:
                return x, multipliers, True
        normal, whole = triangle[held], 0.0
        for k in range(count):
            normal[k] = trade[k] = _applied(at[new], by[new], basis[k])
            whole += normal[k] ** 2
        for k in range(count - 1, held, -1):
            _rotate(basis, triangle[held : held + 1], k - 1)
        free = normal[held] ** 2 if held < count else 0.0
        moves = free > _DEPENDENT * whole
        length = (_applied(at[new], by[new], x) - limits[new]) / free if moves else np.inf
        leaving = -1
        for k in range(held - 1, -1, -1):
            trade[k] /= triangle[k, k]
            _subtract(trade[:k], trade[k], triangle[k, :k])
            if trade[k] > 0 and multipliers[active[k]] < length * trade[k]:
                leaving, length = k, multipliers[active[k]] / trade[k]
        if not length < np.inf:
            break
        if moves:
            _subtract(x, length * normal[held], basis[held])
        for k in range(held):
            multipliers[active[k]] = max(multipliers[active[k]] - length * trade[k], 0.0)
        multipliers[new] += length
        if leaving < 0:
            active[held], held, new = new, held + 1, -1
            continue
        multipliers[active[leaving]], held = 0.0, held - 1
        for k in range(leaving, held):
            active[k] = active[k + 1]
            for m in range(count):
                triangle[k, m] = triangle[k + 1, m]
        for k in range(leaving, held):
            _rotate(basis, triangle[k:held], k)
    return x, multipliers, False


@compiled
def _applied(at: Integers, by: Vector, x: Vector) -> float:
    total = 0.0
    for m in range(len(at)):
        total += by[m] * x[at[m]]
    return total


@compiled
def _subtract(target: Vector, times: float, source: Vector) -> None:
    for m in range(len(target)):
        target[m] -= times * source[m]


@compiled
def _rotate(basis: Matrix, normals: Matrix, k: int) -> None:
    """Turn basis vectors k and k + 1, so that the first normal has no part along the second."""
    if normals[0, k + 1] == 0:
        return
    length = math.sqrt(normals[0, k] ** 2 + normals[0, k + 1] ** 2)
    cos, sin = normals[0, k] / length, normals[0, k + 1] / length
    for m in range(len(normals)):
        a, b = normals[m, k], normals[m, k + 1]
        normals[m, k], normals[m, k + 1] = cos * a + sin * b, cos * b - sin * a
    normals[0, k + 1] = 0.0
    first, second = basis[k], basis[k + 1]
    for m in range(len(first)):
        first[m], second[m] = cos * first[m] + sin * second[m], cos * second[m] - sin * first[m]

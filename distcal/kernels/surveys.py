"""The loops of survey weights: sums under many replicates, households, and their identifiers."""

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled


@compiled
def add_by_replicate(
    sums: Matrix,
    key: Integers,
    terms: Vector,
    multipliers: Matrix,
    psu: Integers,
    factors: Matrix,
    cell: Integers,
) -> None:
    """Add each term to its key's sums, times its PSU's multiplier and its cell's factor.

    All three matrices have a column for each replicate.
    """
    for i in range(len(terms)):
        term, own, left, right = terms[i], sums[key[i]], multipliers[psu[i]], factors[cell[i]]
        if term != 0:
            for r in range(len(own)):
                own[r] += term * left[r] * right[r]


@compiled
def run_sums(values: Vector, edges: Integers) -> Vector:
    """`np.add.reduceat`, which is slow on short runs."""
    sums = np.zeros(len(edges) - 1)
    for h in range(len(sums)):
        for i in range(edges[h], edges[h + 1]):
            sums[h] += values[i]
    return sums


@compiled
def add_household_products(
    products: Matrix,
    levels: Integers,
    cell: Integers,
    start: Vector,
    x: Matrix,
    edges: Integers,
    rates: Vector,
) -> None:
    """Add rate · s sᵀ for each household, where s is what its members give to each total.

    `levels` is cells × margins, and the last margins have a row of `x`. Each pair of totals is
    added on one side of the diagonal only.
    """
    plain = levels.shape[1] - len(x)
    place, sums = np.full(len(products), -1), np.zeros(len(products))
    touched = np.zeros(len(products), np.int64)
    for h in range(len(rates)):
        count = 0
        for i in range(edges[h], edges[h + 1]):
            for m in range(levels.shape[1]):
                total = levels[cell[i], m]
                if place[total] < 0:
                    place[total], touched[count], sums[count] = count, total, 0.0
                    count += 1
                sums[place[total]] += start[i] if m < plain else start[i] * x[m - plain, i]
        for a in range(count):
            row, scaled = products[touched[a]], rates[h] * sums[a]
            place[touched[a]] = -1
            for b in range(a, count):
                row[touched[b]] += scaled * sums[b]


@compiled
def hash_text(offsets: Integers, text: NDArray[np.uint8]) -> Matrix:
    """Two numbers of 53 bits for each string. A billion strings collide once in 10¹⁴ tables."""
    words = np.empty((2, len(offsets) - 1))
    for i in range(len(offsets) - 1):
        first, second = np.uint64(0x243F6A8885A308D3), np.uint64(0x13198A2E03707344)
        for at in range(offsets[i], offsets[i + 1] + 2):  # Two more rounds mix the last byte in.
            byte = np.uint64(text[at]) if at < offsets[i + 1] else np.uint64(256)
            first = (first ^ (first >> np.uint64(30)) ^ byte) * np.uint64(0xBF58476D1CE4E5B9)
            second = (second ^ (second >> np.uint64(27)) ^ byte) * np.uint64(0x94D049BB133111EB)
        words[0, i], words[1, i] = first >> np.uint64(11), second >> np.uint64(11)
    return words

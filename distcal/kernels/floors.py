"""Isotonic regression in which each value has a floor of its own."""

import numpy as np

from distcal.kernels.arrays import Positions, Vector, compiled
from distcal.kernels.isotonic import Blocks, gather
from distcal.kernels.order import Chain


def fit_above(
    values: Vector, chain: Chain, ranked_mass: Vector, floors: Vector, out: Vector
) -> Blocks:
    """As `fit_chain`. `floors` are in the chain's order, and equal within a tie."""
    ranked = np.empty(len(chain.order))
    order, mass = gather(values, chain, ranked_mass, ranked)
    return Blocks(*pool_above(ranked, order, mass, floors, out))


@compiled
def pool_above(
    ranked: Vector, order: Positions, mass: Vector, floors: Vector, out: Vector
) -> tuple[Vector, Vector, Vector]:
    """A pooled block takes the highest floor of its members, so clipping PAV's fit will not do."""
    n = len(ranked)
    total, weight, floor, value = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    starts = np.empty(n + 1, np.int64)
    top = k = 0
    while k < n:
        start, previous = k, np.inf
        block_total = block_weight = 0.0
        block_floor = -np.inf
        while k < n and max(ranked[k], floors[k]) <= previous:  # so equal values stay equal
            previous = max(ranked[k], floors[k])
            block_total += ranked[k] * mass[k]
            block_weight += mass[k]
            block_floor = max(block_floor, floors[k])
            k += 1
        k = max(k, start + 1)  # past a NaN
        while top > 0 and value[top - 1] >= max(block_total / block_weight, block_floor):
            top -= 1
            block_total += total[top]
            block_weight += weight[top]
            block_floor, start = max(block_floor, floor[top]), starts[top]
        total[top], weight[top], floor[top] = block_total, block_weight, block_floor
        value[top], starts[top] = max(block_total / block_weight, block_floor), start
        top += 1
    starts[top] = n
    for b in range(top):
        for k in range(starts[b], starts[b + 1]):
            out[order[k]] = value[b]
    return total[:top] / weight[:top], weight[:top].copy(), floor[:top].copy()

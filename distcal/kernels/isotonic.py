"""Weighted isotonic regression along a chain, by pooling adjacent violators (PAV).

SciPy has PAV too. This one is several times faster on a sweep's columns, and knows the tie rules.
"""

import threading
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Positions, Vector, compiled
from distcal.kernels.chains import Chain

_WORTH_ANOTHER_PASS = 0.85
_ONE = np.uint64(1)  # An unsigned index needs no check for being negative.
_KEPT = np.array([1.0, 0.0])  # By whether a value rises. LLVM would make a branch of `1 - rises`.


class Blocks(NamedTuple):
    """The constant stretches of an isotonic fit, in rising order."""

    mean: Vector
    mass: Vector
    floor: Vector | None = None
    """If given, a block's value is the larger of this and its mean."""

    @property
    def value(self) -> Vector:
        return self.mean if self.floor is None else np.maximum(self.mean, self.floor)


class _Workspace(threading.local):
    """Kept between fits: on a Dask worker, fresh memory costs page faults that rival the fit."""

    size = -1

    def of(self, n: int) -> tuple[Vector, Vector, Vector, Positions]:
        if n > self.size:
            self.size, self.floats, self.starts = n, np.empty((3, n)), np.empty(n + 1, np.uint32)
        return self.floats[0, :n], self.floats[1, :n], self.floats[2, :n], self.starts


_workspace = _Workspace()


def fit_chain(values: Vector, chain: Chain, ranked_mass: Vector, out: Vector) -> Blocks:
    """Minimise Σ mass·(x − values)² over the x that keep the chain's order, exactly.

    `ranked_mass` is positive and already in the chain's order, since one set of masses serves
    many fits. The fit is written to `out` at the chain's positions, and nowhere else.
    """
    ranked, means, masses, starts = _workspace.of(len(chain.order))
    order, mass = gather(values, chain, ranked_mass, ranked)
    count = pav(ranked, order, mass, out, means, masses, starts)
    return Blocks(means[:count].copy(), masses[:count].copy())


def fit_strata(values: Vector, chain: Chain, mass: Vector, spans: Integers, out: Vector) -> None:
    """`fit_chain` for each stratum of a chain that goes through them in turn.

    `mass` is in the rows' own order, and `spans` has each stratum's start and stop. Free ties are
    left sorted in the chain, to speed the next fit.
    """
    ranked, means, masses, starts = _workspace.of(len(chain.order))
    take_into(values, chain.order, ranked)
    take_into(mass, chain.order, ranked_mass := np.empty(len(mass)))
    if len(chain.tie_groups) and chain.ties == "equal":
        average_groups(ranked, ranked_mass, chain.tie_groups)
    elif len(chain.tie_groups) and chain.ties == "free":
        sort_groups(ranked, ranked_mass, chain.order, chain.tie_groups)
    _fit_groups(ranked, chain.order, ranked_mass, spans, out, means, masses, starts)


def fit_ties(values: Vector, chain: Chain, ranked_mass: Vector, out: Vector) -> None:
    """The same under the tie rule alone, which must be `equal` or `stable`."""
    ranked, means, masses, starts = _workspace.of(len(chain.order))
    gather(values, chain, ranked_mass, ranked)
    out[chain.order] = ranked
    if chain.ties == "stable":
        _fit_groups(ranked, chain.order, ranked_mass, chain.tie_groups, out, means, masses, starts)


def gather(values: Vector, chain: Chain, mass: Vector, ranked: Vector) -> tuple[Positions, Vector]:
    """Fill `ranked` so that a fit in plain sequence keeps the tie rule."""
    order = chain.order
    take_into(values, order, ranked)
    if len(chain.tie_groups) and chain.ties == "equal":
        average_groups(ranked, mass, chain.tie_groups)
    elif len(chain.tie_groups) and chain.ties == "free":
        order, mass = order.copy(), mass.copy()
        sort_groups(ranked, mass, order, chain.tie_groups)
    return order, mass


@compiled
def take_into(values: Vector, order: Positions, ranked: Vector) -> None:
    for k in range(len(order)):
        ranked[k] = values[order[k]]


@compiled
def _fit_groups(
    ranked: Vector,
    order: Positions,
    mass: Vector,
    tie_groups: Integers,
    out: Vector,
    total: Vector,
    weight: Vector,
    starts: Positions,
) -> None:
    for g in range(len(tie_groups)):
        tie = slice(tie_groups[g, 0], tie_groups[g, 1])
        pav(ranked[tie], order[tie], mass[tie], out, total, weight, starts)


@compiled
def pav(
    ranked: Vector,
    order: Positions,
    mass: Vector,
    out: Vector,
    total: Vector,
    weight: Vector,
    starts: Positions,
) -> int:
    n = len(order)
    # PAV's time goes on mispredicted branches. Passes without any do most of its pooling first.
    before, count = n, _pool_descents(ranked, mass, total, weight, starts)
    while count < _WORTH_ANOTHER_PASS * before:
        before, count = count, _pool_block_descents(total, weight, starts, count)
    count = _pool_violators(total, weight, starts, count)

    rises = ranked.view(np.uint8)[:n]
    for k in range(n):
        rises[k] = 0
    level = -np.inf
    for b in range(count):
        # The maximum makes the order exact where division rounds two close means the wrong way.
        level = total[b] = max(level, total[b] / weight[b])
        rises[starts[b]] = b > 0
    block = np.uint64(0)
    for k in range(n):
        block += np.uint64(rises[k])
        out[order[k]] = total[block]
    return count


@compiled
def average_groups(ranked: Vector, mass: Vector, tie_groups: Integers) -> None:
    for g in range(len(tie_groups)):
        start, stop = tie_groups[g, 0], tie_groups[g, 1]
        total = weight = 0.0
        for k in range(start, stop):
            total += ranked[k] * mass[k]
            weight += mass[k]
        ranked[start:stop] = total / weight


@compiled
def sort_groups(ranked: Vector, mass: Vector, order: Positions, tie_groups: Integers) -> None:
    """Sort each free group by its values: the best fit keeps that order of its own accord."""
    for g in range(len(tie_groups)):
        start, stop = tie_groups[g, 0], tie_groups[g, 1]
        stride = 1  # Shell's sort, which is quick on the nearly sorted groups of later sweeps
        while 12 * stride < stop - start:
            stride = 9 * stride // 4 + 2
        while stride:
            for k in range(start + stride, stop):
                value, weight, member, at = ranked[k], mass[k], order[k], k
                while at - stride >= start and ranked[at - stride] > value:
                    below = at - stride
                    ranked[at], mass[at], order[at] = ranked[below], mass[below], order[below]
                    at = below
                ranked[at], mass[at], order[at] = value, weight, member
            stride = 4 * (stride - 1) // 9


@compiled
def _pool_descents(
    ranked: Vector, mass: Vector, total: Vector, weight: Vector, starts: Positions
) -> int:
    """Pool every stretch that does not rise, without branching. Equal values thus stay equal."""
    top, previous, block_total, block_weight = np.uint64(0), np.inf, 0.0, 0.0
    starts[0] = 0
    for k in range(np.uint64(len(ranked))):
        rises, previous = np.uint64(ranked[k] > previous), ranked[k]
        starts[top + _ONE] = k
        top += rises
        total[top] = block_total = block_total * _KEPT[rises] + previous * mass[k]
        weight[top] = block_weight = block_weight * _KEPT[rises] + mass[k]
    return min(int(np.int64(top)) + 1, len(ranked))


@compiled
def _pool_block_descents(total: Vector, weight: Vector, starts: Positions, count: int) -> int:
    """The same for the first `count` blocks, in place. Returns how many remain."""
    top = np.uint64(0)
    block_total = previous_total = total[0]
    block_weight = previous_weight = weight[0]
    for b in range(_ONE, np.uint64(count)):
        next_total, next_weight = total[b], weight[b]
        rises = np.uint64(next_total * previous_weight > previous_total * next_weight)
        starts[top + _ONE] = starts[b]
        top += rises
        total[top] = block_total = block_total * _KEPT[rises] + next_total
        weight[top] = block_weight = block_weight * _KEPT[rises] + next_weight
        previous_total, previous_weight = next_total, next_weight
    return int(np.int64(top)) + 1


@compiled
def _pool_violators(total: Vector, weight: Vector, starts: Positions, count: int) -> int:
    """PAV on the first `count` blocks, in place. Returns how many remain."""
    top = 0
    for b in range(count):
        block_total, block_weight, start = total[b], weight[b], starts[b]
        while top > 0 and total[top - 1] * block_weight >= block_total * weight[top - 1]:
            top -= 1
            block_total += total[top]
            block_weight += weight[top]
            start = starts[top]
        total[top], weight[top], starts[top] = block_total, block_weight, start
        top += 1
    return top


def fit_above(
    values: Vector, chain: Chain, ranked_mass: Vector, floors: Vector, out: Vector
) -> Blocks:
    """As `fit_chain`, above `floors`, which are in the chain's order and equal within a tie."""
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

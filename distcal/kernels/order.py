"""The order that a class's scores impose, and how far other values break it."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Positions, Vector, compiled
from distcal.options import Ties


class Chain(NamedTuple):
    """Positions in an array, from the lowest score to the highest."""

    order: Positions
    tie_groups: Integers
    """(start, stop) in `order` of each group of equal scores. Empty under `stable` ties."""
    ties_equal: bool
    """Whether a group shares one value, as opposed to having no order within it."""


def stable_argsort(keys: Vector) -> Positions:
    order = np.argsort(keys)  # Several times faster than a stable sort, and the same without ties.
    ranked = keys[order]
    if (ranked[1:] == ranked[:-1]).any():
        order = np.argsort(keys, kind="stable")
    return order.astype(np.uint32)


def chain_of(keys: Vector, ties: Ties) -> Chain:
    order = stable_argsort(keys)
    ranked = keys[order]
    repeats = np.zeros(len(keys) + 1, dtype=bool)
    if ties != "stable":
        repeats[1:-1] = ranked[1:] == ranked[:-1]
    groups = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2) + np.array([0, 1])
    return Chain(order, groups, ties == "equal")


def count_violations(values: Vector, chain: Chain, floor: float = -np.inf) -> int:
    """How many values lie below `floor`, or below a value that the chain puts before them."""
    return _count_violations(values[chain.order], chain.tie_groups, chain.ties_equal, floor)


@compiled
def _count_violations(ranked: Vector, tie_groups: Integers, ties_equal: bool, floor: float) -> int:
    violations = start = group = 0
    while start < len(ranked):
        stop = start + 1
        if group < len(tie_groups) and tie_groups[group, 0] == start:
            stop = tie_groups[group, 1]
            group += 1
        top = floor
        for k in range(start, stop):
            top = max(top, ranked[k])
        least = top if ties_equal else floor
        for k in range(start, stop):
            violations += ranked[k] < least
        floor, start = top, stop
    return violations

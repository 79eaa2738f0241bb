"""Counting the values that are out of order, with a sort only when nothing cheaper proves none."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from distcal.engines.partitioned import PartitionedEngine
from distcal.engines.partitions import Partitions
from distcal.engines.whole import WholeEngine
from distcal.kernels.arrays import Matrix
from distcal.kernels.bands import Banding
from distcal.kernels.disorder import Disorder
from distcal.kernels.levels import Levels
from distcal.kernels.order import Order
from distcal.solvers.affine import AffineMap
from distcal.solvers.engine import Scores

OrderCheck = Literal["map", "levels", "sort"]


@dataclass(frozen=True)
class Clues:
    """What one pass over chunks can show, in mergeable form."""

    on_map: bool
    """Every value is what one rising map makes of its p, and p is in the order of the keys."""
    levels: Levels

    @classmethod
    def of(cls, scores: Scores, values: Matrix, claimed: AffineMap | None, chunks: int) -> "Clues":
        if chunks == 1:  # A sort in one task is cheap, and assumes least.
            return cls(False, Levels(None))
        if claimed is None or not claimed.slope >= 0:
            return cls(False, Levels.of(scores.keys, values))
        expected = claimed.apply(scores.p)
        return cls(np.array_equal(np.minimum(expected, 1.0, out=expected), values), Levels(None))

    def __add__(self, other: "Clues") -> "Clues":
        return Clues(self.on_map and other.on_map, self.levels + other.levels)


def as_compared(scores: Partitions[Scores], order: Order) -> Partitions[Scores]:
    """With bands in place of keys, if the order has them. Clues come from these."""
    return scores if order.banding is None else scores.view(_banded, order.banding)


def measure_order(
    scores: Partitions[Scores], values: Partitions[Matrix], order: Order, seed: int, clues: Clues
) -> tuple[Disorder, OrderCheck]:
    """Under a penalty, the violations are those of strict order."""
    if clues.on_map:
        return Disorder(), "map"
    if order.banding is None:
        if clues.levels.prove_order(order.ties):
            return Disorder(), "levels"
        return _by_sorting(scores, values, order, seed), "sort"
    found, check = measure_order(as_compared(scores, order), values, Order("free"), seed, clues)
    if order.ties == "free":
        return found, check
    return found + _by_sorting(scores, values, Order(order.ties, slack=math.inf), seed), "sort"


def _by_sorting(
    scores: Partitions[Scores], values: Partitions[Matrix], order: Order, seed: int
) -> Disorder:
    if len(scores) == 1:
        return WholeEngine(scores, order).disorder(values)
    return PartitionedEngine(scores, order, seed).disorder(values)


def _banded(scores: Scores, banding: Banding) -> Scores:
    return scores._replace(keys=banding.of(scores.keys).astype(np.float64))

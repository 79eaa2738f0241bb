"""Counting the values that are out of order, with a sort only when nothing cheaper proves none."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.engines.placement import engine_for
from distcal.kernels.arrays import Matrix
from distcal.kernels.levels import Levels
from distcal.options import Options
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


def count_violations(
    scores: Partitions[Scores], values: Partitions[Matrix], options: Options, clues: Clues
) -> tuple[int, OrderCheck]:
    if clues.on_map:
        return 0, "map"
    if clues.levels.prove_order(options.ties):
        return 0, "levels"
    return engine_for(scores, options).order_violations(values), "sort"

"""Counting the values that are out of order, with a sort only when nothing cheaper proves none."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.partitions import Partitions
from distcal.execution.whole import WholeEngine
from distcal.kernels.arrays import Matrix, Mergeable
from distcal.kernels.disorder import Disorder, KeyRanges
from distcal.options import Ties
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Scores
from distcal.problem.engine import Order, OrderMeasure
from distcal.problem.maps import LogitShift, RisingMap


@dataclass(frozen=True)
class OrderProof(Mergeable):
    """What one pass over chunks can show, in mergeable form."""

    on_map: Annotated[bool, min]
    """Every value is what one rising map makes of its p, and p is in the order of the keys."""
    levels: KeyRanges

    @classmethod
    def of(
        cls, scores: Scores, values: Matrix, claimed: RisingMap | None, chunks: int
    ) -> "OrderProof":
        if chunks == 1 and not isinstance(claimed, LogitShift):
            # A sort in one task is cheap, and assumes least.
            return cls(False, KeyRanges(None))
        if claimed is None or not claimed.rises:
            return cls(False, KeyRanges.of(scores.keys, values))
        expected = claimed.apply(scores.p)
        return cls(np.array_equal(np.minimum(expected, 1.0, out=expected), values), KeyRanges(None))


def measure_order(
    scores: Partitions[Scores], q: Partitions[Matrix], order: Order, seed: int, proof: OrderProof
) -> OrderMeasure:
    """`proof` is of the scores as the order compares them."""

    def sort(keyed: Any, ties: Ties, slack: float) -> Disorder:
        if len(keyed) == 1:
            return WholeEngine(keyed, Strict(ties)).disorder(q, slack)
        return PartitionedEngine(keyed, Strict(ties), seed).disorder(q, slack)

    return OrderMeasure("map") if proof.on_map else order.measure(scores, proof.levels, sort)

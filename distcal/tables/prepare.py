"""From a table and targets as given to a checked problem. `run` and `verify` both start here."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.engines.grouping import Grouping
from distcal.engines.partitions import Partitions
from distcal.engines.placement import Extent
from distcal.kernels.arrays import Matrix, Positions, Vector
from distcal.options import Options
from distcal.solvers.engine import Scores
from distcal.tables.check import Checked, check
from distcal.tables.columns import Columns
from distcal.tables.source import Table
from distcal.tables.totals.reconcile import reconcile
from distcal.tables.totals.targets import Targets


@dataclass(frozen=True)
class Prepared(Checked):
    strata: Partitions[Positions] | None
    shares: Matrix  # strata × classes
    weights: Vector
    """Each stratum's, in `scores`. A stratum whose rows all weigh 0 has them count equally."""

    @property
    def extent(self) -> Extent:
        return Extent(self.scan.rows, self.scan.weight, self.scan.distinct.estimate)

    @cached_property
    def grouping(self) -> Grouping:
        assert self.strata is not None
        return Grouping(self.strata, self.scan.stratum_rows, self.table.limits)

    @cached_property
    def binned(self) -> Partitions[Scores]:
        return self.grouping.gather(self.scores)


def prepare(table: Table, columns: Columns, targets: Targets, options: Options) -> Prepared:
    checked = check(table, columns, options, targets)
    found = checked.scan
    losses = checked.skipped.losses if checked.skipped else None
    notes = checked.notes + reconcile(checked.table, columns, targets, found, options, losses)

    scores, totals = checked.scores, targets.in_order_of(columns.classes)
    strata = checked.raw.view(attrgetter("strata")) if columns.by else None
    weightless = (found.stratum_rows > 0) & (found.stratum_weights == 0)
    if weightless.any():
        scores = scores.view(_counted_equally, strata, weightless)
        own = scores.sum(_totals_by_stratum, strata, len(totals)).get()
        totals = np.where(totals.any(axis=1, keepdims=True), totals, own)
    sums = np.array([[math.fsum(row) or 1.0] for row in totals])
    weights = np.where(weightless, found.stratum_rows, found.stratum_weights)
    inherited: dict[str, Any] = vars(checked) | {"scores": scores, "notes": notes}
    return Prepared(**inherited, strata=strata, shares=totals / sums, weights=weights)


def _counted_equally(scores: Scores, strata: Positions, weightless: NDArray[np.bool_]) -> Scores:
    return scores._replace(weight=np.where(weightless[strata], 1.0, scores.weight))


def _totals_by_stratum(scores: Scores, strata: Positions, count: int) -> Matrix:
    return np.column_stack([np.bincount(strata, p * scores.weight, count) for p in scores.p])

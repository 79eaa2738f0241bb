"""From a table and targets as given to a checked problem. `run` and `verify` both start here."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.engines.grouping import Grouping
from distcal.engines.partitions import Partitions
from distcal.engines.placement import Extent
from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Positions, Vector
from distcal.options import Options
from distcal.solvers.engine import Scores
from distcal.tables.columns import Columns, require_numeric
from distcal.tables.reconcile import reconcile, require_same_strata
from distcal.tables.row_sums import OrderSource, to_probabilities
from distcal.tables.scan import Scan, as_raw, scan
from distcal.tables.source import Table, read_piece
from distcal.tables.stratum_index import StratumIndex
from distcal.tables.targets import Targets


@dataclass(frozen=True)
class Prepared:
    table: Table
    inputs: Partitions[pa.Table]
    """The columns that the job reads. A task that also uses `scores` reads them only once."""
    scores: Partitions[Scores]
    strata: Partitions[Positions] | None
    shares: Matrix  # strata × classes
    weights: Vector
    """Each stratum's, in `scores`. A stratum whose rows all weigh 0 has them count equally."""
    order_source: OrderSource
    scan: Scan
    notes: list[str]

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
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.numbers)
    index = StratumIndex(targets, table.name, table.schema) if columns.by else None
    inputs = table.pieces.view(read_piece, columns.inputs)
    raw = inputs.view(as_raw, columns, index)
    if len(raw) == 1 or not table.cheap_to_reread:
        raw = raw.kept()

    first_rows, kind = table.first_rows, options.input_kind
    found = raw.sum(scan, table.pieces, first_rows, columns, index, kind).get()
    found.faults.refuse(table.name)
    require_same_strata(table.name, targets, found)
    if not 0 < found.weight < math.inf:
        raise InputError(
            f"The weights in {columns.weight!r} sum to {found.weight:g}. Their sum must be "
            "positive and finite."
        )
    probabilities = to_probabilities(table.name, raw, first_rows, found, options)
    notes = probabilities.notes + reconcile(table, columns, targets, found, options)

    scores, totals = probabilities.scores, targets.in_order_of(columns.classes)
    strata = raw.view(attrgetter("strata")) if index else None
    weightless = (found.stratum_rows > 0) & (found.stratum_weights == 0)
    if weightless.any():
        scores = scores.view(_counted_equally, strata, weightless)
        own = scores.sum(_totals_by_stratum, strata, len(totals)).get()
        totals = np.where(totals.any(axis=1, keepdims=True), totals, own)
    sums = np.array([[math.fsum(row) or 1.0] for row in totals])
    weights = np.where(weightless, found.stratum_rows, found.stratum_weights)
    order = probabilities.order_source
    return Prepared(table, inputs, scores, strata, totals / sums, weights, order, found, notes)


def _counted_equally(scores: Scores, strata: Positions, weightless: NDArray[np.bool_]) -> Scores:
    return scores._replace(weight=np.where(weightless[strata], 1.0, scores.weight))


def _totals_by_stratum(scores: Scores, strata: Positions, count: int) -> Matrix:
    return np.column_stack([np.bincount(strata, p * scores.weight, count) for p in scores.p])

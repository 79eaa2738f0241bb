"""From a checked table to the chunks that measures take."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix
from distcal.metrics.groups import Partition
from distcal.metrics.rows import Rows
from distcal.solvers.engine import Scores
from distcal.tables.check import Checked
from distcal.tables.scan import Raw
from distcal.tables.totals.stratum_index import as_labels


def rows_of(
    checked: Checked, sets: Partitions[tuple[Matrix, ...]], labels: Partitions[Integers] | None
) -> Partitions[Rows]:
    return checked.scores.view(_rows, checked.raw, sets, labels)


def ranking_rate(checked: Checked, most_rows: int) -> float:
    """Every row of a table of up to `most_rows`, and of a larger one about that many at most."""
    return math.inf if checked.scan.rows <= most_rows else most_rows / checked.scan.weight


def partition_by(cells: pa.Table, names: Sequence[str]) -> Partition:
    """A group for each combination of values. An empty cell is a value like any other."""
    groups: list[Any] = [""]
    places = np.zeros(cells.num_rows, np.int64)
    for name in names:
        labels, indices = as_labels(cells[name])
        used, places = _renumbered(places * len(labels) + indices, len(groups) * len(labels))
        pairs = zip(*np.divmod(used, len(labels)), strict=True)
        groups = [groups[earlier] + repr(labels[own]) for earlier, own in pairs]
    return Partition(np.array(groups, dtype=object), places)


def _renumbered(codes: Integers, size: int) -> tuple[Integers, Integers]:
    if size > len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes, minlength=size) > 0  # no sort
    return np.flatnonzero(present), (np.cumsum(present) - 1)[codes]


def _rows(scores: Scores, raw: Raw, sets: tuple[Matrix, ...], labels: Integers | None) -> Rows:
    # The weights as given: for solving, a stratum whose rows all weigh 0 has been lent some.
    return Rows((scores.p, *sets), scores.keys, raw.weight, labels, raw.strata)

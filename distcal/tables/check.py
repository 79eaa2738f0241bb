"""A table's rows, checked and read as probabilities. Every command starts here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.options import Options
from distcal.solvers.engine import Scores
from distcal.tables.columns import Columns, require_numeric
from distcal.tables.reconcile import require_same_strata
from distcal.tables.row_sums import OrderSource, to_probabilities
from distcal.tables.scan import Raw, Scan, as_raw, scan
from distcal.tables.source import Table, read_piece
from distcal.tables.stratum_index import StratumIndex
from distcal.tables.targets import Targets


@dataclass(frozen=True)
class Checked:
    table: Table
    inputs: Partitions[pa.Table]
    """The columns that were checked. A task that also uses `scores` reads them only once."""
    raw: Partitions[Raw]
    scores: Partitions[Scores]
    order_source: OrderSource
    scan: Scan
    notes: list[str]

    def read(self, names: Sequence[str]) -> Partitions[pa.Table]:
        """Other columns, row for row with `scores`."""
        return self.table.pieces.view(read_piece, list(names))


def check(
    table: Table, columns: Columns, options: Options, targets: Targets | None = None
) -> Checked:
    """`targets` say which strata there are, if `columns` has any."""
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.numbers)
    index = StratumIndex(targets, table.name, table.schema) if targets and columns.by else None
    inputs = table.pieces.view(read_piece, columns.inputs)
    raw = inputs.view(as_raw, columns, index)
    if len(raw) == 1 or not table.cheap_to_reread:
        raw = raw.kept()

    first_rows, kind = table.first_rows, options.input_kind
    found = raw.sum(scan, table.pieces, first_rows, columns, index, kind).get()
    found.faults.refuse(table.name)
    if targets is not None:
        require_same_strata(table.name, targets, found)
    if not 0 < found.weight < math.inf:
        raise InputError(
            f"The weights in {columns.weight!r} sum to {found.weight:g}. Their sum must be "
            "positive and finite."
        )
    made = to_probabilities(table.name, raw, first_rows, found, options)
    return Checked(table, inputs, raw, made.scores, made.order_source, found, made.notes)

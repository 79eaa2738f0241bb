"""From a table and targets as given to a checked problem. `run` and `verify` both start here."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.kernels.arrays import Vector
from distcal.options import Options
from distcal.tables.columns import Columns, is_numeric, require_numeric
from distcal.tables.row_sums import Probabilities, to_probabilities
from distcal.tables.scan import Scan, as_matrix, read_raw, scan
from distcal.tables.source import Piece
from distcal.tables.targets import Targets
from distcal.tables.text import is_text

_WEIGHT_NAME = re.compile(r"weight|wgt|^wt|wt$", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A table in pieces, on the runner that will work on it."""

    name: str
    schema: pa.Schema
    pieces: Partitions[Piece]
    sizes: Sequence[int]

    @property
    def first_rows(self) -> Partitions[int]:
        return self.pieces.like(itertools.accumulate(self.sizes[:-1], initial=0))


@dataclass(frozen=True)
class Prepared:
    probabilities: Probabilities
    shares: Vector
    scan: Scan
    notes: list[str]


def prepare(table: Table, columns: Columns, targets: Targets, options: Options) -> Prepared:
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.inputs)
    raw = table.pieces.map(read_raw, columns)
    found = raw.sum(scan, table.pieces, table.first_rows, columns, options.input_kind).get()
    found.faults.refuse(table.name)
    if not 0 < found.weight < math.inf:
        raise InputError(
            f"The weights in {columns.weight!r} sum to {found.weight:g}. Their sum must be "
            "positive and finite."
        )
    probabilities = to_probabilities(table.name, raw, table.first_rows, found, options)
    notes = probabilities.notes + _reconcile(table, columns, targets, found, options)
    return Prepared(probabilities, targets.shares(columns.classes), found, notes)


def _reconcile(
    table: Table, columns: Columns, targets: Targets, found: Scan, options: Options
) -> list[str]:
    """Notes on how the targets were rescaled, or a refusal if they do not fit the table."""
    stated = f"The totals in {targets.name} sum to {targets.sum:,.10g}"
    if (reading := targets.unit(found.weight)) is not None:
        unit, whole = reading
        exact = math.isclose(targets.sum, whole, rel_tol=1e-9)
        return [] if exact else [f"{stated}. As {unit}, they were rescaled to {whole:,.10g}."]

    if columns.weight is None:
        actual = f"{table.name} has {found.rows:,} rows"
    else:
        actual = f"the weights in {columns.weight!r} sum to {found.weight:,.10g}"
    if options.rescale_targets:
        return [f"{stated}, but {actual}. They were rescaled, as --rescale-targets asks."]
    raise InputError(
        f"{stated}, but {actual}. {_weight_hint(table, columns, targets, found)}Totals must be "
        "counts that sum to the table's weight, shares that sum to 1, or percentages that sum to "
        "100. To use only their proportions, add --rescale-targets."
    )


def _weight_hint(table: Table, columns: Columns, targets: Targets, found: Scan) -> str:
    if columns.weight is not None and targets.unit(found.rows):
        return f"That fits the {found.rows:,} rows unweighted: did you mean to give --weight? "
    unused = [
        field.name
        for field in table.schema
        if field.name not in columns.inputs and (is_numeric(field.type) or is_text(field.type))
    ]
    sums = dict(zip(unused, table.pieces.sum(_sums, unused).get(), strict=True)) if unused else {}
    matching = [name for name, total in sums.items() if total > 0 and targets.unit(total)]
    for name in matching + [name for name in unused if _WEIGHT_NAME.search(name)]:
        return f"The unused column {name!r} sums to {sums[name]:,.10g}: try --weight {name}. "
    return ""


def _sums(piece: Piece, names: Sequence[str]) -> Vector:
    values = as_matrix(piece.read(names), names)
    sums: Vector = np.where(np.isfinite(values), values, 0.0).sum(axis=1)
    return sums

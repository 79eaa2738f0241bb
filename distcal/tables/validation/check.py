"""A table's rows, checked and read as probabilities. Every command starts here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.notes import Note, coded
from distcal.options import Options
from distcal.problem.chunks import Scores
from distcal.tables.formats.source import Table, read_piece
from distcal.tables.formats.tags import tag
from distcal.tables.levels import Levels, StratumIndex
from distcal.tables.validation.columns import TO_WEIGHT_ROWS, Columns, require_numeric
from distcal.tables.validation.row_sums import OrderSource, to_probabilities
from distcal.tables.validation.scan import Raw, Scan, as_raw, scan
from distcal.tables.validation.skipping import Skipped

_ONE_HOT = Note(
    "one_hot",
    "Every score is 0 or 1, as if the columns marked each row's level. Calibrating them makes a "
    f"row partly of one level and partly of another. {TO_WEIGHT_ROWS}",
)


@dataclass(frozen=True)
class Checked:
    """All but `skipped` is of the rows kept, in chunks that are never empty."""

    table: Table
    inputs: Partitions[pa.Table]
    """The columns that were checked. A task that also uses `scores` reads them only once."""
    raw: Partitions[Raw]
    scores: Partitions[Scores]
    order_source: OrderSource
    scan: Scan
    notes: list[str]
    skipped: Skipped | None = field(default=None, kw_only=True)

    @property
    def skipped_rows(self) -> int:
        return 0 if self.skipped is None else self.skipped.rows

    def in_place(self, q: Partitions[Matrix], classes: int) -> Partitions[Matrix]:
        """Results for the user's own rows, with NaN in those that were skipped."""
        return q if self.skipped is None else self.skipped.restored(q, classes)

    def read(self, names: Sequence[str]) -> Partitions[pa.Table]:
        """Other columns, row for row with `scores`."""
        return self.table.pieces.view(read_piece, list(names))


def check(
    table: Table,
    columns: Columns,
    options: Options,
    strata: Levels | None = None,
    admit: Callable[[Scan], None] = lambda found: None,
) -> Checked:
    """A job with totals has `strata`. `admit` may refuse rows that are in none of them."""
    if not table.sizes:
        raise InputError(f"{table.name} has no rows. Check the step that wrote it.")
    require_numeric(table.name, table.schema, columns.numbers)
    index = StratumIndex(strata, table.name, table.schema, columns.by)
    inputs, kind = table.pieces.view(read_piece, columns.inputs), options.input_kind
    notes = coded("file_layout", tag(table.schema, "notes", []))

    sent = cache(inputs.shared)

    def as_numbers(index: StratumIndex) -> Partitions[Raw]:
        raw = inputs.view(as_raw, columns, sent(index), kind)
        return table.cache.keep(raw) if len(raw) == 1 or not table.cheap_to_reread else raw

    def scanned(table: Table, raw: Partitions[Raw]) -> Scan:
        return raw.sum(scan, table.pieces, table.first_rows, columns, sent(index), kind).get()

    # A clean table takes one pass. Only one that needs mending pays for more.
    raw = as_numbers(index)
    found = scanned(table, raw)
    if found.unknown_strata:
        keys = table.pieces.view(read_piece, index.by)
        if respelled := index.respelled(keys.collect(index.spellings, table.first_rows)):
            raw = as_numbers(index := respelled)
            found = scanned(table, raw)
    faults, skipped = found.faults, None
    if options.on_bad_row == "refuse" or not faults.skippable:
        with _pointing_to_weights(found, strata):
            faults.refuse(table.name)
    if faults.found:
        skipped = Skipped(table, inputs, raw, kind, len(found.stratum_rows))
        if skipped.rows == found.rows:
            raise InputError(f"{table.name} has no rows but bad ones: {faults.in_brief()}.")
        notes.append(faults.as_note(skipped.rows, found.rows))
        table, inputs, raw = skipped.kept_table(), skipped.kept(inputs), skipped.kept(raw)
        # The skipped rows are in the output, so they are part of what identifies the input.
        found = replace(scanned(table, raw), fingerprint=found.fingerprint)
    admit(found)
    if not 0 < found.weight < math.inf:
        raise InputError(
            f"The weights in {columns.weight!r} sum to {found.weight:g}. Their sum must be "
            "positive and finite."
        )
    with _pointing_to_weights(found, strata):
        made = to_probabilities(table.name, raw, table.row_numbers, found, options)
    notes += coded("rows_repaired", made.notes)
    notes += [_ONE_HOT] * (found.is_binary and strata is not None)
    return Checked(
        table, inputs, raw, made.scores, made.order_source, found, notes, skipped=skipped
    )


@contextmanager
def _pointing_to_weights(found: Scan, strata: Levels | None) -> Iterator[None]:
    """Columns that mark the levels of several variables, or of only some, are refused as scores."""
    try:
        yield
    except InputError as error:
        if not found.is_binary or strata is None:
            raise
        raise InputError(f"{error}\n{_ONE_HOT}") from None

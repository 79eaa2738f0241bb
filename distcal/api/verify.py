"""`verify`: a written table's guarantees, measured afresh."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.job.request import Request
from distcal.kernels.arrays import Matrix
from distcal.notes import Note
from distcal.options import Promise
from distcal.probabilities.assigned import Assigned
from distcal.probabilities.audit import Measurement, broken
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.promises import Promises, record_in
from distcal.probabilities.request import class_totals, written_table
from distcal.probabilities.summarising import guarantees
from distcal.probabilities.verdict import missed_levels, order_notes
from distcal.progress import Observer, Progress, ignore
from distcal.storage.paths import PathName, storage_errors
from distcal.tables.formats.names import Names, find_column, folded
from distcal.tables.output.destination import Destination
from distcal.tables.output.write import claimed_assignment, claimed_map, claimed_order
from distcal.totals.arguments import TotalsArguments


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The figures mean what they do in a `Summary`."""

    broken: list[str]
    """Each guarantee that does not hold, in words."""
    rows: int
    max_row_error: float
    max_share_error: float
    allowed_error: float
    order_promise: Promise
    order_shares: dict[str, float]
    order_violations_by_promise: dict[str, int]
    order_violations: int
    largest_reversal: float | None
    order_check: str
    out_of_range: int
    spread_kept: float
    warnings: list[str]
    margins: list[dict[str, Any]] = field(default_factory=list)
    assigned: dict[str, Any] | None = None

    @property
    def holds(self) -> bool:
        return not self.broken


@storage_errors()
def verify(
    output: PathName,
    targets: Any = None,
    *,
    margin: Any = None,
    margins: Any = None,
    summary: PathName | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Verification:
    """Measure a written table against its targets. Give the run's options for reading the table.

    Each stratum is held to the order that the output records for it, unless `options` ask for one.
    A CSV output's record is its summary. `summary` is its path, if the run was given one.
    """
    request, given = Request.of(output, options), TotalsArguments(targets, margin, margins)
    totals = class_totals(given, request.source.name, request.source.schema.names, request.options)
    with written_table(request, totals, progress) as (matched, q):
        progress(Progress("measuring"))
        claimed = claimed_map(
            matched.table.name, matched.table.schema, len(matched.columns.results)
        )
        promises, notes = _promises(matched, written := Destination.of(output, summary))
        assigned = _assigned(matched, q, written)
        measurement = Measurement(
            matched, matched.strata.grouping.gather(q), {0: claimed} if claimed else {}, promises
        )
        audits = measurement.audits()
    if matched.margins:  # Cells have no totals of their own to be held to.
        audits["max_share_error"] = 0.0
    measured = guarantees(matched, audits)
    failures = [(k, words) for words, at in broken(audits).items() for k in np.flatnonzero(at)]
    return Verification(
        broken=missed_levels(matched, audits)
        + (assigned.broken if assigned else [])
        + [
            matched.cells.about(audits["stratum"][k], words.format(audits[k]))
            for k, words in sorted(failures, key=itemgetter(0))
        ],
        out_of_range=int(audits["out_of_range"].sum()),
        warnings=matched.notes + notes + order_notes(audits, promises),
        assigned=assigned.record if assigned else None,
        **measured,
    )


def _assigned(
    matched: MatchedTable, q: Partitions[Matrix], written: Destination
) -> Assigned | None:
    """Of the column that `assign` names, or else of the one that this job's output records."""
    table, columns = matched.table, matched.columns
    if (name := columns.assigned or _recorded_assignment(matched, written)) is None:
        return None
    name = find_column(table.name, table.schema.names, name, "--assign")
    columns = replace(columns, assigned=name)
    return Assigned.read(matched, q, matched.levellings, columns, matched.options.tol)


def _recorded_assignment(matched: MatchedTable, written: Destination) -> str | None:
    """Other results, or other strata, are not what the classes were drawn for."""
    columns, schema = matched.columns, matched.table.schema
    with suppress(ValueError, LookupError, TypeError):
        if written.kind == "csv":
            stored = written.stored_summary() or {}
            record, prefix = stored["assigned"], stored["options"]["output_prefix"]
            by = [name for margin in record["margins"] for name in margin["by"]]
            is_same = prefix == matched.options.output_prefix
        else:
            record = json.loads(claimed_assignment(schema))
            by, is_same = record["by"], record["results"] == columns.results
        if is_same and set(map(folded, by)) == set(map(folded, columns.by)):
            return Names(matched.table.name, schema.names).find(record["column"])
    return None


def _promises(matched: MatchedTable, written: Destination) -> tuple[Promises, list[str]]:
    """What each stratum is held to, and notes."""
    if len(matched.rungs) == 1:
        return Promises.as_asked(matched), []
    is_auto = matched.options.order == "auto"
    try:
        record = json.loads(claimed_order(matched.table.schema) or "null")
        is_elsewhere = record is not None and "see" in record
        if record is None or is_elsewhere:
            stored = written.stored_summary() or {}
            # Under `auto`, a summary from before there were records is not taken for one.
            record = (
                record_in(stored) if ("order_shares" if is_auto else "strata") in stored else None
            )
        if record is not None:
            return Promises.recorded(matched, record), []
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"The record of the order in {matched.table.name} is damaged. Give the order to check, "
            "such as --order strict."
        ) from error
    if is_elsewhere or not is_auto:
        raise InputError(
            f"The summary of {matched.table.name} is needed, as it gives each stratum's order. "
            "Put it back, or give its path to --summary."
        )
    words = (
        f"{matched.table.name} has no record of the order that it promises, so it is held to "
        "strict order. If the run's summary is elsewhere, give it to --summary."
    )
    return Promises.as_asked(matched), [Note("order_not_recorded", words)]

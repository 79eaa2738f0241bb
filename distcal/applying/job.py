"""The steps of `apply` and `predict`. Their map is given, so there is nothing to fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from distcal.execution.partitions import Partitions
from distcal.job.lifecycle import Job
from distcal.job.record import Record
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.probabilities.assigned import Levelling
from distcal.probabilities.assigning import assign
from distcal.progress import Observer, Progress
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns


@dataclass(frozen=True, kw_only=True)
class Applied(Record):
    """The record of `apply`. Only a saved map has the fields after `assigned`."""

    status: str = "converged"
    """There is nothing to converge: this says only that the job ended well."""
    method: str
    model_checksum: str
    assigned: dict[str, Any] | None = None
    max_share_error: float | None = None
    margins: list[dict[str, Any]] | None = None
    """How far the table's shares are from each margin's targets, or from the strata's."""
    out_of_order_rows: int | None = None
    largest_overtaking: float | None = None
    unseen_cells: int | None = None
    unseen_rows: int | None = None


class ModelRows(Protocol):
    """A checked table, and what a model makes of it."""

    @property
    def checked(self) -> Checked: ...

    @property
    def q(self) -> Partitions[Matrix]: ...

    @property
    def margins(self) -> list[Levelling]: ...

    def measured(self, beside: Partitions[None] | None) -> dict[str, Any]:
        """The record's own fields, from one pass that also does the work `beside`."""


@dataclass
class ApplyJob(Job[Applied]):
    model: Model | TotalsModel
    columns: Columns
    options: Options
    observe: Observer
    rows_of: Callable[[Table], ModelRows]

    record_type = Applied

    def check(self, table: Table) -> None:
        self._rows = self.rows_of(table)

    def apply(self, writer: Writer | None) -> Applied:
        checked, q, assigned = self._rows.checked, self._rows.q, None
        if self.columns.assigned:
            self.observe(Progress("assigning classes"))
            q, assigned = assign(checked, q, self._rows.margins, self.columns, self.options)
        self.observe(Progress("mapping and writing" if writer else "mapping"))
        self.q = checked.in_place(q, len(self.columns.classes))
        measured = self._rows.measured(beside=writer.parts(checked, q) if writer else None)
        if assigned:
            measured |= {"assigned": assigned.record}
            measured["warnings"] = [*measured["warnings"], *assigned.notes]
        return Applied(
            **measured,
            method=self.model.method,
            model_checksum=self.model.checksum,
            engine=q.runner.name,
            rows=checked.scan.rows,
            skipped_rows=checked.skipped_rows,
            input_fingerprint=f"{checked.scan.fingerprint:016x}",
        )

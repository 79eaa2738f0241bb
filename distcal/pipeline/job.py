"""A job: a checked table, with the totals for each of its strata."""

import hashlib
import math
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.execution.grouping import Grouping, ShuffledGrouping
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Setting
from distcal.execution.strata import Strata
from distcal.kernels.arrays import Matrix, Positions
from distcal.options import Options
from distcal.pipeline.fitted_margins import FittedMargins
from distcal.pipeline.margins import MarginFit
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.tables.formats.source import Table
from distcal.tables.targets.cells import Cells, find_cells
from distcal.tables.targets.reconcile import reconcile
from distcal.tables.targets.targets import Targets
from distcal.tables.validation.check import Checked, check
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.scan import Raw


@dataclass(frozen=True)
class Job(Checked):
    columns: Columns
    targets: Targets
    options: Options
    strata: Strata
    margins: FittedMargins | None
    """If there are any, the strata are the cells in which they cross."""

    @property
    def setting(self) -> Setting:
        return Setting(self.options, self.table.limits)

    @property
    def sources(self) -> list[str]:
        """Where the totals came from."""
        given = self.targets.margins if isinstance(self.targets, Cells) else [self.targets]
        return [targets.name for targets in given]

    @property
    def identity(self) -> dict[str, Any]:
        """All that a solver's saved state depends on."""
        limits, options = self.table.limits, asdict(self.options)
        partitioning = [*self.table.sizes, limits.partition_rows, limits.one_task_rows]
        return {
            "the input": f"{self.scan.fingerprint:016x}",
            "the targets": _digest(self.targets.in_order_of(self.columns.classes)),
            "the partitions (set by the files and the workers' memory)": _digest(partitioning),
            **{f"--{name.replace('_', '-')}": value for name, value in options.items()},
        }

    def with_free_rows_unmoved(self, q: Partitions[Matrix]) -> Partitions[Matrix]:
        """Rows under no total have their own sums as targets, and solving adds rounding."""
        if self.margins is None or not (free := self.margins.free_cells).any():
            return q
        return q.view(_unmoved, self.scores, self.raw, free)


def prepare(
    table: Table,
    columns: Columns,
    targets: Targets,
    options: Options,
    observe: Observer,
    measuring: bool = False,
) -> Job:
    """The first two stages, for a command that does not solve."""
    observe(Progress("reading and checking"))
    targets = find_cells(table, targets, options)
    checked = check(table, columns, options, targets)
    return with_totals(checked, columns, targets, options, None if measuring else observe)


def with_totals(
    checked: Checked, columns: Columns, targets: Targets, options: Options, observe: Observer | None
) -> Job:
    """A job that only measures has no observer. It rakes no margins, so cells' shares are NaN."""
    found, table, scores = checked.scan, checked.table, checked.scores
    numbers = checked.raw.view(attrgetter("strata"))
    weightless = (found.stratum_rows > 0) & (found.stratum_weights == 0)
    if weightless.any():  # The rows of such a stratum count equally.
        scores = scores.view(_counted_equally, numbers, weightless)
    weights = np.where(weightless, found.stratum_rows, found.stratum_weights)
    grouping = Grouping(table.sizes)
    if columns.by:
        grouping = ShuffledGrouping(numbers, found.stratum_rows, table.limits)
    # Raking to margins reads the grouped rows, so the shares are filled in afterwards.
    shares = np.full(targets.totals.shape, np.nan)
    strata = Strata(scores, grouping, shares, found.stratum_rows, weights, found.distinct.estimate)

    if isinstance(targets, Cells):
        fit = MarginFit(checked, columns, targets, options, strata)
        margins, shares[:] = fit.rake(observe) if observe else (fit.as_given(), shares)
        totals = shares * found.stratum_weights[:, None]
        targets, notes = replace(targets, classes=columns.classes, totals=totals), margins.notes
    else:
        margins, losses = None, checked.skipped.losses if checked.skipped else None
        # A count for --score is taken to cover the skipped rows too, as a count of people would.
        targets = targets.with_rest(found.stratum_weights + (losses.weights if losses else 0))
        notes = reconcile(table, columns, targets, found, options, losses)
        totals = targets.in_order_of(columns.classes)
        if weightless.any():
            own = scores.sum(_totals_by_stratum, numbers, len(totals)).get()
            totals = np.where(totals.any(axis=1, keepdims=True), totals, own)
        shares[:] = totals / np.array([[math.fsum(row) or 1.0] for row in totals.tolist()])
    inherited: dict[str, Any] = vars(checked) | {"scores": scores, "notes": checked.notes + notes}
    asked: dict[str, Any] = {"columns": columns, "targets": targets, "options": options}
    return Job(**inherited, **asked, strata=strata, margins=margins)


def _unmoved(q: Matrix, scores: Scores, raw: Raw, free: NDArray[np.bool_]) -> Matrix:
    return np.where(free[raw.strata], np.minimum(scores.p, 1.0), q)


def _counted_equally(scores: Scores, strata: Positions, weightless: NDArray[np.bool_]) -> Scores:
    return scores._replace(weight=np.where(weightless[strata], 1.0, scores.weight))


def _totals_by_stratum(scores: Scores, strata: Positions, count: int) -> Matrix:
    return np.column_stack([np.bincount(strata, p * scores.weight, count) for p in scores.p])


def _digest(numbers: Any) -> str:
    return hashlib.sha256(np.asarray(numbers, dtype="<f8").tobytes()).hexdigest()[:16]

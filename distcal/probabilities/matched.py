"""A checked table, with the totals for each of its strata."""

import hashlib
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.execution.grouping import Grouping, ShuffledGrouping
from distcal.execution.ladder import Ladder
from distcal.execution.strata import Strata, ladder_for
from distcal.kernels.arrays import Matrix, Positions
from distcal.options import Options
from distcal.probabilities.assigned import Levelling
from distcal.probabilities.fitted_margins import FittedMargins
from distcal.probabilities.margins import MarginFit
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.tables.formats.source import Table
from distcal.tables.validation.check import Checked, check
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.scan import Scan
from distcal.totals.arguments import ClassTotals
from distcal.totals.cells import Cells, find_cells
from distcal.totals.class_totals import match_margins
from distcal.totals.each import Each
from distcal.totals.unmatched import settle_unmatched


@dataclass(frozen=True)
class MatchedTable(Checked):
    columns: Columns
    cells: Cells
    """The strata's names."""
    targets: Matrix
    """Each stratum's totals, in the units that they came in."""
    sources: list[str]
    """Where the totals came from."""
    unmatched: list[dict[str, Any]]
    """What was left out of each, or left free."""
    options: Options
    strata: Strata
    margins: FittedMargins | None
    """If there are any, the strata are the cells in which they cross."""

    @cached_property
    def rungs(self) -> list[Options]:
        return self.options.rungs(len(self.columns.classes))

    @cached_property
    def ladder(self) -> Ladder:
        return ladder_for(self.options, self.table.limits, self.strata)

    @property
    def levellings(self) -> list[Levelling]:
        """The margins, or else the strata."""
        if self.margins is None:
            return [Levelling(self.cells, self.cells.levels[0])]
        return [Levelling(own.targets, own.levels) for own in self.margins.margins]

    @property
    def identity(self) -> dict[str, Any]:
        """All that a solver's saved state depends on."""
        limits = self.table.limits
        options = asdict(self.options) | {"distance": self.rungs[0].distance}
        partitioning = [*self.table.sizes, limits.partition_rows, limits.one_task_rows]
        return {
            "the input": f"{self.scan.fingerprint:016x}",
            "the targets": _digest(self.targets),
            "the partitions (set by the files and the workers' memory)": _digest(partitioning),
            **{f"--{name.replace('_', '-')}": value for name, value in options.items()},
        }


def match_table(
    table: Table,
    columns: Columns,
    totals: ClassTotals,
    options: Options,
    observe: Observer,
    measuring: bool = False,
) -> MatchedTable:
    """Check the rows, and give each stratum its totals.

    A job that is only `measuring` rakes no margins, so its cells' shares are NaN.
    """

    def refuse_unknown_strata(found: Scan) -> None:
        if found.unknown_strata and not totals.need_raking:
            # Match again with every stratum listed, so that the error names all mismatches.
            listing = replace(totals, by=columns.by, need_raking=True)
            match_table(table, columns, listing, options, observe, measuring=True)
            raise AssertionError("rows with no totals were let through")

    observe(Progress("reading and checking"))
    totals = Each(columns.by[: len(options.each or ())]).class_totals(totals, table)
    cells = find_cells(table, totals)
    checked = check(table, columns, options, cells, refuse_unknown_strata)
    settled = settle_unmatched(totals.margins, cells, checked, options)
    matched = match_margins(settled.margins, cells.levels, checked, columns, options)
    found, table, scores = checked.scan, checked.table, checked.scores
    numbers = checked.raw.view(attrgetter("strata"))
    weightless = (found.stratum_rows > 0) & (found.stratum_weights == 0)
    if weightless.any():  # The rows of such a stratum count equally.
        scores = scores.view(_counted_equally, numbers, weightless)
    weights = np.where(weightless, found.stratum_rows, found.stratum_weights)
    grouping = Grouping(table.sizes)
    if columns.by:
        grouping = ShuffledGrouping(
            numbers, found.stratum_rows, table.limits, table.cache, many_passes=totals.need_raking
        )
    # Raking to margins reads the grouped rows, so the shares are filled in afterwards.
    shares = np.full((len(cells.keys), len(columns.classes)), np.nan)
    strata = Strata(scores, grouping, shares, found.stratum_rows, weights, found.distinct.estimate)

    if totals.need_raking:
        fit = MarginFit(matched, strata)
        margins, shares[:] = (fit.as_given(), shares) if measuring else fit.rake(observe)
        targets, notes = shares * found.stratum_weights[:, None], margins.notes
        strata = strata.with_free(margins.free_cells)
    else:
        margins, notes = None, matched[0].notes
        wanted = targets = matched[0].margin.totals
        if weightless.any():
            own = scores.sum(_totals_by_stratum, numbers, len(targets)).get()
            wanted = np.where(targets.any(axis=1, keepdims=True), targets, own)
        sums = np.array(list(map(math.fsum, zip(*wanted.T.tolist(), strict=True))))
        shares[:] = wanted / np.where(sums > 0, sums, 1.0)[:, None]
    reading = [note for margin in totals.margins for note in margin.notes]
    notes = [*reading, *checked.notes, *settled.notes, *notes]
    inherited: dict[str, Any] = vars(checked) | {"scores": scores, "notes": notes}
    return MatchedTable(
        **inherited,
        columns=columns,
        cells=cells,
        targets=targets,
        sources=[margin.name for margin in totals.margins],
        unmatched=settled.records,
        options=options,
        strata=strata,
        margins=margins,
    )


def _counted_equally(scores: Scores, strata: Positions, weightless: NDArray[np.bool_]) -> Scores:
    return scores._replace(weight=np.where(weightless[strata], 1.0, scores.weight))


def _totals_by_stratum(scores: Scores, strata: Positions, count: int) -> Matrix:
    return np.column_stack([np.bincount(strata, p * scores.weight, count) for p in scores.p])


def _digest(numbers: Any) -> str:
    return hashlib.sha256(np.asarray(numbers, dtype="<f8").tobytes()).hexdigest()[:16]

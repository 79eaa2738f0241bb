"""Any table's rows through a saved map. Each row looks up its stratum, so nothing is shuffled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from distcal.applying.calibrated_rows import in_order_of
from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.notes import some
from distcal.options import Options
from distcal.probabilities.assigned import Levelling
from distcal.probabilities.saving import key_unit
from distcal.problem.chunks import Scores
from distcal.problem.formula import Form
from distcal.problem.strata_maps import StrataMaps
from distcal.progress import Observer, Progress
from distcal.report.wording import percent
from distcal.solvers.margins import MarginLimits, sums_by_level
from distcal.storage.map_file import StoredTotals, TotalsModel
from distcal.tables.formats.names import Names, find_column, folded
from distcal.tables.formats.source import Table, read_piece
from distcal.tables.levels import Levels, StratumIndex, describe
from distcal.tables.validation.check import check
from distcal.tables.validation.columns import Columns, match_columns
from distcal.tables.validation.scan import Raw
from distcal.totals.cells import distinct_cells
from distcal.totals.margin import Margin
from distcal.totals.pairs import likely_pairs

_NAME = "the model"


def keywords_for(model: TotalsModel, given: dict[str, Any]) -> dict[str, Any]:
    """The run's options for reading a table, where none are `given` in their place."""
    by = given.get("by") or model.cells.by
    by = {folded(name) for name in ([by] if isinstance(by, str) else by)}
    is_single = model.settings["score"] is not None
    if by != set(map(folded, model.cells.by)) or (given.get("score") and not is_single):
        raise InputError("The model has its own strata and classes. Leave `by` and `score` out.")
    keywords = model.settings | ({"columns": None} if "input_prefix" in given else {}) | given
    fixed = {"score": given.get("score") or model.settings["score"], "by": None, "each": None}
    return keywords | fixed | {"weight": keywords["weight"] or None}


def columns_for(
    model: TotalsModel, table: str, names: Sequence[str], options: Options, given: dict[str, Any]
) -> tuple[Columns, list[str]]:
    """A table's columns in the model's order, and notes on what was taken from the run."""
    notes = []
    if "input_kind" not in given and options.input_kind != Options.input_kind:
        notes.append(
            f"The scores were read as the run's were, with --input-kind {options.input_kind}."
        )
    if "weight" not in given and options.weight and not Names(table, names).find(options.weight):
        notes.append(
            f"{table} has no column {options.weight!r}, so its totals count each row once."
        )
        options = replace(options, weight=None)
    for name in model.cells.by:
        find_column(table, names, name, "the model's strata")
    found = match_columns(
        table, names, Margin.blank(Levels(_NAME, model.cells.by, []), model.classes), options
    )
    if options.score is not None:
        return replace(found, classes=model.classes), notes
    return in_order_of(model.classes, found), notes


@dataclass(frozen=True)
class _NewTotals(Mergeable):
    before: Vector
    after: Matrix  # cells × classes
    out_of_order: int
    overtaking: Annotated[float, max]


class MappedRows:
    """A checked table, and its results `q`, as a view unless `keep` is set."""

    def __init__(
        self,
        model: TotalsModel,
        columns: Columns,
        options: Options,
        notes: list[str],
        observe: Observer,
        table: Table,
        keep: bool = False,
    ) -> None:
        observe(Progress("checking"))
        self._model, self._by, self._notes = model, columns.by, notes
        self._cells = distinct_cells(table, columns.by)[0] if table.sizes else []
        cells = Levels(_NAME, columns.by, self._cells)
        self.checked = checked = check(table, columns, options, cells)
        self._rows = checked.scan.stratum_rows

        strata = self._levels_in(model.cells, table)
        self._levels = [self._levels_in(margin, table) for margin in model.margins] or [strata]
        self._unseen = np.append(model.map.forms, Form.UNSEEN)[strata] == Form.UNSEEN
        if options.missing_strata == "refuse":
            self._require_known(table.name)
        logs = np.zeros((int(self._unseen.sum()), len(model.classes)))
        for margin, levels in zip(model.margins, self._levels, strict=False):
            assert margin.logs is not None
            logs += np.pad(margin.logs, [(0, 1), (0, 0)])[levels[self._unseen]]
        strata = np.where(self._unseen, len(model.map.forms) + self._unseen.cumsum() - 1, strata)

        sent = checked.scores.shared((model.map.with_raked(logs), strata))
        unit = key_unit(options, model.order_source)
        mapped = checked.scores.view(_mapped, checked.raw, sent, unit)
        mapped = mapped.kept() if keep else mapped
        self.q: Partitions[Matrix] = mapped.view(_results)
        self._totals = checked.scores.view(_totals, checked.raw, mapped, len(self._cells))

    @property
    def margins(self) -> list[Levelling]:
        """Levels that the run did not have count as one in a margin, and apart as strata."""
        if not self._model.margins[1:]:
            return [Levelling(Levels(_NAME, self._by, self._cells), np.arange(len(self._rows)))]
        return [
            Levelling(Levels(own.name, own.by, own.levels), levels)
            for own, levels in zip(self._model.margins, self._levels, strict=True)
        ]

    def measured(self, beside: Partitions[None] | None) -> dict[str, Any]:
        model, totals = self._model, self._totals.total(beside)
        stated = zip(model.margins or [model.cells], self._levels, strict=True)
        margins = [self._misses(margin, levels, totals.after) for margin, levels in stated]
        notes = [*self._notes, *self.checked.notes, *model.notes]
        if len(unseen := np.flatnonzero(self._unseen & (self._rows > 0))):
            names = some([describe(self._by, self._cells[k]) for k in unseen])
            fate = "raked by their margins' factors" if model.margins else "left as they are"
            notes.append(f"Rows in cells that the run did not have were {fate}: {names}.")
        in_order = (
            len(model.classes) == 2 or np.isin(model.map.forms, [Form.AFFINE, Form.KNOTS]).any()
        )
        return dict(  # noqa: C408
            totals_before=dict(zip(model.classes, totals.before.tolist(), strict=True)),
            totals_after=dict(zip(model.classes, totals.after.sum(axis=0).tolist(), strict=True)),
            warnings=notes,
            max_share_error=max(margin["max_share_error"] for margin in margins),
            margins=margins,
            out_of_order_rows=totals.out_of_order if in_order else None,
            largest_overtaking=totals.overtaking if in_order else None,
            unseen_cells=len(unseen),
            unseen_rows=int(self._rows[unseen].sum()),
        )

    def _levels_in(self, totals: StoredTotals, table: Table) -> Integers:
        """Each cell's number among these levels, or their count if it is none of them."""
        if not totals.by:
            return np.zeros(len(self._cells), np.int64)
        by = [find_column(table.name, table.schema.names, name, _NAME) for name in totals.by]
        known = Levels(_NAME, totals.by, totals.levels)
        index = StratumIndex(known, table.name, table.schema, by)
        cells = pa.table(dict(zip(self._by, zip(*self._cells, strict=True), strict=True)))
        if (index.numbers(cells) == index.unknown).any():
            values = table.pieces.view(read_piece, by)
            index = index.respelled(values.collect(index.spellings, table.first_rows)) or index
        return index.numbers(cells).astype(np.int64)

    def _require_known(self, table: str) -> None:
        model, unseen = self._model, self._unseen & (self._rows > 0)
        for margin, levels in zip(model.margins or [model.cells], self._levels, strict=True):
            strange = unseen & (levels == len(margin.levels)) if model.margins else unseen
            if not strange.any():
                continue
            places = [list(map(folded, self._by)).index(folded(name)) for name in margin.by]
            keys = {tuple(self._cells[k][i] for i in places) for k in np.flatnonzero(strange)}
            fate = "to the other margins" if model.margins[1:] else "as they are"
            absent = [margin.levels[s] for s in np.setdiff1d(range(len(margin.levels)), levels)]
            share = self.checked.scan.stratum_weights[strange].sum() / self.checked.scan.weight
            raise InputError(
                f"{table} has {self._rows[strange].sum():,} rows that the model has no totals for: "
                f"{some([describe(margin.by, key) for key in sorted(keys)])}. Those are "
                f"{len(keys):,} of its levels, with {percent(share)} of its weight, and it lacks "
                f"{len(absent):,} of the model's {len(margin.levels):,}. Run again with such rows "
                f"and their totals, or add --missing-strata free to leave them {fate}. "
                f"{likely_pairs(sorted(keys), absent)}".strip()
            )

    def _misses(self, margin: StoredTotals, levels: Integers, after: Matrix) -> dict[str, Any]:
        count = len(margin.levels)
        weights = sums_by_level(levels, count, self.checked.scan.stratum_weights[:, None])[:, 0]
        with np.errstate(invalid="ignore"):  # A level with no weight has no share to miss.
            high = np.nan_to_num(margin.high * weights[:, None], posinf=np.inf)
        limits = MarginLimits(levels, weights, margin.low * weights[:, None], high)
        misses = limits.misses(after)
        s, j = divmod(int(misses.argmax()), misses.shape[1])
        return {
            "source": margin.name,
            "by": list(margin.by),
            "levels": int(np.count_nonzero(weights)),
            "max_share_error": float(misses[s, j]),
            "mean_share_error": float((misses.max(axis=1) * weights).sum() / (weights.sum() or 1)),
            "worst_level": dict(zip(margin.by, margin.levels[s], strict=True)),
            "worst_class": self._model.classes[j],
        }


def _mapped(
    scores: Scores, raw: Raw, sent: tuple[StrataMaps, Integers], unit: float | None
) -> tuple[Matrix, Vector]:
    solved, strata = sent
    return solved.apply(scores.p, raw.values / unit if unit else scores.p, strata[raw.strata])


def _results(mapped: tuple[Matrix, Vector]) -> Matrix:
    return mapped[0]


def _totals(scores: Scores, raw: Raw, mapped: tuple[Matrix, Vector], cells: int) -> _NewTotals:
    (q, overtaking), weight = mapped, scores.weight
    after = sums_by_level(raw.strata.astype(np.int64), cells, (q * weight).T)
    counted = int(np.count_nonzero(overtaking)), float(overtaking.max())
    return _NewTotals((scores.p * weight).sum(axis=1), after, *counted)

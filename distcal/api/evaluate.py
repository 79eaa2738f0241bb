"""`evaluate`: sets of probabilities measured against each other, labels and targets."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.defaults import BINS, TOP
from distcal.errors import InputError
from distcal.job.request import Request
from distcal.kernels.arrays import Mergeable
from distcal.kernels.normalise import log_odds
from distcal.metrics.measures import Measures, require_bins, require_top
from distcal.metrics.rows import Observations
from distcal.metrics.tally import MeasureSettings, Tally
from distcal.options import require_number
from distcal.probabilities.fitted_margins import FittedMargins
from distcal.probabilities.matched import match_table
from distcal.probabilities.reporting import observations_of, partition_by, ranking_rate
from distcal.probabilities.request import class_totals
from distcal.progress import Observer, Progress, ignore
from distcal.report.comparison import Comparison
from distcal.report.pages import evaluation_page
from distcal.storage.paths import PathName, locate, shown, storage_errors
from distcal.storage.records import read_record
from distcal.storage.single_file import side_file
from distcal.tables.formats.beside import beside
from distcal.tables.formats.names import find_column
from distcal.tables.formats.opening import open_table
from distcal.tables.formats.tags import tag
from distcal.tables.validation.check import Checked, check
from distcal.tables.validation.columns import Columns, match_columns
from distcal.tables.validation.compared import Compared
from distcal.tables.validation.faults import Faults, RowNumbers
from distcal.tables.validation.labels import LabelIndex, require_categories, scored_columns
from distcal.tables.validation.scan import Raw
from distcal.totals.arguments import ClassTotals, TotalsArguments
from distcal.version import __version__

_RANKED_ROWS = 250_000
_RANKED_VALUES = 4_000_000
_USED = {"columns", "weight", "by", "input_kind", "on_bad_row", "rescale_targets", "tol", "seed"}
_USED |= {"score", "missing_strata", "each", "unmatched_targets"}
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """docs/evaluation.md describes each field."""

    rows: int
    labelled_rows: int
    skipped_rows: int
    sample_rows: int | None
    classes: list[str]
    targets: list[float] | None
    sets: dict[str, Measures]
    """The scores come first, and the others are measured against them."""
    options: dict[str, Any]
    warnings: list[str]
    version: str
    margin_errors: list[dict[str, Any]] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False) + "\n"

    @staticmethod
    def read(path: PathName) -> "Evaluation":
        """Open an evaluation that this or any earlier release wrote."""
        return read_record(path, "evaluation", FORMAT_VERSION, _rebuilt)


def _rebuilt(sets: dict[str, Any], **fields: Any) -> Evaluation:
    return Evaluation(**fields, sets={name: Measures(**found) for name, found in sets.items()})


@storage_errors()
def evaluate(
    input: PathName,
    others: PathName | Sequence[PathName] = (),
    *,
    compare: str | Sequence[str] | None = None,
    label: str | None = None,
    targets: Any = None,
    margin: Any = None,
    margins: Any = None,
    group: str | Sequence[str | Sequence[str]] = (),
    bins: int = BINS,
    top: float = TOP,
    ranks: bool = True,
    sample_rows: int | None = None,
    output: PathName | None = None,
    report: PathName | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Evaluation:
    """Measure a table's scores, and each set of columns that is compared with them.

    Args:
        input: The table that has the scores, and any weights, labels, strata and groups.
        others: Tables with the same rows in the same order, and more columns to compare.
        compare: The prefixes of those columns, in any of the tables. By default, `output_prefix`.
        label: The column of true classes. An empty cell leaves its row out of what needs one.
        targets, margin, margins: As `run` takes them.
        group: Partitions for the partitioned calibration error, each a column or a list of them.
        bins: Of equal width, for ECE and MCE.
        top: The share of the weight whose overlap is measured, in each class.
        ranks: Whether to measure AUC, pairs kept and overlap.
        sample_rows: Above so many rows, those three come from a sample, with intervals.
        output: A JSON file for the result.
        report: An HTML file for a page that shows it.
        **options: Those of `run` that say how to read a table, and where to work.
    """
    later = _as_list(others)
    given = TotalsArguments(targets, margin, margins)
    read = [input, *later, *given.files]
    record = side_file(output, "--output", ".json", overwrite, read)
    page = side_file(report, "--report", ".html", overwrite, read)
    bins, top = require_bins(bins), require_top(top)
    if sample_rows is not None:
        sample_rows = require_number("--sample-rows", sample_rows, int, 1000)
    request = Request.of(input, options)
    settings = request.options
    totals = (
        class_totals(given, request.source.name, request.source.schema.names, settings)
        if given
        else None
    )
    sources = [request.source, *(open_table(path, settings) for path in later)]
    columns, labels, groups = _columns(request, totals, label, _as_list(group))
    prefixes = None if compare is None else _as_list(compare)
    compared = Compared.find(sources, columns, settings, prefixes)
    classes = len(columns.classes)
    most_rows = sample_rows or min(_RANKED_ROWS, _RANKED_VALUES // classes)

    width = classes * (1 + len(compared.columns) // classes // 2)  # A run holds p and q anyway.
    with request.opened(width, progress) as (table, scratch):
        progress(Progress("reading and checking"))
        for path, source, names in zip(later, sources[1:], compared.borrowed, strict=True):
            pieces = request.pieces_beside(table, scratch, source, locate(path))
            table = beside(table, source, pieces, names)
        if totals is None:
            checked, shares, fitted = check(table, columns, settings), None, None
        else:
            checked = matched = match_table(
                table, columns, totals, settings, ignore, measuring=True
            )
            shares, fitted = None if matched.margins else matched.strata.shares, matched.margins
        wanted = MeasureSettings(
            strata=len(checked.scan.stratum_weights),
            bins=bins,
            top=top,
            rate=ranking_rate(checked, most_rows) if ranks else None,
            seed=settings.seed,
            changes=page is not None,
        )
        progress(Progress("measuring"))
        logits = settings.input_kind == "logits"
        tally = _Pass(compared, labels, groups, wanted, logits).tally(checked)

    comparison = Comparison.of(
        columns.classes, [settings.input_prefix or "scores", *compared.sets], tally, wanted, shares
    )
    by_margin = _against_margins(comparison, fitted) if fitted else []
    assumed = [note for source in sources[1:] for note in tag(source.schema, "notes", [])]
    own = {"label": label, "group": groups, "bins": bins, "top": top, "ranks": ranks}
    found = Evaluation(
        rows=tally.rows,
        labelled_rows=tally.labelled_rows,
        skipped_rows=checked.skipped_rows,
        sample_rows=comparison.sample_rows,
        classes=columns.classes,
        targets=comparison.targets,
        sets=comparison.sets,
        margin_errors=by_margin,
        options={name: value for name, value in asdict(settings).items() if name in _USED} | own,
        warnings=[*checked.notes, *assumed, *comparison.caveats()],
        version=__version__,
    )
    if page is not None:
        named = totals and totals.by and not fitted
        strata = (
            [matched.cells.describe(s) for s in range(wanted.strata)] if totals and named else []
        )
        page.write(
            evaluation_page(
                shown(input), asdict(found), comparison, strata, matched.sources if totals else []
            ).encode()
        )
    if record is not None:
        record.write(found.to_json().encode())
    return found


def _against_margins(comparison: Comparison, fitted: FittedMargins) -> list[dict[str, Any]]:
    """How far each set is from each margin. Its measures gain the worst of those errors."""
    records: list[dict[str, Any]] = [
        {"source": margin.targets.name, "by": list(margin.targets.by), "max_share_error": {}}
        for margin in fitted.margins
    ]
    for name, tally in zip(comparison.sets, comparison.tally.sets, strict=True):
        totals = (tally.spread.mean * tally.spread.weight).T
        misses = [margin.limits.misses(totals).max(axis=1) for margin in fitted.margins]
        for record, own in zip(records, misses, strict=True):
            record["max_share_error"][name] = float(own.max())
        weights = np.concatenate([margin.weights for margin in fitted.margins])
        comparison.sets[name] = replace(
            comparison.sets[name],
            max_share_error=float(np.concatenate(misses).max()),
            max_total_error=float((np.concatenate(misses) * weights).max()),
        )
    return records


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _columns(
    request: Request, targets: ClassTotals | None, label: str | None, group: list[Any]
) -> tuple[Columns, LabelIndex | None, list[list[str]]]:
    name, schema, options = request.source.name, request.source.schema, request.options
    if group and label is None:
        raise InputError("--group is for the partitioned calibration error, so add --label.")
    if (options.by or options.each) and targets is None:
        raise InputError(
            f"{'--by' if options.by else '--each'} names the strata of --targets, so add those. "
            "For the calibration error within groups, use --group."
        )
    groups = [[require_categories(name, schema, c, "--group") for c in _as_list(g)] for g in group]
    others = [] if label is None else [require_categories(name, schema, label, "--label")]
    others += [column for names in groups for column in names if column not in others]
    if targets is None:
        columns = scored_columns(name, schema.names, options, others)
    else:
        strata = [find_column(name, schema.names, column, "--by") for column in targets.by]
        unlabelled = [n for n in schema.names if n not in others or n in strata]
        columns = match_columns(name, unlabelled, targets, options)
    labels = None if label is None else LabelIndex(name, schema, label, columns.classes)
    return columns, labels, groups


@dataclass(frozen=True)
class _PassResult(Mergeable):
    faults: Faults
    tally: Tally | None  # unless there are faults


@dataclass(frozen=True)
class _Pass:
    """One pass both checks the other columns and measures."""

    compared: Compared
    labels: LabelIndex | None
    groups: list[list[str]]
    wanted: MeasureSettings
    logits: bool

    def tally(self, checked: Checked) -> Tally:
        names = [*self.compared.columns, *(name for group in self.groups for name in group)]
        names += [self.labels.column] if self.labels else []
        read = checked.read(list(dict.fromkeys(names))) if names else checked.inputs
        labels = read.view(self.labels.numbers) if self.labels else None
        rows = observations_of(checked, read.view(self.compared.values), labels)
        table = checked.table
        found = rows.sum(self._piece, read, checked.raw, table.first_rows, table.row_numbers).get()
        found.faults.refuse(table.name)
        assert found.tally is not None
        return found.tally

    def _piece(
        self, rows: Observations, read: pa.Table, raw: Raw, first_row: int, numbers: RowNumbers
    ) -> _PassResult:
        faults = self.compared.faults(read, rows.sets[1:], raw, numbers)
        if self.labels is not None and rows.labels is not None:
            faults += self.labels.faults(read, rows.labels, numbers)
        if faults.found:
            return _PassResult(faults, None)
        if self.logits and self.wanted.rate is not None:
            rows = rows._replace(keys=log_odds(raw.values))
        partitions = [partition_by(read, names) for names in self.groups]
        return _PassResult(faults, Tally.of(rows, first_row, self.wanted, partitions))

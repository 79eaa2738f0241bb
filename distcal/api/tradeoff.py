"""`tradeoff`: what strict order costs, and what each relaxation of it gives back."""

import csv
import io
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from distcal.api.calibrate import calibrate
from distcal.defaults import TOP, TRADEOFF_GAP, TRADEOFF_TOL
from distcal.errors import CalibrationWarning, InputError
from distcal.kernels import disorder
from distcal.kernels.chains import chain_of
from distcal.metrics.measures import require_top
from distcal.metrics.rows import Observations
from distcal.metrics.tally import MeasureSettings, Tally
from distcal.options import Options, require_number
from distcal.probabilities.request import TotalsRequest
from distcal.probabilities.subsample import Subsample
from distcal.probabilities.summary import Status
from distcal.progress import Observer, Progress, ignore
from distcal.report import wording
from distcal.report.advice import Recommendation, recommend
from distcal.report.pages import tradeoff_page
from distcal.storage.paths import PathName, shown, storage_errors
from distcal.storage.single_file import side_file
from distcal.tables.validation.labels import read_labels, require_categories
from distcal.totals.arguments import TotalsArguments
from distcal.version import __version__

_BANDS = (100, 20, 5)
_KL_BANDS = (20, 10, 5)
_SOLVED_VALUES = 100_000
_KL_VALUE_SWEEPS, _KL_SWEEPS = 20_000_000, (200, 2_000)  # a few seconds for each line
_SLACKS = (0.001, 0.01, 0.1)  # times the classes' typical shift
_PENALTIES = (30, 3, 0.3)  # likewise
_WITHIN_CELLS = (
    "Every choice meets the totals that raking to the margins gives each cell. Spread, pairs and "
    "overlap are within cells, since no choice promises order between them."
)

OrderName = Literal["strict", "bands", "slack", "penalty", "rake", "kl_strict", "kl_bands"]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One row of the table. The measures are those of `evaluate`."""

    order: OrderName
    setting: float | None
    status: Status
    spread_kept: float | None
    distance: float | None
    pairs_kept: float | None
    pairs_tied: float | None
    top_overlap: float | None
    largest_reversal: float
    brier: float | None
    gap: float | None
    transfers: bool
    """False if, found on a sample, the setting may act otherwise on the whole table."""
    nll: float | None
    zeroed: int
    """The scores above 1e-6 that became 0, in classes that have a total."""
    flags: str
    """What asks `run` for this choice."""


@dataclass(frozen=True, kw_only=True)
class Tradeoff:
    choices: list[Choice]
    input_brier: float | None
    rows: int
    skipped_rows: int
    sample_rows: int | None
    options: dict[str, Any]
    warnings: list[str]
    version: str
    input_nll: float | None
    recommendation: Recommendation | None
    """None if no choice converged."""

    def to_csv(self) -> str:
        """No cell holds text from the user's files."""
        text = io.StringIO()
        # A spreadsheet would take a cell of bare flags for a formula.
        *first, nll, zeroed, _ = (field.name for field in fields(Choice))
        names, best = [*first, "sample_rows", nll, zeroed, "recommendation"], self.recommendation
        writer = csv.DictWriter(text, names, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for choice in self.choices:
            advice = f"{best.headline} {best.reason}" if best and best.flags == choice.flags else ""
            more = {"sample_rows": self.sample_rows, "recommendation": advice}
            writer.writerow(asdict(choice) | more)
        return text.getvalue()


@storage_errors()
def tradeoff(
    input: PathName,
    targets: Any = None,
    *,
    margin: Any = None,
    margins: Any = None,
    label: str | None = None,
    try_bands: Sequence[int] | None = None,
    try_slack: Sequence[float] | None = None,
    try_penalty: Sequence[float] | None = None,
    top: float = TOP,
    sample_rows: int | None = None,
    output: PathName | None = None,
    report: PathName | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Tradeoff:
    """Solve in strict order, under each relaxation, by raking and under KL, and recommend one.

    Args:
        input, targets, margin, margins: As `run` takes them.
        label: The column of true classes, for the Brier score and the log loss.
        try_bands, try_slack, try_penalty: The settings to try. An empty list tries none.
        top: The share of the weight whose overlap is measured, in each class.
        sample_rows: Above so many rows, a sample is solved. By default, 100,000 values' worth.
        output: A CSV file for the table.
        report: An HTML file for a page that shows it.
        **options: Those of `run`, but for the relaxations, `distance` and `method`. By default
            `gap` is 0.01 and `tol` is 1e-4, and KL stops sooner unless `max_iter` is changed.
    """
    given = TotalsArguments(targets, margin, margins)
    read = [input, *given.files]
    record = side_file(output, "--output", ".csv", overwrite, read)
    page = side_file(report, "--report", ".html", overwrite, read)
    if options.get("order") or options.get("distance") or options.get("on_flatten") == "rake":
        raise InputError(
            "tradeoff tries each choice itself. Leave out order, distance and on_flatten."
        )
    request = TotalsRequest.with_targets(input, given, {"tol": TRADEOFF_TOL} | options)
    settings = replace(request.options, gap=request.options.gap or TRADEOFF_GAP)
    classes, top = request.columns.classes, require_top(top)
    tried = _settings(settings, {"bands": try_bands, "slack": try_slack, "penalty": try_penalty})
    most_rows = max(_SOLVED_VALUES // len(classes), 1000)
    if sample_rows is not None:
        most_rows = require_number("--sample-rows", sample_rows, int, 100)
    if label is not None:
        label = require_categories(request.source.name, request.source.schema, label, "--label")

    with request.matched(progress) as matched:
        labels = None if label is None else read_labels(matched, label, classes)
        small = Subsample.of(matched, labels, most_rows, settings.seed)
    wanted = MeasureSettings(strata=len(small.shares), top=top)
    trials = _trials(tried, small.shift, len(classes))
    choices = []
    for done, (order, setting) in enumerate(trials):
        progress(Progress(f"trying {wording.choice(order, setting)}", done=(done, len(trials))))
        choices.append(_try(order, setting, small, settings, wanted))

    unranked = replace(wanted, rate=None)
    own = Tally.of(small.rows, 0, unranked).measures(unranked)[0]
    found = Tradeoff(
        choices=choices,
        input_brier=own.brier,
        input_nll=own.nll,
        recommendation=recommend(list(map(asdict, choices)), own, small.is_sample),
        rows=matched.scan.rows,
        skipped_rows=matched.skipped_rows,
        sample_rows=len(small.rows.weight) if small.is_sample else None,
        options=asdict(settings) | {"distance": None, "label": label, "top": top},
        warnings=matched.notes
        + [_WITHIN_CELLS] * bool(matched.margins and matched.columns.by)
        + _caveats(choices, small, len(matched.strata.shares), settings),
        version=__version__,
    )
    if page is not None:
        page.write(tradeoff_page(shown(input), asdict(found), matched.sources).encode())
    if record is not None:
        record.write(found.to_csv().encode())
    return found


def _settings(options: Options, given: dict[OrderName, Any]) -> dict[OrderName, list[float]]:
    """Those that were chosen, each checked as `run` would check it."""
    if options.method != "project" or any(getattr(options, name) is not None for name in given):
        raise InputError("tradeoff tries each order itself. Use try_bands, try_slack, try_penalty.")
    return {
        order: [
            getattr(Options.from_keywords({order: value}), order)
            for value in dict.fromkeys(np.atleast_1d(np.array(values, object)))
        ]
        for order, values in given.items()
        if values is not None
    }


def _trials(
    chosen: dict[OrderName, list[float]], shift: float, classes: int
) -> list[tuple[OrderName, float | None]]:
    """Slack and penalty act on one step of a column, so their scale is that of the move."""
    shift = max(shift, 1e-4)
    usual: dict[OrderName, Sequence[float]] = {
        "bands": _BANDS,
        "slack": [float(f"{factor * shift:.0e}") for factor in _SLACKS],
        "penalty": [float(f"{factor * shift:.0e}") for factor in _PENALTIES],
    }
    relaxed = [(order, value) for order, values in (usual | chosen).items() for value in values]
    # With two classes KL keeps strict order at no cost, so bands would change nothing.
    counts = chosen.get("bands", _KL_BANDS) if classes > 2 else ()
    banded: list[tuple[OrderName, float]] = [("kl_bands", count) for count in counts]
    return [("strict", None), *relaxed, ("rake", None), ("kl_strict", None), *banded]


def _kl_sweeps(small: Subsample, options: Options) -> int:
    """KL can take thousands of sweeps, so it stops early unless the user has set a limit."""
    if options.max_iter != Options.max_iter:
        return options.max_iter
    return int(np.clip(_KL_VALUE_SWEEPS // small.given.size, *_KL_SWEEPS))


def _try(
    order: OrderName,
    setting: float | None,
    small: Subsample,
    options: Options,
    wanted: MeasureSettings,
) -> Choice:
    keywords = {name: getattr(options, name) for name in ("input_kind", "tol", "max_iter", "seed")}
    keywords |= {"min_spread": options.min_spread, "weight": "weight", "rescale_targets": True}
    keywords |= (own := wording.keywords(order, setting))
    if order != "rake":
        keywords |= {"gap": options.gap, "ties": options.ties}
    if order.startswith("kl_"):
        keywords["max_iter"] = _kl_sweeps(small, options)
    elif options.score is not None and order != "rake":
        own = {"distance": "euclidean"} | own  # It is not the default there.
    table, totals = small.arguments()
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # It has a status.
        result = calibrate(table, totals, by="stratum", **keywords)
    q = np.array([column.to_numpy() for column in result.q.columns])
    rows = small.rows._replace(sets=(*small.rows.sets, q))
    measures = Tally.of(rows, 0, wanted).measures(wanted)[1]
    possible = (rows.sets[0] > 1e-6) & (small.shares[rows.strata].T > 0)
    return Choice(
        order=order,
        setting=setting,
        status=result.status,
        largest_reversal=_largest_reversal(rows),
        gap=result.gap,
        transfers=not (small.is_sample and order in ("slack", "penalty")),
        zeroed=int(np.count_nonzero(possible & (q < 1e-12))),
        flags=wording.flags(own),
        **{f.name: getattr(measures, f.name) for f in fields(Choice) if hasattr(measures, f.name)},
    )


def _largest_reversal(rows: Observations) -> float:
    """Between rows of one stratum whose scores differ. A banded run does not report it."""
    parts = [rows.select(np.flatnonzero(rows.strata == s)) for s in np.unique(rows.strata)]
    return max(
        disorder.measure(values, chain_of(keys, "free"), 0.0).largest_reversal
        for part in parts
        for keys, values in zip(part.keys, part.sets[-1], strict=True)
    )


def _caveats(choices: list[Choice], small: Subsample, strata: int, options: Options) -> list[str]:
    notes = []
    if small.is_sample:
        some = f" from {len(small.shares):,} of {strata:,} strata" * (len(small.shares) < strata)
        notes.append(
            f"Solved on a sample of {len(small.rows.weight):,} rows{some}, with the totals moved "
            "to match. More rows bind an order more tightly, so the whole table may keep somewhat "
            "less spread. Another --seed shows the sampling error."
        )
    if not all(choice.transfers for choice in choices):
        notes.append(
            "* Slack and penalty act between neighbouring scores, so the same setting may give "
            "another result on the whole table. Bands mean the same at any size."
        )
    tied = any(len(np.unique(keys)) < 0.9 * len(keys) for keys in small.rows.keys)
    if tied and options.ties != "stable" and any(choice.order == "penalty" for choice in choices):
        notes.append(
            "Many scores are tied. A penalty takes those rows in file order, so it can keep less "
            "spread than strict order does."
        )
    if any(c.zeroed and c.nll is not None and c.order in ("strict", "bands") for c in choices):
        notes.append(
            "Squared distance takes some scores to 0 here. A tighter --gap, as `run` may use, can "
            "take more, so its log loss may be well above these figures."
        )
    stopped = [choice.order for choice in choices if choice.status == "iteration_limit"]
    if any(order.startswith("kl") for order in stopped):
        notes.append(
            f"KL was stopped at {_kl_sweeps(small, options):,} sweeps. A line that had not "
            "converged by then is rough, and is not recommended. --max-iter sets that limit."
        )
    if any(not order.startswith("kl") for order in stopped):
        notes.append(
            "A choice that stopped at the iteration limit may miss the totals or the gap of "
            f"{options.gap:g}, so its figures are rough. Raise --max-iter. Raking leaves a "
            "probability of 0 at 0, which can put the totals out of its reach."
        )
    return notes

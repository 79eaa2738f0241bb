"""The stage that `--save-model` adds: from a job's results to the map that gives them again."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from distcal.errors import DistcalError, InputError
from distcal.execution.partitions import Partitions
from distcal.execution.strata import Fitted
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.chains import counting_argsort
from distcal.kernels.knots import COARSE_STEP
from distcal.notes import Note
from distcal.options import AUTO_BANDS, Options
from distcal.probabilities.fitted_margins import FittedMargin
from distcal.probabilities.knots import (
    KnotFinder,
    as_results,
)
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.promises import Promises
from distcal.probabilities.summary import Summary
from distcal.problem.chunks import Scores
from distcal.problem.formula import Form
from distcal.problem.solved_map import SolvedMap
from distcal.problem.strata_maps import StrataMaps
from distcal.progress import Observer, Progress
from distcal.solvers.recovery import CLOSE, EXACT, Background, Misfit, misfit
from distcal.storage.map_file import SETTINGS, StoredTotals, TotalsModel
from distcal.tables.validation.scan import Raw

_NAMES = {
    Form.UNMOVED: "unmoved",
    Form.AFFINE: "affine",
    Form.KNOTS: "knots",
    **dict.fromkeys([Form.RAKED, Form.FLOORED, Form.SHIFTED, Form.SHIFTED_FLOORED], "raking"),
}
_MOST_KNOTS, _LEAST_KNOTS = 200_000, 256  # for the table, and for any class of any stratum


class MapError(DistcalError):
    """The map that was asked for would not give the solved rows their results."""

    exit_status = InputError.exit_status


def require_mappable(options: Options) -> None:
    """Refuse the orders under which a row's result depends on more than its scores."""
    if options.method == "rake":
        return
    if options.slack or options.penalty is not None:
        cause = "--slack" if options.slack else "--penalty"
        remedy = "Relax the order with --bands instead"
    elif options.ties == "stable":
        cause, remedy = "--ties stable", "Use --ties free"
    elif options.bands and options.ties == "equal":
        cause, remedy = "bands and --ties equal", "Use --ties free, or --order strict"
    else:
        return
    raise InputError(
        f"--save-model does not work with {cause}: a row's result then depends on other rows, and "
        f"no map of its scores gives it. {remedy}, or leave --save-model out."
    )


def key_unit(options: Options, source: str) -> float | None:
    """What the input's own numbers sum to, if their order is the one kept."""
    as_given = options.score is None and options.input_kind in ("probabilities", "percent")
    if not as_given or source != "input":
        return None
    return 100.0 if options.input_kind == "percent" else 1.0


class Mapper:
    """Call it on a job's fitted strata. It then has their `model`, which is the job's own map.

    Only strata that were solved by row need more: knots, found from their results. If no knots give
    those, the results are refined, unless they are already written.
    """

    def __init__(self, observe: Observer, refine: bool = True) -> None:
        self._observe, self._refine = observe, refine
        self._shortfall: str | None = None

    def __call__(self, matched: MatchedTable, fitted: Fitted, promises: Promises) -> Fitted:
        self._observe(Progress("finding the map"))
        try:
            for k in np.unique(promises.of_strata):
                require_mappable(promises.rungs[k])
        except InputError as error:  # Only now is it known that the default came to bands.
            self._shortfall = f"The model was not saved. {error}"
            return fitted
        unit, known = key_unit(matched.options, matched.order_source) or 1.0, _background(matched)
        solved = StrataMaps([_for_new_rows(own, unit, matched) for own in fitted.maps.get().maps])
        finder = KnotFinder(unit, matched.options.bands or AUTO_BANDS, self._refine)
        found, binned = finder.in_every_bin(matched, fitted.binned, solved, known)
        if refined := sum(own.refined for own in found):
            fitted = fitted._replace(
                binned=binned, q=matched.strata.grouping.scatter(binned), is_in_place=False
            )
        parts = [*solved.parts(), *(part for own in found for part in own.maps)]
        stored = StrataMaps.of(parts, len(known.shares))

        is_banded = np.max([(own.forms > 0) & own.rules.banded for own in stored.maps], axis=0)
        names = (
            "bands" if form == Form.KNOTS and banded else _NAMES[form]
            for form, banded in zip(stored.forms.tolist(), is_banded.tolist(), strict=True)
            if form != Form.UNSEEN
        )
        fidelity = {
            "strata": dict(Counter(names)),
            "order_tolerance": COARSE_STEP * any(own.thinned for own in found),
            "refined_strata": refined,
        }
        self._promised = np.where((solved.forms == Form.BY_ROW) & ~is_banded, CLOSE, EXACT)
        self._model, self._unit = _model(matched, stored, fidelity), unit
        self.compare(matched, fitted.q)
        return fitted

    def compare(self, matched: MatchedTable, q: Partitions[Matrix]) -> None:
        """Measure how closely the map gives these results, unless it has failed already."""
        if self._shortfall:
            return
        sent = matched.scores.shared(self._model.map)
        errors = matched.scores.sum(_errors, matched.raw, q, sent, self._unit).get()
        self._model.fidelity["largest_error"] = float(errors.largest.max())
        self._model.fidelity["rms_error"] = float(
            np.sqrt(errors.squares.sum() / errors.counts.sum())
        )
        self._shortfall = _shortfall(matched, errors.largest, self._promised)

    @property
    def model(self) -> TotalsModel:
        """A map that misses its own rows is never handed out."""
        if self._shortfall:
            raise MapError(f"{self._shortfall} A run's output is written all the same.")
        return self._model

    def recorded_in(self, summary: Summary) -> Summary:
        """The summary with the map's figures, or why it has none. The model learns the status."""
        if self._shortfall:
            self._shortfall += f" {self._remedy(summary)}"
            note = Note("model", self._shortfall)
            return replace(summary, saved_map=None, warnings=[note, *summary.warnings])
        status = [f"The run that made this model ended as {summary.status}."]
        self._model = replace(self._model, notes=status * (not summary.converged))
        return replace(summary, saved_map=self._model.fidelity)

    def _remedy(self, summary: Summary) -> str:
        if not self._refine:
            return "Use --overwrite in place of --reuse, so that the results can be refined."
        if summary.status == "iteration_limit":
            return "The run did not converge, so mend that first."
        return "Use strict order with --ties equal, under which scores alone decide the results."


def _margin_logs(matched: MatchedTable) -> Matrix:
    """The logarithms of the factors that any margins give each cell."""
    logs = np.zeros(matched.strata.shares.shape)
    for margin in matched.margins.margins if matched.margins else ():
        listed = margin.levels < len(margin.logs)
        logs[listed] += margin.logs[margin.levels[listed]]
    return logs


def _background(matched: MatchedTable) -> Background:
    strata = matched.strata
    most = _MOST_KNOTS * strata.sizes // (strata.sizes.sum() * strata.shares.shape[1])
    means = strata.weights / np.maximum(strata.sizes, 1)
    logs = _margin_logs(matched).clip(-1e300) if matched.margins else None
    return Background(strata.shares, means, np.maximum(most, _LEAST_KNOTS), logs)


def _for_new_rows(solved: SolvedMap, unit: float, matched: MatchedTable) -> SolvedMap:
    """Rescale the keys to probabilities, and open classes that only a cell's own total had shut.

    New rows of a raked cell get such a class by the margins' factors.
    """
    numbers = solved.numbers
    if matched.margins is not None:
        logs, largest = _margin_logs(matched), matched.strata.shares.argmax(axis=1)[:, None]
        own, theirs = (np.take_along_axis(x.clip(-700), largest, 1) for x in (numbers, logs))
        is_raked = np.isin(solved.forms, [Form.RAKED, Form.FLOORED])[:, None]
        opened = np.where(is_raked, logs + own - theirs, 0.0)
        numbers = np.where(np.isinf(numbers) & np.isfinite(logs), opened, numbers)
    knots = solved.knots._replace(keys=solved.knots.keys / unit)
    return replace(solved, numbers=numbers, knots=knots)


def _errors(scores: Scores, raw: Raw, q: Matrix, stored: StrataMaps, unit: float) -> Misfit:
    order = counting_argsort(raw.strata)
    rows = as_results(
        scores.select(order), q.take(order, axis=1), unit, None, raw.strata[order].astype(np.int64)
    )
    return misfit(rows, stored)


def _model(matched: MatchedTable, solved: StrataMaps, fidelity: dict[str, Any]) -> TotalsModel:
    shares, cells = matched.strata.shares, matched.cells
    highs = np.where(solved.forms[:, None] == Form.UNSEEN, np.inf, shares)
    margins = map(_stored, matched.margins.margins) if matched.margins else ()
    return TotalsModel(
        map=solved,
        classes=matched.columns.classes,
        cells=StoredTotals(
            cells.name, matched.columns.by, cells.keys, shares * (highs < np.inf), highs
        ),
        margins=[margin for margin in margins if margin.levels],
        settings={name: getattr(matched.options, name) for name in SETTINGS},
        order_source=matched.order_source,
        fidelity=fidelity,
    )


def _stored(margin: FittedMargin) -> StoredTotals:
    """A level that has totals and no weight was never fitted, so it counts as unseen."""
    free = ((margin.low == 0) & (margin.high == np.inf)).all(axis=1)
    kept, targets = np.flatnonzero((margin.weights > 0) | free), margin.targets
    weights = np.where(free, 1.0, margin.weights)[kept, None]
    shares = margin.low[kept] / weights, margin.high[kept] / weights
    levels = [targets.keys[s] for s in kept.tolist()]
    return StoredTotals(targets.name, targets.by, levels, *shares, margin.logs[kept])


def _shortfall(matched: MatchedTable, errors: Vector, promised: Vector) -> str | None:
    """Where the map does not give the solved rows their results, if anywhere."""
    if (errors <= promised).all():
        return None
    k, others = int((errors / promised).argmax()), np.count_nonzero(~(errors <= promised)) - 1
    finding = f"it is up to {errors[k]:.2g} from the results, not within {promised[k]:g}"
    more = f" It misses in {others:,} other strata too." * bool(others)
    where = matched.cells.about(k, finding)
    return f"The model was not saved, as its map misses its own rows: {where}.{more}"

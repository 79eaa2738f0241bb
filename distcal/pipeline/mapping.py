"""The stage that `--save-model` adds: from a job's results to the map that gives them again."""

from collections import Counter
from dataclasses import astuple, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from distcal.errors import DistcalError, InputError
from distcal.execution.grouping import Bin
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Recipe
from distcal.kernels.arrays import Integers, Matrix
from distcal.kernels.bands import Banding
from distcal.kernels.knots import COARSE_STEP, Flags
from distcal.notes import Note
from distcal.options import Options
from distcal.pipeline.fitted_margins import FittedMargin
from distcal.pipeline.job import Job
from distcal.pipeline.promises import Promises
from distcal.pipeline.summary import Summary
from distcal.problem import DISTANCES
from distcal.problem.chunks import Scores
from distcal.problem.solved_map import Form, Rules, SolvedMap, StrataMaps
from distcal.progress import Observer, Progress
from distcal.projections.banding import find_bands
from distcal.solvers.recovery import CLOSE, EXACT, Misfit, Recovery, Results, Stated
from distcal.solvers.small_strata import stratum_bands
from distcal.storage.map_file import SETTINGS, StoredTotals, TotalsModel

_MOST_KNOTS, _LEAST_KNOTS = 200_000, 256  # for the table, and for any class of any stratum
_GROUP_STRATA, _GROUP_PAIRS = (
    2_000,
    250_000,
)  # Each stratum needs a number for each pair of classes.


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


class _Found(NamedTuple):
    strata: list[int]
    map: SolvedMap
    misfit: Misfit
    refined: int
    thinned: bool

    @classmethod
    def of(cls, strata: list[int], found: Recovery) -> "_Found":
        return cls(strata, found.map, found.misfit, int(found.refined.sum()), found.thinned)


class _Batch(NamedTuple):
    found: list[_Found]
    q: Matrix | None
    """The results, if any were refined."""


class Mapper:
    """Call it on a job's results. It returns those to write, and then has their `model`.

    Results that are already written cannot be refined.
    """

    def __init__(self, observe: Observer, refine: bool = True) -> None:
        self._observe, self._refine = observe, refine

    def __call__(self, job: Job, q: Partitions[Matrix], promises: Promises) -> Partitions[Matrix]:
        self._observe(Progress("finding the map"))
        strata, grouping, rungs = job.strata, job.strata.grouping, promises.of_strata
        for k in np.unique(rungs):
            require_mappable(promises.rungs[k])
        raked = np.array([rung.method == "rake" for rung in promises.rungs])[rungs]
        stated, unit = _stated(job, raked), key_unit(job.options, job.order_source) or 1.0
        finder = _Finder(promises.rungs, unit, self._refine)
        scores, call = strata.binned, q.runner.call
        results = grouping.gather(job.with_free_rows_unmoved(q))
        tables, batches, found = list(results.parts), {}, []
        for i in grouping.batches():
            own = (batch := grouping.bins[i]), _of(stated, batch.strata), rungs[batch.strata]
            batches[i] = call(finder.in_batch, scores.parts[i], results.parts[i], *own)
            tables[i] = Recipe(_refined_or, batches[i], results.parts[i])
        for s, slices in grouping.sliced().items():
            bands = promises.rungs[rungs[s]].bands
            banding = find_bands(scores.subset(slices), bands) if bands else None
            rows = scores.subset(slices).view(_in_slice, results.subset(slices), unit, banding)
            found.append(
                _Found.of([s], recovered := finder.recover(rows, _of(stated, [s]), rungs[s]))
            )
            for i, part in zip(slices, recovered.table.parts, strict=True):  # type: ignore[attr-defined]
                tables[i] = part
        for groups in q.like(batches.values()).collect(attrgetter("found")):
            found += groups
        found.sort(key=attrgetter("strata"))
        self._model, self._shortfall = _model(job, found), _shortfall(job, found, raked)
        return grouping.scatter(q.like(tables)) if any(f.refined for f in found) else q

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


def _stated(job: Job, raked: Flags) -> Stated:
    strata = job.strata
    most = _MOST_KNOTS * strata.sizes // (strata.sizes.sum() * strata.shares.shape[1])
    means = strata.weights / np.maximum(strata.sizes, 1)
    unmoved, logs = np.zeros_like(raked), None
    if job.margins is not None:
        unmoved, logs = job.margins.free_cells, np.zeros(strata.shares.shape)
        for margin in job.margins.margins:
            listed = margin.levels < len(margin.logs)
            logs[listed] += margin.logs[margin.levels[listed]]
    return Stated(strata.shares, means, raked, unmoved, np.maximum(most, _LEAST_KNOTS), logs)


def _of(stated: Stated, strata: Any) -> Stated:
    return Stated(*(None if array is None else array[strata] for array in stated))  # type: ignore[arg-type]


def _in_slice(scores: Scores, q: Matrix, unit: float, banding: Banding | None) -> Results:
    bands = None if banding is None else banding.of(scores.keys).astype(np.float64)
    return _solved(scores, q, unit, bands, np.zeros(len(scores.weight), np.int64))


def _solved(
    scores: Scores, q: Matrix, unit: float, bands: Matrix | None, strata: Integers
) -> Results:
    keys = scores.keys if unit == 1 else scores.keys / unit
    return Results(scores.p, keys, keys if bands is None else bands, scores.weight, q, strata)


class _Finder(NamedTuple):
    rungs: list[Options]
    unit: float
    refine: bool

    def recover(self, rows: Partitions[Results], stated: Stated, rung: int) -> Recovery:
        own = self.rungs[rung]
        by_factors = DISTANCES[own.distance].by_factors
        rules = Rules(by_factors, bool(own.bands), own.ties == "equal", own.tol)
        return Recovery(rows, stated, rules, self.refine)

    def in_batch(
        self, scores: Scores, q: Matrix, batch: Bin, stated: Stated, rungs: Integers
    ) -> _Batch:
        sizes, found, refined = np.array(batch.sizes), [], q.copy()
        ends, most = sizes.cumsum(), int(np.clip(_GROUP_PAIRS // len(q) ** 2, 1, _GROUP_STRATA))
        for rung in np.unique(rungs).tolist():
            alike, count = np.flatnonzero(rungs == rung), self.rungs[rung].bands
            for group in np.split(alike, range(most, len(alike), most)):
                at = np.concatenate([np.arange(ends[k] - sizes[k], ends[k]) for k in group])
                own, strata = scores.select(at), np.arange(len(group)).repeat(sizes[group])
                bands = None
                if count:
                    bands = stratum_bands(own.keys, own.weight, sizes[group].cumsum(), count)
                rows = _solved(own, q.take(at, axis=1), self.unit, bands, strata)
                here: Partitions[Results] = Partitions(InlineRunner(), [rows])
                recovered = self.recover(here, _of(stated, group), rung)
                found.append(_Found.of([batch.strata[k] for k in group], recovered))
                refined[:, at] = recovered.table.sum(np.asarray).get()
        return _Batch(found, refined if any(f.refined for f in found) else None)


def _refined_or(batch: _Batch, q: Matrix) -> Matrix:
    return q if batch.q is None else batch.q


def _model(job: Job, found: list[_Found]) -> TotalsModel:
    targets, shares = job.cells, job.strata.shares
    solved = StrataMaps.of([(f.strata, f.map) for f in found], *shares.shape)
    strata = np.concatenate([f.strata for f in found])
    misfit = Misfit(*np.hstack([astuple(f.misfit) for f in found]))
    names = ["", "unmoved", "raking", "raking", "affine", "knots", "bands"]
    forms = solved.forms[strata] + (_banded(found) & (solved.forms[strata] == Form.KNOTS))
    fidelity = {
        "strata": dict(Counter(names[form] for form in forms.tolist())),
        "largest_error": float(misfit.largest.max()),
        "rms_error": float(np.sqrt(misfit.squares.sum() / misfit.cells.sum())),
        "order_tolerance": COARSE_STEP * any(f.thinned for f in found),
        "refined_strata": sum(f.refined for f in found),
    }
    highs = np.where(solved.forms[:, None] == Form.UNSEEN, np.inf, shares)
    margins = map(_stored, job.margins.margins) if job.margins else ()
    return TotalsModel(
        map=solved,
        classes=job.columns.classes,
        cells=StoredTotals(
            targets.name, job.columns.by, targets.keys, shares * (highs < np.inf), highs
        ),
        margins=[margin for margin in margins if margin.levels],
        settings={name: getattr(job.options, name) for name in SETTINGS},
        order_source=job.order_source,
        fidelity=fidelity,
    )


def _banded(found: list[_Found]) -> Flags:
    return np.concatenate([[f.map.rules.banded] * len(f.strata) for f in found])


def _stored(margin: FittedMargin) -> StoredTotals:
    """A level that has totals and no weight was never fitted, so it counts as unseen."""
    free = ((margin.low == 0) & (margin.high == np.inf)).all(axis=1)
    kept, targets = np.flatnonzero((margin.weights > 0) | free), margin.targets
    weights = np.where(free, 1.0, margin.weights)[kept, None]
    shares = margin.low[kept] / weights, margin.high[kept] / weights
    levels = [targets.keys[s] for s in kept.tolist()]
    return StoredTotals(targets.name, targets.by, levels, *shares, margin.logs[kept])


def _shortfall(job: Job, found: list[_Found], raked: Flags) -> str | None:
    """Where the map does not give the solved rows their results, if anywhere."""
    strata = np.concatenate([f.strata for f in found])
    errors = np.concatenate([f.misfit.largest for f in found])
    forms = np.concatenate([f.map.forms for f in found])
    exact = raked[strata] | (forms == Form.AFFINE) | _banded(found)
    promised = np.where(exact, EXACT, CLOSE)
    if (errors <= promised).all():
        return None
    k, others = int((errors / promised).argmax()), np.count_nonzero(~(errors <= promised)) - 1
    finding = f"it is up to {errors[k]:.2g} from the results, not within {promised[k]:g}"
    more = f" It misses in {others:,} other strata too." * bool(others)
    where = job.cells.about(int(strata[k]), finding)
    return f"The model was not saved, as its map misses its own rows: {where}.{more}"

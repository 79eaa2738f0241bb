"""Measures for a report, which take a pass of their own over a checked table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix
from distcal.metrics.groups import Partition
from distcal.metrics.ranks import pooled_pairs_kept
from distcal.metrics.rows import Observations, PoissonSample
from distcal.metrics.tally import MeasureSettings, Tally
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.summary import Summary
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.report.comparison import Comparison
from distcal.report.pages import run_page
from distcal.tables.levels import as_labels
from distcal.tables.validation.check import Checked
from distcal.tables.validation.labels import read_labels
from distcal.tables.validation.scan import Raw

_MOST_STEPS = 200
_PAIRED_ROWS = 50_000
_RANKED_VALUES = 1_000_000  # a few seconds of sorting


class Reporter:
    """The report of a run. As the job's observer, it records the solver's progress."""

    def __init__(self, observe: Observer, label: str | None = None) -> None:
        self._observe, self._label = observe, label
        self._labels: Partitions[Integers] | None = None
        self._trace: list[Progress] = []
        self._spacing = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.sweeps is not None:
            self._record(progress)
        self._observe(progress)

    def check(self, matched: MatchedTable) -> None:
        """Refuse bad labels before the solve, and not after it."""
        if self._label is not None and self._labels is None:
            self._labels = read_labels(matched, self._label, matched.columns.classes)

    def page(self, matched: MatchedTable, q: Partitions[Matrix], summary: Summary) -> str:
        self._observe(Progress("making the report"))
        self.check(matched)
        classes, shares = matched.columns.classes, matched.strata.shares
        wanted = MeasureSettings(
            strata=len(shares),
            rate=ranking_rate(matched, max(_RANKED_VALUES // len(classes), 1_000)),
            seed=matched.options.seed,
            changes=True,
        )
        rows = observations_of(matched, q.view(_alone), self._labels)
        tally = rows.sum(Tally.of, matched.table.first_rows, wanted).get()
        targets = None if matched.margins else shares  # The margins have a section of their own.
        comparison = Comparison.of(classes, ["before", "after"], tally, wanted, targets)
        return run_page(matched.table.name, summary.to_dict(), comparison, self._trace)

    def _record(self, progress: Progress) -> None:
        """Evenly spaced steps of the last solve, and the latest step."""
        trace = self._trace
        if trace and _sweeps(progress) < _sweeps(trace[-1]):
            trace.clear()
            self._spacing = 0.0
        if len(trace) > 2 and _sweeps(trace[-1]) - _sweeps(trace[-2]) < self._spacing:
            trace.pop()
        trace.append(progress)
        if len(trace) > _MOST_STEPS:
            del trace[1:-1:2]
            self._spacing = _sweeps(progress) / len(trace)


def pairs_kept_overall(checked: Checked, q: Partitions[Matrix], seed: int) -> float | None:
    """Of all pairs of rows, whatever their strata, those not reversed. Large tables are sampled."""
    rate = ranking_rate(checked, _PAIRED_ROWS)
    chunks = observations_of(checked, q.view(_alone), None)
    return pooled_pairs_kept(
        chunks.sum(_sampled, checked.table.first_rows, rate, seed).get().rows()
    )


def _sampled(rows: Observations, first_row: int, rate: float, seed: int) -> PoissonSample:
    chance = np.sign(rows.weight) if rate == math.inf else rows.weight * rate
    return PoissonSample.draw(rows, first_row, chance, seed)


def _sweeps(progress: Progress) -> int:
    return progress.sweeps or 0


def _alone(q: Matrix) -> tuple[Matrix, ...]:
    return (q,)


def observations_of(
    checked: Checked, sets: Partitions[tuple[Matrix, ...]], labels: Partitions[Integers] | None
) -> Partitions[Observations]:
    return checked.scores.view(_rows, checked.raw, sets, labels)


def ranking_rate(checked: Checked, most_rows: int) -> float:
    """Every row of a table of up to `most_rows`, and of a larger one about that many at most."""
    return math.inf if checked.scan.rows <= most_rows else most_rows / checked.scan.weight


def partition_by(read: pa.Table, names: Sequence[str]) -> Partition:
    """A group for each combination of values. An empty cell is a value like any other."""
    groups: list[Any] = [""]
    places = np.zeros(read.num_rows, np.int64)
    for name in names:
        labels, indices = as_labels(read[name])
        used, places = _renumbered(places * len(labels) + indices, len(groups) * len(labels))
        pairs = zip(*np.divmod(used, len(labels)), strict=True)
        groups = [groups[earlier] + repr(labels[own]) for earlier, own in pairs]
    return Partition(np.array(groups, dtype=object), places)


def _renumbered(codes: Integers, size: int) -> tuple[Integers, Integers]:
    if size > len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes, minlength=size) > 0  # no sort
    return np.flatnonzero(present), (np.cumsum(present) - 1)[codes]


def _rows(
    scores: Scores, raw: Raw, sets: tuple[Matrix, ...], labels: Integers | None
) -> Observations:
    # The weights as given: for solving, a stratum whose rows all weigh 0 has been lent some.
    return Observations((scores.p, *sets), scores.keys, raw.weight, labels, raw.strata)

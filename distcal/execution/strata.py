"""Solving every stratum: small ones in batches, and each large one as a table of its own."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from distcal.execution import placement
from distcal.execution.batches import solve_batch
from distcal.execution.grouping import Bin, Grouping
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting
from distcal.execution.runner import Ref, Runner
from distcal.kernels.arrays import Integers, Matrix, PerStratum, Vector
from distcal.kernels.hashing import DistinctCounter, group_identical, hash_rows
from distcal.problem.chunks import Scores
from distcal.problem.maps import RisingMap
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.methods import EVIDENCE, default_gap, most_compiled_rows
from distcal.storage.journals import Store

_SECONDS_BETWEEN_REPORTS = 0.5
_WORTH_COMPILING = 500  # small strata. The first use of the loop takes a minute to compile.


@dataclass(frozen=True)
class Strata:
    """A table's rows, grouped by stratum. A table without strata has one."""

    scores: Partitions[Scores]
    """In the input's chunks."""
    grouping: Grouping
    shares: Matrix  # strata × classes
    sizes: Integers
    weights: Vector
    distinct_rows: int
    """An estimate for the whole table."""

    @cached_property
    def binned(self) -> Partitions[Scores]:
        return self.grouping.gather(self.scores)

    def extent(self, stratum: int, slices: list[int]) -> Extent:
        rows, distinct = sum(self.grouping.bins[i].sizes[0] for i in slices), self.distinct_rows
        if len(slices) < len(self.grouping.bins):
            distinct = self.binned.subset(slices).sum(_distinct_counter).get().estimate
        return Extent(rows, float(self.weights[stratum]), distinct)


def solve(
    strata: Strata, setting: Setting, store: Store, observe: Observer
) -> tuple[Partitions[Matrix], PerStratum, dict[int, RisingMap]]:
    """Results in the input's chunks, every stratum's evidence, and the large ones' maps, if any."""
    grouping, bins, shares = strata.grouping, strata.grouping.bins, strata.shares
    runner, large, tracker = strata.scores.runner, grouping.sliced(), _Tracker(bins, observe)
    if tracker.strata > 1:
        observe(Progress("grouping rows by stratum"))
    binned = strata.binned
    extents = {stratum: strata.extent(stratum, slices) for stratum, slices in large.items()}
    if tracker.strata > 1:
        setting = for_strata(setting, strata.sizes, _distinct_cells(strata, extents, setting))

    q: dict[int, Any] = {}
    evidence, maps, reports = np.zeros(len(shares), EVIDENCE), {}, {}
    with tracker.watching(runner):
        # Batches fill whatever cores the large strata leave idle, the largest first.
        for i in grouping.batches():
            own = (
                shares[bins[i].strata],
                setting,
                store.within(f"batch-{i}"),
                tracker.inside(runner),
            )
            result = runner.call(solve_batch, binned.parts[i], bins[i], *own)
            runner.defer(result, max(bins[i].sizes))
            q[i], reports[i] = (runner.call(itemgetter(k), result) for k in (0, 1))
            tracker.add(bins[i].sizes, reports[i])
        for s in sorted(large, key=lambda s: -extents[s].rows):
            task = extents[s], shares[s], setting, store.within(grouping.scope(s)), observe
            found, evidence[s], made_by = placement.solve(binned.subset(large[s]), *task)
            q.update(zip(large[s], found.parts, strict=True))
            maps[s] = made_by
            tracker.add([extents[s].rows])
        for i, report in reports.items():
            evidence[bins[i].strata] = report.get()
            tracker.tell()
    results = grouping.scatter(binned.like(q[i] for i in range(len(bins))))
    return results, evidence, {s: made_by for s, made_by in maps.items() if made_by}


class _Tracker:
    """Tells how many strata and rows are done, and how long the rest may take."""

    def __init__(self, bins: list[Bin], observe: Observer) -> None:
        self.strata = len({stratum for b in bins for stratum in b.strata})
        self._rows, self._observe = sum(sum(b.sizes) for b in bins), observe
        self._tasks: list[tuple[int, int, Ref[Any] | None]] = []
        self._began = self._due = time.monotonic()

    @contextmanager
    def watching(self, runner: Runner) -> Iterator[None]:
        self._began, runner.heartbeat = time.monotonic(), self.tell
        try:
            yield
        finally:
            runner.heartbeat = None

    def inside(self, runner: Runner) -> Observer:
        """A batch's observer. In this process nothing waits, so its steps are the heartbeat."""
        return (lambda _: self.tell()) if runner.name == "local" else ignore

    def add(self, sizes: list[int], task: Ref[Any] | None = None) -> None:
        self._tasks.append((len(sizes), sum(sizes), task))
        self.tell()

    def tell(self) -> None:
        if self.strata == 1 or (now := time.monotonic()) < self._due:
            return
        done = [(count, rows) for count, rows, task in self._tasks if not task or task.is_done()]
        count, rows = map(sum, zip((0, 0), *done, strict=True))
        left = (now - self._began) * (self._rows / rows - 1) if rows else None
        figures = (count, self.strata), (rows, self._rows), left
        self._due = now + _SECONDS_BETWEEN_REPORTS
        self._observe(Progress("solving strata", None, None, None, *figures))


def for_strata(setting: Setting, sizes: Integers, cells: int) -> Setting:
    """Every stratum gets the default gap of the whole table, which has so many distinct cells."""
    gap = setting.options.gap or default_gap(cells, setting.options)
    most = most_compiled_rows(setting.options, gap)
    many = np.count_nonzero((sizes > 0) & (sizes <= most)) >= _WORTH_COMPILING
    return replace(setting, gap=gap, compiled_rows=most * bool(many))


def _distinct_counter(scores: Scores) -> DistinctCounter:
    return DistinctCounter.of(hash_rows(scores.keys))


def _distinct_cells(strata: Strata, large: dict[int, Extent], setting: Setting) -> int:
    """Rows of different strata, or under stable ties, count as distinct."""
    classes, grouping, options = len(strata.shares.T), strata.grouping, setting.options
    if options.tie_rule == "stable":
        return classes * int(strata.sizes.sum())
    if default_gap(classes * strata.distinct_rows // 2, options) == default_gap(
        sys.maxsize, options
    ):
        return classes * strata.distinct_rows  # No count could change the gap.
    batches = grouping.batches()
    small = strata.binned.subset(batches)
    counts = small.collect(_distinct_in_batch, small.like(grouping.bins[i] for i in batches))
    return classes * (sum(counts) + sum(extent.distinct_rows for extent in large.values()))


def _distinct_in_batch(scores: Scores, batch: Bin) -> int:
    stratum = np.repeat(np.arange(len(batch.sizes)), batch.sizes)
    return len(group_identical(np.vstack([scores.keys, stratum]))[0])

"""Solving every stratum: small ones in batches, and each large one as a table of its own."""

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
from distcal.execution.ladder import Flags, Ladder
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting, Solved
from distcal.execution.runner import Ref, Runner
from distcal.execution.sizing import Limits
from distcal.kernels.arrays import Integers, Matrix, PerStratum, Positions, Vector
from distcal.kernels.hashing import DistinctCounter, Hashes, hash_rows
from distcal.options import Options
from distcal.problem.chunks import Scores
from distcal.problem.maps import RisingMap
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.methods import (
    EVIDENCE,
    MOST_CELLS_SWEPT_TIGHTLY,
    default_gap,
    most_compiled_rows,
)
from distcal.storage.journals import Store

_SECONDS_BETWEEN_REPORTS = 0.5
_WORTH_COMPILING = 500  # small strata. The first use of the loop takes a minute to compile.


@dataclass(frozen=True)
class _FewRows:
    """The hashes of distinct rows, up to `most` of them. Two of these add."""

    hashes: Hashes
    most: int

    @classmethod
    def of(cls, scores: Scores, stratum: Positions, most: int) -> "_FewRows":
        return cls(np.unique(hash_rows(np.vstack([scores.keys, stratum])))[:most], most)

    def __add__(self, other: "_FewRows") -> "_FewRows":
        return _FewRows(np.union1d(self.hashes, other.hashes)[: self.most], self.most)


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

    @cached_property
    def distinct_cells(self) -> int:
        """Rows of different strata are distinct. The count stops where no default gap changes."""
        classes = len(self.shares.T)
        most = MOST_CELLS_SWEPT_TIGHTLY // classes + 1
        if self.distinct_rows >= 2 * most:
            return classes * most
        found = self.scores.sum(_FewRows.of, self.grouping.numbered(), most).get()
        return classes * len(found.hashes)

    def extent(self, stratum: int, slices: list[int]) -> Extent:
        rows, distinct = sum(self.grouping.bins[i].sizes[0] for i in slices), self.distinct_rows
        if len(slices) < len(self.grouping.bins):
            distinct = self.binned.subset(slices).sum(_distinct_counter).get().estimate
        return Extent(rows, float(self.weights[stratum]), distinct)


def solve(
    strata: Strata, ladder: Ladder, store: Store, observe: Observer
) -> tuple[Partitions[Matrix], PerStratum, dict[int, RisingMap]]:
    """Results in the input's chunks, every stratum's evidence, and the large ones' maps, if any."""
    grouping, bins, shares = strata.grouping, strata.grouping.bins, strata.shares
    runner, large, tracker = strata.scores.runner, grouping.sliced(), _Tracker(bins, observe)
    if tracker.strata > 1:
        observe(Progress("grouping rows by stratum"))
    binned = strata.binned
    extents = {stratum: strata.extent(stratum, slices) for stratum, slices in large.items()}

    q: dict[int, Any] = {}
    evidence, maps, reports = np.zeros(len(shares), EVIDENCE), {}, {}
    with tracker.watching(runner):
        # Batches fill whatever cores the large strata leave idle, the largest first.
        for i in grouping.batches():
            own = shares[bins[i].strata], ladder, store.within(f"batch-{i}"), tracker.inside(runner)
            result = runner.call(solve_batch, binned.parts[i], bins[i], *own)
            runner.defer(result, max(bins[i].sizes))
            q[i], reports[i] = (runner.call(itemgetter(k), result) for k in (0, 1))
            tracker.add(bins[i].sizes, reports[i])
        for s in sorted(large, key=lambda s: -extents[s].rows):
            task = extents[s], shares[s], ladder, store.within(grouping.scope(s)), observe
            found, (evidence[s],), maps[s] = _solve_large(binned.subset(large[s]), *task)
            q.update(zip(large[s], found.parts, strict=True))
            tracker.add([extents[s].rows])
        for i, report in reports.items():
            evidence[bins[i].strata] = report.get()
            tracker.tell()
    results = grouping.scatter(binned.like(q[i] for i in range(len(bins))))
    return results, evidence, {s: made_by for s, made_by in maps.items() if made_by}


def _solve_large(
    scores: Partitions[Scores],
    extent: Extent,
    shares: Vector,
    ladder: Ladder,
    store: Store,
    observe: Observer,
) -> Solved:
    def solve(setting: Setting, chosen: Flags, name: str) -> Solved:
        own = store.beside(name) if name else store
        return placement.solve(scores, extent, shares, setting, own, observe)

    return ladder.descend(scores, np.array([extent.rows]), len(shares), solve)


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


def ladder_for(options: Options, limits: Limits, strata: Strata) -> Ladder:
    rungs = options.rungs(strata.shares.shape[1])
    settings = (Setting(rung, limits, is_fallback=k > 0) for k, rung in enumerate(rungs))
    return Ladder([_for_strata(own, strata) for own in settings], options.order == "auto")


def _for_strata(setting: Setting, strata: Strata) -> Setting:
    """With several strata, each gets the default gap of the whole table."""
    sizes, options = strata.sizes, setting.options
    if np.count_nonzero(sizes) == 1:
        return setting
    if options.method == "rake" or options.tie_rule == "stable":  # No rows are merged.
        gap = options.gap or default_gap(strata.shares.shape[1] * int(sizes.sum()), options)
    else:
        gap = options.gap or default_gap(strata.distinct_cells, options)
    most = most_compiled_rows(setting.options, gap)
    many = np.count_nonzero((sizes > 0) & (sizes <= most)) >= _WORTH_COMPILING
    return replace(setting, gap=gap, compiled_rows=most * bool(many))


def _distinct_counter(scores: Scores) -> DistinctCounter:
    return DistinctCounter.of(hash_rows(scores.keys))

"""Solving every stratum: small ones in batches, and each large one as a table of its own."""

import copy
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from distcal.execution import placement
from distcal.execution.batches import solve_batch
from distcal.execution.disk_cache import DiskCache, fetched
from distcal.execution.grouping import Bin, Grouping
from distcal.execution.ladder import Ladder
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting, Solved
from distcal.execution.runner import Recipe, Ref, Runner
from distcal.execution.sizing import Limits, sweeps_fit_in_memory
from distcal.kernels.arrays import Flags, Integers, Matrix, PerStratum, Positions, Vector
from distcal.kernels.hashing import DistinctCounter, Hashes, hash_rows
from distcal.options import Options
from distcal.problem.chunks import Scores
from distcal.problem.formula import Form
from distcal.problem.maps import RisingMap
from distcal.problem.strata_maps import MapPart, StrataMaps
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.evidence import EVIDENCE
from distcal.solvers.methods import MOST_VALUES_SWEPT_TIGHTLY, default_gap, most_batched_rows
from distcal.storage.journals import Store

_SECONDS_BETWEEN_REPORTS = 0.5
_NUMBERS_PER_KNOT = 12  # Three are stored, and every worker gets a copy.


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
    free: Flags | None = None
    """Those under no total. Their targets are their own sums, and solving would add rounding."""

    def with_free(self, free: Flags) -> "Strata":
        own = copy.copy(self)  # which keeps the rows that are already gathered
        object.__setattr__(own, "free", free)
        return own

    @cached_property
    def binned(self) -> Partitions[Scores]:
        return self.grouping.gather(self.scores)

    @cached_property
    def distinct_values(self) -> int:
        """Rows of different strata are distinct. The count stops where no default gap changes."""
        classes = len(self.shares.T)
        most = MOST_VALUES_SWEPT_TIGHTLY // classes + 1
        if self.distinct_rows >= 2 * most:
            return classes * most
        found = self.scores.sum(_FewRows.of, self.grouping.numbered(), most).get()
        return classes * len(found.hashes)


class Fitted(NamedTuple):
    """A table's solved strata."""

    evidence: PerStratum
    maps: Ref[StrataMaps]
    binned: Partitions[Matrix]
    """The results, with each stratum's rows together."""
    q: Partitions[Matrix]
    """The same, in the input's chunks."""
    claims: dict[int, RisingMap]
    """Each large stratum's rising map, which the audit checks instead of sorting."""
    is_in_place: bool = False
    """Whether `q` comes from applying the maps again, and not from moving `binned`."""


def solve(strata: Strata, ladder: Ladder, store: Store, observe: Observer) -> Fitted:
    """Fit each stratum's map, and apply it to the rows where they lie."""
    grouping, bins, shares = strata.grouping, strata.grouping.bins, strata.shares
    runner, large = strata.scores.runner, grouping.sliced()
    tracker = _Tracker(bins, runner, observe)
    if tracker.strata > 1:
        observe(Progress("grouping rows by stratum"))
    binned = strata.binned

    q: dict[int, Any] = {}
    evidence, maps, claims, reports = np.zeros(len(shares), EVIDENCE), [], {}, {}
    with tracker.watching(runner):
        # Batches fill whatever cores the large strata leave idle, the largest first.
        for i in grouping.batches():
            own = shares[bins[i].strata], ladder, store.within(f"batch-{i}"), tracker.inside(runner)
            result = runner.call(_solve_batch, grouping.cache, binned.parts[i], bins[i], *own)
            runner.defer(result, max(bins[i].sizes))
            q[i] = Recipe(_batch_results, binned.parts[i], bins[i], result)
            reports[i] = runner.call(itemgetter(1), result)
            maps.append(runner.call(_renumbered, result, np.array(bins[i].strata)))
            tracker.add(bins[i].sizes, reports[i])
        order = sorted(large, key=lambda s: -strata.sizes[s])
        jobs = [partial(_solve_large, strata, s, large[s], ladder, store, observe) for s in order]
        with closing(runner.each(jobs)) as solved:
            for s, (found, (evidence[s],), (*_, (_, own_map))) in zip(order, solved, strict=True):
                maps.append(runner.call(list, ((np.array([s]), own_map),)))
                claims[s] = own_map.rising
                q.update(zip(large[s], found.parts, strict=True))
                tracker.add([int(strata.sizes[s])])
        for i, report in reports.items():
            evidence[bins[i].strata] = report.get()
            tracker.tell()

    free = np.zeros(len(shares), np.bool_) if strata.free is None else strata.free
    fitted = runner.call(_joined, maps, free)
    results = binned.like(q[i] for i in range(len(bins)))
    if free.any():
        own_rows = binned.like(np.repeat(free[b.strata], b.sizes) for b in bins)
        results = results.view(_unmoved, binned, own_rows)
    rising = {s: claim for s, claim in claims.items() if claim and not free[s]}
    # Where the map is no smaller than the results, those travel instead.
    is_large = _NUMBERS_PER_KNOT * evidence["knots"].sum() > strata.sizes.sum() * shares.shape[1]
    by_row = (evidence["form"] == Form.BY_ROW).any()
    if by_row or is_large or (numbers := grouping.numbered()) is None:
        return Fitted(evidence, fitted, results, grouping.scatter(results), rising)
    return Fitted(
        evidence, fitted, results, strata.scores.view(_applied, numbers, fitted), rising, True
    )


def _solve_batch(cache: DiskCache, *task: Any) -> tuple[Any, PerStratum, StrataMaps]:
    q, evidence, maps = solve_batch(*task)
    return None if q is None else cache.stashed(q), evidence, maps


def _batch_results(scores: Scores, batch: Bin, solved: tuple[Any, Any, StrataMaps]) -> Matrix:
    if solved[0] is not None:
        return cast(Matrix, fetched(solved[0]))
    strata = np.arange(len(batch.sizes), dtype=np.uint32).repeat(batch.sizes)
    return _applied(scores, strata, solved[2])


def _renumbered(batch: tuple[Any, Any, StrataMaps], strata: Integers) -> list[MapPart]:
    return [(strata[at], own) for at, own in batch[2].parts()]


def _joined(parts: list[list[MapPart]], free: Flags) -> StrataMaps:
    return StrataMaps.of(list(chain.from_iterable(parts)), len(free)).with_unmoved(free)


def _applied(scores: Scores, strata: Positions, maps: StrataMaps) -> Matrix:
    return maps.results(scores.p, scores.keys, strata)


def _unmoved(q: Matrix, scores: Scores, rows: Flags) -> Matrix:
    return np.where(rows, np.minimum(scores.p, 1.0), q)


def _solve_large(
    strata: Strata,
    stratum: int,
    slices: list[int],
    ladder: Ladder,
    store: Store,
    observe: Observer,
    runner: Runner,
) -> Solved:
    scores = Partitions[Scores](runner, strata.binned.subset(slices).parts)
    is_all = len(slices) == len(strata.grouping.bins)
    values, first = int(strata.sizes[stratum]) * strata.shares.shape[1], ladder.rungs[0].options
    # A ladder, or bands, take a dozen passes or more. Those need not each decode the input.
    if (
        is_all
        and (ladder.rungs[1:] or first.bands)
        and sweeps_fit_in_memory(values, runner.resources)
    ):
        scores = scores.kept()
    distinct = strata.distinct_rows if is_all else scores.sum(_distinct_counter).get().estimate
    extent = Extent(int(strata.sizes[stratum]), float(strata.weights[stratum]), distinct)
    shares, store = strata.shares[stratum], store.within(strata.grouping.scope(stratum))

    def solve(setting: Setting, chosen: Flags, name: str) -> Solved:
        return placement.solve(scores, extent, shares, setting, store.beside(name), observe)

    return ladder.descend(scores, np.array([extent.rows]), len(shares), solve)


class _Tracker:
    """Tells how many strata and rows are done, and how long the rest may take."""

    def __init__(self, bins: list[Bin], runner: Runner, observe: Observer) -> None:
        self.strata = len({stratum for b in bins for stratum in b.strata})
        self._rows, self._observe = sum(sum(b.sizes) for b in bins), observe
        self._tasks: list[tuple[int, int, Ref[Any] | None]] = []
        self._began = self._due = time.monotonic()
        self._runner, self._rows_before = runner, 0

    @contextmanager
    def watching(self, runner: Runner) -> Iterator[None]:
        self._began, runner.heartbeat = time.monotonic(), self.tell
        try:
            yield
        finally:
            runner.heartbeat = None

    def inside(self, runner: Runner) -> Observer:
        """A local batch blocks this process, so progress is told from its solver's steps."""
        return (lambda _: self.tell()) if runner.name == "local" else ignore

    def add(self, sizes: list[int], task: Ref[Any] | None = None) -> None:
        self._tasks.append((len(sizes), sum(sizes), task))
        self.tell()

    def tell(self) -> None:
        if self.strata == 1 or (now := time.monotonic()) < self._due:
            return
        done = [(count, rows) for count, rows, task in self._tasks if not task or task.is_done()]
        count, rows = map(sum, zip((0, 0), *done, strict=True))
        if self._runner.compiled_at > self._began:  # That time says nothing of the rest.
            self._began, self._rows_before = now, rows
        timed = rows - self._rows_before
        left = (now - self._began) * (self._rows - rows) / timed if timed else None
        figures = (count, self.strata), (rows, self._rows), left
        self._due = now + _SECONDS_BETWEEN_REPORTS
        self._observe(Progress("solving strata", None, None, None, *figures))


def ladder_for(options: Options, limits: Limits, strata: Strata) -> Ladder:
    rungs = options.rungs(strata.shares.shape[1])
    # With three rungs, the ladder finds raking's spread itself.
    judges_spread = options.order != "auto" or len(rungs) == 2
    differ = bool(strata.distinct_rows > 0.95 * strata.sizes.sum())
    settings = (
        Setting(rung, limits, is_fallback=k > 0, judges_spread=judges_spread, rows_differ=differ)
        for k, rung in enumerate(rungs)
    )
    return Ladder([_for_strata(own, strata) for own in settings], options.order == "auto")


def _for_strata(setting: Setting, strata: Strata) -> Setting:
    """With several strata, each gets the default gap of the whole table."""
    sizes, options = strata.sizes, setting.options
    if np.count_nonzero(sizes) == 1:
        return setting
    if options.method == "rake" or options.tie_rule == "stable":  # No rows are merged.
        gap = options.gap or default_gap(strata.shares.shape[1] * int(sizes.sum()), options)
    else:
        gap = options.gap or default_gap(strata.distinct_values, options)
    most = most_batched_rows(setting.options, gap)
    many = np.count_nonzero((sizes > 0) & (sizes <= most)) >= setting.limits.batching.least_strata
    return replace(setting, gap=gap, batched_rows=most * bool(many))


def _distinct_counter(scores: Scores) -> DistinctCounter:
    return DistinctCounter.of(hash_rows(scores.keys))

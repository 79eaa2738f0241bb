"""Solving every stratum: small ones in batches, and each large one as a table of its own."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from distcal.execution import placement
from distcal.execution.grouping import Bin, Grouping, split_batch
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting
from distcal.execution.runner import InlineRunner
from distcal.kernels.arrays import Matrix, PerStratum, Vector
from distcal.kernels.hashing import DistinctCounter, group_identical, hash_rows
from distcal.problem.chunks import Scores
from distcal.problem.maps import RisingMap
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.methods import EVIDENCE, default_gap
from distcal.storage.journals import BatchJournal, Store


@dataclass(frozen=True)
class Strata:
    """A table's rows, grouped by stratum. A table without strata has one."""

    scores: Partitions[Scores]
    """In the input's chunks."""
    grouping: Grouping
    shares: Matrix  # strata × classes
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
    total = len({stratum for b in bins for stratum in b.strata})
    tell = observe if total > 1 else ignore
    tell(Progress("grouping rows by stratum"))
    binned, runner, large = strata.binned, strata.scores.runner, grouping.sliced()
    extents = {stratum: strata.extent(stratum, slices) for stratum, slices in large.items()}
    if total > 1 and setting.options.gap is None:
        rows = _distinct_rows(grouping, binned, list(extents.values()), setting)
        setting = with_default_gap(setting, rows * shares.shape[1])

    q: dict[int, Any] = {}
    reports = {}
    for i in grouping.batches():
        own = shares[bins[i].strata], setting, store.within(f"batch-{i}")
        result = runner.call(solve_batch, binned.parts[i], bins[i], *own)
        q[i], reports[i] = runner.call(itemgetter(0), result), runner.call(itemgetter(1), result)
    evidence, done = np.zeros(len(shares), EVIDENCE), 0
    maps: dict[int, RisingMap] = {}
    for i, report in reports.items():
        tell(Progress("solving strata", done=(done, total)))
        evidence[bins[i].strata], done = report.get(), done + len(bins[i].strata)
    for s, slices in large.items():
        tell(Progress("solving strata", done=(done, total)))
        own = shares[s], setting, store.within(grouping.scope(s))
        found, evidence[s], made_by = placement.solve(
            binned.subset(slices), extents[s], *own, observe
        )
        maps, done = maps | ({s: made_by} if made_by else {}), done + 1
        q.update(zip(slices, found.parts, strict=True))
    return grouping.scatter(binned.like(q[i] for i in range(len(bins)))), evidence, maps


def with_default_gap(setting: Setting, cells: int) -> Setting:
    """Every stratum gets the gap of the whole table, which has so many distinct cells."""
    return replace(setting, gap=default_gap(cells, setting.options))


def solve_batch(
    scores: Scores, batch: Bin, shares: Matrix, setting: Setting, store: Store
) -> tuple[Matrix, PerStratum]:
    here: Partitions[None] = Partitions(InlineRunner(), [None])
    journals, tables, outcomes = BatchJournal(store, here, len(shares)), [], []
    for stratum, own, journal in zip(
        split_batch(batch, scores), shares, journals.members, strict=True
    ):
        rows = len(stratum.weight)
        extent = Extent(rows, float(stratum.weight.sum()), rows)
        q, evidence, _ = placement.solve(
            here.like([stratum]), extent, own, setting, journal, ignore
        )
        tables += q.collect(np.asarray)
        outcomes.append(evidence)
    journals.save()
    return np.hstack(tables), np.array(outcomes, EVIDENCE)


def _distinct_counter(scores: Scores) -> DistinctCounter:
    return DistinctCounter.of(hash_rows(scores.keys))


def _distinct_rows(
    grouping: Grouping, binned: Partitions[Scores], large: list[Extent], setting: Setting
) -> int:
    """Over the whole table. Rows of different strata, or under stable ties, are never the same."""
    if setting.options.tie_rule == "stable":
        return sum(sum(b.sizes) for b in grouping.bins)
    batches = grouping.batches()
    small = binned.subset(batches)
    counts = small.collect(_distinct_in_batch, small.like(grouping.bins[i] for i in batches))
    return sum(counts) + sum(extent.distinct_rows for extent in large)


def _distinct_in_batch(scores: Scores, batch: Bin) -> int:
    return sum(len(group_identical(stratum.keys)[0]) for stratum in split_batch(batch, scores))

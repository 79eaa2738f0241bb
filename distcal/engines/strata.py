"""Solving every stratum: small ones in batches, and each large one as a table of its own."""

import json
from dataclasses import asdict, replace
from operator import itemgetter
from typing import Any
from zipfile import BadZipFile

import numpy as np

from distcal.engines import placement
from distcal.engines.grouping import Bin, Grouping, split_batch
from distcal.engines.partitions import Partitions
from distcal.engines.placement import Extent, Outcome, Setting
from distcal.engines.runner import InlineRunner
from distcal.engines.store import Store, damaged
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.hashing import DistinctCounter, group_identical, hash_rows
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.certificate import Bound
from distcal.solvers.engine import Scores
from distcal.solvers.strategy import Evidence, default_gap
from distcal.storage import Location, written_whole


def solve(
    grouping: Grouping,
    binned: Partitions[Scores],
    weights: Vector,
    shares: Matrix,
    setting: Setting,
    observe: Observer,
) -> tuple[Partitions[Matrix], dict[int, Outcome]]:
    """Results in the input's chunks, and each stratum's outcome. `shares` is strata × classes."""
    runner, bins = binned.runner, grouping.bins
    large = [(stratum, indices, binned.subset(indices)) for stratum, indices in grouping.sliced()]
    extents = {
        stratum: Extent(
            sum(bins[i].sizes[0] for i in indices),
            float(weights[stratum]),
            scores.sum(_distinct_counter).get().estimate,
        )
        for stratum, indices, scores in large
    }
    if setting.options.gap is None and setting.options.method == "project":
        rows = _distinct_rows(grouping, binned, list(extents.values()), setting)
        gap = default_gap(rows * shares.shape[1], setting.options.solver)
        setting = replace(setting, options=replace(setting.options, gap=gap))

    q: dict[int, Any] = {}
    reports = {}
    for i in grouping.batches():
        own = setting.within(f"batch-{i}")
        result = runner.call(solve_batch, binned.parts[i], bins[i], shares[bins[i].strata], own)
        q[i], reports[i] = runner.call(itemgetter(0), result), runner.call(itemgetter(1), result)
    outcomes: dict[int, Outcome] = {}
    total = len({stratum for b in bins for stratum in b.strata})
    for i, report in reports.items():
        observe(Progress("solving strata", done=(len(outcomes), total)))
        outcomes.update(zip(bins[i].strata, report.get(), strict=True))
    for stratum, indices, scores in large:
        observe(Progress("solving strata", done=(len(outcomes), total)))
        own = setting.within(f"stratum-{stratum}")
        found, outcomes[stratum] = placement.solve(
            scores, extents[stratum], shares[stratum], own, observe
        )
        q.update(zip(indices, found.parts, strict=True))
    return grouping.scatter(binned.like(q[i] for i in range(len(bins)))), outcomes


def solve_batch(
    scores: Scores, batch: Bin, shares: Matrix, setting: Setting
) -> tuple[Matrix, list[Outcome]]:
    folder = setting.store.checkpoint
    if folder is not None and (folder / "result.npz").exists():
        return _load(folder / "result.npz")
    # Only a stratum with a task to itself takes long enough to be worth saving part-way.
    setting = setting if len(batch.strata) == 1 else replace(setting, store=Store())
    tables, outcomes = [], []
    for stratum, own_shares in zip(split_batch(batch, scores), shares, strict=True):
        rows = len(stratum.weight)
        chunks: Partitions[Scores] = Partitions(InlineRunner(), [stratum])
        extent = Extent(rows, float(stratum.weight.sum()), rows)
        q, outcome = placement.solve(chunks, extent, own_shares, setting, ignore)
        tables += q.collect(np.asarray)
        outcomes.append(replace(outcome, evidence=replace(outcome.evidence, affine=None)))
    table = np.hstack(tables)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        facts = json.dumps([asdict(outcome) for outcome in outcomes]).encode()
        with written_whole(folder / "result.npz", durable=True) as file:
            np.savez(file, q=table, outcomes=facts)
    return table, outcomes


def _load(path: Location) -> tuple[Matrix, list[Outcome]]:
    try:
        with path.open("rb") as file, np.load(file) as stored:
            table, records = stored["q"], json.loads(stored["outcomes"].item())
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise damaged(path, error) from error
    outcomes = []
    for record in records:
        facts = record["evidence"]
        facts |= {"bound": Bound(**facts["bound"]), "resumed_at": facts["sweeps"]}
        outcomes.append(Outcome(**record | {"evidence": Evidence(**facts)}))
    return table, outcomes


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


def _distinct_counter(scores: Scores) -> DistinctCounter:
    return DistinctCounter.of(hash_rows(scores.keys))

"""One task's strata: the small ones together in a compiled loop, and the others one by one."""

import zlib
from typing import Any

import numpy as np

from distcal.execution import placement
from distcal.execution.grouping import Bin
from distcal.execution.ladder import Flags, Ladder
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting, Solved, merges
from distcal.execution.runner import InlineRunner
from distcal.kernels.arrays import Integers, Matrix, PerStratum
from distcal.kernels.hashing import group_identical
from distcal.problem import DISTANCES
from distcal.problem.chunks import Scores
from distcal.progress import Observer
from distcal.solvers import small_strata
from distcal.solvers.incumbent import Goal
from distcal.solvers.journal import Journal, Snapshot
from distcal.solvers.methods import EVIDENCE, Evidence, as_bits, shifts_logits
from distcal.solvers.schedule import pace_for
from distcal.storage.journals import BatchJournal, Store


def solve_batch(
    scores: Scores, batch: Bin, shares: Matrix, ladder: Ladder, store: Store, observe: Observer
) -> tuple[Matrix, PerStratum]:
    here, sizes = Partitions[Any](InlineRunner(), [scores]), np.array(batch.sizes)

    def solve(setting: Setting, chosen: Flags, name: str) -> Solved:
        rows = np.flatnonzero(np.repeat(chosen, sizes))
        # A saved batch fits only the same strata, and another --max-iter may leave others.
        own = (
            store.beside(f"{name}-{zlib.crc32(chosen.tobytes()):08x}")
            if name or not chosen.all()
            else store
        )
        task = sizes[chosen], shares[chosen], setting, own, observe
        q, evidence = scores.p.copy(), np.zeros(len(sizes), EVIDENCE)
        q[:, rows], evidence[chosen] = _solve_each(scores.select(rows), *task)
        return Solved(here.like([q]), evidence)

    found = ladder.descend(here, sizes, shares.shape[1], solve)
    return found.q.collect(np.asarray)[0], found.evidence


def _solve_each(
    scores: Scores,
    sizes: Integers,
    shares: Matrix,
    setting: Setting,
    store: Store,
    observe: Observer,
) -> tuple[Matrix, PerStratum]:
    here: Partitions[None] = Partitions(InlineRunner(), [None])
    journals = BatchJournal(store, here, len(sizes) + (setting.compiled_rows > 0))
    q, evidence = np.empty_like(scores.p), np.zeros(len(sizes), EVIDENCE)
    left = sizes > setting.compiled_rows
    if (small := ~left).any():
        rows, journal = np.flatnonzero(np.repeat(small, sizes)), journals.members[-1]
        together = _solve_together(
            scores.select(rows), sizes[small], shares[small], setting, journal, here
        )
        q[:, rows], evidence[small], left[small] = together
    ends = sizes.cumsum()
    for k in np.flatnonzero(left):
        own = slice(ends[k] - sizes[k], ends[k])
        stratum = here.like([scores.select(np.arange(own.start, own.stop))])
        extent = Extent(int(sizes[k]), float(scores.weight[own].sum()), int(sizes[k]))
        found = placement.solve(stratum, extent, shares[k], setting, journals.members[k], observe)
        (q[:, own],), (evidence[k],) = found.q.collect(np.asarray), found.evidence
    journals.save()
    return q, evidence


def _solve_together(
    scores: Scores,
    sizes: Integers,
    shares: Matrix,
    setting: Setting,
    journal: Journal,
    here: Partitions[None],
) -> tuple[Matrix, PerStratum, Flags]:
    """The results and evidence, and which strata must be solved again by themselves."""
    options, classes = setting.options, shares.shape[1]
    near_affine = (options.promise, options.distance) == ("strict", "euclidean")
    asked = small_strata.Asked(
        by_factors=DISTANCES[options.distance].by_factors,
        raking=options.method == "rake",
        bands=options.bands or 0,
        free_ties=options.ties == "free",
        equal_ties=options.ties == "equal",
        gap=setting.gap or 0.0,
        tol=Goal(0.0, options.tol, 0).working_tol,
        max_iter=options.max_iter,
        pace=pace_for(setting.gap or 0.0, 1, classes, near_affine),
    )
    keys, ends = scores.keys, sizes.cumsum()
    group: Integers = np.arange(len(scores.weight))
    if options.bands:
        keys = small_strata.stratum_bands(keys, scores.weight, ends, options.bands)
    solved = scores._replace(keys=keys)
    if merging := merges(options, classes):
        stratum = np.repeat(np.arange(len(sizes)), sizes)
        firsts, found = group_identical(np.vstack([scores.keys, stratum]))
        order = np.argsort(stratum[firsts], kind="stable")
        group = np.argsort(order)[found]
        solved = solved.select(firsts[order])._replace(
            weight=np.bincount(group, scores.weight).astype(float)
        )
        ends = np.bincount(stratum[firsts]).cumsum()

    out, saved = np.zeros((classes + 1, ends[-1])), journal.load()
    evidence = np.array([Evidence(0)] * len(sizes), EVIDENCE)
    earlier = saved.parts["table"].sum(np.asarray).get() if saved else np.empty((0, 0))
    shifting = shifts_logits(options, classes)
    start = None if asked.raking or shifting else earlier
    done = small_strata.solve_strata(solved, ends, shares, asked, start, out, evidence)
    if saved:
        evidence["resumed_at"] = saved.facts["sweeps"][0]
        evidence["sweeps"], evidence["feasibility_sweeps"] = np.maximum(
            _sweeps(evidence), saved.facts["sweeps"]
        )
    journal.save(
        Snapshot({"sweeps": _sweeps(evidence).tolist()}, {"table": here.like([out])}), False
    )

    steps = ["compiled", *["merge"] * merging]
    steps += ["rake"] if asked.raking else ["affine", *["logit_shift"] * shifting]
    swept = (evidence["sweeps"] > 0) & (not asked.raking)
    evidence["path"] = as_bits(steps) | swept * as_bits(["admm"])
    evidence["gap_goal"] = np.nan if asked.raking else asked.gap
    evidence["distinct_rows"] = np.diff(ends, prepend=0) if merging else -1
    evidence["certified"] = done
    return out[:-1].take(group, axis=1), evidence, ~done


def _sweeps(evidence: PerStratum) -> Integers:
    return np.array([evidence["sweeps"], evidence["feasibility_sweeps"]])

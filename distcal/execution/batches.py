"""One task's strata: the small ones solved together, and the others one by one."""

import zlib
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from distcal.execution import placement
from distcal.execution.grouping import Bin
from distcal.execution.ladder import Ladder
from distcal.execution.partitions import Partitions
from distcal.execution.placement import Extent, Setting, Solved, merges
from distcal.execution.runner import InlineRunner
from distcal.execution.whole import BatchEngine, banded_strata
from distcal.kernels.arrays import Flags, Integers, Matrix, PerStratum
from distcal.kernels.chains import counting_argsort
from distcal.kernels.hashing import group_identical
from distcal.kernels.strata import numbers_of, rows_of, sizes_of
from distcal.kernels.sums import sums_by
from distcal.orders import order_for
from distcal.problem import DISTANCES
from distcal.problem.chunks import Chunked, Scores
from distcal.problem.formula import Form, Formula
from distcal.problem.problem import Problem
from distcal.problem.strata_maps import MapPart, StrataMaps
from distcal.progress import Observer
from distcal.solvers import solving
from distcal.solvers.evidence import EVIDENCE, as_bits
from distcal.solvers.journal import Journal, Snapshot
from distcal.solvers.solving import Attained
from distcal.storage.journals import BatchJournal, Store

_MOST_VALUES = 500_000  # that sweep together


class _Results:
    """Some strata's results, which are put together only if they are wanted, and then once."""

    def __init__(self, scores: Scores, ends: Integers) -> None:
        self._p, self._ends = scores.p, ends
        self._parts: list[tuple[Integers, Chunked[Matrix]]] = []

    def add(self, strata: Integers, q: Chunked[Matrix]) -> None:
        self._parts.append((strata, q))

    @cached_property
    def table(self) -> Matrix:
        """The other strata keep their scores."""
        q, sizes = self._p.copy(), sizes_of(self._ends)
        while self._parts:
            strata, own = self._parts.pop()
            rows: Any = slice(self._ends[strata[0]] - sizes[strata[0]], self._ends[strata[-1]])
            if strata[-1] - strata[0] >= len(strata):
                rows = rows_of(np.isin(np.arange(len(sizes)), strata), self._ends)
            q[:, rows] = own.sum(np.asarray).get()
        return q


def solve_batch(
    scores: Scores, batch: Bin, shares: Matrix, ladder: Ladder, store: Store, observe: Observer
) -> tuple[Matrix | None, PerStratum, StrataMaps]:
    """The results come only if the maps cannot give them again."""
    sizes = np.array(batch.sizes)

    def solve(setting: Setting, chosen: Flags, name: str) -> Solved:
        # A saved batch fits only the same strata, and another --max-iter may leave others.
        name = f"{name}-{zlib.crc32(chosen.tobytes()):08x}" if name or not chosen.all() else ""
        return _solve_each(scores, sizes, chosen, shares, setting, store.beside(name), observe)

    found = ladder.descend(_here(scores), sizes, shares.shape[1], solve)
    maps = StrataMaps.of(found.maps, len(sizes))
    by_row = (maps.forms == Form.BY_ROW).any()
    return found.q.sum(np.asarray).get() if by_row else None, found.evidence, maps


def _solve_each(
    scores: Scores,
    sizes: Integers,
    chosen: Flags,
    shares: Matrix,
    setting: Setting,
    store: Store,
    observe: Observer,
) -> Solved:
    strata, ends, is_small = np.flatnonzero(chosen), sizes.cumsum(), sizes <= setting.batched_rows
    members = len(strata) + (setting.batched_rows > 0)  # The last is for the small strata.
    if members == 2 and setting.batched_rows and not is_small[strata[0]]:
        store, members = store.beside("alone"), 1  # Alone, it can be saved part-way.
    journals = BatchJournal(store, _here(None), members)
    q, evidence, maps = _Results(scores, ends), np.zeros(len(sizes), EVIDENCE), []
    if len(small := np.flatnonzero(chosen & is_small)):
        own = (
            scores if len(small) == len(sizes) else scores.select(rows_of(chosen & is_small, ends))
        )
        task = sizes[small], shares[small], setting, journals.members[-1], observe
        table, evidence[small], parts = _solve_together(own, *task)
        q.add(small, _here(table))
        maps += [(small[at], part) for at, part in parts]
    for k in np.flatnonzero(~is_small[strata]):
        s = strata[k]
        own = scores.between(ends[s] - sizes[s], ends[s])
        extent = Extent(len(own.weight), float(own.weight.sum()), len(own.weight))
        alone = placement.solve(
            _here(own), extent, shares[s], setting, journals.members[k], observe
        )
        q.add(strata[[k]], alone.q)
        (evidence[s],) = alone.evidence
        maps += [(at + s, part) for at, part in alone.maps]
    journals.save()
    return Solved(_here(q).view(attrgetter("table")), evidence, maps)


def _solve_together(
    scores: Scores,
    sizes: Integers,
    shares: Matrix,
    setting: Setting,
    journal: Journal,
    observe: Observer,
) -> tuple[Matrix, PerStratum, list[MapPart]]:
    options, (count, classes), ends = setting.options, shares.shape, sizes.cumsum()
    bands = banded_strata(scores, ends, options.bands) if options.bands else None
    group = None
    if merges(options, classes):
        firsts, group, ends = _distinct_rows(scores, ends)
        scores = scores.select(firsts)._replace(weight=sums_by(group, len(firsts), scores.weight))
        bands = None if bands is None else bands.take(firsts, axis=1)

    saved, solutions, attained, maps = _loaded(journal), [], [], []
    profile = placement.profile_of(int(sizes.max()), classes, _here(scores), setting)
    for strata in np.split(
        np.arange(count), np.flatnonzero(np.diff(ends * classes // _MOST_VALUES)) + 1
    ):
        start = ends[strata[0]] - sizes_of(ends)[strata[0]]
        rows = np.arange(start, ends[strata[-1]])
        own = None if bands is None else bands.take(rows, axis=1)
        engine = BatchEngine.of(scores.select(rows), order_for(options), ends[strata] - start, own)
        problem = Problem(engine, DISTANCES[options.distance], shares[strata])
        earlier = saved and saved.select(strata, rows)
        found, reached = solving.solve_together(problem, profile, earlier, observe)
        solutions.append(
            (found.results(engine.scores, engine.ends).sum(np.asarray).get(), found.evidence)
        )
        attained.append(reached)
        maps.append((strata, found.map))
    _save(journal, attained)

    tables, records = zip(*solutions, strict=True)
    q, evidence = np.hstack(tables), np.concatenate(records)
    evidence["path"] |= as_bits(["compiled", *["merge"] * (group is not None)])
    if group is not None:
        q, evidence["distinct_rows"] = q.take(group, axis=1), sizes_of(ends)
    return q, evidence, maps


def _distinct_rows(scores: Scores, ends: Integers) -> tuple[Integers, Integers, Integers]:
    """The first of each stratum's identical rows, each row's place among those, and their ends."""
    strata = np.zeros(ends[-1], np.uint32) if len(ends) == 1 else numbers_of(ends)
    firsts, group = group_identical(np.vstack([scores.keys, strata]), ordered_by=scores.keys)
    order = counting_argsort(strata[firsts])
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return (
        firsts[order].astype(np.int64),
        places[group],
        np.bincount(strata[firsts]).cumsum(),
    )


def _save(journal: Journal, attained: list[Attained]) -> None:
    """The saved table has the rows' multipliers as its last row."""
    tables, formulas, sweeps = zip(*attained, strict=True)
    arrays = {"table": np.hstack(tables), **Formula.joined(formulas)._asdict()}
    parts = {name: _here(array) for name, array in arrays.items()}
    journal.save(Snapshot({"sweeps": np.hstack(sweeps).tolist()}, dict(parts)), False)


def _loaded(journal: Journal) -> Attained | None:
    if (saved := journal.load()) is None:
        return None
    arrays = {name: part.sum(np.asarray).get() for name, part in saved.parts.items()}
    table = arrays.pop("table")
    return Attained(table, Formula(**arrays) if arrays else None, np.array(saved.facts["sweeps"]))


def _here(chunk: Any) -> Partitions[Any]:
    return Partitions(InlineRunner(), [chunk])

"""A sample's strata and PSUs, found in its rows, and the replicates that are made from them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers
from distcal.kernels.hashing import hash_rows
from distcal.notes import Note, many
from distcal.solvers.resampling import Bootstrap, Draws, Jackknife, Scheme
from distcal.tables.formats import caps
from distcal.tables.formats.source import Table
from distcal.tables.levels import Key, describe
from distcal.weighting.answers import Coded, Seen, answers_in, identities, in_order, numbered
from distcal.weighting.columns import SurveyColumns
from distcal.weighting.method import MOST_REPLICATES, USUAL_REPLICATES, WeightingOptions

MOST_PSUS = 50_000
_LEAST_POOLS, _MOST_POOLS = 100, 2_000  # in a stratum


@dataclass(frozen=True)
class _Finder:
    """A row's PSU is known by its stratum and its label. With no column, each row is one."""

    strata: list[str]
    psu: str | None
    seed: int
    pools: int = 0
    """If there are too many PSUs to list, they fall at random into so many in each stratum."""

    def columns(self, table: pa.Table, first_row: int) -> list[Coded]:
        strata, rows = [answers_in(table, name) for name in self.strata], np.arange(len(table))
        if self.pools:
            own = [first_row + rows] if self.psu is None else identities(table[self.psu], True)
            hashes = hash_rows(np.array([*own, 0 * rows + self.seed % 2**53], np.float64))
            pool = (hashes % np.uint64(self.pools)).astype(np.int64)
            return [*strata, (list(map(str, range(self.pools))), pool)]
        if self.psu is None:
            return [*strata, ([str(first_row + row + 1) for row in range(len(table))], rows)]
        return [*strata, answers_in(table, self.psu)]

    def seen(self, table: pa.Table, first_row: int) -> Seen:
        most = caps.STRATA if self.pools else MOST_PSUS
        return Seen.of(self.columns(table, first_row), len(table), most)

    def seen_strata(self, table: pa.Table) -> Seen:
        return Seen.of([answers_in(table, name) for name in self.strata], len(table), MOST_PSUS)


@dataclass(frozen=True)
class Design:
    finder: _Finder
    numbers: dict[Key, int]
    scheme: Scheme
    record: dict[str, Any]
    """For the summary."""
    notes: list[str]

    @classmethod
    def of(
        cls,
        table: Table,
        inputs: Partitions[pa.Table],
        columns: SurveyColumns,
        method: WeightingOptions,
        seed: int,
    ) -> "Design":
        nested = [] if columns.design_strata is None else [columns.design_strata]
        finder = _Finder([*columns.each, *nested], columns.psu or columns.household, seed)
        finder, found = _find(table, inputs, finder)
        keys = in_order(key for key in found if all(key[len(columns.each) :]))
        places = {own: s for s, own in enumerate(dict.fromkeys(key[:-1] for key in keys))}
        strata = np.array([places[key[:-1]] for key in keys], np.int64)
        _require_pairs(table.name, finder, list(places), np.bincount(strata))
        kind, scheme = _scheme(strata, method, seed)
        count, notes = len(scheme.scales), []
        if finder.pools:
            notes.append(
                f"There are over {MOST_PSUS:,} PSUs, so they were pooled at random into "
                f"{len(keys):,}. Standard errors may then miss the gain from --design-strata."
            )
        if kind == "grouped jackknife" and method.replicate_count is None:
            notes.append(
                f"The jackknife drops one of {count} random groups of PSUs at a time, since there "
                f"are over {MOST_REPLICATES:,}. --replicate-count sets the number of groups."
            )
        record = {
            "scheme": kind,
            "count": count,
            "scales": scheme.scales.tolist(),
            "psus": len(keys),
            "strata": len(places),
            "degrees_of_freedom": min(len(keys) - len(places), count - 1),
        }
        numbers = {key: k for k, key in enumerate(keys)}
        return cls(finder, numbers, scheme, record, [Note("estimates", own) for own in notes])

    def draws(self, table: pa.Table, first_row: int) -> Draws:
        """A row with no PSU is bad and weighs 0, so any PSU will do for it."""
        psu = numbered(self.finder.columns(table, first_row), len(table), self.numbers)
        return Draws(self.scheme, psu.clip(0))

    def dropped_by(self, replicate: int) -> str | None:
        """The one PSU that a replicate leaves out, if that is what it does."""
        if self.record["scheme"] != "jackknife" or self.finder.pools:
            return None
        names = [*self.finder.strata, self.finder.psu or "row"]
        return describe(names, list(self.numbers)[replicate])


def _find(
    table: Table, inputs: Partitions[pa.Table], finder: _Finder
) -> tuple[_Finder, dict[Key, float]]:
    def look(own: _Finder) -> dict[Key, float] | None:
        return inputs.sum(own.seen, table.first_rows).get().sums

    if (finder.psu or sum(table.sizes) <= MOST_PSUS) and (found := look(finder)):
        return finder, found
    if strata := inputs.sum(finder.seen_strata).get().sums:
        pools = int(np.clip(MOST_PSUS // len(strata), _LEAST_POOLS, _MOST_POOLS))
        if found := look(finder := replace(finder, pools=pools)):
            return finder, found
    raise InputError(f"{table.name} has too many design strata. Merge those that are alike.")


def _require_pairs(table: str, finder: _Finder, strata: list[Key], sizes: Integers) -> None:
    if not len(sizes):
        raise InputError(f"No row of {table} has a PSU. Check --psu and --design-strata.")
    if lonely := [describe(finder.strata, strata[s]) for s in np.flatnonzero(sizes < 2)]:
        if not finder.strata:
            raise InputError(f"{table} has only one PSU, and a variance needs two. Check --psu.")
        raise InputError(
            f"A variance needs two PSUs in each stratum, and these strata of {table} have only "
            f"one PSU: {many(lonely)}. Merge each with a similar stratum in the column of "
            "--design-strata. If its PSU was sure to be drawn, give --psu the units within it."
        )


def _scheme(strata: Integers, method: WeightingOptions, seed: int) -> tuple[str, Scheme]:
    count = method.replicate_count
    if method.make_replicates == "bootstrap":
        return "bootstrap", Bootstrap(strata, count or USUAL_REPLICATES, seed)
    if len(strata) <= (count or MOST_REPLICATES):
        return "jackknife", Jackknife.of(strata)
    return "grouped jackknife", Jackknife.grouped(strata, count or USUAL_REPLICATES, seed)

"""A survey's rows, as `weights` reads them: starting weights, levels and numeric columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distcal.kernels.arrays import Flags, Integers, Matrix
from distcal.solvers.units import Units
from distcal.tables.formats.text import is_text
from distcal.tables.levels import Key, StratumIndex, as_labels
from distcal.tables.validation.faults import Cause, Faults
from distcal.tables.validation.scan import (
    BAD_WEIGHT,
    DOUBTFUL_MARK,
    are_numerals,
    as_matrix,
    bad_weights,
    quoted,
)
from distcal.totals.margin import Margin
from distcal.weighting.answers import MISSING, crossed, identities, unanswered
from distcal.weighting.columns import SurveyColumns
from distcal.weighting.design import Design
from distcal.weighting.method import WeightingOptions

_BAD_REPLICATE = Cause(
    "a replicate weight that is missing, infinite or not a number",
    "Fill them in. A row that a replicate leaves out weighs 0 in it.",
    skippable=True,
)


class SurveyRows(NamedTuple):
    """A piece's rows. A bad one weighs 0 and counts toward any total, so it needs no more care."""

    units: Units
    bad: Flags | None
    firsts: Integers
    """A row of each cell."""
    unlisted: Flags
    """Margins × cells: where a level has no line, and is not a missing value."""
    missing: dict[str, Flags]
    """For some columns, the cells that have a missing value, and no line for it."""
    households: Matrix | None
    """Each row's, as `identities` gives it."""


@dataclass(frozen=True)
class RowReader:
    """Each margin that asks a question gains a *gap* in each stratum: a total for those who did
    not answer it. A numeric margin's gap counts rows, so their x is 1.
    """

    columns: SurveyColumns
    method: WeightingOptions
    design: Design | None
    indices: list[StratumIndex]
    offsets: Integers
    """Where each margin's totals begin among all of them, and where the last ends."""
    blanks: list[Integers | None]
    """In each margin and stratum, the level for missing answers: its own line, or else the gap."""
    first_numeric: int
    household_margins: int

    @classmethod
    def of(
        cls,
        table: str,
        schema: pa.Schema,
        columns: SurveyColumns,
        margins: Sequence[Margin],
        method: WeightingOptions,
        design: Design | None,
    ) -> tuple["RowReader", list[Margin]]:
        """Also returns the margins with their gaps."""
        indices = [StratumIndex(margin, table, schema, margin.by) for margin in margins]
        strata, whole = margins[0], []
        blanks: list[Integers | None] = []
        for margin in margins:
            asked = len(margin.by) - len(strata.by)
            keys = [(*key, *[""] * asked) for key in strata.keys] if asked or margin.numeric else []
            lines = _lines_for_missing(margin, len(strata.by)) if asked else {}
            own = [lines.get(key, k) for k, key in enumerate(keys, len(margin.keys))]
            blanks.append(np.array(own) if keys else None)
            whole.append(margin.with_free_levels(keys))
        offsets = np.cumsum([0, *(len(margin.keys) for margin in whole)])
        of_households = sum(margin.households for margin in margins)
        plain = len(margins) - len(columns.numeric) - of_households
        return cls(columns, method, design, indices, offsets, blanks, plain, of_households), whole

    def rows(self, table: pa.Table, first_row: int) -> SurveyRows:
        columns, start = self.columns, as_matrix(table, self.columns.weights)
        if columns.weight is None:
            start = np.vstack([np.ones(len(table)), start])
        if self.method.replicate_kind == "multipliers":
            with np.errstate(over="ignore", invalid="ignore"):
                start[1:] *= start[0]
        x = as_matrix(table, columns.numeric)
        skipped = [unanswered(table, name, np.isnan(own)) for name, own in zip(columns.numeric, x)]  # noqa: B905
        for own, rows in zip(x, skipped, strict=True):
            own[rows] = 1.0
        coded = [as_labels(table[name]) for name in columns.categories]
        flags = [(("", ""), own.astype(np.int64)) for own in skipped if own.any()]
        firsts, cell = crossed([*coded, *flags], len(table))
        cells = table.take(firsts) if columns.categories else pa.table({"all": firsts})
        levels, unlisted, missing = self._levels(cells, [own[firsts] for own in skipped])

        known = {name: identities(table[name]) for name in self._identified(table)}
        finite = np.isfinite(start[0])
        for values in *start[1:], *x, *(words[0] for words in known.values()):
            finite &= np.isfinite(values)
        refused = np.any([*unlisted, *self.refused(missing).values()], axis=0)
        bad = None
        if refused.any() or not finite.all() or start[0].min() < 0:
            bad = refused[cell] | ~finite | (start[0] < 0)
            start[:, bad], x[:, bad] = 0.0, 0.0
        if self.household_margins:  # What a row counts for is known once households are gathered.
            x = np.vstack([x, np.ones((self.household_margins, len(table)))])
        draws = self.design.draws(table, first_row) if self.design else None
        units = Units(int(self.offsets[-1]), levels, cell, start, x, draws)
        households = None if columns.household is None else known[columns.household]
        return SurveyRows(units, bad, firsts, unlisted, missing, households)

    def refused(self, missing: dict[str, Flags]) -> dict[str, Flags]:
        """Those that make a row bad. No row can be weighted without its stratum."""
        every = self.method.on_missing == "refuse"
        return {name: own for name, own in missing.items() if every or name in self.indices[0].by}

    def _identified(self, table: pa.Table) -> list[str]:
        """The household's column, and any other identifier that may be missing."""
        return [
            name
            for name in self.columns.identifiers
            if name == self.columns.household
            or table[name].null_count
            or not pa.types.is_integer(table[name].type)
        ]

    def _levels(
        self, cells: pa.Table, skipped: list[Flags]
    ) -> tuple[Integers, Flags, dict[str, Flags]]:
        levels = np.array([index.numbers(cells) for index in self.indices], np.int64)
        unlisted = levels == np.array([index.unknown for index in self.indices])[:, None]
        levels[unlisted] = 0
        strata = self.indices[0].by
        missing: dict[str, Flags] = {}
        for m, (index, blanks) in enumerate(zip(self.indices, self.blanks, strict=True)):
            asked = index.by[len(strata) :] if m else strata
            absent = {
                n: unlisted[m] & _is_missing(cells, index, n) for n in asked if unlisted[m].any()
            }
            if 0 <= (k := m - self.first_numeric) < len(skipped) and skipped[k].any():
                absent[self.columns.numeric[k]] = skipped[k]
            for name, own in absent.items():
                unlisted[m] &= ~own
                if blanks is not None:
                    levels[m, own] = blanks[levels[0, own]]
                    own = own & (levels[m] >= index.unknown)
                missing[name] = own | missing.get(name, False)
        for name in missing.keys() & strata:
            unlisted &= ~missing[name]
        return levels + self.offsets[:-1, None], unlisted, missing

    def faults(self, rows: SurveyRows, table: pa.Table, first_row: int) -> Faults:
        """Why the bad rows are bad."""
        columns, found, cell = self.columns, Faults(), rows.units.cell

        def add(cause: Cause, bad: Flags, name: str) -> None:
            nonlocal found
            found += Faults.where(bad, cause, first_row, lambda row: quoted(table, name, row))

        for name in columns.plain.numbers:
            (values,) = as_matrix(table, [name])
            is_weight = name == columns.weight
            bad = bad_weights(values) if is_weight else ~np.isfinite(values)
            if name not in columns.weights:
                bad &= ~unanswered(table, name, np.isnan(values))
            if bad.any() and is_text(table[name].type):
                add(DOUBTFUL_MARK, doubtful := np.isnan(values) & are_numerals(table[name]), name)
                bad &= ~doubtful
            cause = _BAD_REPLICATE if name in columns.given else _no_number(name)
            add(BAD_WEIGHT if is_weight else cause, bad, name)
        for name, own in self.refused(rows.missing).items():
            add(_no_answer(name, name in self.indices[0].by), own[cell], name)
        for name in self._identified(table):
            cause = Cause(f"a missing value of {name!r}", "Fill them in.", skippable=True)
            add(cause, np.isnan(identities(table[name])[0]), name)
        return found


def _lines_for_missing(margin: Margin, strata: int) -> dict[Key, int]:
    """By their keys, spelled blank. With a total, NA may be a level of its own, such as Namibia."""
    free = margin.is_blank[:, 0]
    return {
        (*key[:strata], *[""] * len(key[strata:])): k
        for k, key in enumerate(margin.keys)
        if key[-1] in MISSING and set(key[strata:]) <= set(MISSING if free[k] else [""])
    }


def _is_missing(cells: pa.Table, index: StratumIndex, name: str) -> Flags:
    labels, places = as_labels(cells[name])
    return np.isin(index.without_missing_codes(name, labels), MISSING)[places]


def _no_number(name: str) -> Cause:
    return Cause(
        f"a value of {name!r} that is infinite or not a number",
        "A blank level asks for the total of a numeric column. Correct those rows, or list the "
        "column's levels.",
        skippable=True,
    )


def _no_answer(name: str, is_stratum: bool) -> Cause:
    remedy = (
        "Fill them in, or give the margins lines for a blank stratum."
        if is_stratum
        else "Fill them in, or give --on-missing rake to meet the shares among those who answered."
    )
    return Cause(f"a missing value of {name!r}", remedy, skippable=True)

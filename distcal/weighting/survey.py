"""A survey's rows, as `weights` reads them: starting weights, levels and numeric columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers
from distcal.kernels.hashing import group_identical
from distcal.solvers.weighting import Units
from distcal.tables.formats.names import find_column, listed
from distcal.tables.formats.text import is_text
from distcal.tables.levels import StratumIndex, as_labels
from distcal.tables.validation.columns import Columns, require_distinct, require_results_absent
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

_MISSING = ["", "NA", "nan"]  # as R and NumPy write it
_BAD_REPLICATE = Cause(
    "a replicate weight that is missing, infinite or not a number",
    "Fill them in. A row that a replicate leaves out weighs 0 in it.",
    skippable=True,
)


@dataclass(frozen=True)
class SurveyColumns:
    weight: str | None
    replicates: list[str]
    numeric: list[str]
    """One for each numeric margin."""
    categories: list[str]
    results: list[str]

    @classmethod
    def match(
        cls,
        table: str,
        names: Sequence[str],
        margins: Sequence[Margin],
        weight: str | None,
        patterns: Sequence[str],
        prefix: str,
    ) -> "SurveyColumns":
        require_distinct(table, names)
        weight = None if weight is None else find_column(table, names, weight, "--weight")
        numeric = [margin.numeric for margin in margins if margin.numeric is not None]
        categories = list(dict.fromkeys(name for margin in margins for name in margin.by))
        offered = [name for name in names if name not in (weight, *numeric, *categories)]
        matched = set()
        for pattern in patterns:
            if not (own := {n for n in offered if n == pattern or fnmatchcase(n, pattern)}):
                raise InputError(
                    f"--replicates {pattern!r} matches no column of {table} but the weight's and "
                    f"the margins'. It has {listed(names)}. In a shell, quote a pattern: 'rw_*'."
                )
            matched |= own
        if matched and weight is None:
            raise InputError(
                "--replicates needs --weight, since standard errors come from how far each "
                "replicate lies from the full sample's weight. Give that column to --weight. It "
                f"is one of those of {table}: {listed(names)}. If all rows weigh the same, add a "
                "column that holds that weight."
            )
        if "weight" in matched:
            raise InputError(
                f"The replicate 'weight' and the main weight would both be {prefix}weight. Rename "
                "that column, or give it to --weight."
            )
        replicates = [name for name in offered if name in matched]
        results = [prefix + name for name in ("weight", *replicates)]
        found = cls(weight, replicates, numeric, categories, results)
        require_results_absent(table, names, found.plain)
        return found

    @property
    def weights(self) -> list[str]:
        return self.replicates if self.weight is None else [self.weight, *self.replicates]

    @property
    def plain(self) -> Columns:
        """As containers and writers take them, with each column of weights for a class."""
        numbers = list(dict.fromkeys([*self.weights, *self.numeric]))
        return Columns(self.results, numbers, self.results, None, tuple(self.categories))


class SurveyRows(NamedTuple):
    """A piece's rows. A bad one weighs 0 and counts toward any total, so it needs no more care."""

    units: Units
    bad: NDArray[np.bool_] | None
    firsts: Integers
    """A row of each cell."""
    unlisted: NDArray[np.bool_]
    """Margins × cells: where a level has no line, and is not a missing value."""
    missing: dict[str, NDArray[np.bool_]]
    """For some columns, the cells that have a missing value, and no line for it."""


@dataclass(frozen=True)
class RowReader:
    columns: SurveyColumns
    indices: list[StratumIndex]
    offsets: Integers
    """Where each margin's totals begin among all of them, and where the last ends."""

    @classmethod
    def of(
        cls, table: str, schema: pa.Schema, columns: SurveyColumns, margins: Sequence[Margin]
    ) -> "RowReader":
        indices = [StratumIndex(margin, table, schema, margin.by) for margin in margins]
        return cls(columns, indices, np.cumsum([0, *(len(margin.keys) for margin in margins)]))

    def rows(self, table: pa.Table) -> SurveyRows:
        columns = self.columns
        firsts, cell = _cells((table[name] for name in columns.categories), len(table))
        cells = table.take(firsts) if columns.categories else pa.table({"all": [0]})
        levels = np.array([index.numbers(cells) for index in self.indices], np.int64)
        unlisted = levels == np.diff(self.offsets)[:, None]
        levels = np.where(unlisted, 0, levels) + self.offsets[:-1, None]
        start, x = as_matrix(table, columns.weights), as_matrix(table, columns.numeric)
        if columns.weight is None:
            start = np.vstack([np.ones(len(table)), start])
        bad = None
        finite = np.isfinite(start).all(axis=0) & np.isfinite(x).all(axis=0)
        if unlisted.any() or not finite.all() or start[0].min() < 0:
            bad = unlisted.any(axis=0)[cell] | ~finite | (start[0] < 0)
            start[:, bad], x[:, bad] = 0.0, 0.0
        missing: dict[str, NDArray[np.bool_]] = {}
        for index, own in zip(self.indices, unlisted, strict=True):
            if index.by and own.any():
                blanks = [own & is_missing(cells[name], index, name) for name in index.by]
                for name, blank in zip(index.by, blanks, strict=True):
                    missing[name] = blank | missing.get(name, False)
                own &= ~np.any(blanks, axis=0)
        units = Units(int(self.offsets[-1]), levels, cell, start, x)
        return SurveyRows(units, bad, firsts, unlisted, missing)

    def faults(self, rows: SurveyRows, table: pa.Table, first_row: int) -> Faults:
        """Why the bad rows are bad."""
        columns, found, cell = self.columns, Faults(), rows.units.cell

        def add(cause: Cause, bad: NDArray[np.bool_], *names: str) -> None:
            nonlocal found
            found += Faults.where(
                bad, cause, first_row, lambda row: ", ".join(quoted(table, n, row) for n in names)
            )

        for name in columns.plain.numbers:
            (values,) = as_matrix(table, [name])
            is_weight = name == columns.weight
            bad = bad_weights(values) if is_weight else ~np.isfinite(values)
            if bad.any() and is_text(table[name].type):
                add(DOUBTFUL_MARK, doubtful := np.isnan(values) & are_numerals(table[name]), name)
                bad &= ~doubtful
            cause = _BAD_REPLICATE if name in columns.replicates else _no_number(name)
            add(BAD_WEIGHT if is_weight else cause, bad, name)
        for name, own in rows.missing.items():
            add(_no_level(name), own[cell], name)
        return found


def is_missing(
    column: pa.ChunkedArray, index: StratumIndex | None = None, name: str = ""
) -> NDArray[np.bool_]:
    labels, places = as_labels(column)
    labels = index.without_missing_codes(name, labels) if index else labels
    return np.isin(labels, _MISSING)[places]


def _no_number(name: str) -> Cause:
    return Cause(
        f"a value of {name!r} that is missing, infinite or not a number",
        "A blank level asks for the total of a numeric column. Fill those rows in, or list the "
        "column's levels.",
        skippable=True,
    )


def _no_level(name: str) -> Cause:
    return Cause(
        f"a missing value of {name!r}",
        "Fill them in, or list that value, even a blank one, as a level: with a total, or with a "
        "blank total to leave it free.",
        skippable=True,
    )


def _cells(columns: Iterable[pa.ChunkedArray], rows: int) -> tuple[Integers, Integers]:
    """A row of each distinct combination of values, and each row's combination."""
    keys, size = [np.zeros(rows)], 1
    for column in columns:
        labels, places = as_labels(column)
        if (size := size * len(labels)) > 2**53:  # A float would no longer tell them apart.
            keys, size = [*keys, np.zeros(rows)], len(labels)
        keys[-1] *= len(labels)
        keys[-1] += places
    firsts, cell = group_identical(np.array(keys))
    return firsts.astype(np.int64), cell.astype(np.int64)

"""The first pass: a piece's scores and weights as numbers, and what is wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector
from distcal.kernels.hashing import DistinctCounter, fingerprint, hash_rows
from distcal.kernels.sums import sums_by
from distcal.notes import MOST_NAMED
from distcal.options import InputKind
from distcal.tables.formats.numerals import parse_numbers
from distcal.tables.formats.source import Piece
from distcal.tables.formats.text import is_text, numbers_in
from distcal.tables.levels import Key, StratumIndex
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.faults import Cause, Faults

_NEGATIVE_NOISE = 1e-6  # of the row's sum: above what 1 - a - b leaves, even in float32
_FIX = "Correct those rows or remove them."
_MISSING = Cause("a score that is missing or not a number", _FIX, skippable=True)
_INFINITE = Cause("an infinite score", _FIX, skippable=True)
_NEGATIVE = Cause(
    "a negative score", f"{_FIX} If the scores are logits, add --input-kind logits.", skippable=True
)
_ABOVE_ONE = Cause(
    "a probability above 1",
    f"{_FIX} If the scores are percentages or logits, say so with --input-kind.",
    skippable=True,
)
_EMPTY = Cause(
    "no probability for any class",
    "Give those rows scores or remove them: kept in order, one would flatten every class.",
    skippable=True,
)
BAD_WEIGHT = Cause(
    "a weight that is missing, negative, infinite or not a number",
    f"{_FIX} A weight of 0 keeps a row out of the totals.",
    skippable=True,
)
DOUBTFUL_MARK = Cause(
    "a number whose decimal mark is in doubt, or is not that of the first rows",
    "If the first rows do not show the mark, give --decimal '.' or --decimal ','. Otherwise "
    "write all of a column's numbers alike.",
)


class Raw(NamedTuple):
    """A piece's numbers, as the user gave them, but with 0 for noise just below it."""

    values: Matrix
    weight: Vector
    strata: Positions


@dataclass(frozen=True)
class Scan(Mergeable):
    rows: int
    fingerprint: Annotated[int, lambda a, b: (a + b) % 2**64]
    distinct: DistinctCounter
    faults: Faults
    lowest_sum: Annotated[float, min]
    highest_sum: Annotated[float, max]
    is_binary: Annotated[bool, min]
    """Whether every score is 0 or 1."""
    stratum_rows: Integers
    stratum_weights: Vector
    unknown_strata: Annotated[list[Key], lambda a, b: sorted({*a, *b})[: MOST_NAMED + 1]]
    """The first few strata that have no targets."""

    @property
    def weight(self) -> float:
        return float(self.stratum_weights.sum())


def as_matrix(table: pa.Table, names: Sequence[str]) -> Matrix:
    """NaN stands for whatever is not a number."""
    values = np.empty((len(names), table.num_rows))
    for j, name in enumerate(names):
        # Adding 0 turns −0 into 0, whose bits a hash would tell apart.
        np.add(numbers_in(table, name).to_numpy(), 0.0, out=values[j])
    return values


def as_raw(table: pa.Table, columns: Columns, index: StratumIndex, kind: InputKind) -> Raw:
    values = as_matrix(table, columns.scores)
    if len(values) == 1:  # The second class is the rest.
        rest = (
            np.zeros_like(values)
            if kind == "logits"
            else (100 if kind == "percent" else 1) - values
        )
        values = np.vstack([values, rest])
    if kind != "logits" and (negative := values < 0).any():
        with np.errstate(invalid="ignore", over="ignore"):  # bad rows are reported later
            values[negative & (values >= -_NEGATIVE_NOISE * values.sum(axis=0))] = 0.0
    weight = (
        np.ones(len(table)) if columns.weight is None else as_matrix(table, [columns.weight])[0]
    )
    return Raw(values, weight, index.numbers(table))


def scan(
    raw: Raw, piece: Piece, first_row: int, columns: Columns, index: StratumIndex, kind: InputKind
) -> Scan:
    values, weight, strata = raw
    with np.errstate(invalid="ignore", over="ignore"):  # bad rows are reported, not computed on
        sums, total = values.sum(axis=0), weight.sum()
    plainly_fine = min(values.min(), weight.min()) >= 0 < sums.min() and sums.max() + total < np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        rows, weights = (sums_by(strata, index.unknown, v) for v in (np.ones(len(sums)), weight))
    others = [weight, strata.astype(np.float64)] if index.by else [weight]
    all_known = rows.sum() == len(strata)
    hashes = hash_rows(values)
    return Scan(
        rows=len(sums),
        fingerprint=fingerprint(hashes, others, first_row),
        distinct=DistinctCounter.of(hashes),
        faults=Faults() if plainly_fine else _faults(raw, piece, first_row, columns, kind),
        lowest_sum=float(sums.min()),
        highest_sum=float(sums.max()),
        # The first few rows nearly always settle it.
        is_binary=all(np.isin(own, (0, 1)).all() for own in (values[:, :100], values)),
        stratum_rows=rows.astype(np.int64),
        stratum_weights=weights,
        unknown_strata=[] if all_known else index.unknown_strata(piece.read(index.by), strata),
    )


def bad_weights(weight: Vector) -> NDArray[np.bool_]:
    return ~((weight >= 0) & (weight < np.inf))


def bad_rows(raw: Raw, kind: InputKind) -> NDArray[np.bool_]:
    bad = bad_weights(raw.weight)
    for cells in _bad_scores(raw.values, kind).values():
        bad |= cells.any(axis=0)
    return bad


def _bad_scores(values: Matrix, kind: InputKind) -> dict[Cause, NDArray[np.bool_]]:
    nothing = -np.inf if kind == "logits" else 0.0  # the score that stands for probability 0
    return {
        _MISSING: np.isnan(values),
        _INFINITE: values == np.inf,
        _NEGATIVE: values < nothing,
        _EMPTY: (values == nothing).all(axis=0, keepdims=True),
    }


def _faults(raw: Raw, piece: Piece, first_row: int, columns: Columns, kind: InputKind) -> Faults:
    causes = _bad_scores(raw.values, kind) | {BAD_WEIGHT: bad_weights(raw.weight)[None]}
    if len(columns.scores) == 1:
        causes = {cause: bad[:1] for cause, bad in causes.items()} | {
            _ABOVE_ONE: causes[_NEGATIVE][1:]
        }
    if not any(bad.any() for bad in causes.values()):
        return Faults()
    table = piece.read(columns.numbers)  # to quote the cell as the user wrote it
    unread = np.isnan(
        np.vstack([raw.values[: len(columns.scores)], raw.weight])[: len(columns.numbers)]
    )
    for cells, column in zip(unread, table.columns, strict=True):
        cells &= are_numerals(column) if cells.any() and is_text(column.type) else False
    causes = {DOUBTFUL_MARK: unread} if unread.any() else causes

    def where(cause: Cause, bad: NDArray[np.bool_]) -> Faults:
        def describe(row: int) -> str:
            if cause is _EMPTY:
                return f"every score is {raw.values[0, row]:g}"
            name = columns.numbers[-1 if cause is BAD_WEIGHT else int(bad[:, row].argmax())]
            return quoted(table, name, row)

        return Faults.where(np.logical_or.reduce(bad), cause, first_row, describe)

    return sum((where(cause, bad) for cause, bad in causes.items()), Faults())


def quoted(table: pa.Table, name: str, row: int) -> str:
    cell = table[name][row].as_py()
    return f"{name} is {'empty' if cell in (None, '') else repr(cell)[:60]}"


def are_numerals(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    point, comma = (parse_numbers(column, mark).to_numpy() for mark in (".", ","))
    return np.asarray(~np.isnan(np.fmax(point, comma)))

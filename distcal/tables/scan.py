"""The first pass: a piece's scores and weights as numbers, and what is wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector
from distcal.kernels.hashing import DistinctCounter, fingerprint, hash_rows
from distcal.options import InputKind
from distcal.tables.columns import Columns
from distcal.tables.faults import Cause, Faults
from distcal.tables.source import Piece
from distcal.tables.stratum_index import MOST_NAMED, StratumIndex
from distcal.tables.targets import Key
from distcal.tables.text import parse_numbers

_FIX = "Correct those rows or remove them."
_MISSING = Cause("a score that is missing or not a number", _FIX)
_INFINITE = Cause("an infinite score", _FIX)
_NEGATIVE = Cause("a negative score", f"{_FIX} If the scores are logits, add --input-kind logits.")
_EMPTY = Cause(
    "no probability for any class",
    "Give those rows scores or remove them: kept in order, one would flatten every class.",
)
_WEIGHT = Cause(
    "a weight that is missing, negative, infinite or not a number",
    f"{_FIX} A weight of 0 keeps a row out of the totals.",
)


class Raw(NamedTuple):
    """A piece's numbers, as the user gave them."""

    values: Matrix
    weight: Vector
    strata: Positions | None


@dataclass(frozen=True)
class Scan:
    rows: int
    fingerprint: int
    distinct: DistinctCounter
    faults: Faults
    lowest_sum: float
    highest_sum: float
    stratum_rows: Integers
    stratum_weights: Vector
    strangers: list[Key]
    """The first few strata that have no targets."""

    @property
    def weight(self) -> float:
        return float(self.stratum_weights.sum())

    def __add__(self, other: "Scan") -> "Scan":
        return Scan(
            self.rows + other.rows,
            (self.fingerprint + other.fingerprint) % 2**64,
            self.distinct + other.distinct,
            self.faults + other.faults,
            min(self.lowest_sum, other.lowest_sum),
            max(self.highest_sum, other.highest_sum),
            self.stratum_rows + other.stratum_rows,
            self.stratum_weights + other.stratum_weights,
            sorted({*self.strangers, *other.strangers})[: MOST_NAMED + 1],
        )


def as_matrix(table: pa.Table, names: Sequence[str]) -> Matrix:
    """NaN stands for whatever is not a number."""
    values = np.empty((len(names), table.num_rows))
    for j, name in enumerate(names):
        # Adding 0 turns −0 into 0, whose bits a hash would tell apart.
        np.add(parse_numbers(table[name]).to_numpy(), 0.0, out=values[j])
    return values


def as_raw(table: pa.Table, columns: Columns, index: StratumIndex | None) -> Raw:
    weight = (
        np.ones(len(table)) if columns.weight is None else as_matrix(table, [columns.weight])[0]
    )
    return Raw(as_matrix(table, columns.scores), weight, index.numbers(table) if index else None)


def scan(
    raw: Raw,
    piece: Piece,
    first_row: int,
    columns: Columns,
    index: StratumIndex | None,
    kind: InputKind,
) -> Scan:
    values, weight, strata = raw
    with np.errstate(invalid="ignore", over="ignore"):  # bad rows are reported, not computed on
        sums, total = values.sum(axis=0), weight.sum()
    plainly_fine = min(values.min(), weight.min()) >= 0 < sums.min() and sums.max() + total < np.inf
    rows, weights, others, strangers = np.array([len(sums)]), np.array([total]), [weight], []
    if index is not None and strata is not None:
        rows = np.bincount(strata, minlength=index.unknown)[: index.unknown]
        weights = np.bincount(strata, weight, index.unknown)[: index.unknown]
        others.append(strata.astype(np.float64))
        if rows.sum() < len(strata):
            strangers = index.strangers(piece.read(index.by), strata)
    hashes = hash_rows(values)
    return Scan(
        rows=len(sums),
        fingerprint=fingerprint(hashes, others, first_row),
        distinct=DistinctCounter.of(hashes),
        faults=Faults() if plainly_fine else _faults(raw, piece, first_row, columns, kind),
        lowest_sum=float(sums.min()),
        highest_sum=float(sums.max()),
        stratum_rows=rows,
        stratum_weights=weights,
        strangers=strangers,
    )


def _faults(raw: Raw, piece: Piece, first_row: int, columns: Columns, kind: InputKind) -> Faults:
    def cells(bad: NDArray[np.bool_], cause: Cause, names: Sequence[str]) -> Faults:
        if not bad.any():
            return Faults()
        table = piece.read(names)  # to quote the cell as the user wrote it

        def describe(row: int) -> str:
            name = names[int(bad[:, row].argmax())]
            cell = table[name][row].as_py()
            return f"{name} is {'empty' if cell in (None, '') else repr(cell)[:60]}"

        return Faults.where(np.logical_or.reduce(bad), cause, first_row, describe)

    nothing = -np.inf if kind == "logits" else 0.0  # the score that stands for probability 0
    values, weight, _ = raw
    empty = np.logical_and.reduce(values == nothing)
    return (
        cells(np.isnan(values), _MISSING, columns.scores)
        + cells(values == np.inf, _INFINITE, columns.scores)
        + cells(values < nothing, _NEGATIVE, columns.scores)
        + Faults.where(empty, _EMPTY, first_row, lambda _: f"every score is {nothing:g}")
        + cells(~((weight >= 0) & (weight < np.inf))[None], _WEIGHT, columns.numbers[-1:])
    )

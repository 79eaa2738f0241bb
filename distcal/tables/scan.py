"""The first pass: a piece's scores and weights as numbers, and what is wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Vector, dot
from distcal.kernels.hashing import fingerprint
from distcal.options import InputKind
from distcal.tables.columns import Columns
from distcal.tables.faults import Cause, Faults
from distcal.tables.source import Piece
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


@dataclass(frozen=True)
class Scan:
    rows: int
    weight: float
    fingerprint: int
    faults: Faults
    lowest_sum: float
    highest_sum: float
    weighted_sum: float  # of the rows' sums

    def __add__(self, other: "Scan") -> "Scan":
        return Scan(
            self.rows + other.rows,
            self.weight + other.weight,
            (self.fingerprint + other.fingerprint) % 2**64,
            self.faults + other.faults,
            min(self.lowest_sum, other.lowest_sum),
            max(self.highest_sum, other.highest_sum),
            self.weighted_sum + other.weighted_sum,
        )


def as_matrix(table: pa.Table, names: Sequence[str]) -> Matrix:
    """NaN stands for whatever is not a number."""
    values = np.empty((len(names), table.num_rows))
    for j, name in enumerate(names):
        # Adding 0 turns −0 into 0, whose bits a hash would tell apart.
        np.add(parse_numbers(table[name]).to_numpy(), 0.0, out=values[j])
    return values


def read_raw(piece: Piece, columns: Columns) -> Raw:
    table = piece.read(columns.inputs)
    weight = (
        np.ones(piece.rows) if columns.weight is None else as_matrix(table, [columns.weight])[0]
    )
    return Raw(as_matrix(table, columns.scores), weight)


def scan(raw: Raw, piece: Piece, first_row: int, columns: Columns, kind: InputKind) -> Scan:
    with np.errstate(invalid="ignore", over="ignore"):  # bad rows are reported, not computed on
        sums = raw.values.sum(axis=0)
        return Scan(
            rows=len(sums),
            weight=float(raw.weight.sum()),
            fingerprint=fingerprint(raw.values, raw.weight, first_row),
            faults=_faults(raw, piece, first_row, columns, kind),
            lowest_sum=float(sums.min()),
            highest_sum=float(sums.max()),
            weighted_sum=dot(sums, raw.weight),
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
    values, weight = raw
    empty = np.logical_and.reduce(values == nothing)
    return (
        cells(np.isnan(values), _MISSING, columns.scores)
        + cells(values == np.inf, _INFINITE, columns.scores)
        + cells(values < nothing, _NEGATIVE, columns.scores)
        + Faults.where(empty, _EMPTY, first_row, lambda _: f"every score is {nothing:g}")
        + cells(~((weight >= 0) & (weight < np.inf))[None], _WEIGHT, columns.inputs[-1:])
    )

"""A sample that no partitioning changes, and the error of what is measured on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.hashing import hash_rows
from distcal.metrics.rows import Rows

_GROUPS = 20
_T_95 = 2.093  # Student's t, two-sided, at _GROUPS − 1 degrees of freedom


def luck(numbers: Integers, seed: int) -> tuple[Vector, Integers]:
    """For each number, a uniform value below 1, and apart from that a jackknife group."""
    hashes = hash_rows(np.array([np.full(len(numbers), seed % 2**53), numbers], np.float64))
    return (hashes >> np.uint64(11)) / 2.0**53, (hashes % np.uint64(_GROUPS)).astype(np.int64)


class _Drawn(NamedTuple):
    rows: Rows
    chance: Vector
    group: Integers


@dataclass(frozen=True)
class Sample:
    parts: tuple[_Drawn, ...]

    @classmethod
    def draw(cls, rows: Rows, first_row: int, chance: Vector, seed: int) -> "Sample":
        """Each row has its own `chance`, and if drawn stands for its weight over that."""
        uniform, group = luck(np.arange(first_row, first_row + len(chance)), seed)
        drawn = np.flatnonzero(uniform < chance)
        chosen, chance = rows.select(drawn), np.minimum(chance[drawn], 1.0)
        return cls((_Drawn(chosen._replace(weight=chosen.weight / chance), chance, group[drawn]),))

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(self.parts + other.parts)

    def __len__(self) -> int:
        return sum(len(part.chance) for part in self.parts)

    def rows(self) -> Rows:
        return Rows.concatenate([part.rows for part in self.parts])

    def weightings(self) -> Matrix:
        """The rows' own weights, and then the delete-a-group jackknife's, unless all were certain.

        A row varies by the root of its chance of being missed, so a certain one adds no error.
        """
        weight = np.concatenate([part.rows.weight for part in self.parts])
        doubt = np.sqrt(1 - np.concatenate([part.chance for part in self.parts]))
        if not doubt.any():
            return weight[None]
        group = np.concatenate([part.group for part in self.parts])
        changes = (np.where(group == g, -1, 1 / (_GROUPS - 1)) for g in range(_GROUPS))
        return np.array([weight, *(weight * (1 + doubt * change) for change in changes)])


def margin(figures: Matrix) -> Vector:
    """Half the width of a 95% interval, from a figure under each of `weightings` (last axis)."""
    squares = ((figures[..., 1:] - figures[..., :1]) ** 2).sum(axis=-1)
    found: Vector = _T_95 * np.sqrt(squares * (_GROUPS - 1) / _GROUPS)
    return found

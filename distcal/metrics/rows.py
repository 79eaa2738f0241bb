"""The rows that are measured, and samples of them that no partitioning changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector
from distcal.kernels.hashing import hash_rows


class Observations(NamedTuple):
    """A chunk of rows, with several sets of probabilities for each."""

    sets: tuple[Matrix, ...]
    """The first set is the reference, with which the others are compared."""
    keys: Matrix
    """These numbers give the reference's order. They are usually the reference itself."""
    weight: Vector
    labels: Integers | None
    """Labels are class numbers, and are negative where the class is not known."""
    strata: Positions

    def select(self, rows: Integers) -> "Observations":
        return Observations._combined([self], lambda arrays: arrays[0].take(rows, axis=-1))

    @staticmethod
    def concatenate(chunks: "Sequence[Observations]") -> "Observations":
        return Observations._combined(chunks, lambda arrays: np.concatenate(arrays, axis=-1))

    @staticmethod
    def _combined(chunks: "Sequence[Observations]", combine: Any) -> "Observations":
        all_sets, all_keys, *others = zip(*chunks, strict=True)
        sets = tuple(map(combine, zip(*all_sets, strict=True)))
        shared = all(chunk.keys is chunk.sets[0] for chunk in chunks)
        rest: list[Any] = [None if arrays[0] is None else combine(arrays) for arrays in others]
        return Observations(sets, sets[0] if shared else combine(all_keys), *rest)


_GROUPS = 20
_T_95 = 2.093  # Student's t, two-sided, at _GROUPS − 1 degrees of freedom


def uniforms(numbers: Integers, seed: int) -> tuple[Vector, Integers]:
    """Hash each number to a uniform value below 1, and to an independent jackknife group."""
    hashes = hash_rows(np.array([np.full(len(numbers), seed % 2**53), numbers], np.float64))
    return (hashes >> np.uint64(11)) / 2.0**53, (hashes % np.uint64(_GROUPS)).astype(np.int64)


@dataclass(frozen=True)
class PoissonSample(Mergeable):
    chunks: tuple[Observations, ...]
    chance: Annotated[Vector, np.append]
    group: Annotated[Integers, np.append]

    @classmethod
    def draw(cls, rows: Observations, first_row: int, chance: Vector, seed: int) -> "PoissonSample":
        """Draw each row with its own `chance`, and divide a drawn row's weight by that chance."""
        uniform, group = uniforms(np.arange(first_row, first_row + len(chance)), seed)
        drawn = np.flatnonzero(uniform < chance)
        chosen, chance = rows.select(drawn), np.minimum(chance[drawn], 1.0)
        return cls((chosen._replace(weight=chosen.weight / chance),), chance, group[drawn])

    def __len__(self) -> int:
        return len(self.chance)

    def rows(self) -> Observations:
        return Observations.concatenate(self.chunks)

    def weightings(self) -> Matrix:
        """Stack the rows' weights, then the delete-a-group jackknife's, unless all were certain.

        A row varies by the root of its chance of being missed, so a certain one adds no error.
        """
        weight = np.concatenate([chunk.weight for chunk in self.chunks])
        root_missed = np.sqrt(1 - self.chance)
        if not root_missed.any():
            return weight[None]
        changes = (np.where(self.group == g, -1, 1 / (_GROUPS - 1)) for g in range(_GROUPS))
        return np.array([weight, *(weight * (1 + root_missed * change) for change in changes)])


def half_width(figures: Matrix) -> Vector:
    """Find half the width of a 95% interval, from a figure under each weighting (last axis)."""
    squares = ((figures[..., 1:] - figures[..., :1]) ** 2).sum(axis=-1)
    found: Vector = _T_95 * np.sqrt(squares * (_GROUPS - 1) / _GROUPS)
    return found

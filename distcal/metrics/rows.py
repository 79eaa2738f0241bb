"""What is measured: a chunk of rows, with several sets of probabilities for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector


class Rows(NamedTuple):
    sets: tuple[Matrix, ...]
    """The first is the reference, with which the others are compared."""
    keys: Matrix
    """The numbers that give the reference's order. Usually the reference itself."""
    weight: Vector
    labels: Integers | None = None
    """Class numbers, negative where the class is not known."""
    strata: Positions | None = None

    def select(self, rows: Integers) -> "Rows":
        return Rows._combined([self], lambda arrays: arrays[0].take(rows, axis=-1))

    @staticmethod
    def concatenate(chunks: "Sequence[Rows]") -> "Rows":
        return Rows._combined(chunks, lambda arrays: np.concatenate(arrays, axis=-1))

    @staticmethod
    def _combined(chunks: "Sequence[Rows]", combine: Any) -> "Rows":
        all_sets, all_keys, *others = zip(*chunks, strict=True)
        sets = tuple(map(combine, zip(*all_sets, strict=True)))
        shared = all(chunk.keys is chunk.sets[0] for chunk in chunks)
        rest: list[Any] = [None if arrays[0] is None else combine(arrays) for arrays in others]
        return Rows(sets, sets[0] if shared else combine(all_keys), *rest)

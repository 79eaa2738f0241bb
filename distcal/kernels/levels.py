"""Checking order without a sort, where a class has few distinct scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Positions, Vector, compiled
from distcal.kernels.hashing import group_few
from distcal.options import Ties

_MOST_CELLS = 1 << 19  # levels × classes in one summary


class _Spans(NamedTuple):
    """The range of the values at each distinct key."""

    keys: Vector
    low: Vector
    high: Vector


@dataclass(frozen=True)
class Levels:
    """Mergeable. It gives up, and holds None, rather than grow with the table."""

    classes: list[_Spans] | None

    @classmethod
    def of(cls, keys: Matrix, values: Matrix) -> "Levels":
        most = min(_MOST_CELLS // len(keys), keys.shape[1] // 4)
        return cls._condensed([_Spans(k, v, v) for k, v in zip(keys, values, strict=True)], most)

    def __add__(self, other: "Levels") -> "Levels":
        if self.classes is None or other.classes is None:
            return Levels(None)
        pairs = zip(self.classes, other.classes, strict=True)
        joined = [_Spans(*np.concatenate([mine, theirs], axis=1)) for mine, theirs in pairs]
        return self._condensed(joined, _MOST_CELLS // len(joined))

    def prove_order(self, ties: Ties) -> bool:
        """False means only that they do not prove it."""
        if self.classes is None:
            return False
        for keys, low, high in self.classes:
            order = np.argsort(keys)
            if (high[order[:-1]] > low[order[1:]]).any() or (ties != "free" and (low < high).any()):
                return False
        return True

    @classmethod
    def _condensed(cls, classes: list[_Spans], most: int) -> "Levels":
        condensed = []
        for keys, low, high in classes:
            if (found := group_few(keys, most)) is None:
                return cls(None)
            firsts, group = found
            condensed.append(_Spans(keys[firsts], *_ranges(group, low, high, len(firsts))))
        return cls(condensed)


@compiled
def _ranges(group: Positions, low: Vector, high: Vector, count: int) -> tuple[Vector, Vector]:
    lowest, highest = np.full(count, np.inf), np.full(count, -np.inf)
    for i in range(len(group)):
        lowest[group[i]] = min(lowest[group[i]], low[i])
        highest[group[i]] = max(highest[group[i]], high[i])
    return lowest, highest

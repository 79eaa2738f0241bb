"""A solved table as a function of a row's scores and stratum, so that other rows can follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.knots import Flags, Knots, locate

_BLOCK_CELLS = 1 << 15  # Temporaries stay in the cache, and a block's intervals count in 16 bits.
_NO_CEILING = 2.0  # A row's sum may pass 1 by its noise, so values are cut to 1 only at the end.
_CLEAR_OF_FLOOR = (
    1e100  # A row's scale changes nothing, but it keeps the floor from applying twice.
)


class Form(IntEnum):
    """How a stratum's rows are mapped. Files store these numbers."""

    UNSEEN = 0
    """The stratum had no rows."""
    UNMOVED = 1
    """It was under no total."""
    RAKED = 2
    FLOORED = 3
    """Raked, with every score counted as at least the floor."""
    AFFINE = 4
    KNOTS = 5


class Rules(NamedTuple):
    """What is the same in every stratum."""

    by_factors: bool
    banded: bool
    equal_ties: bool
    tol: float


class Intervals(NamedTuple):
    """Where each value belongs."""

    first: Integers
    """Its place among the knots."""
    on_knots: Flags
    """Whether its score has knots of its own. If not, `low` and `high` are one interpolation."""
    low: Matrix
    high: Matrix
    below: Matrix
    """From this to `above`, it overtakes no solved row."""
    above: Matrix


@dataclass(frozen=True)
class SolvedMap:
    """Each array has an entry for every stratum, but for the knots and cuts."""

    rules: Rules
    forms: NDArray[np.uint8]
    numbers: Matrix
    """Strata × classes: the factors' logarithms, the affine intercepts, or the multipliers.

    A class that always gets 0 has −inf.
    """
    slopes: Vector
    offsets: Vector
    """In order, a row sums to slope·Σp + offset, which is 1 but for storage noise."""
    knots: Knots
    """Raked strata have none. With bands, each band has two, at its highest score."""
    cuts: Vector
    """With bands, how far beyond each knot its band reaches. Otherwise it is empty."""

    @classmethod
    def blank(cls, rules: Rules, strata: int, classes: int) -> "SolvedMap":
        forms, numbers = np.zeros(strata, np.uint8), np.zeros((strata, classes))
        none = Knots.none(strata * classes)
        return cls(rules, forms, numbers, np.zeros(strata), np.ones(strata), none, np.empty(0))

    def filled(self, parts: "Sequence[tuple[Any, SolvedMap]]") -> "SolvedMap":
        """This blank map, given the maps of some of its strata in rising order."""
        at, maps = np.concatenate([strata for strata, _ in parts]), [part for _, part in parts]
        arrays: dict[str, Any] = {"cuts": np.concatenate([part.cuts for part in maps])}
        for name in "forms", "numbers", "slopes", "offsets":
            arrays[name] = getattr(self, name).copy()
            arrays[name][at] = np.concatenate([getattr(part, name) for part in maps])
        counts = np.zeros(self.numbers.shape, np.int64)
        counts[at] = np.concatenate([np.diff(m.knots.starts) for m in maps]).reshape(len(at), -1)
        keys, values = np.hstack([part.knots[1:] for part in maps])
        return replace(self, knots=Knots(np.append(0, counts.cumsum()), keys, values), **arrays)

    def with_raked(self, logs: Matrix) -> "SolvedMap":
        """With more strata after its own, which are raked by these factors."""
        count, more = len(self.forms), self.blank(self.rules, *logs.shape)
        if not len(logs):
            return self
        forms = np.where(logs.any(axis=1), Form.RAKED, Form.UNMOVED).astype(np.uint8)
        parts = [self, replace(more, forms=forms, numbers=logs)]
        strata = np.split(np.arange(count + len(logs)), [count])
        whole = self.blank(self.rules, count + len(logs), logs.shape[1])
        return whole.filled(list(zip(strata, parts, strict=True)))

    @property
    def negligible(self) -> float:
        return 0.09 * self.rules.tol / int(self.numbers.shape[1])

    @property
    def block_rows(self) -> int:
        return max(_BLOCK_CELLS // self.numbers.shape[1], 1)

    def apply(self, p: Matrix, keys: Matrix, strata: Integers) -> tuple[Matrix, Vector]:
        """The results, and the most by which each row overtakes a solved row of its stratum."""
        q, overtaking = np.empty(p.shape), np.empty(len(strata))
        for start in range(0, len(strata), self.block_rows):
            at = slice(start, start + self.block_rows)
            q[:, at], overtaking[at] = self._block(p[:, at], keys[:, at], strata[at])
        return q, overtaking

    def _block(self, p: Matrix, keys: Matrix, strata: Integers) -> tuple[Matrix, Vector]:
        forms, q, overtaking = self.forms[strata], p.copy(), np.zeros(len(strata))
        left = forms == Form.KNOTS
        if (at := _where((forms == Form.RAKED) | (forms == Form.FLOORED))) is not None:
            floor = FLOOR * (forms[at] == Form.FLOORED)
            q[:, at] = self._settled(p[:, at], rake(p[:, at], self._numbers(strata[at]), floor))
        if (at := _where(forms == Form.AFFINE)) is not None:
            affine = p[:, at] * self.slopes[strata[at]] + self._numbers(strata[at])
            q[:, at] = self._settled(p[:, at], np.maximum(affine, 0.0))
            left[at] = self._misses(q[:, at], self.sums(p[:, at], strata[at]))
        if (at := _where(left)) is not None:
            q[:, at], overtaking[at] = self._in_order(p[:, at], keys[:, at], strata[at], q[:, at])
        return np.minimum(q, 1.0), overtaking

    def _in_order(
        self, p: Matrix, keys: Matrix, strata: Integers, affine: Matrix
    ) -> tuple[Matrix, Vector]:
        """A row that cannot reach its sum gets wider intervals, and moves as little as it can."""
        found, sums = self.intervals(p, keys, strata), self.sums(p, strata)
        own = self.within(p, strata, found.low, found.high)[0]
        q = np.where(self.forms[strata] == Form.AFFINE, affine, own)
        anywhere = np.zeros(p.shape), _NO_CEILING * np.isfinite(self._numbers(strata))
        for low, high in (found.below, found.above), anywhere:
            if (at := _where(self._misses(q, sums))) is None:
                return q, np.zeros(len(strata))
            # Under KL, a value of 0 rises only as a last resort, and then as its score would.
            start = np.maximum(q[:, at], FLOOR * p[:, at] * self.rules.by_factors)
            moved = self._nearest(start, low[:, at], high[:, at], sums[at])[0]
            q[:, at] = self._settled(p[:, at], moved)
        beyond = np.maximum(found.below - q, q - found.above).max(axis=0)
        return q, np.where(beyond > self.rules.tol / len(p), beyond, 0.0)

    def intervals(self, p: Matrix, keys: Matrix, strata: Integers) -> Intervals:
        """Of rows whose strata have knots."""
        (starts, marks, values), banded = self.knots, self.rules.banded
        first, after = locate(self.knots, np.ascontiguousarray(keys), strata, banded)
        curves = strata * len(p) + np.arange(len(p))[:, None]
        is_lowest, is_highest = first == starts[curves], after == starts[curves + 1]
        below = np.where(is_lowest, 0.0, values[first - 1])
        above = np.where(is_highest, 1.0, values.take(after, mode="clip"))
        limits, on_knots = self.cuts if banded else values, first < after
        low, high = limits.take(first, mode="clip"), limits[after - 1]
        numbers = self._numbers(strata)
        if not on_knots.all():
            left, right = marks[first - 1], marks.take(after, mode="clip")
            with np.errstate(all="ignore"):  # at the ends, which are replaced
                between = below + (above - below) * ((keys - left) / (right - left))
                end = np.where(is_lowest, right, left), np.where(is_lowest, above, below)
                beyond = self._continued(keys, *end, numbers, strata)
            between = np.where(is_lowest | is_highest, beyond, between).clip(below, above)
            low, high = np.where(on_knots, low, between), np.where(on_knots, high, between)
        high, above = (np.where(limit >= 1, _NO_CEILING, limit) for limit in (high, above))
        if self.rules.equal_ties:
            below, above = np.where(on_knots, low, below), np.where(on_knots, high, above)
        live = np.isfinite(numbers)
        return Intervals(first, on_knots, low * live, high * live, below * live, above * live)

    def within(
        self, p: Matrix, strata: Integers, low: Matrix, high: Matrix
    ) -> tuple[Matrix, Matrix]:
        """A block of rows solved in these intervals, and the values that they were clipped from."""
        numbers = self._numbers(strata)
        if self.rules.by_factors:
            start = np.maximum(p, FLOOR) * np.exp(numbers - numbers.max(axis=0))
        else:
            start = p + np.where(np.isfinite(numbers), numbers, 0.0)
        q, unclipped = self._nearest(start, low, high, self.sums(p, strata))
        return self._settled(p, q), unclipped

    def sums(self, p: Matrix, strata: Integers) -> Vector:
        sums: Vector = self.slopes[strata] * reduce(np.add, p) + self.offsets[strata]
        return sums

    def _continued(
        self, keys: Matrix, key: Matrix, value: Matrix, numbers: Matrix, strata: Integers
    ) -> Matrix:
        """Past its last knot, a curve goes on as the distance moves values."""
        if not self.rules.by_factors:
            return value + self.slopes[strata] * (keys - key)
        return np.where(key > FLOOR, value * (keys / key), value + keys * np.exp(numbers))

    def _nearest(
        self, start: Matrix, low: Matrix, high: Matrix, sums: Vector
    ) -> tuple[Matrix, Matrix]:
        """`solve_rows`, with a band of its own for every value. It also gives them unclipped."""
        classes, by_factors = len(start), self.rules.by_factors
        bands = np.tile(np.arange(0, 2 * len(sums), 2, dtype=np.uint16), (classes, 1))
        cuts = np.ascontiguousarray(np.stack([low, high], axis=2)).reshape(classes, -1)
        if by_factors:
            start = np.maximum(start, FLOOR**3) * _CLEAR_OF_FLOOR
        start = np.ascontiguousarray(start)
        q, t = boxes.solve_rows(start, bands, cuts, np.zeros(classes), sums, by_factors)
        return q, start * t if by_factors else start + t

    def _numbers(self, strata: Integers) -> Matrix:
        return self.numbers.T.take(strata, axis=1)

    def _settled(self, p: Matrix, q: Matrix) -> Matrix:
        """As the solvers do, write 0 for a score of 0 whose result is only the floor's."""
        if p.min(initial=1.0) > 0:
            return q
        return np.where((p == 0) & (q <= self.negligible), 0.0, q)

    def _misses(self, q: Matrix, sums: Vector) -> Flags:
        """A row may be nearer to 1 than its noise asks."""
        missed: Flags = np.abs(reduce(np.add, q) - 1) > 0.995 * self.rules.tol + np.abs(sums - 1)
        return missed


@dataclass(frozen=True)
class StrataMaps:
    """The maps of a job whose strata may follow different rules. Each stratum is in at most one."""

    maps: list[SolvedMap]

    @classmethod
    def of(cls, parts: Sequence[tuple[Any, SolvedMap]], strata: int, classes: int) -> "StrataMaps":
        """Given the maps of some strata, in rising order."""
        alike: dict[Rules, list[tuple[Any, SolvedMap]]] = {}
        for part in parts:
            alike.setdefault(part[1].rules, []).append(part)
        return cls([SolvedMap.blank(r, strata, classes).filled(own) for r, own in alike.items()])

    @property
    def forms(self) -> NDArray[np.uint8]:
        forms: NDArray[np.uint8] = np.max([own.forms for own in self.maps], axis=0)
        return forms

    def with_raked(self, logs: Matrix) -> "StrataMaps":
        return StrataMaps([own.with_raked(logs) for own in self.maps])

    def apply(self, p: Matrix, keys: Matrix, strata: Integers) -> tuple[Matrix, Vector]:
        """As `SolvedMap.apply`."""
        q, overtaking = self.maps[0].apply(p, keys, strata)
        for own in self.maps[1:]:
            at = np.flatnonzero(own.forms[strata] != Form.UNSEEN)
            q[:, at], overtaking[at] = own.apply(p[:, at], keys[:, at], strata[at])
        return q, overtaking


def rake(p: Matrix, logs: Matrix, floor: Vector | float = 0.0) -> Matrix:
    """Each row by factors of its own. One that they would leave empty stays as it is."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        scaled = np.maximum(p, floor) * np.exp(logs - logs.max(axis=0))
        sums = reduce(np.add, scaled)
        # For two classes each operation is monotone in floating point, so the order is exact.
        q = 1 / (1 + scaled[::-1] / scaled) if len(p) == 2 else scaled / sums
    return np.where(sums > 0, q, p)


def _where(chosen: Flags) -> slice | Integers | None:
    """An index that copies nothing if every row is chosen. None if no row is."""
    return None if not chosen.any() else slice(None) if chosen.all() else np.flatnonzero(chosen)

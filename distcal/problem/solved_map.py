"""A solved table as a function of a row's scores and stratum, so that other rows can follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels import boxes
from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector
from distcal.kernels.boxes import BandRanges
from distcal.kernels.factors import FLOOR, factors_from, raked
from distcal.kernels.knots import Knots, locate, locate_bands
from distcal.kernels.strata import NO_NUMBERS, one_stratum
from distcal.problem.formula import Form, Formula, logit_shift
from distcal.problem.maps import AffineMap, LogitShift, RisingMap

_BLOCK_VALUES = 1 << 15  # Temporaries stay in the cache, and a block's intervals count in 16 bits.
_NO_CEILING = 2.0  # A row's sum may pass 1 by its noise, so values are cut to 1 only at the end.
_SAFE_PART = 0.995  # of the tolerance, which leaves room for rounding in a later check
_LEAST_START = FLOOR**3  # Far below any score, but a factor can still raise it.
# A row's scale changes nothing, but it keeps the floor from applying twice.
_CLEAR_OF_FLOOR = 1e100


class Rules(NamedTuple):
    """What is the same in every stratum."""

    by_factors: bool
    banded: bool
    equal_ties: bool
    tol: float


class Places(NamedTuple):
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
    """Strata × classes: the factors' logarithms, the affine shares, or the multipliers.

    A class that always gets 0 has −inf.
    """
    means: Matrix
    slopes: Vector
    offsets: Vector
    """In order, a row sums to slope·Σp + offset, which is 1 but for storage noise."""
    knots: Knots
    """Raked strata have none. With bands, each band has two, at its highest score."""
    cuts: Vector
    """With bands, each band's lowest and highest result, one for each knot. Otherwise empty."""

    @classmethod
    def blank(cls, rules: Rules, strata: int, classes: int) -> "SolvedMap":
        forms, numbers = np.zeros(strata, np.uint8), np.zeros((strata, classes))
        none = Knots.none(strata * classes)
        figures = numbers, numbers, np.zeros(strata), np.ones(strata)
        return cls(rules, forms, *figures, none, np.empty(0))

    @classmethod
    def of(
        cls, rules: Rules, formula: Formula, affine: AffineMap, keys: BandRanges | None
    ) -> "SolvedMap":
        """`keys` are the scores in each band, if some strata are solved between cuts."""
        (forms, numbers, cuts), shares = formula, affine.shares
        slopes, means = affine.slopes, affine.means
        is_shifted = (forms == Form.SHIFTED) | (forms == Form.SHIFTED_FLOORED)
        numbers = np.where((shares > 0) | is_shifted[:, None], numbers, -np.inf)
        offsets, knots = affine.offsets, Knots.none(shares.size)
        if keys is not None:
            used = (keys.lowest < np.inf) & (forms == Form.KNOTS)[:, None, None]
            limits = np.stack([cuts[..., :-1][used], cuts[..., 1:][used]], axis=1).ravel()
            following = np.pad(keys.lowest[..., 1:], [(0, 0), (0, 0), (0, 1)])
            edges = band_edges(keys.highest, following)[used].repeat(2)
            starts = np.append(0, 2 * used.sum(axis=2).cumsum())
            knots = Knots(starts, edges, np.minimum(limits, 1.0))
        return cls(rules, forms, numbers, means, slopes, offsets, knots, knots.values)

    @classmethod
    def joined(cls, maps: Sequence["SolvedMap"]) -> "SolvedMap":
        """The strata of maps that have the same rules, end to end."""
        names = "forms", "numbers", "means", "slopes", "offsets", "cuts"
        arrays = {name: np.concatenate([getattr(own, name) for own in maps]) for name in names}
        starts = np.append(0, np.concatenate([np.diff(m.knots.starts) for m in maps]).cumsum())
        keys, values = np.hstack([own.knots[1:] for own in maps])
        return cls(maps[0].rules, knots=Knots(starts, keys, values), **arrays)

    def select(self, strata: Integers) -> "SolvedMap":
        names, classes = ("forms", "numbers", "means", "slopes", "offsets"), self.numbers.shape[1]
        curves = (strata[:, None] * classes + np.arange(classes)).ravel()
        counts = np.diff(self.knots.starts)[curves]
        starts = np.append(0, counts.cumsum())
        at = np.arange(starts[-1]) + np.repeat(self.knots.starts[curves] - starts[:-1], counts)
        knots = Knots(starts, self.knots.keys[at], self.knots.values[at])
        cuts = self.cuts[at] if self.rules.banded else self.cuts
        return replace(self, knots=knots, cuts=cuts, **{n: getattr(self, n)[strata] for n in names})

    @property
    def rising(self) -> RisingMap | None:
        """For one stratum, the same map as a function of each class's own score, if it is one."""
        if self.forms[0] == Form.AFFINE:
            return AffineMap(self.slopes, self.means, self.numbers.clip(0))
        return self._shift if self.forms[0] in (Form.SHIFTED, Form.SHIFTED_FLOORED) else None

    @property
    def negligible(self) -> float:
        """Values this small may all become 0: solvers use only 0.9 of the tolerance."""
        return 0.09 * self.rules.tol / int(self.numbers.shape[1])

    @property
    def block_rows(self) -> int:
        return max(_BLOCK_VALUES // self.numbers.shape[1], 1)

    def results(self, p: Matrix, keys: Matrix, strata: Positions) -> Matrix:
        """Of the rows that were solved, in any order. Those with no formula keep their scores."""
        if len(kinds := self._kinds) == 1:
            return self._by_formula(kinds[0], p, keys, strata)
        q, forms = np.empty(p.shape), self.forms[strata]
        for form in kinds:
            at = np.flatnonzero(forms == form)
            q[:, at] = self._by_formula(form, p.take(at, 1), keys.take(at, 1), strata[at])
        return q

    def apply(self, p: Matrix, keys: Matrix, strata: Integers) -> tuple[Matrix, Vector]:
        """Any rows' results, and the most by which each overtakes a solved row of its stratum."""
        q, overtaking = self.results(p, keys, strata.astype(np.uint32)), np.zeros(len(strata))
        forms = self.forms[strata]
        left = (forms == Form.KNOTS) & (not self.rules.banded)
        if (bounded := ~left & ((forms == Form.KNOTS) | (forms == Form.AFFINE))).any():
            left |= bounded & self._misses(q, self.sums(p, strata))
        rows = np.flatnonzero(left)
        for start in range(0, len(rows), self.block_rows):
            at = rows[start : start + self.block_rows]
            q[:, at], overtaking[at] = self._in_order(p[:, at], keys[:, at], strata[at], q[:, at])
        return np.minimum(q, 1.0, out=q), overtaking

    @cached_property
    def _kinds(self) -> list[int]:
        return list(np.unique(self.forms).tolist())

    @cached_property
    def _factors(self) -> Matrix:
        return factors_from(self.numbers)

    @cached_property
    def _shift(self) -> LogitShift:
        return logit_shift(self.forms, self.numbers)

    @cached_property
    def _limits(self) -> Vector:
        """The cuts, with none above a value of 1, and all at 0 in a class that always gets 0."""
        is_top = (self.cuts >= 1) & (np.arange(len(self.cuts)) % 2 == 1)
        live = np.isfinite(self.numbers).ravel().repeat(np.diff(self.knots.starts))
        limits: Vector = np.where(is_top, _NO_CEILING, self.cuts) * live
        return limits

    def _by_formula(self, form: int, p: Matrix, keys: Matrix, strata: Positions) -> Matrix:
        p, at = np.ascontiguousarray(p), NO_NUMBERS if len(self.forms) == 1 else strata
        if form in (Form.RAKED, Form.FLOORED):
            q = raked(p, self._factors, FLOOR * (self.forms == Form.FLOORED), at)[0]
            q = self._settled(p, q) if form == Form.FLOORED else q
        elif form in (Form.SHIFTED, Form.SHIFTED_FLOORED):
            q = self._shift.apply(p, at)
        elif form == Form.AFFINE:
            q = AffineMap(self.slopes, self.means, self.numbers).apply(p, at)
            q = self._settled(p, q) if self.rules.by_factors else q
        elif form == Form.KNOTS and self.rules.banded:
            bands = locate_bands(self.knots, np.ascontiguousarray(keys), at)
            starts = self.knots.starts[:-1].reshape(self.numbers.shape)
            intervals, by_factors = (
                boxes.Intervals(bands, at, starts, self._limits),
                self.rules.by_factors,
            )
            c = self.numbers if by_factors else np.nan_to_num(self.numbers, neginf=0)
            q = boxes.solve_rows(p, intervals, c, self.sums(p, at if len(at) else 0), by_factors)[0]
            q = self._settled(p, q) if by_factors else q
        else:
            q = p.copy()
        return np.minimum(q, 1.0, out=q)  # A row's sum may pass 1 by its noise; a value may not.

    def _in_order(
        self, p: Matrix, keys: Matrix, strata: Integers, affine: Matrix
    ) -> tuple[Matrix, Vector]:
        """A row that cannot reach its sum gets wider intervals, and moves as little as it can."""
        found, sums = self.intervals(p, keys, strata), self.sums(p, strata)
        own = self.within(p, strata, found.low, found.high)[0]
        q = np.where(self.forms[strata] == Form.AFFINE, affine, own)
        anywhere = np.zeros(p.shape), _NO_CEILING * np.isfinite(self._numbers(strata))
        for low, high in (found.below, found.above), anywhere:
            if (at := _index_of(self._misses(q, sums))) is None:
                return q, np.zeros(len(strata))
            # Under KL, a value of 0 rises only as a last resort, and then as its score would.
            start = np.maximum(q[:, at], FLOOR * p[:, at] * self.rules.by_factors)
            moved = self._nearest(start, low[:, at], high[:, at], sums[at])[0]
            q[:, at] = self._settled(p[:, at], moved)
        beyond = np.maximum(found.below - q, q - found.above).max(axis=0)
        return q, np.where(beyond > self.rules.tol / len(p), beyond, 0.0)

    def intervals(self, p: Matrix, keys: Matrix, strata: Integers) -> Places:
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
        return Places(first, on_knots, low * live, high * live, below * live, above * live)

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

    def sums(self, p: Matrix, strata: Integers | Positions | int) -> Vector:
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
        cuts = np.stack([low, high], axis=2).reshape(1, classes, -1)
        if by_factors:
            start = np.maximum(start, _LEAST_START) * _CLEAR_OF_FLOOR
        own = boxes.Intervals.between(cuts, bands, one_stratum(sums))
        q, t = boxes.solve_rows(start, own, np.zeros((1, classes)), sums, by_factors)
        return q, start * t if by_factors else start + t

    def _numbers(self, strata: Integers) -> Matrix:
        return self.numbers.T.take(strata, axis=1)

    def _settled(self, p: Matrix, q: Matrix) -> Matrix:
        """As the solvers do, write 0 for a score of 0 whose result is only the floor's."""
        if p.min(initial=1.0) > 0:
            return q
        return np.where((p == 0) & (q <= self.negligible), 0.0, q)

    def _misses(self, q: Matrix, sums: Vector) -> Flags:
        """The rows whose sums miss 1 by more than the tolerance plus their storage noise."""
        missed: Flags = np.abs(reduce(np.add, q) - 1) > _SAFE_PART * self.rules.tol + np.abs(
            sums - 1
        )
        return missed


def band_edges(highest: Vector, following: Vector) -> Vector:
    """Each band's highest score, raised so that an error in its last digits leaves it there."""
    raised = highest * (1 + 1e-12)
    return np.where(raised < following, raised, highest)


def _index_of(chosen: Flags) -> slice | Integers | None:
    """An index that copies nothing if every row is chosen. None if no row is."""
    return None if not chosen.any() else slice(None) if chosen.all() else np.flatnonzero(chosen)

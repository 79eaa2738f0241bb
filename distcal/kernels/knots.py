"""Rising curves through knots, many of them in a few flat arrays.

A curve is one class of one stratum: its results against its scores. Neither ever falls, so two
knots at one score are the lowest and highest result of a tie, or of a band.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector, compiled
from distcal.kernels.strata import stratum_of

COARSE_STEP = 1e-3
"""A thinned curve leaves out scores only between knots whose results are this close."""
_TILE = 256
_ONE = np.uint64(1)
_STEPS_PER_LOG = 4  # Small results also get a knot each time that they grow by a quarter.


class Knots(NamedTuple):
    starts: Integers
    """Curve k is from starts[k] to starts[k + 1]. The curves of a stratum are together."""
    keys: Vector
    values: Vector

    @classmethod
    def none(cls, curves: int) -> "Knots":
        return cls(np.zeros(curves + 1, np.int64), np.empty(0), np.empty(0))


@compiled
def locate(knots: Knots, keys: Matrix, strata: Integers, snap: bool) -> tuple[Integers, Integers]:
    """For each key, the first knot of its curve that is not below it, and the first above it.

    To `snap` is to take each key for the next one that has knots, or else the last.
    """
    first, after = np.empty(keys.shape, np.int64), np.empty(keys.shape, np.int64)
    for j in range(len(keys)):
        for i in range(len(strata)):
            curve = strata[i] * len(keys) + j
            at, end = knots.starts[curve], knots.starts[curve + 1]
            key, span = min(keys[j, i], knots.keys[end - 1]) if snap else keys[j, i], end - at
            while span > 1:  # with no branch to predict
                half = span >> 1
                at, span = at + half * (knots.keys[at + half - 1] < key), span - half
            first[j, i] = at = at + (knots.keys[at] < key)
            key = knots.keys[at] if snap else key
            while at < end and knots.keys[at] == key:
                at += 1
            after[j, i] = at
    return first, after


@compiled
def locate_bands(knots: Knots, keys: Matrix, strata: Positions) -> NDArray[np.uint16]:
    """For curves with two knots to a band, the place of each key's first knot within its curve.

    A tile of rows takes each step of the search together, so that their cache misses overlap.
    """
    places, (starts, marks, _) = np.empty(keys.shape, np.uint16), knots
    first, at = np.empty(_TILE, np.uint64), np.empty(_TILE, np.uint64)
    spans = np.empty(_TILE, np.uint64)
    for start in range(0, keys.shape[1], _TILE):
        for j in range(len(keys)):
            tile, widest = slice(start, start + _TILE), np.uint64(0)
            own, found, own_strata = keys[j, tile], places[j, tile], strata[tile]
            for i in range(len(own)):
                curve = np.uint64(stratum_of(own_strata, i) * len(keys) + j)
                first[i] = at[i] = starts[curve]
                spans[i] = np.uint64(starts[curve + _ONE] - starts[curve]) >> _ONE
                widest = max(widest, spans[i])
            while widest > _ONE:
                for i in range(len(own)):  # with no branch to predict
                    half = spans[i] >> _ONE
                    edge = marks[max(at[i] + (half << _ONE), _ONE) - _ONE]
                    at[i] += (half << _ONE) * np.uint64(edge < own[i])
                    spans[i] -= half
                widest -= widest >> _ONE
            for i in range(len(own)):
                found[i] = at[i] - first[i]
    return places


@dataclass(frozen=True)
class Trace:
    """The points that outline some curves, in order. Those of two chunks of rows add up."""

    curves: Integers
    keys: Vector
    values: Vector
    most: Integers | None
    """A curve with more points than its number here is thinned. None keeps two for every key."""
    thinned: bool = False

    @classmethod
    def of(cls, keys: Matrix, values: Matrix, strata: Integers, most: Integers | None) -> "Trace":
        """`strata` must not fall. The values keep the keys' order, so each is sorted alone."""
        classes, (firsts, lasts) = len(keys), map(np.flatnonzero, _run_ends(strata))
        spans = [slice(*ends) for ends in pairwise([*firsts.tolist(), len(strata)])] or [slice(0)]
        ranked = [
            np.concatenate([np.sort(given[:, span], axis=1).ravel() for span in spans])
            for given in (keys, values)
        ]
        curves = strata[firsts, None] * classes + np.arange(classes)
        repeated = curves.ravel().repeat((lasts - firsts + 1).repeat(classes))
        return cls(repeated, ranked[0], ranked[1], most)._outline()

    def __add__(self, other: "Trace") -> "Trace":
        curves, keys, values = (
            np.append(getattr(self, name), getattr(other, name))
            for name in ("curves", "keys", "values")
        )
        joined = Trace(curves, keys, values, self.most, self.thinned or other.thinned)
        return joined._only(np.lexsort((values, keys, curves)))._outline()

    def knots(self, curves: int) -> Knots:
        return Knots(np.searchsorted(self.curves, np.arange(curves + 1)), self.keys, self.values)

    def _outline(self) -> "Trace":
        if self.most is None:
            ends = np.column_stack([np.flatnonzero(e) for e in _run_ends(self.curves, self.keys)])
            return self._only(ends.ravel())
        distinct = self._only(_run_ends(self.curves, self.keys, self.values)[0])
        corners = distinct._only(distinct._ends(distinct.keys) & distinct._ends(distinct.values))
        crowded = np.bincount(corners.curves, minlength=len(self.most)) > self.most
        if not crowded.any():
            return corners
        steps = corners.values / COARSE_STEP + _STEPS_PER_LOG * np.log(corners.values + 1e-12)
        kept = corners._ends(np.floor(steps)) | ~crowded[corners.curves]
        return replace(corners._only(kept), thinned=self.thinned or not kept.all())

    def _ends(self, levels: Vector) -> Flags:
        firsts, lasts = _run_ends(self.curves, levels)
        return firsts | lasts

    def _only(self, at: Flags | Integers) -> "Trace":
        return replace(self, curves=self.curves[at], keys=self.keys[at], values=self.values[at])


def by_stratum(
    merge: np.ufunc, values: Matrix, strata: Integers, count: int, empty: float = 0.0
) -> Matrix:
    """Strata × classes, from classes × rows. `strata` must not fall."""
    firsts, merged = np.flatnonzero(_run_ends(strata)[0]), np.full((count, len(values)), empty)
    merged[strata[firsts]] = merge.reduceat(values, firsts, axis=1).T
    return merged


@compiled
def least_differences(highs: Matrix, lows: Matrix, strata: Integers, count: int) -> Matrix:
    """[s, j, k] is the least highs[k] − lows[j] in any row of stratum s."""
    least = np.full((count, len(highs), len(highs)), np.inf)
    for i in range(len(strata)):
        own = least[strata[i]]
        for j in range(len(highs)):
            for k in range(len(highs) if lows[j, i] > -np.inf else 0):
                own[j, k] = min(own[j, k], highs[k, i] - lows[j, i])
    return least


@compiled
def trading_slopes(rates: Matrix, weight: Vector, strata: Integers, count: int) -> Matrix:
    """For each stratum, how its totals follow the classes' multipliers.

    A value moves at its rate, and the others in its row make up for that in proportion to theirs.
    """
    slopes = np.zeros((count, len(rates), len(rates)))
    for i in range(len(strata)):
        own, whole = slopes[strata[i]], 1e-100
        for j in range(len(rates)):
            whole += rates[j, i]
        for j in range(len(rates)):
            for k in range(j if rates[j, i] > 0 else 0):
                trade = weight[i] * rates[j, i] * rates[k, i] / whole
                own[j, k] = own[k, j] = own[j, k] - trade
                own[j, j] += trade
                own[k, k] += trade
    return slopes


def _run_ends(*columns: NDArray[Any]) -> tuple[Flags, Flags]:
    """The first and the last of each run in which no column changes."""
    breaks = np.ones(len(columns[0]) + 1, np.bool_)
    breaks[1:-1] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return breaks[:-1], breaks[1:]

"""Knots for results that no formula gives, so that new rows can follow them.

Rows are solved between the knots, under one multiplier a class. Nothing is assumed of the solver
that made the results, as the map is measured against them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Mergeable, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.knots import Trace, by_stratum, least_differences, trading_slopes
from distcal.kernels.newton import Response, meet_totals
from distcal.kernels.sums import sums_by
from distcal.problem.chunks import Chunked
from distcal.problem.formula import Form
from distcal.problem.problem import LEAST_WEIGHT
from distcal.problem.solved_map import SolvedMap, band_edges
from distcal.problem.strata_maps import StrataMaps

EXACT, CLOSE = 1e-9, 1e-3
"""The largest error that is promised: for other forms, and for strict order's knots."""
_AIM = 0.5  # of the promise
_NEGLIGIBLE = 1e-11
_STORAGE_NOISE = 1e-5
_CONTRADICTION = 1e-3  # Limits on the multipliers that clash by more than this say nothing.
_MOST_PASSES = 400

T = TypeVar("T")


class Results(NamedTuple):
    """A chunk of rows with their results, in the order of their strata."""

    p: Matrix
    keys: Matrix
    bands: Matrix
    """Each value's band, or its key again if there are none."""
    weight: Vector
    q: Matrix
    strata: Integers

    def select(self, rows: slice | Integers) -> "Results":
        return Results(*(array[..., rows] for array in self))  # type: ignore[arg-type]


class Background(NamedTuple):
    """What is known of each stratum besides its map."""

    shares: Matrix
    mean_weights: Vector
    most_knots: Integers  # for each class, before they are thinned
    logs: Matrix | None
    """The margins' factors, which speak for the classes that its rows say nothing about."""


@dataclass(frozen=True)
class Misfit(Mergeable):
    """How far a map is from each stratum's results."""

    largest: Annotated[Vector, np.maximum]
    squares: Vector
    counts: Vector


@dataclass(frozen=True)
class _Differences(Mergeable):
    most: Annotated[Matrix, np.minimum]
    """[s, j, k] is the most that class k's multiplier can exceed class j's."""


class Recovery:
    """The `map` of strata that were solved by row, or are affine and need knots for far-off rows.

    A table that is only near the optimum may be no function of its scores. If `refine` is set, such
    a stratum is `refined`: its `table` is solved again between its own knots, at no higher cost.
    """

    def __init__(
        self, rows: Chunked[Results], solved: SolvedMap, known: Background, refine: bool
    ) -> None:
        self._rows, self._known = rows.view(_with_lent_weights, known.mean_weights), known
        self.map, left = solved, solved.forms == Form.BY_ROW
        self.refined, self.thinned = np.zeros(len(left), np.bool_), False
        self._trace(~self.refined)
        if solved.rules.by_factors and len(known.shares.T) == 2 and not solved.rules.banded:
            # Two float32 columns can disagree on the order, and their shift was then repaired.
            self._set(left, Form.RAKED, solved.numbers)
            left = left & (self._errors(left) > _STORAGE_NOISE)
        if left.any():
            self._find_multipliers(left, refine)
        self.table = rows.view(_refined, self.map, self.refined)
        if left.any() and solved.rules.banded:
            self._rows = self._rows.view(_with_results, self.table)
            self.map = replace(self.map, cuts=_cuts(self.map, self._total(_pressed, left) > 0))

    def _trace(self, chosen: Flags) -> None:
        rows, curves = self._rows.view(_only, chosen), self.map.numbers.size
        if self.map.rules.banded:
            knots = rows.sum(_trace, "q", None).get().knots(curves)
            ranges = rows.sum(_trace, "keys", None).get().values
            edges = band_edges(ranges[1::2], np.append(ranges[2::2], 0.0))
            self.map = replace(self.map, knots=knots._replace(keys=edges.repeat(2)))
            self.map = replace(self.map, cuts=knots.values)
        else:
            most = self._known.most_knots.repeat(self.map.numbers.shape[1])
            found = rows.sum(_trace, "q", most).get()
            self.map, self.thinned = replace(self.map, knots=found.knots(curves)), found.thinned

    def _find_multipliers(self, chosen: Flags, refine: bool) -> None:
        known = self._known
        guess, means = known.shares - self.map.means, np.maximum(self.map.means, FLOOR)
        if self.map.rules.by_factors:
            guess = np.log(np.maximum(known.shares, FLOOR) / means)
            if (
                known.logs is not None
            ):  # Their level is arbitrary, so rows are made to sum to about 1.
                logs = np.maximum(known.logs - known.logs.max(axis=1, keepdims=True), -700.0)
                guess = logs - np.log((means * np.exp(logs)).sum(axis=1, keepdims=True))
        self._set(chosen, Form.KNOTS, guess)
        self._set(chosen, Form.KNOTS, _consistent(guess, self._total(_limits_within_knots, chosen)))
        aim = _AIM * EXACT if self.map.rules.banded else CLOSE
        if (loose := chosen & (self._errors(chosen) > aim)).any():
            met = self._meet_totals(loose)
            self.refined = loose & (self._errors(loose) > aim) & met & refine

    def _meet_totals(self, chosen: Flags) -> Flags:
        weights, numbers = self._total(_weights, chosen), np.nan_to_num(self.map.numbers, neginf=0)
        totals = self._known.shares * np.where(chosen, weights, 1.0)[:, None]

        def respond(trial: Matrix, searching: Flags) -> Response:
            numbers[searching] = trial
            self._set(searching, Form.KNOTS, numbers)
            found = self._total(_response, searching)
            return Response(found.totals[searching], found.slopes[searching])

        tolerance = _AIM * self.map.rules.tol * weights
        found = meet_totals(respond, totals, numbers, tolerance, 1.0, _MOST_PASSES * chosen)
        self._set(chosen, Form.KNOTS, found.numbers)
        return found.met

    def _errors(self, chosen: Flags) -> Vector:
        return self._total(misfit, chosen).largest

    def _set(self, chosen: Flags, form: Form, numbers: Matrix) -> None:
        """A class that always gets 0 stays so."""
        kept = ~chosen[:, None] | np.isinf(self.map.numbers)
        forms = np.where(chosen, np.uint8(form), self.map.forms)
        self.map = replace(self.map, forms=forms, numbers=np.where(kept, self.map.numbers, numbers))

    def _total(self, function: Callable[..., T], chosen: Flags, *args: Any) -> T:
        """The sum of `function(block, map, *args)` over the rows of the chosen strata."""
        total: T = self._rows.view(_only, chosen).sum(_over_blocks, function, self.map, *args).get()
        return total


def _consistent(guess: Matrix, limits: _Differences) -> Matrix:
    """Multipliers near the guess that keep within the limits, or the guess if there are none.

    Bellman and Ford's method gives the highest below the guess and the lowest above it.
    """
    low, high, most = guess, guess, limits.most
    for _ in range(guess.shape[1]):
        lower = np.minimum(low, (low[:, :, None] + most).min(axis=1))
        higher = np.maximum(high, (high[:, None, :] - most).max(axis=2))
        low, high, moved = lower, higher, (low - lower + higher - high).max(axis=1)
        if moved.max() <= 1e-14:
            break
    return np.where(moved[:, None] > _CONTRADICTION, guess, (low + high) / 2)


def _cuts(solved: SolvedMap, pressed: Flags) -> Vector:
    """A band that rows press against ends at their value. Any other reaches on to the next."""
    starts, _, values = solved.knots
    cuts, first = values.copy(), np.zeros(len(values) + 1, np.bool_)
    first[starts] = True
    lows = np.flatnonzero(~first[:-1:2]) * 2  # of the bands that have one below
    for own, facing in (lows, lows - 1), (lows - 1, lows):
        reach = np.where(pressed[facing], values[facing], (values[own] + values[facing]) / 2)
        cuts[own] = np.where(pressed[own], values[own], reach)
    cuts[first[:-1] & ~pressed], cuts[first[1:] & ~pressed] = 0.0, 1.0
    return cuts


def _blocks(rows: Results, solved: SolvedMap) -> Iterator[slice]:
    step = solved.block_rows
    return (slice(start, start + step) for start in range(0, max(len(rows.strata), 1), step))


def _over_blocks(rows: Results, function: Callable[..., T], solved: SolvedMap, *args: Any) -> T:
    return reduce(add, (function(rows.select(at), solved, *args) for at in _blocks(rows, solved)))


def _only(rows: Results, chosen: Flags) -> Results:
    return rows if chosen.all() else rows.select(np.flatnonzero(chosen[rows.strata]))


def _with_lent_weights(rows: Results, means: Vector) -> Results:
    return rows._replace(weight=np.maximum(rows.weight / means[rows.strata], LEAST_WEIGHT))


def _with_results(rows: Results, q: Matrix) -> Results:
    return rows._replace(q=q)


def _weights(rows: Results, solved: SolvedMap) -> Vector:
    return sums_by(rows.strata, len(solved.forms), rows.weight)


def _trace(rows: Results, values: str, most: Integers | None) -> Trace:
    return Trace.of(rows.bands, getattr(rows, values), rows.strata, most)


def misfit(rows: Results, solved: SolvedMap | StrataMaps) -> Misfit:
    errors = np.abs(solved.apply(rows.p, rows.keys, rows.strata)[0] - rows.q)
    strata, count = rows.strata, len(solved.forms)
    return Misfit(
        by_stratum(np.maximum, errors, strata, count).max(axis=1),
        by_stratum(np.add, errors**2, strata, count).sum(axis=1),
        len(errors) * np.bincount(strata, minlength=count).astype(np.float64),
    )


def _limits(
    rows: Results, moves: Matrix, can_rise: Flags, can_fall: Flags, count: int
) -> _Differences:
    """A value that could have risen moved by at least its class's and its row's multipliers.

    One that could have fallen moved by at most those. The row's cancels between the two.
    """
    highs = np.ascontiguousarray(np.where(can_rise, moves, np.inf))
    lows = np.ascontiguousarray(np.where(can_fall, moves, -np.inf))
    return _Differences(least_differences(highs, lows, rows.strata, count))


def _log_ratios(rows: Results, solved: SolvedMap) -> Matrix:
    """A result of 0 may stand for any negligible value."""
    after = np.where(rows.q > 1e-280, rows.q, solved.negligible)
    ratios: Matrix = np.log(after / np.maximum(rows.p, FLOOR))
    return ratios


def _limits_within_knots(rows: Results, solved: SolvedMap) -> _Differences:
    low, high = _own_intervals(rows, solved)
    moves = _log_ratios(rows, solved) if solved.rules.by_factors else rows.q - rows.p
    free = rows.q < high - _NEGLIGIBLE, rows.q > low + _NEGLIGIBLE
    return _limits(rows, moves, *free, len(solved.forms))


def _own_intervals(rows: Results, solved: SolvedMap) -> tuple[Matrix, Matrix]:
    """Within these, the table keeps its order exactly, however thin the knots are."""
    found = solved.intervals(rows.p, rows.keys, rows.strata)
    free = found.on_knots & (found.low <= rows.q) & (rows.q <= found.high)
    return np.where(free, found.low, rows.q), np.where(free, found.high, rows.q)


def _response(rows: Results, solved: SolvedMap) -> Response:
    (low, high), own = _own_intervals(rows, solved), (rows.strata, len(solved.forms))
    q = solved.within(rows.p, rows.strata, low, high)[0]
    rates = ((low < q) & (q < high)) * (q if solved.rules.by_factors else 1.0)
    slopes = trading_slopes(np.ascontiguousarray(rates), rows.weight, *own)
    return Response(by_stratum(np.add, q * rows.weight, *own), slopes)


def _refined(rows: Results, solved: SolvedMap, chosen: Flags) -> Matrix:
    q, places = rows.q.copy(), np.flatnonzero(chosen[rows.strata])
    for at in _blocks(rows, solved):
        if len((own := rows.select(places[at])).strata):
            found = solved.within(own.p, own.strata, *_own_intervals(own, solved))[0]
            q[:, places[at]] = np.minimum(found, 1.0)
    return q


def _pressed(rows: Results, solved: SolvedMap) -> Integers:
    """For each knot of a band, how many values it holds back."""
    found = solved.intervals(rows.p, rows.keys, rows.strata)
    unclipped = solved.within(rows.p, rows.strata, found.low, found.high)[1]
    held = found.first[unclipped < found.low], found.first[unclipped > found.high] + 1
    return np.bincount(np.concatenate(held), minlength=len(solved.cuts))

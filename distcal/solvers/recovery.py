"""Finding the map behind a solved table from its rows alone, whichever solver made it.

Each stratum takes the first form that gives its results again: factors, the affine table, or rows
solved between knots under one multiplier a class. Nothing is assumed, as each form is measured.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import reduce
from operator import add
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.knots import Flags, Trace, by_stratum, least_differences, trading_slopes
from distcal.kernels.newton import Response, step_within
from distcal.problem.chunks import Chunked
from distcal.problem.maps import steepest_slope
from distcal.problem.problem import LEAST_WEIGHT
from distcal.problem.solved_map import Form, Rules, SolvedMap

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


class Stated(NamedTuple):
    """What is known of each stratum before its rows are read."""

    shares: Matrix
    mean_weights: Vector
    raked: Flags
    unmoved: Flags
    most_knots: Integers  # for each class, before they are thinned
    logs: Matrix | None
    """The margins' factors. They speak for the classes that a stratum's rows say nothing about."""


@dataclass(frozen=True)
class Misfit(Mergeable):
    """How far a map is from each stratum's results."""

    largest: Annotated[Vector, np.maximum]
    squares: Vector
    cells: Vector


@dataclass(frozen=True)
class _Outline(Mergeable):
    """Each is strata × classes."""

    weight: Matrix
    before: Matrix
    after: Matrix
    lowest: Annotated[Matrix, np.minimum]
    highest: Annotated[Matrix, np.maximum]
    highest_result: Annotated[Matrix, np.maximum]


@dataclass(frozen=True)
class _Differences(Mergeable):
    most: Annotated[Matrix, np.minimum]
    """[s, j, k] is the most that class k's multiplier can exceed class j's."""


class Recovery:
    """The `map` of some strata, and its `misfit`.

    A table that is only near the optimum may be no function of its scores. If `refine` is set, such
    a stratum is `refined`: its `table` is solved again between its own knots, at no higher cost.
    """

    def __init__(self, rows: Chunked[Results], stated: Stated, rules: Rules, refine: bool) -> None:
        self._rows, self._stated = rows.view(_with_lent_weights, stated.mean_weights), stated
        self.map = SolvedMap.blank(rules, *stated.shares.shape)
        every = np.ones(len(stated.shares), np.bool_)
        self.refined, self.thinned, self._unmeasured = ~every, False, every
        self.misfit = Misfit(*np.zeros((3, len(every))))
        self._describe(self._total(_outline, every))

        self._set(stated.unmoved, Form.UNMOVED, self.map.numbers, ~every[:, None])
        shifted = rules.by_factors and len(stated.shares.T) == 2
        left = self._try_factors((stated.raked | shifted) & ~stated.unmoved) & ~stated.unmoved
        if left.any():
            self._trace(left)
            left &= ~self._try_affine(left)
        if left.any():
            self._find_multipliers(left, refine)
        self.table = rows.view(_refined, self.map, self.refined)
        if self.refined.any():
            self._rows = self._rows.view(_with_results, self.table)
        if left.any() and rules.banded:
            pressed = self._total(_pressed, left) > 0
            self.map = replace(self.map, cuts=_cuts(self.map, pressed))
        self._measure(self._unmeasured | self.refined | (left & rules.banded))

    def _describe(self, found: _Outline) -> None:
        """The affine table, and a first guess at the multipliers."""
        shares, logs = self._stated.shares, self._stated.logs
        means = (found.before / found.weight).clip(found.lowest, found.highest)
        depths = means - found.lowest
        slopes = np.array([steepest_slope(*own)[0] for own in zip(depths, shares, strict=True)])
        self._intercepts = shares - slopes[:, None] * means
        self.map = replace(self.map, slopes=slopes, offsets=self._intercepts.sum(axis=1))
        self._totals, self._shifts = shares * found.weight, found.after / found.weight - means
        self._varies = (found.lowest < found.highest).any(axis=1)
        self._absent = (shares == 0) & (True if logs is None else np.isinf(logs))
        self._dead = self._absent & (found.highest_result <= 10 * _NEGLIGIBLE)
        grown = np.maximum(found.after / found.weight, FLOOR) / np.maximum(means, FLOOR)
        self._logs = np.log(grown)
        if logs is not None:  # Their level is arbitrary, so take that at which rows sum to about 1.
            logs = np.maximum(logs - logs.max(axis=1, keepdims=True).clip(-1e300), -700.0)
            self._logs = logs - np.log((means * np.exp(logs)).sum(axis=1, keepdims=True))

    def _try_factors(self, tried: Flags) -> Flags:
        """Returns the strata that have no form yet. A raked one takes the better of the two."""
        raked, best, least = self._stated.raked, self.map, np.full(len(tried), np.inf)
        for form, floor, dead in (Form.RAKED, 0.0, self._absent), (Form.FLOORED, FLOOR, self._dead):
            if not (asked := tried & (least > _AIM * EXACT)).any():
                break
            limits = self._total(_limits_on_factors, asked, floor, dead)
            self._set(asked, form, _consistent(self._logs, limits), dead)
            error = self._measure(asked).largest
            better = asked & (error < least)
            self.map = best = _with(best, better, form, self.map.numbers)
            least, self._unmeasured = (
                np.where(better, error, least),
                self._unmeasured | asked & ~better,
            )
        # Two float32 columns can disagree on the order, and their shifted table was then repaired.
        return ~raked & (least > (_AIM * EXACT if self.map.rules.banded else _STORAGE_NOISE))

    def _trace(self, chosen: Flags) -> None:
        rows, curves = self._rows.view(_only, chosen), self.map.numbers.size
        if self.map.rules.banded:
            knots = rows.sum(_trace, "q", None).get().knots(curves)
            edges = _edges(rows.sum(_trace, "keys", None).get().values)
            self.map = replace(self.map, knots=knots._replace(keys=edges.repeat(2)))
            self.map = replace(self.map, cuts=knots.values)
        else:
            most = self._stated.most_knots.repeat(self.map.numbers.shape[1])
            found = rows.sum(_trace, "q", most).get()
            self.map, self.thinned = replace(self.map, knots=found.knots(curves)), found.thinned

    def _try_affine(self, left: Flags) -> Flags:
        # Any form fits rows that are all alike, and under KL new rows should then move by factors.
        asked = left & (self._varies | (not self.map.rules.by_factors))
        self._set(asked, Form.AFFINE, self._intercepts, self._dead)
        fits: Flags = asked & (self._measure(asked).largest <= _AIM * EXACT)
        return fits

    def _find_multipliers(self, chosen: Flags, refine: bool) -> None:
        guess = self._logs if self.map.rules.by_factors else self._shifts
        self._set(chosen, Form.KNOTS, guess, self._dead)
        limits = self._total(_limits_within_knots, chosen)
        self._set(chosen, Form.KNOTS, _consistent(guess, limits), self._dead)
        if (loose := self._missing_the_aim(chosen)).any():
            met = self._meet_totals(loose)
            self.refined = self._missing_the_aim(loose) & met & refine

    def _missing_the_aim(self, chosen: Flags) -> Flags:
        aim = _AIM * EXACT if self.map.rules.banded else CLOSE
        return chosen & (self._measure(chosen).largest > aim)

    def _meet_totals(self, chosen: Flags) -> Flags:
        """Newton's method for every chosen stratum at once, and which then meet their totals.

        Many values lie at the very ends of their intervals, where the slopes can vanish. So each
        stratum's steps are damped, as by Levenberg and Marquardt. A damping of 1 is always safe.
        """
        totals, rules = self._totals, self.map.rules
        weights = totals.sum(axis=1, keepdims=True)
        scales = np.maximum(totals, FLOOR * weights) if rules.by_factors else weights + 0 * totals
        best, damping = self.map.numbers.copy(), np.full(len(totals), 1e-3)
        missing, steps = np.full(totals.shape, np.inf), np.zeros(totals.shape)
        slopes, active = np.zeros((*totals.shape, totals.shape[1])), chosen
        record = np.full(len(totals), np.inf)
        for _ in range(_MOST_PASSES):
            found = self._total(_response, active)
            now = totals - found.totals
            # A step that stops short raises the concave dual. Any other must set a record.
            size = (now**2 / scales).sum(axis=1)
            good = active & ((size < record / 4) | ((now * steps).sum(axis=1) > 0))
            record = np.where(good, np.minimum(record, size), record)
            best[good], missing[good] = self.map.numbers[good], now[good]
            slopes[good] = found.slopes[good]
            damping = np.where(good, np.maximum(damping / 5, 1e-12), damping * 8)
            errors = (np.abs(missing) / weights).max(axis=1)
            if not (active := active & (errors > _AIM * rules.tol) & (damping < 1e3)).any():
                break
            for s in np.flatnonzero(active):
                damped = slopes[s] + np.diag(damping[s] * scales[s])
                steps[s] = step_within(damped, missing[s], scales[s], 1.0)
            self.map = replace(self.map, numbers=best + steps * active[:, None])
        self.map = replace(self.map, numbers=best)
        met: Flags = errors <= 0.95 * rules.tol
        return met

    def _measure(self, chosen: Flags) -> Misfit:
        """Bring these strata's misfit up to date."""
        if chosen.any():
            found = astuple(self._total(_misfit, chosen))
            self.misfit = Misfit(*np.where(chosen, found, astuple(self.misfit)))
            self._unmeasured = self._unmeasured & ~chosen
        return self.misfit

    def _set(self, chosen: Flags, form: Form, numbers: Matrix, dead: Flags) -> None:
        self.map = _with(self.map, chosen, form, np.where(dead, -np.inf, numbers))
        self._unmeasured = self._unmeasured | chosen

    def _total(self, function: Callable[..., T], chosen: Flags, *args: Any) -> T:
        """The sum of `function(block, map, *args)` over the rows of the chosen strata."""
        total: T = self._rows.view(_only, chosen).sum(_over_blocks, function, self.map, *args).get()
        return total


def _with(solved: SolvedMap, chosen: Flags, form: Form, numbers: Matrix) -> SolvedMap:
    forms = np.where(chosen, np.uint8(form), solved.forms)
    return replace(solved, forms=forms, numbers=np.where(chosen[:, None], numbers, solved.numbers))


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


def _edges(ranges: Vector) -> Vector:
    """Each band's highest score, raised so that an error in its last digits leaves it there."""
    highest, following = ranges[1::2], np.append(ranges[2::2], 0.0)
    raised = highest * (1 + 1e-12)
    return np.where(raised < following, raised, highest)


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


def _outline(rows: Results, solved: SolvedMap) -> _Outline:
    own, w = (rows.strata, len(solved.forms)), rows.weight
    return _Outline(
        weight=by_stratum(np.add, w[None], *own),
        before=by_stratum(np.add, rows.p * w, *own),
        after=by_stratum(np.add, rows.q * w, *own),
        lowest=by_stratum(np.minimum, rows.p, *own, np.inf),
        highest=by_stratum(np.maximum, rows.p, *own),
        highest_result=by_stratum(np.maximum, rows.q, *own),
    )


def _trace(rows: Results, values: str, most: Integers | None) -> Trace:
    return Trace.of(rows.bands, getattr(rows, values), rows.strata, most)


def _misfit(rows: Results, solved: SolvedMap) -> Misfit:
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


def _log_ratios(rows: Results, solved: SolvedMap, floor: float) -> Matrix:
    """A result of 0 may stand for any negligible value."""
    after = np.where(rows.q > 1e-280, rows.q, solved.negligible if floor else _NEGLIGIBLE)
    ratios: Matrix = np.log(after / np.maximum(rows.p, max(floor, 1e-280)))
    return ratios


def _limits_on_factors(rows: Results, solved: SolvedMap, floor: float, dead: Flags) -> _Differences:
    scaled = (np.maximum(rows.p, floor) > 1e-280) & ~dead[rows.strata].T
    return _limits(
        rows, _log_ratios(rows, solved, floor), scaled, scaled & (rows.q > 1e-280), len(dead)
    )


def _limits_within_knots(rows: Results, solved: SolvedMap) -> _Differences:
    low, high = _own_intervals(rows, solved)
    moves = _log_ratios(rows, solved, FLOOR) if solved.rules.by_factors else rows.q - rows.p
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

"""The sample certificate: a bound on a huge table, from the multipliers of a sample.

The multipliers are zero on every other row, and those rows are in order already. So the column
step needs no sort: between two sampled scores, the other rows can be replaced by their weighted
mean. By convexity that can only lower the bound, so it remains one for the whole table. One pass
finds those means, and they then serve for any multipliers.
"""

from dataclasses import replace
from functools import reduce
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.bins import Marks
from distcal.kernels.strata import one_stratum
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import Engine, OpenEngine, Order
from distcal.problem.maps import AffineMap
from distcal.problem.problem import as_rows
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.certificate import Bound, dual_bound, relative_gap
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Incumbent, StoppingRule
from distcal.solvers.sampling import Sample, sample_problem

_FIRST_ROWS = 200_000
_GROWTH = 4
_GAP_EXPONENT = -0.8  # about the fastest that the gap falls with a sample's rows
_PATIENCE, _PROGRESS = 4, 0.95  # epochs in which the gap must fall to this part of what it was
_LEAST_SWEEPS = 100  # Under large penalties, the first epochs' bounds are worth nothing.


class _WholeTable(NamedTuple):
    """What the task that solves a sample must know of the table."""

    affine: AffineMap
    cost: Vector
    weight: Vector
    order: Order
    distance: Distance
    goal: StoppingRule


def certify(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> None:
    """Offer `best` bounds from samples that grow while that may pay."""
    problem, engine, scores = best.problem, best.problem.engine, best.problem.scores
    # A bound that ignores the order within ties is also one for `stable`, which only adds to it.
    order = Strict("equal" if engine.order.ties == "equal" else "free")
    whole = _WholeTable(
        problem.affine, best.cost, problem.total_weight, order, problem.distance, best.goal
    )
    count = problem.row_count.item()
    most_rows = min(most_rows, max(count // 2, _FIRST_ROWS if count > _FIRST_ROWS else 0))
    rows = min(_FIRST_ROWS, most_rows)
    while True:
        observe(Progress(f"sampling {rows:,} rows"))
        rate = rows / problem.total_weight.item()
        sample = scores.sum(Sample.draw, scores.numbers(), rate, [seed, rows])
        marks = engine.alone(_marks, observe, sample)
        observe(Progress("summing the other rows"))
        histogram = scores.sum(_histogram, scores.numbers(), sample, marks, fan_in=3)
        whole = whole._replace(goal=replace(best.goal, max_iter=best.steps_left))
        bound, sweeps = engine.alone(_solve, observe, sample, rate, marks, histogram, whole).get()
        best.offer_bound(bound)
        best.passes += sweeps
        hope = best.gap * (most_rows / rows) ** _GAP_EXPONENT
        if best.certified or hope > best.goal.gap or not best.steps_left:
            best.sample_rows = rows
            return
        rows = min(_GROWTH * rows, most_rows)


def _marks(open_engine: OpenEngine, observe: Observer, sample: Sample) -> list[Marks]:
    return [Marks.at(keys) for keys in sample.scores.keys]


def _histogram(scores: Scores, chunk: int, sample: Sample, marks: list[Marks]) -> Matrix:
    """Of the rows outside the sample, each class's bins after the last's."""
    weight = scores.weight.copy()
    weight[sample.row[sample.chunk == chunk]] = 0.0
    columns = zip(marks, scores.keys, scores.p, strict=True)
    return np.concatenate([own.histogram(keys, p, weight) for own, keys, p in columns])


def _solve(
    open_engine: OpenEngine,
    observe: Observer,
    sample: Sample,
    rate: float,
    marks: list[Marks],
    histogram: Matrix,
    whole: _WholeTable,
) -> tuple[Bound, Integers]:
    """The table's bound, once it meets the goal or stops rising, and the sweeps that took."""
    sums = as_rows(sample.scores, one_stratum(sample.row), whole.affine).sums / len(marks)
    bins = np.split(histogram, np.cumsum([2 * len(own.keys) + 1 for own in marks]))
    columns = [
        _Column(
            open_engine(_points(sample.scores, j, marks[j], bins[j]), whole.order),
            whole.distance,
            sums,
            share,
        )
        for j, share in enumerate(whole.affine.shares[0])
    ]

    def bound_at(u: Vector) -> Bound:
        return reduce(add, (column.bound(u) for column in columns))

    weighted = sample.scores._replace(weight=sample.design_weights(rate))
    problem = sample_problem(open_engine, weighted, whole.order, whole.distance, whole.affine)
    admm = AdmmSolver(Incumbent(problem, whole.goal), ignore)
    bound = bound_at(np.zeros_like(sums))
    gaps = [relative_gap(whole.cost, bound.value, whole.weight).item()]
    while min(gaps) > whole.goal.gap and admm.best.sweeps_left:
        if admm.best.sweeps >= _LEAST_SWEEPS and has_stalled(gaps):
            break
        admm.rebalance(admm.run_epoch())
        found = bound_at(admm.u.sum(np.multiply, problem.weight_unit).get())
        bound = bound.best(found)
        gaps.append(relative_gap(whole.cost, found.value, whole.weight).item())
        observe(Progress("solving the sample", admm.best.sweeps.item(), min(gaps)))
    return bound, admm.best.sweeps


def has_stalled(gaps: list[float]) -> bool:
    """Whether more epochs are unlikely to pay, given the gap that each has proved.

    The multipliers swing, so an early gap can be low by luck. Gaps that still fall may pass it.
    """
    if len(gaps) <= _PATIENCE or gaps[-1] <= _PROGRESS * gaps[-2]:
        return False
    return min(gaps) > _PROGRESS * min(gaps[:-_PATIENCE])


def _points(sampled: Scores, j: int, marks: Marks, bins: Matrix) -> Scores:
    """Class j of the whole table: the sampled rows at their own weights, then the bins' means."""
    filled = np.flatnonzero(bins[:, 0])
    mass, total = bins[filled].T
    p = np.concatenate([sampled.p[j], total / mass])
    levels = np.concatenate([marks.bins_of(sampled.keys[j]), filled]).astype(np.float64)
    return Scores(p[None], levels[None], np.concatenate([sampled.weight, mass]))


class _Column:
    """One class's term of the bound, which separates by class."""

    def __init__(self, engine: Engine, distance: Distance, sums: Vector, share: float) -> None:
        self._distance = distance
        self._points, self._shares = engine.scores, np.array([[share]])
        self._rows = self._points.map(_as_rows, sums)
        weights = self._rows.view(attrgetter("w"))
        self._isotonic, self._weight = (
            engine.column_step(weights),
            np.array([weights.sum(np.sum).get()]),
        )

    def bound(self, u: Vector) -> Bound:
        padded = self._points.map(_padded, u)
        return dual_bound(
            self._rows, padded, self._isotonic, self._distance, self._shares, self._weight
        )[0]


def _padded(points: Scores, of_sampled_rows: Vector) -> Vector:
    return np.pad(of_sampled_rows, (0, len(points.weight) - len(of_sampled_rows)))


def _as_rows(points: Scores, sums: Vector) -> Rows:
    return Rows(points.p, points.weight, _padded(points, sums), one_stratum(points.weight))

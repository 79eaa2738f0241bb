"""The sample certificate: a bound on a huge table, from the multipliers of a sample.

The multipliers are zero on every other row, and those rows are in order already. So the column
step needs no sort: between two sampled scores, the other rows can be replaced by their weighted
mean. By convexity that can only lower the bound, so it remains one for the whole table. One pass
finds those means, and they then serve for any multipliers.
"""

from dataclasses import replace
from functools import reduce
from itertools import repeat
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.bins import Marks
from distcal.kernels.chains import counting_argsort
from distcal.kernels.strata import one_stratum
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import Engine, OpenEngine, Order
from distcal.problem.maps import AffineMap, limiting_classes
from distcal.problem.problem import as_rows
from distcal.progress import Observer, Progress, ignore
from distcal.solvers.certificate import Bound, dual_bound, relative_gap
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Incumbent, StoppingRule
from distcal.solvers.sampling import Sample, sample_problem

_FIRST_ROWS = 30_000
_LOW_SHARE = 0.3  # of the drawn rows: so many more are the limiting class's lowest
_USUAL_EXPONENT, _BEST_EXPONENT = -0.5, -0.8  # The gap falls with a sample's rows to this power.
_AIM = 0.75  # of the goal, for the next sample's least gap
_LEAST_GROWTH = 2
_BLOCKS = 32  # along each of three classes
_PATIENCE, _PROGRESS = 4, 0.95  # epochs in which the gap must fall to this part of what it was
_FIRST_VERDICT, _LEAST_SWEEPS = 40, 100  # Under large penalties, the first epochs say little.


class _WholeTable(NamedTuple):
    """What the task that solves a sample must know of the table."""

    affine: AffineMap
    cost: Vector
    weight: Vector
    order: Order
    distance: Distance
    goal: StoppingRule


def certify(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> None:
    """Offer `best` bounds from samples, each as large as the last suggests, while that may pay."""
    problem, engine, scores = best.problem, best.problem.engine, best.problem.scores
    # A bound that ignores the order within ties is also one for `stable`, which only adds to it.
    order = Strict("equal" if engine.order.ties == "equal" else "free")
    whole = _WholeTable(
        problem.affine, best.cost, problem.total_weight, order, problem.distance, best.goal
    )
    count = problem.row_count.item()
    is_limiting = np.arange(problem.shares.size) == limiting_classes(
        problem.moments, problem.shares
    )
    # Sweeps across partitions are so dear that even a large sample is worth a small hope.
    part, exponent = (4, _USUAL_EXPONENT) if len(scores) == 1 else (2, _BEST_EXPONENT)
    most_rows = min(most_rows, count // part)
    rows = min(_FIRST_ROWS, most_rows)
    while True:
        observe(Progress(f"sampling {rows:,} rows"))
        rate, more = rows / problem.total_weight.item(), is_limiting * int(_LOW_SHARE * rows)
        sample = scores.sum(Sample.draw, scores.numbers(), rate, [seed, rows], more)
        sample = engine.alone(_in_blocks, observe, sample)
        marks = engine.alone(_marks, observe, sample)
        observe(Progress("summing the other rows"))
        histogram = scores.sum(_histogram, scores.numbers(), sample, marks, fan_in=3)
        whole = whole._replace(goal=replace(best.goal, max_iter=best.steps_left))
        task = sample, rate, marks, histogram, whole
        bound, least_gap, sweeps = engine.alone(_solve, observe, *task).get()
        best.offer_bound(bound)
        best.passes += sweeps
        best.sample_rows, hope = rows, least_gap * (most_rows / rows) ** exponent
        if best.certified or hope > best.goal.gap or rows == most_rows or not best.steps_left:
            return
        growth = (_AIM * best.goal.gap / least_gap) ** (1 / _USUAL_EXPONENT)
        rows = min(int(rows * max(growth, _LEAST_GROWTH)), most_rows)


def _in_blocks(open_engine: OpenEngine, observe: Observer, sample: Sample) -> Sample:
    """Rows with like scores lie together, so that a sweep along a class stays in the cache."""
    blocks = np.zeros(len(sample.row), np.uint32)
    for keys in sample.scores.keys[:3]:
        edges = np.quantile(keys[:: len(keys) // 1_000 + 1], np.arange(1, _BLOCKS) / _BLOCKS)
        blocks = blocks * np.uint32(_BLOCKS) + np.searchsorted(edges, keys).astype(np.uint32)
    return sample.select(counting_argsort(blocks))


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
) -> tuple[Bound, float, Integers]:
    """The table's bound, about the least gap that this sample can prove, and the sweeps taken."""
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
    stood_for = np.stack(list(map(_stood_for, range(len(marks)), marks, bins, repeat(sample))), 1)
    problem.linked_p = problem.rows.map(_near, stood_for / problem.weight_unit, whole.affine)
    admm, goal = AdmmSolver(Incumbent(problem, whole.goal), ignore), whole.goal.gap
    bound, cost = bound_at(np.zeros_like(sums)), admm.best.cost
    gaps = [relative_gap(whole.cost, bound.value, whole.weight).item()]
    while min(gaps) > goal and admm.best.sweeps_left:
        epoch, sweeps = admm.run_epoch(bounds=False), admm.best.sweeps.item()
        if sweeps >= _FIRST_VERDICT or not admm.best.sweeps_left:
            found = bound_at(admm.u.sum(np.multiply, problem.weight_unit).get())
            bound = bound.best(found)
            gaps.append(relative_gap(whole.cost, found.value, whole.weight).item())
            admm.rebalance(epoch._replace(bound=cost * (1 - gaps[-1])))
        observe(Progress("solving the sample", sweeps, min(gaps)))
        # The sample's own optimum shows how near to the affine table's cost its bound can come.
        least = relative_gap(cost, epoch.cost + epoch.infeasibility, problem.total_weight).item()
        if sweeps >= _FIRST_VERDICT and least > _AIM * goal and min(gaps) > 1.5 * goal:
            return bound, min(least / _AIM, *gaps), admm.best.sweeps
        if sweeps >= _LEAST_SWEEPS and has_stalled(gaps):
            break
    return bound, min(gaps), admm.best.sweeps


def _stood_for(j: int, marks: Marks, bins: Matrix, sample: Sample) -> Matrix:
    """Each sampled row's weight and total in class j, with half of the rows on either side."""
    between, (p, keys, weight) = bins[::2], sample.scores
    around = bins[1::2] + (between[:-1] + between[1:]) / 2
    around[0] += between[0] / 2
    around[-1] += between[-1] / 2
    at = marks.bins_of(keys[j]) // 2
    found: Matrix = around[at].T / np.bincount(at)[at] + [weight, weight * p[j]]
    return found


def _near(rows: Rows, stood_for: Matrix, affine: AffineMap) -> Matrix:
    """Scores that pull each sampled value just as the rows that it stands for pull on theirs.

    Under its own scores, chance in the sample would cost the bound more than the sample's size.
    """
    (means,), (shares,), (mass, total) = affine.means, affine.shares, stood_for
    x = affine.apply(rows.p)
    # The class multipliers at the affine table, where the floor of one class takes all the pull.
    floors = np.arange(len(x)) == (x.min(axis=1) / np.where(shares > 0, shares, 1.0)).argmin()
    pull = ((total - mass * x) * (x - shares[:, None])).sum() / mass[0].sum()
    c = (shares - means + pull / max(shares[floors][0], 1e-12) * (1 / len(x) - floors))[:, None]
    near: Matrix = x - c + (total + mass * (c - x)) / rows.w
    return near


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

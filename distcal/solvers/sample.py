"""The sample certificate: a bound on a huge table, from the multipliers of a sample.

The multipliers are zero on every other row, and those rows are in order already. So the column
step needs no sort: between two sampled scores, the other rows can be replaced by their weighted
mean. By convexity that can only lower the bound, so it remains one for the whole table.
"""

from functools import reduce
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.bins import Marks
from distcal.kernels.sums import weighted_sums
from distcal.options import Ties
from distcal.progress import Observer, Progress
from distcal.solvers.admm import Admm
from distcal.solvers.affine import AffineMap
from distcal.solvers.certificate import Bound, dual_bound
from distcal.solvers.engine import OpenEngine, Scores
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.problem import Problem, Rows, rows_of
from distcal.solvers.sampling import Sample

_FIRST_ROWS = 200_000
_GROWTH = 4
_GAP_EXPONENT = -0.8  # about the fastest that the gap falls with a sample's rows
_MOST_SWEEPS = 3_000


class _Solved(NamedTuple):
    """Stays on the cluster."""

    u: Vector  # for each sampled row, in the whole table's units
    marks: list[Marks]


def certify(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> int:
    """Offer `best` bounds from samples that grow while that may pay. Returns the last's rows."""
    problem, engine = best.problem, best.problem.engine
    most_rows = min(most_rows, problem.row_count // 2)
    # A bound that ignores the order within ties is also one for `stable`, which only adds to it.
    ties: Ties = "equal" if engine.ties == "equal" else "free"
    rows = min(_FIRST_ROWS, most_rows)
    while True:
        observe(Progress(f"sampling {rows:,} rows"))
        rate = rows / problem.total_weight
        sample = problem.scores.sum(Sample.draw, problem.scores.numbers(), rate, [seed, rows])
        solved = engine.alone(_solve, observe, sample, rate, problem.affine, ties, best.goal)

        observe(Progress(f"bounding from {rows:,} rows"))
        chunks = problem.scores.numbers()
        histogram = problem.scores.sum(_histogram, chunks, sample, solved, fan_in=3)
        found = engine.alone(_bound, observe, sample, solved, histogram, problem.affine, ties)
        best.offer_bound(found.get())

        hope = best.gap * (most_rows / rows) ** _GAP_EXPONENT
        if best.certified or hope > best.goal.gap:
            return rows
        rows = min(_GROWTH * rows, most_rows)


def _solve(
    open_engine: OpenEngine,
    observe: Observer,
    sample: Sample,
    rate: float,
    affine: AffineMap,
    ties: Ties,
    goal: Goal,
) -> _Solved:
    """Sweep the sample until its bound should do, or is about as high as it will get."""
    weight = sample.standing_weights(rate)
    # With totals moved by this much, the sample's affine table is the whole table's.
    error = weighted_sums(sample.scores.p, weight) / weight.sum() - affine.means
    shares = np.maximum(affine.shares + affine.slope * error, 0.0)
    problem = Problem(open_engine(sample.scores._replace(weight=weight), ties), shares)
    problem.keep_rows()
    # The whole table's gap comes out a little above the sample's, so this aims lower.
    best = Incumbent(problem, Goal(0.7 * goal.gap, goal.tol, min(goal.max_iter, _MOST_SWEEPS)))
    admm = Admm(best, lambda progress: observe(progress._replace(stage="solving the sample")))
    u = admm.u
    while not best.certified and best.sweeps_left:
        standing = admm.run_epoch()
        u = admm.u if standing.bound is best.bound else u
        if admm.is_within(max(0.1 * goal.gap, 0.25 * (best.gap - goal.gap)), standing):
            break
        admm.rebalance(standing)
    multipliers = u.sum(np.multiply, problem.weight_unit).get()
    return _Solved(multipliers, [Marks.at(keys) for keys in sample.scores.keys])


def _histogram(scores: Scores, chunk: int, sample: Sample, solved: _Solved) -> Matrix:
    """Of the rows outside the sample, each class's bins after the last's."""
    weight = scores.weight.copy()
    weight[sample.row[sample.chunk == chunk]] = 0.0
    columns = zip(solved.marks, scores.keys, scores.p, strict=True)
    return np.concatenate([marks.histogram(keys, p, weight) for marks, keys, p in columns])


def _bound(
    open_engine: OpenEngine,
    observe: Observer,
    sample: Sample,
    solved: _Solved,
    histogram: Matrix,
    affine: AffineMap,
    ties: Ties,
) -> Bound:
    """The dual value separates by class, and each class is one column of points."""
    sums = rows_of(sample.scores, affine).sums / len(solved.marks)
    ends = np.cumsum([2 * len(marks.keys) + 1 for marks in solved.marks])
    bounds = []
    for j, bins in enumerate(np.split(histogram, ends[:-1])):
        filled = np.flatnonzero(bins[:, 0])
        mass, total = bins[filled].T
        p = np.concatenate([sample.scores.p[j], total / mass])[None]
        levels = np.concatenate([solved.marks[j].bins_of(sample.scores.keys[j]), filled])
        weight = np.concatenate([sample.scores.weight, mass])
        engine = open_engine(Scores(p, levels[None].astype(np.float64), weight), ties)
        rows = engine.scores.map(_padded_rows, sums)
        u = engine.scores.map(_padded, solved.u)
        isotonic = engine.isotonic(rows.view(attrgetter("w")))
        bounds.append(dual_bound(rows, u, isotonic, affine.shares[j : j + 1], weight.sum()))
    return reduce(add, bounds)


def _padded(points: Scores, of_sampled_rows: Vector) -> Vector:
    return np.pad(of_sampled_rows, (0, len(points.weight) - len(of_sampled_rows)))


def _padded_rows(points: Scores, sums: Vector) -> Rows:
    return Rows(points.p, points.weight, _padded(points, sums))

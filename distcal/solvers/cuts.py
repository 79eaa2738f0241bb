"""A huge table's bands, solved through the cuts of a sample.

Under fixed cuts, each row is a small problem of its own, and one number a class meets the totals.
A sample's best cuts are nearly the table's, but leave some rows no way to reach their sums. So the
rows with least room join the sample, until every row has room. The sample's multipliers then
correct the rows' own, and one column step on the whole table turns them into a true bound.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.hashing import group_identical
from distcal.kernels.order import Order
from distcal.kernels.sums import weighted_sums
from distcal.progress import Observer, Progress
from distcal.solvers import admm
from distcal.solvers.affine import AffineMap
from distcal.solvers.certificate import lower_bound
from distcal.solvers.engine import OpenEngine, Scores
from distcal.solvers.incumbent import Goal, Incumbent
from distcal.solvers.problem import Rows
from distcal.solvers.sampling import Sample, standing_problem
from distcal.solvers.totals import Response, meet_totals

_RANDOM_ROWS = 100_000
_TIGHT_PER_RANDOM = 0.2
_ROUNDS = 8
_GAP_SHARE = 0.4  # of the goal, for the sample's own solve; sampling error takes the rest
_LARGEST_STEP, _TOTAL_PASSES = 0.05, 30


@dataclass(frozen=True)
class _Tight:
    """The rows with least room, one for each combination of bands. Mergeable."""

    scores: Scores
    ids: Integers
    margins: Vector
    most: int

    @classmethod
    def of(cls, rows: Rows, bands: Bands, chunk: int, cuts: Cuts, most: int) -> "_Tight":
        margins, wanted = boxes.margins(bands, cuts, rows.sums), 2 * most
        while True:
            few = np.arange(len(margins))
            if wanted < len(margins):
                few = np.sort(np.argpartition(margins, wanted)[:wanted])
            scores = Scores(rows.p.take(few, 1), bands.take(few, 1).astype(float), rows.w[few])
            found = cls(scores, _ids(chunk, few), margins[few], most)._thinned()
            if len(found.ids) == most or wanted >= len(margins):
                return found
            wanted *= 8

    def __add__(self, other: "_Tight") -> "_Tight":
        scores = Scores.concatenate([self.scores, other.scores])
        ids, margins = np.append(self.ids, other.ids), np.append(self.margins, other.margins)
        return _Tight(scores, ids, margins, self.most)._thinned()

    def _thinned(self) -> "_Tight":
        order = np.argsort(self.margins, kind="stable")
        firsts = group_identical(self.scores.keys.take(order, axis=1))[0]
        kept = order[np.sort(firsts)[: self.most]]
        return _Tight(self.scores.select(kept), self.ids[kept], self.margins[kept], self.most)


class _Solved(NamedTuple):
    cuts: Cuts
    c: Vector
    ids: Integers
    excess: Vector
    """Each sampled row's multiplier, less what the cuts alone explain: the price of its room."""


def solve(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> int:
    """Offer `best` a table and a bound, if the rounds settle. Returns the sample's random rows."""
    problem, engine, tol = best.problem, best.problem.engine, best.goal.working_tol
    assert engine.banding is not None
    count = engine.banding.count
    random_rows = min(_RANDOM_ROWS, most_rows // 3, problem.row_count // 2)
    observe(Progress(f"sampling {random_rows:,} rows"))
    problem.keep_rows()
    rows, bands, rate = problem.rows, engine.bands, random_rows / problem.total_weight
    sample = rows.view(_banded, bands).sum(Sample.draw, rows.numbers(), rate, [seed]).get()
    scores = sample.scores
    cuts = boxes.cuts_between(problem.affine.apply(scores.p), scores.keys.astype(np.uint16), count)
    goal = Goal(_GAP_SHARE * best.goal.gap, best.goal.tol / 2, best.goal.max_iter)
    tight: list[_Tight] = []
    solved = None
    while True:
        observe(Progress("finding the rows with least room"))
        most = int(_TIGHT_PER_RANDOM * random_rows)
        tight.append(rows.sum(_Tight.of, bands, rows.numbers(), cuts, most).get())
        if solved is not None and tight[-1].margins[0] >= -tol:
            _offer(best, solved, observe)
            return random_rows
        if len(tight) > _ROUNDS:
            return random_rows
        standing = _standing(sample, rate, tight)
        solved = engine.alone(_solve, observe, *standing, problem.affine, goal, count).get()
        cuts = solved.cuts


def _offer(best: Incumbent, solved: _Solved, observe: Observer) -> None:
    problem, cuts = best.problem, solved.cuts
    rows, bands = problem.rows, problem.engine.bands
    observe(Progress("meeting the totals"))
    tolerance = best.goal.working_tol * problem.total_weight / 2

    def respond(c: Vector) -> Response:
        return rows.sum(_response, bands, cuts, c).get()

    c, met = meet_totals(respond, problem.totals, solved.c, tolerance, _LARGEST_STEP, _TOTAL_PASSES)
    if not met:
        return
    shifts = rows.map(_shifts, bands, cuts, c)
    best.offer_table(rows.view(attrgetter("p")).view(boxes.boxed, bands, cuts, c, shifts), "cuts")
    observe(Progress("bounding the whole table"))
    best.offer_bound(lower_bound(problem, rows.map(_multipliers, shifts, rows.numbers(), solved)))


def _standing(sample: Sample, rate: float, tight: list[_Tight]) -> tuple[Scores, Integers]:
    """The sample with the tight rows, which stand for themselves alone."""
    drawn = sample.scores._replace(weight=sample.standing_weights(rate))
    scores = Scores.concatenate([*(found.scores for found in tight), drawn])
    every = np.concatenate([*(found.ids for found in tight), _ids(sample.chunk, sample.row)])
    ids, firsts = np.unique(every, return_index=True)
    return scores.select(firsts), ids


def _solve(
    open_engine: OpenEngine,
    observe: Observer,
    standing: Scores,
    ids: Integers,
    affine: AffineMap,
    goal: Goal,
    count: int,
) -> _Solved:
    problem = standing_problem(open_engine, standing, Order("free"), affine)
    best = Incumbent(problem, goal)
    solver = admm.solve(best, lambda at: observe(at._replace(stage="solving the sample")))
    x, u, c = (part.sum(np.asarray).get() for part in (best.table, solver.u, solver.c))
    bands = standing.keys.astype(np.uint16)
    cuts = boxes.cuts_between(x, bands, count)
    explained = standing.weight * problem.rows.sum(_shifts, bands, cuts, c).get()
    return _Solved(cuts, c, ids, u * problem.weight_unit - explained)


def _ids(chunk: int | Integers, row: Integers) -> Integers:
    return (np.asarray(chunk, np.int64) << 32) + row


def _banded(rows: Rows, bands: Bands) -> Scores:
    return Scores(rows.p, bands.astype(np.float64), rows.w)


def _shifts(rows: Rows, bands: Bands, cuts: Cuts, c: Vector) -> Vector:
    return boxes.row_shifts(rows.p, bands, cuts, c, rows.sums)


def _response(rows: Rows, bands: Bands, cuts: Cuts, c: Vector) -> Response:
    x: Matrix = boxes.boxed(rows.p, bands, cuts, c, _shifts(rows, bands, cuts, c))
    return Response(weighted_sums(x, rows.w), boxes.slopes_of_totals(x, bands, cuts, rows.w))


def _multipliers(rows: Rows, shifts: Vector, chunk: int, solved: _Solved) -> Vector:
    u, own = rows.w * shifts, solved.ids >> 32 == chunk
    u[solved.ids[own] - _ids(chunk, np.zeros(1, np.int64))] += solved.excess[own]
    return u

"""A huge table's bands, solved through the cuts of a sample.

Under fixed cuts, each row is a small problem of its own, and one number a class meets the totals.
A sample's best cuts are nearly the table's, but leave some rows no way to reach their sums. So the
rows with least margin join the sample, until none is negative. The sample's multipliers then
correct the rows' own, and one column step on the whole table turns them into a true bound.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.sums import weighted_sums
from distcal.problem.affine import AffineMap
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import OpenEngine
from distcal.progress import Observer, Progress
from distcal.projections.orders import Strict
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Goal, Incumbent, WarmStart
from distcal.solvers.newton import Response, meet_totals
from distcal.solvers.sampling import Sample, TightRows, row_ids, sample_problem

_FIRST_ROWS, _GROWTH = 50_000, 4
_TIGHT_PER_RANDOM = 0.2  # rows that each round adds
_ROUNDS = 8
_GAP_SHARE = 0.3  # of the goal, for the sample's own solve; sampling error takes the rest
_ROUGH_GAP, _LEAST_GAP = 0.05, 3e-4
_RHO_BACK = 3  # New rows must be free to move, so a round's penalties begin below the last's.
_LOOSE = 0.15  # of the median row's margin
_LARGEST_STEP, _TOTAL_PASSES = 0.05, 30


class _SampleSolution(NamedTuple):
    cuts: Cuts
    c: Vector
    ids: Integers
    excess: Vector
    """Each sampled row's multiplier, less what the cuts alone explain."""
    rho: float


class _SampleTask(NamedTuple):
    """What the task that solves a sample must know of the table."""

    affine: AffineMap
    distance: Distance
    bands: int
    goal: Goal


def solve(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> None:
    """Offer `best` tables and bounds from samples that grow."""
    best.problem.keep_rows()
    most_rows = min(most_rows, best.problem.row_count) // 2
    rounds = _Rounds(best, seed, observe)
    rows, gap = min(_FIRST_ROWS, most_rows), _GAP_SHARE * best.goal.gap
    while (solved := rounds.settle(rows, gap)) is not None:
        _offer(best, solved, observe)
        if best.certified or best.gap * rows / most_rows > best.goal.gap or rows == most_rows:
            break
        rows, gap = min(_GROWTH * rows, most_rows), gap / 2
    best.sample_rows = rows


class _Rounds:
    """Solving a sample and finding the tightest rows, in turn. Each solve begins at the last."""

    def __init__(self, best: Incumbent, seed: int, observe: Observer) -> None:
        self._best, self._seed, self._observe = best, seed, observe
        self._tight: list[TightRows] = []
        self._solved: _SampleSolution | None = None

    def settle(self, random_rows: int, gap: float) -> _SampleSolution | None:
        """Cuts that let every row reach its sum, or None if the rounds run out."""
        problem, goal, observe = self._best.problem, self._best.goal, self._observe
        assert problem.engine.banding is not None
        rows, count = problem.rows, problem.engine.banding.count
        observe(Progress(f"sampling {random_rows:,} rows"))
        rate, seed = random_rows / problem.total_weight, [self._seed, random_rows]
        banded = rows.view(_banded, problem.engine.bands)
        sample = banded.sum(Sample.draw, rows.numbers(), rate, seed).get()
        if self._solved is None:
            start = problem.affine.apply(sample.scores.p)
            self._least_margin(boxes.cuts_between(start, _bands(sample.scores), count), random_rows)
        whole = _SampleTask(
            problem.affine,
            problem.distance,
            count,
            Goal(max(gap, _LEAST_GAP), goal.tol / 2, goal.max_iter),
        )
        for _ in range(_ROUNDS):
            task = *_with_tight_rows(sample, rate, self._tight), whole, self._solved
            rough = self._solved is None
            self._solved = problem.engine.alone(_solve, observe, *task).get()
            margin = self._least_margin(self._solved.cuts, random_rows)
            if margin >= -goal.working_tol and not rough:
                return self._solved
        return None

    def _least_margin(self, cuts: Cuts, random_rows: int) -> float:
        """The least margin of any row. The tightest rows join the sample."""
        self._observe(Progress("finding the tightest rows"))
        problem, most = self._best.problem, int(_TIGHT_PER_RANDOM * random_rows)
        rows, bands = problem.rows, problem.engine.bands
        self._tight.append(rows.sum(TightRows.of, bands, rows.numbers(), cuts, most).get())
        return float(self._tight[-1].margins[0])


def _offer(best: Incumbent, solved: _SampleSolution, observe: Observer) -> None:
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
    table = rows.view(attrgetter("p")).view(boxes.boxed, bands, cuts, c, shifts)
    best.offer_table(table, "cuts")
    observe(Progress("bounding the whole table"))
    u = rows.map(_multipliers, shifts, rows.view(_own_ids, rows.numbers()), solved)
    best.offer_multipliers(u)
    best.warm_start = None if best.certified else WarmStart(table, u, c, solved.rho / _RHO_BACK)


def _with_tight_rows(
    sample: Sample, rate: float, tight: list[TightRows]
) -> tuple[Scores, Integers]:
    """The sample with the tight rows, which stand for themselves alone."""
    drawn = sample.scores._replace(weight=sample.design_weights(rate))
    scores = Scores.concatenate([*(found.scores for found in tight), drawn])
    every = np.concatenate([*(found.ids for found in tight), row_ids(sample.chunk, sample.row)])
    ids, firsts = np.unique(every, return_index=True)
    return scores.select(firsts), ids


def _solve(
    open_engine: OpenEngine,
    observe: Observer,
    weighted: Scores,
    ids: Integers,
    whole: _SampleTask,
    last: _SampleSolution | None,
) -> _SampleSolution:
    problem = sample_problem(open_engine, weighted, Strict("free"), whole.distance, whole.affine)
    rows, bands, unit = problem.rows, _bands(weighted), problem.weight_unit
    best = Incumbent(problem, whole.goal)
    if last is not None:
        shifts = rows.map(_shifts, bands, last.cuts, last.c)
        z = rows.view(attrgetter("p")).map(boxes.boxed, bands, last.cuts, last.c, shifts)
        u = rows.map(_multipliers, shifts, ids, last._replace(excess=last.excess / unit))
        best.warm_start = WarmStart(z, u, last.c, last.rho / _RHO_BACK)
    admm = AdmmSolver(best, lambda at: observe(at._replace(stage="solving the sample")))
    if last is not None:
        admm.solve()
    else:  # This round only has to show which rows are tight.
        while best.sweeps_left and not admm.is_within(_ROUGH_GAP, epoch := admm.run_epoch()):
            admm.rebalance(epoch)
    table = admm.next_x() if last is None else best.table
    x, smoothed, c = (part.sum(np.asarray).get() for part in (table, admm.u, admm.c))
    cuts = boxes.cuts_between(x, bands, whole.bands)
    excess = unit * smoothed - weighted.weight * rows.sum(_shifts, bands, cuts, c).get()
    margins = rows.sum(_margins, bands, cuts).get()
    excess[margins > _LOOSE * np.median(margins)] = 0.0  # There it is the solver's noise.
    return _SampleSolution(cuts, c, ids, excess, admm.schedule.rho)


def _bands(scores: Scores) -> Bands:
    return scores.keys.astype(np.uint16)


def _own_ids(rows: Rows, chunk: int) -> Integers:
    return row_ids(chunk, np.arange(len(rows.w)))


def _banded(rows: Rows, bands: Bands) -> Scores:
    return Scores(rows.p, bands.astype(np.float64), rows.w)


def _margins(rows: Rows, bands: Bands, cuts: Cuts) -> Vector:
    return boxes.margins(bands, cuts, rows.sums)


def _shifts(rows: Rows, bands: Bands, cuts: Cuts, c: Vector) -> Vector:
    return boxes.row_shifts(rows.p, bands, cuts, c, rows.sums)


def _response(rows: Rows, bands: Bands, cuts: Cuts, c: Vector) -> Response:
    x: Matrix = boxes.boxed(rows.p, bands, cuts, c, _shifts(rows, bands, cuts, c))
    return Response(weighted_sums(x, rows.w), boxes.slopes_of_totals(x, bands, cuts, rows.w))


def _multipliers(rows: Rows, shifts: Vector, ids: Integers, solved: _SampleSolution) -> Vector:
    """`ids` rise, and are these rows'."""
    u, at = rows.w * shifts, np.searchsorted(ids, solved.ids)
    own = np.append(ids, -1)[at] == solved.ids
    u[at[own]] += solved.excess[own]
    return u

"""A huge table's bands, solved through the cuts of a sample.

Under fixed cuts, each row is a small problem of its own, and one number a class meets the totals.
A sample's best cuts are nearly the table's, but leave some rows no way to reach their sums. So the
rows with least leeway join the sample, until none is negative. The sample's multipliers then
correct the rows' own, and one column step on the whole table turns them into a true bound.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.boxes import BandRanges
from distcal.kernels.strata import one_stratum
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import OpenEngine
from distcal.problem.maps import AffineMap
from distcal.progress import Observer, Progress
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.fixed_cuts import FixedCuts, cuts_of
from distcal.solvers.incumbent import Incumbent, StoppingRule, WarmStart
from distcal.solvers.sampling import Sample, TightRows, row_ids, sample_problem

_FIRST_ROWS, _GROWTH = 50_000, 4
_TIGHT_PER_RANDOM = 0.2  # rows that each round adds
_ROUNDS = 8
_GAP_SHARE = 0.3  # of the goal, for the sample's own solve; sampling error takes the rest
_ROUGH_GAP, _LEAST_GAP = 0.05, 3e-4
_RHO_BACK = 3  # New rows must be free to move, so a round's penalties begin below the last's.
_STEPS_TO_AFFINE = (0.01, 0.04, 0.16, 0.64)
_LOOSE = 0.15  # of the median row's leeway


class _SampleSolution(NamedTuple):
    fixed: FixedCuts
    ids: Integers
    excess: Vector
    """Each sampled row's multiplier, less what the cuts alone explain."""
    rho: float
    steps: int


class _SampleTask(NamedTuple):
    """What the task that solves a sample must know of the table."""

    affine: AffineMap
    distance: Distance
    bands: int
    goal: StoppingRule


def solve(best: Incumbent, most_rows: int, seed: int, observe: Observer) -> None:
    """Offer `best` tables and bounds from samples that grow."""
    best.problem.keep_rows()
    most_rows = min(most_rows, best.problem.row_count.item()) // 2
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
        rate, seed = random_rows / problem.total_weight.item(), [self._seed, random_rows]
        banded = rows.view(_banded, problem.engine.bands)
        sample = banded.sum(Sample.draw, rows.numbers(), rate, seed).get()
        if self._solved is None:
            start = problem.affine.apply(sample.scores.p)
            self._least_leeway(
                BandRanges.of(start, _bands(sample.scores), one_stratum(start), count).cuts(),
                random_rows,
            )
        for _ in range(_ROUNDS):
            if not self._best.sweeps_left:
                break
            own_goal = StoppingRule(max(gap, _LEAST_GAP), goal.tol / 2, self._best.sweeps_left)
            whole = _SampleTask(problem.affine, problem.distance, count, own_goal)
            task = *_with_tight_rows(sample, rate, self._tight), whole, self._solved
            rough = self._solved is None
            self._solved = problem.engine.alone(_solve, observe, *task).get()
            self._best.passes += self._solved.steps
            leeway = self._least_leeway(self._solved.fixed.cuts, random_rows)
            if leeway >= -goal.working_tol and not rough:
                return self._solved
        return None

    def _least_leeway(self, cuts: Cuts, random_rows: int) -> float:
        """The least leeway of any row. The tightest rows join the sample."""
        self._observe(Progress("finding the tightest rows"))
        problem, most = self._best.problem, int(_TIGHT_PER_RANDOM * random_rows)
        rows, bands = problem.rows, problem.engine.bands
        self._tight.append(rows.sum(TightRows.of, bands, rows.numbers(), cuts, most).get())
        return float(self._tight[-1].leeway[0])


def _offer(best: Incumbent, solved: _SampleSolution, observe: Observer) -> None:
    problem, rows = best.problem, best.problem.rows
    observe(Progress("meeting the totals"))
    if (fixed := _meeting_totals(best, solved.fixed, best.goal.working_tol / 2)) is None:
        return
    table, u = fixed.solve_rows(problem, problem.engine.bands)
    best.offer_table(table, fixed.formula(problem))
    observe(Progress("bounding the whole table"))
    best.offer_multipliers(u := u.map(_with_excess, rows.view(_own_ids, rows.numbers()), solved))
    start = WarmStart(table, u, fixed.c, solved.rho / _RHO_BACK)
    best.warm_start = None if best.certified else start


def _meeting_totals(best: Incumbent, fixed: FixedCuts, tol: float) -> FixedCuts | None:
    """Narrow bands may leave the totals out of reach. The affine table's cuts never do."""
    affine = None
    for step in 0.0, *_STEPS_TO_AFFINE:
        cuts = fixed.cuts if affine is None else (1 - step) * fixed.cuts + step * affine
        found, met = fixed._replace(cuts=cuts).meeting_totals(best, tol)
        if met:
            return found
        if affine is None:
            affine = cuts_of(best.problem, best.problem.mapped(best.problem.affine))
    return None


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
    rows, bands, unit = problem.rows, problem.engine.scores.map(_bands), problem.weight_unit
    best = Incumbent(problem, whole.goal)
    if last is not None:
        z, u = last.fixed.solve_rows(problem, bands)
        u = u.map(_with_excess, ids, last._replace(excess=last.excess / unit))
        best.warm_start = WarmStart(z, u, last.fixed.c, last.rho / _RHO_BACK)
    admm = AdmmSolver(best, lambda at: observe(at._replace(stage="solving the sample")))
    if last is not None:
        admm.solve()
    else:  # This round only has to show which rows are tight.
        while best.sweeps_left and not admm.is_within(_ROUGH_GAP, epoch := admm.run_epoch()):
            admm.rebalance(epoch)
    table = admm.next_x() if last is None else best.table
    fixed = FixedCuts(
        table.sum(BandRanges.of, bands, problem.engine.ends, whole.bands).get().cuts(), admm.c
    )
    excess = unit * admm.u.sum(np.subtract, fixed.solve_rows(problem, bands)[1]).get()
    leeway = rows.sum(_leeway, bands, fixed.cuts).get()
    excess[leeway > _LOOSE * np.median(leeway)] = 0.0  # There it is the solver's noise.
    return _SampleSolution(
        fixed,
        ids,
        excess,
        admm.schedule.rho.item(),
        (best.iterations + best.feasibility_sweeps).item(),
    )


def _bands(scores: Scores) -> Bands:
    return scores.keys.astype(np.uint16)


def _own_ids(rows: Rows, chunk: int) -> Integers:
    return row_ids(chunk, np.arange(len(rows.w)))


def _banded(rows: Rows, bands: Bands) -> Scores:
    return Scores(rows.p, bands.astype(np.float64), rows.w)


def _leeway(rows: Rows, bands: Bands, cuts: Cuts) -> Vector:
    return boxes.leeway(boxes.Intervals.between(cuts, bands, rows.ends), rows.sums)


def _with_excess(u: Vector, ids: Integers, solved: _SampleSolution) -> Vector:
    """`ids` rise, and are these rows'."""
    u, at = u.copy(), np.searchsorted(ids, solved.ids)
    own = np.append(ids, -1)[at] == solved.ids
    u[at[own]] += solved.excess[own]
    return u

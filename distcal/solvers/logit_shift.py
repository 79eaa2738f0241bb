"""Two classes under Kullback-Leibler divergence. Raking then keeps the order, and so is exact."""

import math
from operator import attrgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.maps import LogitShift
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import bound_without_order
from distcal.solvers.incumbent import Incumbent

_MOST_REPAIRS = 200


def solve(best: Incumbent, observe: Observer) -> None:
    """Make the shifted table the result."""
    observe(Progress("shifting the logits"))
    problem = best.problem
    if not problem.shares.all():  # The other class takes everything, as in the affine table.
        u = problem.rows.view(_raising_to_one, int(problem.shares.argmax()))
        best.offer_bound(bound_without_order(problem, u))
        return
    raking = best.raking
    best.offer_bound(bound_without_order(problem, raking.u))
    for floor in 0.0, FLOOR:  # Zeros rise only if the totals need them to.
        shift = LogitShift(math.exp(raking.c[0] - raking.c[1]), floor)
        table = problem.engine.scores.view(attrgetter("p")).view(shift.apply)
        if problem.error(problem.residuals(table)) <= best.goal.working_tol:
            best.impose_table(table, "logit_shift")
            best.map = shift
            return
    _repair_noise(best)


def _raising_to_one(rows: Rows, j: int) -> Vector:
    """The multipliers at which class j fills every row."""
    u: Vector = -rows.w * np.log(np.maximum(rows.p[j], FLOOR))
    return u


def _repair_noise(best: Incumbent) -> None:
    """Two float32 columns do not quite sum to 1, and can disagree on the order of close rows.

    So the raked table is put in order, and back to sums of 1, until it misses them by no more than
    the scores do.
    """
    problem, table = best.problem, best.raking.table
    lowest, highest = _range_of_sums(problem.rows.view(attrgetter("p")))
    mean_sum, column_step = problem.moments.mean.sum(), problem.column_step()
    allowed = best.goal.working_tol + max(highest - mean_sum, mean_sum - lowest)
    for _ in range(_MOST_REPAIRS):
        ordered = column_step(table).map(np.maximum, 0.0)
        lowest, highest = _range_of_sums(ordered)
        if max(highest - 1, 1 - lowest) <= allowed:
            best.impose_table(ordered, "logit_shift")
            return
        table = ordered.view(_nearer_sums_of_one, allowed / 2)


def _range_of_sums(table: Chunked[Matrix]) -> tuple[float, float]:
    ends = table.sum(_extreme_sums).get()
    return min(ends), max(ends)


def _extreme_sums(q: Matrix) -> list[float]:
    sums = q.sum(axis=0)
    return [float(sums.min()), float(sums.max())] if len(sums) else []


def _nearer_sums_of_one(q: Matrix, allowed: float) -> Matrix:
    """Only a row that misses by over `allowed` moves, so that small values keep their digits."""
    miss = 1 - q.sum(axis=0)
    moved: Matrix = q + (miss - miss.clip(-allowed, allowed)) / 2
    return moved

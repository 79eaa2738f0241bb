"""Two classes under Kullback-Leibler divergence. Raking then keeps the order, and so is exact."""

from operator import attrgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.factors import FLOOR
from distcal.kernels.strata import by_row
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.formula import Form, Formula, logit_shift
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import bound_without_order
from distcal.solvers.incumbent import Incumbent

_MOST_REPAIRS = 200


def solve(best: Incumbent, observe: Observer) -> None:
    """Make the shifted table the result."""
    observe(Progress("shifting the logits"))
    has_both = best.problem.shares.min(axis=1) > 0
    if not has_both.all():  # The other class takes everything, as in the affine table.
        u = best.problem.rows.view(_raising_to_one, best.problem.shares > 0)
        best.offer_bound(bound_without_order(best.problem, u))
    if has_both.any():
        with best.within(has_both) as (own,):
            _shift(own)


def _shift(best: Incumbent) -> None:
    problem, raking, left = best.problem, best.raking, np.ones(best.problem.strata, np.bool_)
    best.offer_bound(bound_without_order(problem, raking.u))
    for form in Form.SHIFTED, Form.SHIFTED_FLOORED:  # Zeros rise only if the totals need them to.
        formula = Formula.of(form, raking.c)
        table = problem.mapped(logit_shift(formula.forms, formula.numbers))
        met = left & (problem.error(problem.residuals(table)) <= best.goal.working_tol)
        if met.any():
            best.impose_table(table, formula, met)
        if not (left := left & ~met).any():
            return
    for stratum in np.flatnonzero(left):
        with best.within(np.arange(len(left)) == stratum) as (own,):
            _repair_noise(own)


def _raising_to_one(rows: Rows, has_total: Matrix) -> Vector:
    """The multipliers at which the one class that has a total fills every row."""
    u: Vector = -rows.w * np.log(np.maximum((rows.p * by_row(has_total, rows.ends)).max(0), FLOOR))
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
            best.impose_table(ordered, Formula.of(Form.BY_ROW, best.raking.c))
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

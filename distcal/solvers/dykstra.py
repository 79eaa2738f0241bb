"""Dykstra's alternating projections: Algorithms 1 and 2 of Sood's paper, with row weights.

The iterate and its two corrections always sum to p, so the column correction v is the whole state,
and a sweep is a proximal gradient step on it. That is what allows momentum.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.simplex import thresholds
from distcal.kernels.sums import dot, weighted_sums
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import lower_bound
from distcal.solvers.engine import Chunked
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.journal import Parts
from distcal.solvers.problem import Problem, Rows

_SWEEPS_BETWEEN_CHECKS = 20


class RowStep(NamedTuple):
    """A chunk after the row projection."""

    v: Matrix  # the last sweep's column correction
    v_ahead: Matrix  # the same with momentum, which the row projection used
    pace: float  # Nesterov's sequence, the same in every chunk
    column_input: Matrix
    u: Vector  # the rows' multipliers


class ColumnStep(NamedTuple):
    """A chunk after the column projection."""

    q: Matrix
    v: Matrix


def solve(best: Incumbent, momentum: bool, observe: Observer) -> None:
    """Sweep until the iterate measures feasible and certified, never because it stopped moving.

    At the iteration limit the result is the last iterate, which may miss its sums and totals.
    """
    problem = best.problem
    saved = best.take_resumed()
    step = first_row_step(problem) if saved is None else _from_parts(problem, saved.parts)
    while True:
        count = min(_SWEEPS_BETWEEN_CHECKS, best.sweeps_left)
        step, q, u = run_sweeps(problem, step, momentum, count)
        best.sweeps += count
        residuals = problem.residuals(q)
        feasible = problem.error(residuals) <= best.goal.working_tol
        observe(Progress("solving with dykstra", best.sweeps, None, residuals.row_error))
        if feasible or not best.sweeps_left:
            best.offer_bound(lower_bound(problem, u))
            best.impose_table(q, "dykstra")
            if best.certified or not best.sweeps_left:
                return
        step = _from_parts(problem, best.save({}, _as_parts(step)))


def first_row_step(problem: Problem) -> Chunked[RowStep]:
    return problem.rows.map(_first_row_step)


def run_sweeps(
    problem: Problem, step: Chunked[RowStep], momentum: bool, count: int
) -> tuple[Chunked[RowStep], Chunked[Matrix], Chunked[Vector]]:
    """The next row step, the last column step's table clipped at 0, and the rows' multipliers."""
    rows, isotonic = problem.rows, problem.isotonic()
    for _ in range(count):
        last = step
        shift = rows.sum(_shift, last, problem.shares, problem.total_weight)
        fit = isotonic(last.view(attrgetter("column_input")))
        columns = last.map(_column_step, fit, shift)
        overshoot = rows.sum(_overshoot, last, columns) if momentum else math.inf
        step = rows.map(_next_row_step, last, columns, overshoot)
    return step, columns.view(_clipped), last.view(attrgetter("u"))


def _as_parts(step: Chunked[RowStep]) -> Parts:
    return {name: step.view(attrgetter(name)) for name in ("v", "v_ahead", "pace")}


def _from_parts(problem: Problem, parts: Parts) -> Chunked[RowStep]:
    return problem.rows.map(_project_rows, parts["v"], parts["v_ahead"], parts["pace"].view(float))


def _first_row_step(rows: Rows) -> RowStep:
    zero = np.zeros_like(rows.p)
    return _project_rows(rows, zero, zero, 1.0)


def _next_row_step(rows: Rows, last: RowStep, columns: ColumnStep, overshoot: float) -> RowStep:
    if overshoot > 0:
        return _project_rows(rows, columns.v, columns.v, 1.0)
    pace = (1 + math.sqrt(1 + 4 * last.pace**2)) / 2
    ahead = columns.v + (last.pace - 1) / pace * (columns.v - last.v)
    return _project_rows(rows, columns.v, ahead, pace)


def _project_rows(rows: Rows, v: Matrix, v_ahead: Matrix, pace: float) -> RowStep:
    y = rows.p - v_ahead
    threshold = thresholds(y, rows.sums)
    return RowStep(v, v_ahead, pace, np.maximum(y - threshold, 0.0) + v_ahead, -rows.w * threshold)


def _shift(rows: Rows, step: RowStep, shares: Vector, total_weight: float) -> Vector:
    """Algorithm 2's global shift. PAV keeps a column's total, so this need not wait for it."""
    return weighted_sums(shares[:, None] - step.column_input, rows.w) / total_weight


def _column_step(step: RowStep, fit: Matrix, shift: Vector) -> ColumnStep:
    q = fit + shift[:, None]
    return ColumnStep(q, step.column_input - q)


def _overshoot(rows: Rows, step: RowStep, columns: ColumnStep) -> float:
    """Positive when the sweep pulled against the momentum, which then restarts."""
    return dot(((step.v_ahead - columns.v) * (columns.v - step.v)).sum(axis=0), rows.w)


def _clipped(step: ColumnStep) -> Matrix:
    return np.maximum(step.q, 0.0)

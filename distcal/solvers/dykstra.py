"""Dykstra's alternating projections: Algorithms 1 and 2 of Sood's paper, with row weights.

The iterate and its two corrections always sum to p, so the column correction v is the whole state,
and a sweep is a proximal gradient step on it. That is what allows momentum.
"""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, dot, weighted_sums
from distcal.kernels.simplex import thresholds
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import lower_bound
from distcal.solvers.engine import Chunked
from distcal.solvers.incumbent import Incumbent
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
    for q, u in sweeps(problem, momentum):
        best.sweeps += 1
        if best.sweeps % _SWEEPS_BETWEEN_CHECKS and best.sweeps_left:
            continue
        residuals = problem.residuals(q)
        feasible = problem.error(residuals) <= best.goal.working_tol
        observe(Progress("solving with dykstra", best.sweeps, None, residuals.row_error))
        if feasible or not best.sweeps_left:
            best.offer_bound(lower_bound(problem, u))
            best.impose_table(q, "dykstra")
            if best.certified or not best.sweeps_left:
                return


def sweeps(problem: Problem, momentum: bool) -> Iterator[tuple[Chunked[Matrix], Chunked[Vector]]]:
    """After each sweep, the column step's table clipped at 0, and the rows' multipliers."""
    rows = problem.rows
    row_step = rows.map(_first_row_step)
    while True:
        shift = rows.sum(_shift, row_step, problem.shares, problem.total_weight)
        fit = problem.isotonic(row_step.view(attrgetter("column_input")))
        column_step = row_step.map(_column_step, fit, shift)
        yield column_step.view(_clipped), row_step.view(attrgetter("u"))
        overshoot = rows.sum(_overshoot, row_step, column_step) if momentum else math.inf
        row_step = rows.map(_next_row_step, row_step, column_step, overshoot)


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

"""Dykstra's alternating projections: Algorithms 1 and 2 of Sood's paper, with row weights.

The iterate and its two corrections always sum to P, so the column correction V is the whole state,
and a sweep is a proximal gradient step on it. That is what allows momentum.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import thresholds
from distcal.kernels.sums import dot, weighted_sums
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.engine import Projection
from distcal.problem.problem import Problem, emptied
from distcal.progress import Observer, Progress
from distcal.solvers.incumbent import SWEEPS_BETWEEN_CHECKS, Incumbent
from distcal.solvers.journal import as_parts, from_parts


class Correction(NamedTuple):
    """A chunk of the state. A checkpoint stores these fields by name."""

    v: Matrix
    v_ahead: Matrix  # V with momentum, which the next sweep uses
    pace: float  # Nesterov's sequence, the same in every chunk


def algorithm_1(
    problem: Problem, pav: Projection, V: Chunked[Matrix]
) -> tuple[Chunked[Matrix], Chunked[Matrix], Chunked[Vector]]:
    """One pass of the paper's loop, by its step numbers: Q, the new V, and the rows' thresholds.

    Step 1 is V = 0. `solve` replaces step 9, whose test passes while row sums are still far off.
    """
    rows = problem.rows
    Y = problem.linked_p.view(np.subtract, V)  # 3: Q + U, which is P − V
    theta = Y.view(thresholds, rows.view(attrgetter("sums")))
    Z = Y.view(np.subtract, theta).view(np.maximum, 0.0)  # 4: each row onto the simplex
    # 5: U = Y − Z is not kept, since step 3 needs only Q + U.
    W = Z.map(np.add, V)  # 6
    Q = algorithm_2(problem, pav, W)  # 7
    return Q, W.view(np.subtract, Q), theta  # 8


def algorithm_2(problem: Problem, pav: Projection, W: Chunked[Matrix]) -> Chunked[Matrix]:
    """The projection of every column onto its order and its total, by the paper's step numbers."""
    y = pav(W)  # 1
    # PAV keeps a column's total, so the shift comes from W and need not wait for y.
    c = problem.rows.sum(_missing_share, W, *problem.shares, *problem.total_weight)  # 2
    return emptied(y.view(np.add, c), problem.rows, problem.shares)  # 3


def solve(best: Incumbent, momentum: bool, observe: Observer) -> None:
    """Sweep until the iterate measures feasible and certified, never because it stopped moving.

    At the iteration limit the result is the last iterate, which may miss its sums and totals.
    """
    problem, saved = best.problem, best.take_resumed()
    state = (
        problem.rows.view(no_correction) if saved is None else from_parts(Correction, saved.parts)
    )
    while True:
        count = max(1, min(SWEEPS_BETWEEN_CHECKS, best.steps_left.item()))
        state, q, u = run_sweeps(problem, state, momentum, count)
        best.sweeps += count
        residuals = problem.residuals(q)
        feasible = problem.error(residuals).item() <= best.goal.working_tol
        observe(
            Progress("solving with dykstra", best.sweeps.item(), None, residuals.row_error.item())
        )
        if feasible or not best.steps_left:
            best.offer_multipliers(u)
            best.impose_table(q)
            if best.certified or not best.steps_left:
                return
        state = from_parts(Correction, best.save({}, as_parts(Correction, state)))


def no_correction(rows: Rows) -> Correction:
    zero = np.zeros_like(rows.p)
    return Correction(zero, zero, 1.0)


def run_sweeps(
    problem: Problem, state: Chunked[Correction], momentum: bool, count: int
) -> tuple[Chunked[Correction], Chunked[Matrix], Chunked[Vector]]:
    """The next state, the last Q clipped at 0, and the rows' multipliers."""
    rows, pav = problem.rows, problem.column_step()
    for _ in range(count):
        Q, V, theta = algorithm_1(problem, pav, state.view(attrgetter("v_ahead")))
        overshoot = rows.sum(_overshoot, state, V) if momentum else math.inf
        state = state.map(_with_momentum, V, overshoot)
    return state, Q.view(np.maximum, 0.0), rows.view(_multipliers, theta)


def _missing_share(rows: Rows, values: Matrix, shares: Vector, total_weight: float) -> Matrix:
    return weighted_sums(shares[:, None] - values, rows.w)[:, None] / total_weight


def _overshoot(rows: Rows, last: Correction, v: Matrix) -> float:
    """Positive when the sweep pulled against the momentum, which then restarts."""
    return dot(((last.v_ahead - v) * (v - last.v)).sum(axis=0), rows.w)


def _with_momentum(last: Correction, v: Matrix, overshoot: float) -> Correction:
    if overshoot > 0:
        return Correction(v, v, 1.0)
    pace = (1 + math.sqrt(1 + 4 * float(last.pace) ** 2)) / 2
    return Correction(v, v + (last.pace - 1) / pace * (v - last.v), pace)


def _multipliers(rows: Rows, theta: Vector) -> Vector:
    return -rows.w * theta

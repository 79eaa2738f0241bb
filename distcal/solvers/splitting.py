"""The ADMM sweep, between x in {ordered, ≥ 0} and z in {row sums, class totals}.

With per-row penalties m, and g the table to stay near:

    x = max(isotonic((w·(g + c) + u + m·z) / (w + m)), 0)    in the norm w + m
    z = the projection of 1.8·x − 0.8·z onto the sums and totals, in the norm m

That projection adds one number to each row, and w/m times one number to each class. The same two
numbers update the multipliers u and c.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled, dot
from distcal.solvers.engine import Chunked
from distcal.solvers.problem import Problem, Rows

_RELAXATION = 1.8
_TILE = 512  # rows summed at a time: keeps partial sums in cache, and their rounding small


class Iterate(NamedTuple):
    """A chunk of the state. Its z meets the row sums and, with the other chunks', the totals."""

    z: Matrix
    u: Vector
    c: Vector  # the same in every chunk
    u_sum: Vector  # over the sweeps of the current epoch


class Epoch(NamedTuple):
    """Where some sweeps under fixed penalties ended."""

    state: Chunked[Iterate]
    x: Chunked[Matrix]


def start_at(z: Matrix) -> Iterate:
    classes, rows = z.shape
    return Iterate(z, np.zeros(rows), np.zeros(classes), np.zeros(rows))


def penalties(problem: Problem, u: Chunked[Vector], rho: float) -> Chunked[Vector]:
    """Penalties with mean rho. A few rows need multipliers, and so penalties, far over the rest."""
    mean_size = u.sum(_absolute_sum).get() / problem.row_count
    return problem.rows.map(_penalties, u, mean_size, rho)


def run_epoch(
    problem: Problem, near: Chunked[Matrix], state: Chunked[Iterate], m: Chunked[Vector], count: int
) -> Epoch:
    rows = problem.rows
    isotonic = problem.engine.isotonic(rows.view(_metric, m))
    mobility = rows.sum(_mobility, m)
    state = state.view(_with_fresh_sum)
    for _ in range(count):
        fit = isotonic(rows.view(_column_input, near, state, m))
        totals = rows.sum(_positive_totals, fit)
        state = rows.map(_row_step, state, fit, m, totals, problem.totals, mobility)
    return Epoch(state, fit.map(np.maximum, 0.0))


def _absolute_sum(u: Vector) -> float:
    return float(np.abs(u).sum())


def _penalties(rows: Rows, u: Vector, mean_size: float, rho: float) -> Vector:
    floor = 1e-3  # moves rows that weigh next to nothing
    if mean_size == 0:
        return (0.3 * rows.w + floor) * (rho / (0.3 + floor))
    return (0.3 * rows.w + np.abs(u) / mean_size + floor) * (rho / (1.3 + floor))


def _metric(rows: Rows, m: Vector) -> Vector:
    return rows.w + m


def _mobility(rows: Rows, m: Vector) -> float:
    """How much a class's total moves for a unit step in its multiplier."""
    return dot(rows.w, rows.w / m)


def _with_fresh_sum(state: Iterate) -> Iterate:
    return state._replace(u_sum=np.zeros_like(state.u))


def _column_input(rows: Rows, near: Matrix, state: Iterate, m: Vector) -> Matrix:
    out = np.empty_like(near)
    _blend(near, state.z, state.u, state.c, rows.w, m, out)
    return out


@compiled
def _blend(
    near: Matrix, z: Matrix, u: Vector, c: Vector, w: Vector, m: Vector, out: Matrix
) -> None:
    for j in range(len(z)):
        shift = c[j]
        for i in range(len(w)):
            out[j, i] = (w[i] * (near[j, i] + shift) + u[i] + m[i] * z[j, i]) / (w[i] + m[i])


def _positive_totals(rows: Rows, fit: Matrix) -> Vector:
    return _sum_positive(fit, rows.w)


@compiled
def _sum_positive(fit: Matrix, w: Vector) -> Vector:
    totals = np.zeros(len(fit))
    lanes = np.empty(_TILE)
    for j in range(len(fit)):
        lanes[:] = 0.0
        for start in range(0, len(w), _TILE):
            values, weights = fit[j, start : start + _TILE], w[start : start + _TILE]
            for i in range(len(weights)):
                lanes[i] += weights[i] * max(values[i], 0.0)
        totals[j] = lanes.sum()
    return totals


def _row_step(
    rows: Rows,
    state: Iterate,
    fit: Matrix,
    m: Vector,
    totals: Vector,
    targets: Vector,
    mobility: float,
) -> Iterate:
    # The old z meets the totals, so x's totals alone give the step. Rounding in z dies away.
    missing = _RELAXATION * (targets - totals)
    shift = (missing - missing.mean()) / mobility
    z, u = np.empty_like(fit), np.empty_like(m)
    _relax_and_project(fit, state.z, state.u, shift, rows.sums, rows.w, m, z, u)
    return Iterate(z, u, state.c + shift, state.u_sum + u)


@compiled
def _relax_and_project(
    fit: Matrix,
    z: Matrix,
    u: Vector,
    shift: Vector,
    sums: Vector,
    w: Vector,
    m: Vector,
    new_z: Matrix,
    new_u: Vector,
) -> None:
    classes = len(z)
    step, reach = np.empty(_TILE), np.empty(_TILE)
    for start in range(0, len(w), _TILE):
        tile = slice(start, start + _TILE)
        row_sums, weights, penalty, old_u, next_u = (
            sums[tile],
            w[tile],
            m[tile],
            u[tile],
            new_u[tile],
        )
        size = len(weights)
        for i in range(size):
            step[i], reach[i] = row_sums[i], weights[i] / penalty[i]
        for j in range(classes):
            x, old, new = fit[j, tile], z[j, tile], new_z[j, tile]
            for i in range(size):
                new[i] = _RELAXATION * max(x[i], 0.0) + (1 - _RELAXATION) * old[i]
                step[i] -= new[i]
        for i in range(size):
            step[i] /= classes
            next_u[i] = old_u[i] + penalty[i] * step[i]
        for j in range(classes):
            new, class_step = new_z[j, tile], shift[j]
            for i in range(size):
                new[i] += step[i] + class_step * reach[i]

"""The ADMM sweep, between x in {ordered, ≥ 0} and z in {row sums, class totals}.

With per-row penalties m, and g the table to stay near:

    x = max(isotonic((w·(g + c) + u + m·z) / (w + m)), 0)    in the norm w + m
    z = the projection of 1.8·x − 0.8·z onto the sums and totals, in the norm m

That projection adds one number to each row, and w/m times one number to each class. The same two
numbers update the multipliers u and c.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled
from distcal.kernels.sums import TILE, clipped_sums, dot
from distcal.kernels.threads import spread
from distcal.solvers.engine import Chunked, Use
from distcal.solvers.journal import Parts
from distcal.solvers.problem import Problem, Rows

_RELAXATION = 1.8


class Iterate(NamedTuple):
    """A chunk of the state. Its z meets the row sums and, with the other chunks', the totals."""

    z: Matrix
    u: Vector
    c: Vector  # the same in every chunk
    u_sum: Vector  # over the sweeps of the current epoch


def start_at(z: Matrix) -> Iterate:
    classes, rows = z.shape
    return Iterate(z, np.zeros(rows), np.zeros(classes), np.zeros(rows))


def as_parts(state: Chunked[Iterate]) -> Parts:
    return {name: state.view(attrgetter(name)) for name in Iterate._fields}


def from_parts(parts: Parts) -> Chunked[Iterate]:
    first, *others = (parts[name] for name in Iterate._fields)
    return first.view(Iterate, *others)


def penalties(problem: Problem, u: Chunked[Vector], rho: float) -> Chunked[Vector]:
    """Penalties with mean rho. A few rows need multipliers, and so penalties, far over the rest."""
    mean_size = u.sum(_absolute_sum).get() / problem.row_count
    return problem.rows.map(_penalties, u, mean_size, rho)


def run_sweeps(
    problem: Problem,
    near: Chunked[Matrix],
    state: Chunked[Iterate],
    m: Chunked[Vector],
    count: int,
    falls: Chunked[Matrix] | None = None,
) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
    """The state after `count` sweeps under the penalties m, and the last x.

    Given `falls`, x may fall only as that table does, in place of the problem's order.
    """
    rows, engine = problem.rows, problem.engine
    mass = rows.view(_metric, m)
    isotonic = engine.isotonic(mass, Use.SWEEP) if falls is None else engine.falling_as(falls, mass)
    mobility = rows.sum(_mobility, m)

    def sweep(state: Chunked[Iterate]) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
        fit = isotonic(rows.view(_column_input, near, state, m))
        totals = rows.sum(_positive_totals, fit)
        return rows.map(_row_step, state, fit, m, totals, problem.totals, mobility), fit

    for _ in range(count - 1):
        state = sweep(state)[0]  # A handle on its fit would keep that alive through the next.
    state, fit = sweep(state)
    return state, fit.view(np.maximum, 0.0)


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


def _column_input(rows: Rows, near: Matrix, state: Iterate, m: Vector) -> Matrix:
    out = np.empty_like(near)

    def blend(j: slice) -> None:
        _blend(near[j], state.z[j], state.u, state.c[j], rows.w, m, out[j])

    spread(blend, len(out), out.size)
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
    totals = np.empty(len(fit))

    def add(j: slice) -> None:
        totals[j] = clipped_sums(fit[j], rows.w, 0.0)

    spread(add, len(fit), fit.size)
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

    def project(i: slice) -> None:
        _relax_and_project(
            fit, state.z, state.u, shift, rows.sums, rows.w, m, i.start, i.stop, z, u
        )

    spread(project, len(u), z.size)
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
    first: int,
    last: int,
    new_z: Matrix,
    new_u: Vector,
) -> None:
    classes = len(z)
    step, reach = np.empty(TILE), np.empty(TILE)
    for start in range(first, last, TILE):
        tile = slice(start, min(start + TILE, last))
        row_sums, weights, penalty = sums[tile], w[tile], m[tile]
        old_u, next_u = u[tile], new_u[tile]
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

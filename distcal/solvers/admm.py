"""The ADMM iteration, after section 4.3 of Sood's paper. `epochs` chooses its penalties.

The paper splits Q into R, on the simplex, and S, ordered and with the right totals. Here the floor
of 0 and the distance go with the order, and the totals go with the row sums. That leaves two
blocks, x and z, and needs only one multiplier for each row and one for each class.
"""

import numpy as np

from distcal.kernels.arrays import Flags, Matrix, Vector, compiled
from distcal.kernels.strata import by_row, reduced, span
from distcal.kernels.threads import spread
from distcal.problem import euclidean
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import RowStep
from distcal.problem.engine import Projection, Use
from distcal.problem.problem import Problem, emptied

RELAXATION = 1.8
"""The row step starts from 1.8·x − 0.8·z."""


def admm_iteration(
    rows: Chunked[Rows],
    p: Chunked[Matrix],
    state: Chunked[Iterate],
    m: Chunked[Vector],
    column_step: Projection,
    row_step: RowStep,
    relaxation: float,
) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
    """One sweep under the per-row penalties m. Tables are on the scale of the distance's link."""
    # The Q-update: (w·(p + c) + u + m·z) / (w + m), which weighs the distance against z.
    y = rows.view(_column_input, p, state, m)
    # The S-update: Algorithm 2's isotonic regression, in the norm w + m.
    x = column_step(y)
    # The R-update, which finds z from x, and the update of the multipliers u and c.
    return row_step(state, x, relaxation)


def run_sweeps(
    problem: Problem,
    near: Chunked[Matrix],
    state: Chunked[Iterate],
    m: Chunked[Vector],
    count: int,
    falls: Chunked[Matrix] | None = None,
    plain: int = 0,
    stretches: Flags | None = None,
) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
    """The state after `count` sweeps that stay `near` a table's link, and the last x as values.

    Given `falls`, x may fall only as that table does, in place of the problem's order. The last
    `plain` sweeps have no relaxation. It `stretches` x only under squared distance.
    """
    rows, engine, mass = problem.rows, problem.engine, problem.rows.view(_metric, m)
    fit = engine.column_step(mass, Use.SWEEP) if falls is None else engine.falling_as(falls, mass)
    if stretches is not None and stretches.any():
        row_step = euclidean.row_step(problem.totals, rows, m, stretches)
    else:
        row_step = problem.distance.row_step(problem.totals, rows, m)
    steps = lambda y: emptied(fit(y), rows, problem.shares, problem.distance), row_step
    relaxations = ([RELAXATION] * count + [1.0] * plain)[-count:]
    for relaxation in relaxations[:-1]:  # A handle on x would keep it through the next sweep.
        state = admm_iteration(rows, near, state, m, *steps, relaxation)[0]
    state, x = admm_iteration(rows, near, state, m, *steps, relaxations[-1])
    return state, emptied(x.view(problem.distance.inverse_link), rows, problem.shares)


def start_at(z: Matrix, c: Matrix, u: Vector | None = None) -> Iterate:
    zero = np.zeros(z.shape[1])
    return Iterate(z, zero if u is None else u, c, zero)


def penalties(problem: Problem, u: Chunked[Vector], rho: Vector) -> Chunked[Vector]:
    """Penalties with mean rho. A few rows need multipliers, and so penalties, far over the rest."""
    mean_size = problem.rows.sum(_absolute_sums, u).get() / problem.row_count
    return problem.rows.map(_row_penalties, u, mean_size, rho)


def _absolute_sums(rows: Rows, u: Vector) -> Vector:
    return reduced(np.add, np.abs(u), rows.ends, 0.0)


def _row_penalties(rows: Rows, u: Vector, mean_size: Vector, rho: Vector) -> Vector:
    floor = 1e-3  # moves rows that weigh next to nothing
    sizes = np.abs(u) / by_row(np.where(mean_size > 0, mean_size, 1.0), rows.ends)
    scale = rho / (np.where(mean_size > 0, 1.3, 0.3) + floor)
    m: Vector = (0.3 * rows.w + sizes + floor) * by_row(scale, rows.ends)
    return m


def _metric(rows: Rows, m: Vector) -> Vector:
    return rows.w + m


def _column_input(rows: Rows, near: Matrix, state: Iterate, m: Vector) -> Matrix:
    out, c = np.empty_like(near), np.ascontiguousarray(state.c.T)

    def work(j: slice) -> None:
        _blend(rows, near[j], state.z[j], state.u, c[j], m, out[j])

    spread(work, len(out), out.size)
    return out


@compiled
def _blend(
    rows: Rows, near: Matrix, z: Matrix, u: Vector, c: Matrix, m: Vector, out: Matrix
) -> None:
    w = rows.w
    for j in range(len(z)):
        for s in range(len(rows.ends)):
            (first, last), shift = span(rows.ends, s), c[j, s]
            for i in range(np.uint64(first), np.uint64(last)):  # Unsigned, it is vectorised.
                out[j, i] = (w[i] * (near[j, i] + shift) + u[i] + m[i] * z[j, i]) / (w[i] + m[i])

"""The ADMM iteration, after section 4.3 of Sood's paper. `epochs` chooses its penalties.

The paper splits Q into R, on the simplex, and S, ordered and with the right totals. Here the floor
of 0 and the distance go with the order, and the totals go with the row sums. That leaves two
blocks, x and z, and needs only one multiplier for each row and one for each class.
"""

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled, shared
from distcal.kernels.threads import spread
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.distance import RowStep
from distcal.problem.engine import Projection, Use
from distcal.problem.problem import Problem, emptied


def admm_iteration(
    rows: Chunked[Rows],
    p: Chunked[Matrix],
    state: Chunked[Iterate],
    m: Chunked[Vector],
    column_step: Projection,
    row_step: RowStep,
) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
    """One sweep under the per-row penalties m. Tables are on the scale of the distance's link."""
    # The Q-update: (w·(p + c) + u + m·z) / (w + m), which weighs the distance against z.
    y = rows.view(_column_input, p, state, m)
    # The S-update: Algorithm 2's isotonic regression, in the norm w + m.
    x = column_step(y)
    # The R-update, which finds z from x, and the update of the multipliers u and c.
    return row_step(state, x), x


def run_sweeps(
    problem: Problem,
    near: Chunked[Matrix],
    state: Chunked[Iterate],
    m: Chunked[Vector],
    count: int,
    falls: Chunked[Matrix] | None = None,
) -> tuple[Chunked[Iterate], Chunked[Matrix]]:
    """The state after `count` sweeps that stay `near` a table's link, and the last x as values.

    Given `falls`, x may fall only as that table does, in place of the problem's order.
    """
    rows, engine, mass = problem.rows, problem.engine, problem.rows.view(_metric, m)
    fit = engine.column_step(mass, Use.SWEEP) if falls is None else engine.falling_as(falls, mass)
    steps = (
        lambda y: emptied(fit(y), problem.shares, problem.distance),
        problem.distance.row_step(problem.totals, rows, m),
    )
    for _ in range(count - 1):  # A handle on x would keep it alive through the next sweep.
        state = admm_iteration(rows, near, state, m, *steps)[0]
    state, x = admm_iteration(rows, near, state, m, *steps)
    return state, emptied(x.view(problem.distance.inverse_link), problem.shares)


@shared
def start_at(z: Matrix) -> Iterate:
    classes, rows = z.shape
    return Iterate(z, np.zeros(rows), np.zeros(classes), np.zeros(rows))


def penalties(problem: Problem, u: Chunked[Vector], rho: float) -> Chunked[Vector]:
    """Penalties with mean rho. A few rows need multipliers, and so penalties, far over the rest."""
    mean_size = u.sum(_absolute_sum).get() / problem.row_count
    return problem.rows.map(row_penalties, u, mean_size, rho)


def _absolute_sum(u: Vector) -> float:
    return float(np.abs(u).sum())


@shared
def row_penalties(rows: Rows, u: Vector, mean_size: float, rho: float) -> Vector:
    floor = 1e-3  # moves rows that weigh next to nothing
    if mean_size == 0:
        return (0.3 * rows.w + floor) * (rho / (0.3 + floor))
    return (0.3 * rows.w + np.abs(u) / mean_size + floor) * (rho / (1.3 + floor))


def _metric(rows: Rows, m: Vector) -> Vector:
    return rows.w + m


def _column_input(rows: Rows, near: Matrix, state: Iterate, m: Vector) -> Matrix:
    out = np.empty_like(near)

    def work(j: slice) -> None:
        blend(near[j], state.z[j], state.u, state.c[j], rows.w, m, out[j])

    spread(work, len(out), out.size)
    return out


@compiled
def blend(near: Matrix, z: Matrix, u: Vector, c: Vector, w: Vector, m: Vector, out: Matrix) -> None:
    for j in range(len(z)):
        shift = c[j]
        for i in range(len(w)):
            out[j, i] = (w[i] * (near[j, i] + shift) + u[i] + m[i] * z[j, i]) / (w[i] + m[i])

"""A small table as one quadratic programme, for Clarabel's interior-point method."""

import math
from itertools import product
from operator import attrgetter, itemgetter

import clarabel
import numpy as np
from scipy import sparse

from distcal.kernels.arrays import Matrix, Vector
from distcal.orders.sorted import Strict
from distcal.problem.chunks import Rows, Scores
from distcal.problem.engine import Order, Use
from distcal.progress import Observer, Progress
from distcal.solvers.feasibility import make_feasible
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.order_constraints import OrderConstraints

_TOLERANCE = 1e-12  # Clarabel's defaults leave duals too rough to certify a gap of 1e-8.
_ROUNDING = 1e-10
_MOST_STEPS = 200
_LARGE_PENALTY = 100.0
# Scores that differ by float32 noise need little; redundant constraints, as of ties, need more.
_REGULARISATIONS = (1e-12, 1e-10, 1e-14, 1e-8)


def solve(best: Incumbent, observe: Observer) -> None:
    """Offer `best` Clarabel's table and bound, trusting neither. The problem must be one chunk."""
    if best.gap == 0:
        return
    observe(Progress("solving with qp"))
    order = best.problem.order
    # A large penalty scales the programme badly, and usually has the strict order's answer.
    strict = [Strict(order.ties)] * (order.penalty >= _LARGE_PENALTY)
    for regularisation, posed in product(_REGULARISATIONS, [*strict, order]):
        _attempt(best, posed, regularisation, observe)
        if best.certified or not best.steps_left:
            return


def _attempt(best: Incumbent, posed: Order, regularisation: float, observe: Observer) -> None:
    problem = best.problem
    typical_move = math.sqrt(best.cost.item() / problem.row_count.item())
    engine, most = problem.engine, min(_MOST_STEPS, best.steps_left.item())
    answer = problem.rows.map(
        _solve_whole, engine.scores, *problem.shares, posed, typical_move, regularisation, most
    )
    best.passes += answer.sum(itemgetter(2)).get()
    raw = answer.view(itemgetter(0))
    best.offer_multipliers(answer.view(itemgetter(1)))
    # Under a penalty, masses this heavy make the prox close only the falls that rounding left.
    mass = problem.rows.view(attrgetter("w")).view(np.add, engine.order.penalty / _ROUNDING)
    table = engine.column_step(mass, Use.SWEEP)(raw).map(np.maximum, 0.0)
    if problem.error(problem.residuals(table)) <= best.goal.working_tol:
        best.offer_table(table)
    elif not best.certified:
        make_feasible(best, observe, raw, table, best.goal.gap * best.bound.value / 8)


def _solve_whole(
    rows: Rows,
    scores: Scores,
    shares: Vector,
    order: Order,
    scale: float,
    regularisation: float,
    most_steps: int,
) -> tuple[Matrix, Vector, int]:
    """The table, the rows' multipliers and the steps taken.

    The unknowns are (q − p) / scale, and then the order's.
    """
    classes, count = rows.p.shape
    size = classes * count
    constraints = OrderConstraints(scores, order, np.ones(classes, np.bool_))
    origin = np.concatenate([rows.p.ravel(), constraints.origins])
    unknowns = len(origin)

    equalities, wanted = constraints.equalities(rows, shares)
    inequalities, allowed = constraints.inequalities()
    matrix = sparse.csc_matrix(sparse.vstack([equalities, inequalities]))
    limits = np.concatenate([wanted, allowed])

    curvature = np.concatenate([np.tile(rows.w, classes), np.zeros(unknowns - size)])
    solution = clarabel.DefaultSolver(
        sparse.csc_matrix(sparse.diags_array(curvature)),
        np.concatenate([np.zeros(size), np.full(unknowns - size, order.penalty / scale)]),
        matrix,
        (limits - matrix @ origin) / scale,
        [clarabel.ZeroConeT(equalities.shape[0]), clarabel.NonnegativeConeT(inequalities.shape[0])],
        _settings(regularisation, most_steps),
    ).solve()
    move = np.nan_to_num(np.array(solution.x[:size])).reshape(classes, count)
    u = -scale * np.nan_to_num(np.array(solution.z[:count]))
    return rows.p + scale * move, u, solution.iterations


def _settings(regularisation: float, most_steps: int) -> clarabel.DefaultSettings:
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_iter = False, most_steps
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = _TOLERANCE
    settings.static_regularization_constant = regularisation
    settings.max_threads = 1  # the same bits on any worker
    return settings

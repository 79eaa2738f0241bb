"""A small table as one quadratic programme, for Clarabel's interior-point method."""

import math
from itertools import pairwise
from operator import itemgetter

import clarabel
import numpy as np
from scipy import sparse

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.options import Ties
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import lower_bound
from distcal.solvers.engine import Scores
from distcal.solvers.feasibility import make_feasible
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.problem import Rows

_TOLERANCE = 1e-12  # Clarabel's defaults leave duals too rough to certify a gap of 1e-8.
# Scores that differ by float32 noise need little; redundant constraints, as of ties, need more.
_REGULARISATIONS = (1e-12, 1e-10, 1e-14, 1e-8)


def solve(best: Incumbent, observe: Observer) -> None:
    """Offer `best` Clarabel's table and bound, trusting neither. The problem must be one chunk."""
    observe(Progress("solving with qp"))
    for regularisation in _REGULARISATIONS:
        _attempt(best, regularisation, observe)
        if best.certified:
            return


def _attempt(best: Incumbent, regularisation: float, observe: Observer) -> None:
    problem = best.problem
    typical_move = math.sqrt(best.cost / problem.row_count)
    engine = problem.engine
    answer = problem.rows.map(
        _solve_whole, engine.scores, problem.totals, engine.ties, typical_move, regularisation
    )
    raw = answer.view(itemgetter(0))
    best.offer_bound(lower_bound(problem, answer.view(itemgetter(1))))
    table = problem.isotonic()(raw).map(np.maximum, 0.0)
    if problem.error(problem.residuals(table)) <= best.goal.working_tol:
        best.offer_table(table, "qp")
    elif not best.certified:
        make_feasible(best, raw, best.goal.gap * best.bound.value / 8, "qp", observe)


def _solve_whole(
    rows: Rows, scores: Scores, totals: Vector, ties: Ties, scale: float, regularisation: float
) -> tuple[Matrix, Vector]:
    """The table and the rows' multipliers. The unknowns are (q − p) / scale, then the cuts."""
    classes, count = rows.p.shape
    cells = classes * count
    constraints = _OrderConstraints(rows.p, scores.keys, ties)
    origin = np.concatenate([rows.p.ravel(), constraints.cut_origins])
    unknowns = len(origin)

    row_sums = sparse.hstack([sparse.eye_array(count)] * classes)
    # The last class's total follows from the rest, and would make the system singular.
    class_means = sparse.kron(sparse.eye_array(classes - 1, classes), rows.w[None, :] / count)
    sums = sparse.vstack([row_sums, class_means], format="csr")
    sums.resize((sums.shape[0], unknowns))
    equalities = sparse.vstack([sums, _differences(constraints.equal, unknowns)])
    lowest = sparse.eye_array(unknowns, format="csr")[np.concatenate(constraints.lowest)]
    inequalities = sparse.vstack([_differences(constraints.rising, unknowns), -lowest])
    matrix = sparse.csc_matrix(sparse.vstack([equalities, inequalities]))
    limits = np.zeros(matrix.shape[0])
    limits[: sums.shape[0]] = np.concatenate([rows.sums, totals[:-1] / count])

    curvature = np.concatenate([np.tile(rows.w, classes), np.zeros(unknowns - cells)])
    solution = clarabel.DefaultSolver(
        sparse.csc_matrix(sparse.diags_array(curvature)),
        np.zeros(unknowns),
        matrix,
        (limits - matrix @ origin) / scale,
        [clarabel.ZeroConeT(equalities.shape[0]), clarabel.NonnegativeConeT(inequalities.shape[0])],
        _settings(regularisation),
    ).solve()
    move = np.nan_to_num(np.array(solution.x[:cells])).reshape(classes, count)
    return rows.p + scale * move, -scale * np.nan_to_num(np.array(solution.z[:count]))


def _settings(regularisation: float) -> clarabel.DefaultSettings:
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = _TOLERANCE
    settings.static_regularization_constant = regularisation
    settings.max_threads = 1  # the same bits on any worker
    return settings


class _OrderConstraints:
    """The order as pairs of unknowns, linear in number whatever the ties."""

    def __init__(self, p: Matrix, keys: Matrix, ties: Ties) -> None:
        self.rising: list[Integers] = []  # each (2, pairs): first ≤ second
        self.equal: list[Integers] = []
        self.lowest: list[Integers] = []  # if these are ≥ 0, all are
        self.cut_origins: list[float] = []
        self._p = p.ravel()
        for j, column in enumerate(keys):
            order = np.argsort(column, kind="stable")
            opens = (np.diff(column[order]) > 0) | (ties == "stable")
            groups = np.split(order + j * len(order), np.flatnonzero(opens) + 1)
            if ties == "equal":
                self.equal += [np.stack([group[:-1], group[1:]]) for group in groups]
                groups = [group[:1] for group in groups]
            self.lowest.append(groups[0])
            for below, above in pairwise(groups):
                self._separate(below, above)

    def _separate(self, below: Integers, above: Integers) -> None:
        if len(below) == 1 or len(above) == 1:
            self.rising.append(np.stack(np.broadcast_arrays(below, above)))
            return
        cut = np.array([len(self._p) + len(self.cut_origins)])
        self.cut_origins.append((self._p[below].max() + self._p[above].min()) / 2)
        self._separate(below, cut)
        self._separate(cut, above)


def _differences(pairs: list[Integers], unknowns: int) -> sparse.csr_array:
    """A row for each pair: its first unknown less its second."""
    first, second = np.concatenate([np.empty((2, 0), np.int64), *pairs], axis=1)
    identity = sparse.eye_array(unknowns, format="csr")
    return identity[first] - identity[second]

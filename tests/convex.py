"""Outside solvers, whose answers are accepted on their KKT conditions and never on their status.

A solver's status can turn on the last bit of its input, which differs between processors. So each
is asked for more accuracy than is needed, and runs again with other steps if it falls short.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import piqp
from scipy import sparse

_STEP_FRACTIONS = 0.99, 0.8, 0.9, 0.6, 0.7, 0.5  # of the way to the cone's edge


class Programme(NamedTuple):
    """Minimise ½ xᵀPx + cᵀx, where the slack s = b − Ax lies in a cone."""

    P: Any
    c: np.ndarray
    A: Any
    b: np.ndarray

    def cost(self, x):
        return x @ (self.P @ x / 2 + self.c)

    def error(self, x, s, z):
        """The largest KKT residual, for a slack s and multipliers z that lie in their cones."""
        primal, dual = self.A @ x + s - self.b, self.P @ x + self.c + self.A.T @ z
        gap = abs(s @ z) + abs(z @ primal) + abs(x @ dual)
        relative = (
            abs(primal).max(initial=0) / abs(self.b).max(initial=1),
            abs(dual).max() / abs(self.c).max(initial=1),
            gap / max(1, abs(self.cost(x))),
        )
        return np.max(relative)

    def checked(self, solve, accuracy):
        """The best x and z from `solve(step_fraction)`, which must be right to this accuracy."""
        answers = {np.inf: None}
        for x, s, z in map(solve, _STEP_FRACTIONS):
            answers[self.error(x, s, z)] = x, z
            if min(answers) <= accuracy / 10:
                break
        assert min(answers) <= accuracy, f"The oracle found no optimum: it errs by {min(answers)}."
        return answers[min(answers)]


def by_piqp(programme, equalities):
    """x and z, where the first rows of Ax ≤ b are equalities."""
    P, c, A, b = programme
    equal, below = slice(equalities), slice(equalities, None)
    P, E, G = (sparse.csc_matrix(M) for M in (P, A.tocsr()[equal], A.tocsr()[below]))

    def solve(step_fraction):
        solver = piqp.SparseSolver()
        solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = 1e-11
        solver.settings.eps_rel = solver.settings.eps_duality_gap_rel = 1e-12
        solver.settings.max_iter, solver.settings.tau = 500, step_fraction
        solver.setup(P, c, E, b[equal], G, np.full(G.shape[0], -np.inf), b[below])
        solver.solve()
        x, y, z = map(np.array, (solver.result.x, solver.result.y, solver.result.z_u))
        s = np.concatenate([np.zeros(equalities), np.maximum(b[below] - G @ x, 0)])
        return x, s, np.concatenate([y, np.maximum(z, 0)])

    return programme.checked(solve, 1e-10)


def minimum(problem, accuracy=1e-7):
    """Solve a CVXPY problem, which sets its variables, and return its cost.

    Clarabel takes exponential cones, to `accuracy`. distcal itself gives it quadratic programmes,
    so here they go to PIQP.
    """
    data, chain, inverse = problem.get_problem_data(
        "CLARABEL", canon_backend="SCIPY", solver_opts={}
    )
    c, cones = data["c"], data["dims"]
    programme = Programme(data.get("P", sparse.csc_matrix((len(c),) * 2)), c, data["A"], data["b"])

    def by_clarabel(step_fraction):
        settings = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-11)
        # By default it changes its scaling after one short step, and then stalls near the cone.
        settings |= {"max_step_fraction": step_fraction, "min_switch_step_length": 0.01}
        found = chain.solve_via_data(problem, data, solver_opts=settings)
        return map(np.array, (found.x, found.s, found.z))

    if cones.zero + cones.nonneg == len(programme.b):
        x, z = by_piqp(programme, cones.zero)
    else:
        x, z = programme.checked(by_clarabel, accuracy)
    found = {"x": x, "z": z, "obj_val": programme.cost(x), "solve_time": 0, "iterations": 0}
    problem.unpack_results(SimpleNamespace(status="Solved", **found), chain, inverse)
    return problem.solution.opt_val

"""Raking, also called logit shift or IPF: qᵢⱼ ∝ fⱼ·pᵢⱼ, with one factor for each class.

It is the nearest table in Kullback-Leibler divergence, and keeps no order. Scaling columns and rows
in turn converges slowly on confident scores, so this is Newton's method on the factors' logarithms.
"""

from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import softmax
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.newton import Response, meet_totals

_LARGEST_STEP = 5.0


def solve(best: Incumbent, observe: Observer) -> None:
    """Make the raked table the result. It misses its totals if zeros in p rule them out."""
    problem, goal, wanted = best.problem, best.goal, best.problem.shares > 0

    def respond(logs: Vector) -> Response:
        response = problem.scores.sum(_response, logs, wanted).get()
        best.sweeps += 1
        observe(Progress("raking", best.sweeps))
        return response

    start, tolerance = np.zeros(len(wanted)), goal.working_tol * problem.total_weight
    logs, _ = meet_totals(respond, problem.totals, start, tolerance, _LARGEST_STEP, goal.max_iter)
    best.table = problem.engine.scores.view(attrgetter("p")).view(_raked, logs, wanted)


def _raked(p: Matrix, logs: Vector, wanted: NDArray[np.bool_]) -> Matrix:
    """A row with no probability in any wanted class stays as it is."""
    with np.errstate(divide="ignore"):
        logits, reachable = np.log(p), p[wanted].any(axis=0)
    return softmax(np.where(reachable, logits + np.where(wanted, logs, -np.inf)[:, None], logits))


def _response(scores: Scores, logs: Vector, wanted: NDArray[np.bool_]) -> Response:
    q = _raked(scores.p, logs, wanted)
    totals = weighted_sums(q, scores.weight)
    overlap = np.stack([weighted_sums(q, column * scores.weight) for column in q])
    return Response(totals, np.diag(totals) - overlap)

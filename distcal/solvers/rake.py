"""Raking, also called logit shift or IPF: qᵢⱼ ∝ fⱼ·pᵢⱼ, with one factor for each class.

It is the nearest table in Kullback-Leibler divergence, and keeps no order. Scaling columns and rows
in turn converges slowly on confident scores, so this is Newton's method on the factors' logarithms.
"""

from operator import attrgetter, itemgetter

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, shared
from distcal.kernels.factors import FLOOR, raked, softmax_slopes
from distcal.kernels.newton import Response, meet_totals
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Chunked, Rows, Scores
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress, ignore

LARGEST_STEP = 5.0


class Raking:
    """A problem's raked table. With no `floor`, zeros in p can put the totals out of its reach."""

    def __init__(
        self,
        problem: Problem,
        tol: float,
        most_passes: int,
        floor: float,
        observe: Observer = ignore,
    ) -> None:
        self._problem, self._floor, self.passes = problem, floor, 0

        def respond(logs: Vector) -> Response:
            response = problem.scores.sum(_response, self._factors(logs), floor).get()
            self.passes += 1
            observe(Progress("raking", self.passes))
            return response

        start, tolerance = (
            first_logs(problem.shares, problem.affine.means),
            tol * problem.total_weight,
        )
        self.c, self.met = meet_totals(
            respond, problem.totals, start, tolerance, LARGEST_STEP, most_passes
        )
        """The factors' logarithms, which are the classes' multipliers."""

    @property
    def table(self) -> Chunked[Matrix]:
        p = self._problem.engine.scores.view(attrgetter("p"))
        return p.view(raked, self._factors(self.c), self._floor).view(itemgetter(0))

    @property
    def u(self) -> Chunked[Vector]:
        """The rows' multipliers."""
        offset = self.c.max()
        return self._problem.rows.view(
            raking_multipliers, self._factors(self.c), self._floor, offset
        )

    def _factors(self, logs: Vector) -> Vector:
        return factors_of(logs, self._problem.shares, self._floor)


@shared
def first_logs(shares: Vector, means: Vector) -> Vector:
    return np.where(means > 0, np.log(np.maximum(shares, FLOOR) / np.maximum(means, FLOOR)), 0.0)


@shared
def factors_of(logs: Vector, shares: Vector, floor: float) -> Vector:
    """With no floor, a class that has no total gets no factor."""
    wanted = np.where((shares > 0) | (floor > 0), logs, -np.inf)
    factors: Vector = np.exp(wanted - wanted.max())
    return factors


def _response(scores: Scores, factors: Vector, floor: float) -> Response:
    q = raked(scores.p, factors, floor)[0]
    return Response(weighted_sums(q, scores.weight), softmax_slopes(q, scores.weight))


@shared
def raking_multipliers(rows: Rows, factors: Vector, floor: float, offset: float) -> Vector:
    return rows.w * (np.log(rows.sums / raked(rows.p, factors, floor)[1]) - offset)

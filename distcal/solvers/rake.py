"""Raking, also called logit shift or IPF: qᵢⱼ ∝ fⱼ·pᵢⱼ, with one factor for each class.

It is the nearest table in Kullback-Leibler divergence, and keeps no order. Scaling columns and rows
in turn converges slowly on confident scores, so this is Newton's method on the factors' logarithms.
"""

from collections.abc import Sequence
from itertools import count
from operator import attrgetter, itemgetter

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.factors import FLOOR, factors_from, raked, raked_response
from distcal.kernels.newton import MOST_PASSES, Response, meet_totals
from distcal.kernels.strata import by_row, numbers_of, where
from distcal.problem.chunks import Chunked, Rows, Scores, Selection
from distcal.problem.formula import Form, Formula
from distcal.problem.problem import Problem
from distcal.progress import Observer, Progress, ignore

_LARGEST_STEP = 5.0


class Raking:
    """A problem's raked table. Each stratum takes the first of the `floors` that meets its totals.

    Scores count as at least the floor. At 0, their zeros can put the totals out of reach.
    """

    def __init__(
        self,
        problem: Problem,
        tol: float,
        most_passes: int,
        floors: Sequence[float],
        observe: Observer = ignore,
    ) -> None:
        self._problem, means, passes = problem, problem.affine.means, count(1)
        ratios = np.maximum(problem.shares, FLOOR) / np.maximum(means, FLOOR)
        self.c = start = np.where(means > 0, np.log(ratios), 0.0)
        """The factors' logarithms, which are the classes' multipliers."""
        self.floors, self.passes = np.zeros(problem.strata), np.zeros(problem.strata, np.int64)
        self.met = np.zeros(problem.strata, np.bool_)

        def respond(logs: Matrix, chosen: Flags) -> Response:
            observe(Progress("raking", next(passes)))
            task = factors_from(self._shut(logs, chosen)), self.floors[chosen][0], chosen
            return problem.scores.sum(_response, problem.engine.ends, *task).get()

        for floor in floors:
            left = ~self.met
            self.floors[left], most = floor, (min(most_passes, MOST_PASSES) + 1) * left
            # Writing the floor's traces as 0 takes the other half of the tolerance.
            tolerance = tol * problem.total_weight / (2 if floor else 1)
            found = meet_totals(respond, problem.totals, start, tolerance, _LARGEST_STEP, most)
            self.c, self.met = where(left, found.numbers, self.c), self.met | found.met
            self.passes = np.where(left, found.passes, self.passes)

    @property
    def formula(self) -> Formula:
        logs = np.where(self._problem.shares > 0, self.c, -np.inf)
        return Formula.of(np.where(self.floors > 0, Form.FLOORED, Form.RAKED), logs)

    @property
    def table(self) -> Chunked[Matrix]:
        return self._raked().view(itemgetter(0))

    @property
    def u(self) -> Chunked[Vector]:
        """The rows' multipliers."""
        sums = self._raked().view(itemgetter(1))
        return self._problem.rows.view(_multipliers, sums, self.c.max(axis=1))

    def _raked(self) -> Chunked[tuple[Matrix, Vector]]:
        engine, factors = self._problem.engine, factors_from(self._shut(self.c, slice(None)))
        p = engine.scores.view(attrgetter("p"))
        return p.view(raked, factors, self.floors, engine.ends.view(numbers_of))

    def _shut(self, logs: Matrix, chosen: Flags | slice) -> Matrix:
        """With no floor, a class that has no total gets no factor."""
        is_open = (self._problem.shares > 0) | (self.floors > 0)[:, None]
        return np.where(is_open[chosen], logs, -np.inf)


def _response(
    scores: Scores, ends: Integers, factors: Matrix, floor: float, chosen: Flags
) -> Response:
    selection = Selection.among(chosen, ends)
    p, weight = map(selection.of_chunk, (scores.p, scores.weight))
    return raked_response(p, weight, selection.ends, factors, floor)


def _multipliers(rows: Rows, raked_sums: Vector, offsets: Vector) -> Vector:
    u: Vector = rows.w * (np.log(rows.sums / raked_sums) - by_row(offsets, rows.ends))
    return u

"""The best table under fixed cuts between bands. Each row is then a small problem of its own."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.boxes import BandRanges
from distcal.kernels.newton import Response, meet_totals
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Chunked, Rows
from distcal.problem.problem import Problem
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.sampling import TightRows

TOTAL_PASSES = 30
LARGEST_STEPS = (0.05, 1.0)  # by amounts, and by factors
_WIDENING_ROUNDS, _TIGHT = 4, 2_000  # The tightest rows of each round move the cuts.


class FixedCuts(NamedTuple):
    """Cuts, and the classes' multipliers. Together they decide every row."""

    cuts: Cuts
    c: Vector

    def solve_rows(
        self, problem: Problem, bands: Chunked[Bands]
    ) -> tuple[Chunked[Matrix], Chunked[Vector]]:
        """The table, and the multipliers that its rows have under these cuts."""
        found = problem.rows.map(_solve_rows, bands, self, problem.distance.by_factors)
        return found.view(itemgetter(0)), found.view(itemgetter(1))

    def widened(self, problem: Problem, bands: Chunked[Bands]) -> "FixedCuts | None":
        """With cuts nearby under which every row can reach its sum, if any are found."""
        rows, cuts, tight = problem.rows, self.cuts, []
        for _ in range(_WIDENING_ROUNDS):
            found = rows.sum(TightRows.of, bands, rows.numbers(), cuts, _TIGHT).get()
            if found.margins[0] >= 0:
                return self._replace(cuts=cuts)
            tight.append(found)
            keys, sums = (
                np.hstack([t.scores.keys for t in tight]),
                np.hstack([t.sums for t in tight]),
            )
            cuts = boxes.widened(cuts, keys.astype(np.uint16), sums, problem.distance.by_factors)
        return None

    def meeting_totals(
        self, best: Incumbent, tol: float, passes: int = TOTAL_PASSES
    ) -> "FixedCuts | None":
        """With the multipliers at which every share is within `tol`, if there are any."""
        if not best.steps_left:
            return None
        problem, passes = best.problem, min(passes, best.steps_left - 1)
        rows, bands, by_factors = problem.rows, problem.engine.bands, problem.distance.by_factors

        def respond(c: Vector) -> Response:
            best.passes += 1
            return rows.sum(_response, bands, self._replace(c=c), by_factors).get()

        tolerance, largest_step = tol * problem.total_weight, LARGEST_STEPS[by_factors]
        c, met = meet_totals(respond, problem.totals, self.c, tolerance, largest_step, passes)
        return self._replace(c=c) if met else None


def cuts_of(table: Chunked[Matrix], bands: Chunked[Bands], count: int) -> Cuts:
    """The cuts between the bands of a table that keeps their order."""
    return table.sum(BandRanges.of, bands, count).get().cuts()


def _solve_rows(
    rows: Rows, bands: Bands, fixed: FixedCuts, by_factors: bool
) -> tuple[Matrix, Vector]:
    x, t = boxes.solve_rows(rows.p, bands, *fixed, rows.sums, by_factors)
    return x, rows.w * boxes.row_multipliers(t, fixed.c, by_factors)


def _response(rows: Rows, bands: Bands, fixed: FixedCuts, by_factors: bool) -> Response:
    x = boxes.solve_rows(rows.p, bands, *fixed, rows.sums, by_factors)[0]
    slopes = boxes.slopes_of_totals(x, bands, fixed.cuts, rows.w, by_factors)
    return Response(weighted_sums(x, rows.w), slopes)

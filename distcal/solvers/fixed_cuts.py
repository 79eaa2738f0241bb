"""The best table under fixed cuts between bands. Each row is then a small problem of its own."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Flags, Matrix, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.boxes import BandRanges, Intervals
from distcal.kernels.newton import Response, meet_totals
from distcal.kernels.strata import one_stratum, reduced
from distcal.kernels.sums import stratum_totals
from distcal.problem.chunks import Chunked, Rows, Selection
from distcal.problem.distance import Distance
from distcal.problem.formula import Form, Formula
from distcal.problem.problem import Problem
from distcal.solvers.incumbent import Incumbent
from distcal.solvers.sampling import TightRows

_TOTAL_PASSES = 30
_WIDENING_ROUNDS, _TIGHT = 4, 2_000  # The tightest rows of each round move the cuts.


class FixedCuts(NamedTuple):
    """Each stratum's cuts, and its classes' multipliers. Together they decide every row."""

    cuts: Cuts
    c: Matrix

    def solve_rows(
        self, problem: Problem, bands: Chunked[Bands]
    ) -> tuple[Chunked[Matrix], Chunked[Vector]]:
        """The table, and the multipliers that its rows have under these cuts."""
        found = problem.rows.map(solve_rows, bands, self, problem.distance)
        return found.view(itemgetter(0)), found.view(itemgetter(1))

    def widened(self, problem: Problem, bands: Chunked[Bands]) -> tuple[Cuts, Flags]:
        """Cuts nearby, and the strata in which every row can reach its sum under those."""
        rows, cuts, by_factors, tight = problem.rows, self.cuts, problem.distance.by_factors, []
        if problem.strata > 1:
            return rows.sum(_widened, bands, cuts, by_factors).get()
        for _ in range(_WIDENING_ROUNDS):
            tight.append(rows.sum(TightRows.of, bands, rows.numbers(), cuts, _TIGHT).get())
            if tight[-1].leeway[0] >= 0:
                return cuts, np.array([True])
            keys = np.hstack([found.scores.keys for found in tight]).astype(np.uint16)
            sums = np.hstack([found.sums for found in tight])
            cuts = boxes.widened(cuts, keys, sums, one_stratum(sums), by_factors)
        return cuts, np.array([False])

    def meeting_totals(
        self, best: Incumbent, tol: float, passes: int = _TOTAL_PASSES, among: Flags | bool = True
    ) -> tuple["FixedCuts", Flags]:
        """With the multipliers that put every share within `tol`, and where there are any."""
        problem = best.problem
        rows, bands, distance = problem.rows, problem.engine.bands, problem.distance

        def respond(c: Matrix, chosen: Flags) -> Response:
            return rows.sum(
                _response, bands, FixedCuts(self.cuts[chosen], c), distance, chosen
            ).get()

        limits = tol * problem.total_weight, distance.largest_step
        most = np.minimum(passes + 1, best.steps_left) * among
        found = meet_totals(respond, problem.totals, self.c, *limits, most)
        best.passes += found.passes
        return self._replace(c=found.numbers), found.met

    def offer(
        self, best: Incumbent, tol: float, passes: int = _TOTAL_PASSES, among: Flags | bool = True
    ) -> Flags:
        """Offer `best` their table, in the strata where it can meet the totals. Returns those."""
        fixed, met = self.meeting_totals(best, tol, passes, among)
        if met.any():
            table = fixed.solve_rows(best.problem, best.problem.engine.bands)[0]
            best.offer_table(table, fixed.formula(best.problem), met)
        return met

    def formula(self, problem: Problem) -> Formula | None:
        """A band for each distinct score gives none, since new scores fall between those."""
        return Formula.of(Form.KNOTS, self.c, self.cuts) if problem.order.bands else None


def cuts_of(problem: Problem, table: Chunked[Matrix]) -> Cuts:
    """The cuts between the bands of a table that keeps their order."""
    return band_ranges(problem, table).cuts()


def band_ranges(problem: Problem, values: Chunked[Matrix]) -> BandRanges:
    engine = problem.engine
    assert engine.banding is not None
    return values.sum(BandRanges.of, engine.bands, engine.ends, engine.banding.count).get()


def solve_rows(
    rows: Rows, bands: Bands, fixed: FixedCuts, distance: Distance
) -> tuple[Matrix, Vector]:
    intervals, by_factors = Intervals.between(fixed.cuts, bands, rows.ends), distance.by_factors
    x, t = boxes.solve_rows(rows.p, intervals, fixed.c, rows.sums, by_factors)
    return x, rows.w * boxes.row_multipliers(t, fixed.c, rows.ends, by_factors)


def _widened(rows: Rows, bands: Bands, cuts: Cuts, by_factors: bool) -> tuple[Cuts, Flags]:
    cuts = boxes.widened(cuts, bands, rows.sums, rows.ends, by_factors)
    leeway = boxes.leeway(Intervals.between(cuts, bands, rows.ends), rows.sums)
    return cuts, reduced(np.minimum, leeway, rows.ends, np.inf) >= 0


def _response(
    rows: Rows, bands: Bands, fixed: FixedCuts, distance: Distance, chosen: Flags
) -> Response:
    selection = Selection.among(chosen, rows.ends)
    rows, by_factors = selection.of_chunk(rows), distance.by_factors
    intervals = Intervals.between(fixed.cuts, selection.of_chunk(bands), rows.ends)
    x = boxes.solve_rows(rows.p, intervals, fixed.c, rows.sums, by_factors)[0]
    slopes = boxes.slopes_of_totals(x, intervals, rows.w, rows.ends, by_factors)
    return Response(stratum_totals(x, rows.w, rows.ends), slopes)

"""From margins to totals for each crossed cell: check that they agree, and rake to them all."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.execution.strata import Strata
from distcal.kernels.arrays import Integers, Matrix
from distcal.kernels.factors import FLOOR, factors_from, raked_response
from distcal.kernels.newton import Response
from distcal.notes import MOST_NAMED, Note, points, some
from distcal.probabilities.fitted_margins import FittedMargin, FittedMargins
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.solvers.agreement import AGREED
from distcal.solvers.margins import (
    MarginLimits,
    Raked,
    as_one_row_each,
    rake_to_margins,
)
from distcal.totals.agreement import WORTH_A_NOTE, AgreedMargins
from distcal.totals.class_totals import MatchedMargin
from distcal.totals.nesting import restated

_TOL_SHARE = 0.05  # Each cell's own solve may use 0.9 of --tol.
_MOST_SLOPES = 100_000_000  # cells × classes², which one process holds
_WORTH_NAMING = 0.5  # of the worst miss
_LOOSEN = "Correct or blank one of those totals, or give it a range with low and high."
_ZEROS = "Raking leaves a probability of 0 at 0, and --method project has no such limit."


class MarginFit:
    """Making one refuses margins that disagree. `rake` then gives each cell its shares."""

    def __init__(self, matched: list[MatchedMargin], strata: Strata) -> None:
        checked, options = matched[0].checked, matched[0].options
        self._matched, self._options, self._strata = matched, options, strata
        self._classes, self._weights = matched[0].columns.classes, checked.scan.stratum_weights
        if len(self._weights) * len(self._classes) ** 2 > _MOST_SLOPES:
            raise InputError(
                f"{len(self._weights):,} cells of {len(self._classes):,} classes are past the "
                f"limit for margins, of {_MOST_SLOPES:,} cells × classes². Merge some of either."
            )
        self._own = cache(lambda: self._respond(0.0, np.ones(strata.shares.shape)).totals)
        self._margins: list[MarginLimits] = []
        self._altered: list[tuple[float, float]] = []
        self._notes: list[str] = []
        agreed = AgreedMargins(checked, self._classes, options, self._own)
        for own, limits in zip(matched, restated(matched, self._weights), strict=True):
            shift = float(own.limits.shifts(limits).max())
            limits, moved, notes = agreed.add(own.margin, limits, own.digits)
            self._margins.append(limits)
            self._altered.append((moved, shift))
            self._notes += [*own.notes, *_restatement(own, shift), *notes]

    def as_given(self) -> FittedMargins:
        return self._result([np.zeros_like(margin.low) for margin in self._margins])

    def rake(self, observe: Observer) -> tuple[FittedMargins, Matrix]:
        """The margins with their factors, and each cell's shares."""
        options, margins, tol = self._options, self._margins, _TOL_SHARE * self._options.tol
        observe(Progress("raking to the margins"))
        # Cells alone show whether any table meets the margins, and that takes no pass.
        raked = rake_to_margins(as_one_row_each(self._own(), FLOOR), margins, tol)
        self._require_met(raked, "No table meets all the margins at once", _LOOSEN)
        floor = 0.0 if options.method == "rake" else FLOOR

        def by_pass(factors: Matrix) -> Response:
            observe(Progress("raking to the margins"))
            return self._respond(floor, factors)

        for respond in as_one_row_each(self._own(), floor), by_pass:
            raked = rake_to_margins(respond, margins, tol, raked)
            self._require_met(raked, "Raking cannot meet the margins", _LOOSEN if floor else _ZEROS)
        totals = raked.totals
        if (weightless := (self._weights == 0) & (self._strata.sizes > 0)).any():
            logs = np.sum([own[m.levels] for own, m in zip(raked.logs, margins, strict=True)], 0)
            lent = self._respond(floor, factors_from(logs), lent=True).totals
            totals = np.where(weightless[:, None], lent, totals)
        sums = totals.sum(axis=1, keepdims=True)
        return self._result(raked.logs), totals / np.where(sums > 0, sums, 1.0)

    def _result(self, logs: Sequence[Matrix]) -> FittedMargins:
        margins = []
        for k, targets in enumerate(own.margin for own in self._matched):
            levels, *arrays = self._margins[k]
            listed: list[Any] = [array[: len(targets.keys)] for array in (*arrays, logs[k])]
            margins.append(FittedMargin(targets, levels, *listed, *self._altered[k]))  # type: ignore[call-arg]
        return FittedMargins(margins, self._notes)

    def _respond(self, floor: float, factors: Matrix, lent: bool = False) -> Response:
        """One pass. A cell whose rows all weigh 0 counts only if `lent` the weights for solving."""
        binned, bins = self._strata.binned, self._strata.grouping.bins
        own = binned.like((np.cumsum(b.sizes), factors[b.strata]) for b in bins)
        totals, slopes = np.zeros_like(factors), np.zeros((*factors.shape, factors.shape[1]))
        for b, found in zip(bins, binned.collect(_bin_response, own, floor), strict=True):
            totals[b.strata] += found.totals
            slopes[b.strata] += found.slopes
        if not lent:
            totals[self._weights == 0], slopes[self._weights == 0] = 0.0, 0.0
        return Response(totals, slopes)

    def _require_met(self, raked: Raked, finding: str, remedy: str) -> None:
        """A miss that only a tiny --tol would notice is left for the final measurement to judge."""
        if raked.error <= max(self._options.tol / 2, 10 * AGREED):
            return
        misses = [
            (-abs(errors[s, j]), k, s, j)
            for k, errors in enumerate(raked.errors)
            for s, j in np.argwhere(np.abs(errors) >= _WORTH_NAMING * raked.error).tolist()
        ]
        worst: dict[tuple[int, int], tuple[float, int]] = {}
        for miss, k, s, j in sorted(misses):
            worst.setdefault((k, s), (-miss, j))
        named = partial(self._miss, raked)
        cases = [named(k, s, j) for (k, s), (_, j) in list(worst.items())[:MOST_NAMED]]
        cases += [""] * (len(worst) - len(cases))
        raise InputError(
            f"{finding}. At the nearest, these are still missed: {some(cases)}. {remedy}"
        )

    def _miss(self, raked: Raked, k: int, s: int, j: int) -> str:
        targets, error = self._matched[k].margin, raked.errors[k][s, j]
        level = f"{targets.describe(s)} in {targets.name}" if targets.by else targets.name
        side = "short" if error > 0 else "over"
        return f"{level}, where class {self._classes[j]!r} is {points(abs(error))} {side}"


def _bin_response(scores: Scores, own: tuple[Integers, Matrix], floor: float) -> Response:
    return raked_response(scores.p, scores.weight, *own, floor)


def _restatement(matched: MatchedMargin, shift: float) -> list[str]:
    words = (
        f"The levels of {matched.margin.name} hold finer ones that count something other than the "
        "table's weight. Those keep their shares, and any remainder goes to the other rows. Over "
        f"the table's weight, its shares then differ from those given by up to {points(shift)}."
    )
    return [Note("margin_restated", words)] * (shift > WORTH_A_NOTE)

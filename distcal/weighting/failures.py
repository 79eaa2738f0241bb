"""Why no weights meet the totals: margins in conflict, or bounds too tight, and which would do."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.notes import MOST_NAMED, some
from distcal.progress import Observer, Progress
from distcal.solvers.weight_bounds import room_needed
from distcal.solvers.weighting import Link, TotalLimits, Units, fit_in_turn
from distcal.weighting.census import Census, Pooled
from distcal.weighting.population_totals import PopulationTotals
from distcal.weighting.survey import SurveyRows

MOST_EXACT_ROWS = 20_000
_CLEARANCE = 2e-4  # A logit's factors only approach their bounds.
_WIDENING, _MOST_WIDENINGS = 1.2, 20
_WORTH_NAMING = 0.3  # of the worst miss


@dataclass(frozen=True)
class Failure:
    census: Census
    population: PopulationTotals
    limits: TotalLimits
    as_solved: Callable[[Units], Units]
    link: Link
    allowed: float

    def explain(self, errors: Matrix, first_column: int, observe: Observer) -> None:
        """Raise an error that names the cause, if these errors show that a solve failed."""
        if np.abs(errors).max() <= self.allowed:
            return
        if self.link.high == np.inf:
            column = int(np.abs(errors).max(axis=1).argmax())
            raise self._conflict(errors[column], first_column + column)
        observe(Progress("finding bounds that would do"))
        if (advice := self._advice()) is not None:
            raise InputError(advice)

    def _advice(self) -> str | None:
        """None if the bounds turn out not to be the cause."""
        link, about = self.link, "about " * (self.census.signed or not self._is_exact)
        (higher, culprit), (lower, other) = self._widened(link, 1), self._widened(link, -1)
        if link in (higher, lower):
            return None
        found = [
            f"With LOW {link.low:g}, "
            + (
                f"the least HIGH that would do is {about}{higher.high:g}"
                if higher
                else "no HIGH would do"
            ),
            f"With HIGH {link.high:g}, "
            + (
                f"the greatest LOW that would do is {about}{lower.low:g}"
                if lower
                else "no LOW would do"
            ),
        ]
        remedies = [own for own in (higher, lower) if own] or [self._both_widened()]
        flags = " or ".join(f"--bounds {own.low:g},{own.high:g}" for own in remedies)
        place = culprit if higher or not lower else other
        unweighted = " With no --weight, bounds are multiples of the mean weight." * (
            self.census.columns.weight is None
        )
        return (
            f"No weights within --bounds {link.low:g},{link.high:g} meet the margins{place}. "
            f"{'. '.join(found)}.{unweighted} Give {flags}, or merge small levels."
        )

    def _both_widened(self) -> Link:
        if (widest := self._widened(self.link._replace(low=0.0), 1)[0]) is None:
            for column, units in enumerate(self._groups):
                errors = self._errors(units, Link("raking"))
                if np.abs(errors).max() > self.allowed:
                    raise self._conflict(errors, column)
            raise InputError("No bounds were found that meet the margins. Leave --bounds out.")
        roomy = self.link._replace(high=max(self.link.high, _outward(1.1 * widest.high, 1)))
        return self._widened(roomy, -1)[0] or widest

    def _widened(self, link: Link, side: int) -> tuple[Link | None, str]:
        """With its HIGH (`side` 1) or its LOW (−1) moved just far enough, and what decided that."""
        fixed, place = link.low if side > 0 else link.high, ""
        for column, units in enumerate(self._groups):
            # Solving is far quicker than a linear programme, and clears most replicates.
            missed = np.abs(self._errors(units, link)) > self.allowed
            if not len(strata := np.unique(self.limits.stratum[missed])):
                continue
            room = room_needed(units, self.limits, strata, fixed, side, link.reach)
            limit, own = fixed + side * room.max(), self._place(column, strata[room.argmax()])
            if not -1e-9 < limit < np.inf:
                return None, own
            limit = _outward(max(limit, 0.0) * (1 + side * _CLEARANCE), side)
            if limit > link.high or limit < link.low:
                link, place = (
                    link._replace(low=min(link.low, limit), high=max(link.high, limit)),
                    own,
                )
            if units.signed:
                if (wider := self._until_solved(units, link, side)) is None:
                    return None, own
                link, place = wider, own
        return link, place

    def _until_solved(self, units: Units, link: Link, side: int) -> Link | None:
        """With negative weights, the programme's factors may be none that the method can give."""
        for _ in range(_MOST_WIDENINGS):
            if np.abs(self._errors(units, link)).max() <= self.allowed:
                return link
            if side > 0:
                link = link._replace(high=_outward(link.high * _WIDENING, side))
            else:
                link = link._replace(low=_outward(link.low / _WIDENING, side))
        return None

    def _errors(self, units: Units, link: Link) -> Matrix:
        errors: Matrix = next(fit_in_turn(units, link, self.limits, self.allowed / 10)).errors[0]
        return errors

    @property
    def _is_exact(self) -> bool:
        return not self.census.columns.numeric or sum(self.census.table.sizes) <= MOST_EXACT_ROWS

    @cached_property
    def _groups(self) -> list[Units]:
        """For each column of weights, in memory. Bounds that suit groups suit their rows too."""
        census, numeric = self.census, len(self.census.columns.numeric)
        if not numeric:
            return list(self.as_solved(census.cells).columns)
        bins = max(MOST_EXACT_ROWS / census.levels.shape[1], 8) ** (1 / numeric)
        width = 0.0 if self._is_exact else 6 / bins  # in standard deviations
        found = census.rows.sum(_grouped, self.as_solved, width).get()
        levels, each = found.keys[:-numeric].astype(np.int64), np.arange(found.keys.shape[1])
        return [
            Units(
                len(self.limits.low), levels, each, own[:1], own[1:] / np.where(own[0], own[0], 1)
            )
            for own in found.sums.reshape(-1, 1 + numeric, len(each))
        ]

    def _place(self, column: int, stratum: int | None = None) -> str:
        strata, names = self.population.margins[0], self.census.columns.replicates
        place = f" for {strata.describe(stratum)}" if strata.by and stratum is not None else ""
        return place + (f" in the replicate {names[column - 1]!r}" if column else "")

    def _conflict(self, errors: Matrix, column: int) -> InputError:
        sizes = np.abs(errors)
        worst = np.argsort(-sizes, kind="stable")[: (sizes >= _WORTH_NAMING * sizes.max()).sum()]
        cases = [
            f"{self.population.named(t)} is {100 * sizes[t]:.3g}% "
            + ("short" if errors[t] > 0 else "over")
            for t in worst[:MOST_NAMED]
        ]
        kind = "weights" if self.link.method == "linear" else "positive weights"
        place = self._place(column)
        if self.census.cells.start[column].min() < 0:
            kind = "factors were found that"
            place += ", whose weights have a negative sum in some cells"
        return InputError(
            f"No {kind} meet all the margins at once{place}. These conflict, even at "
            f"the nearest: {some(cases + [''] * len(worst[MOST_NAMED:]))}. Correct or blank one "
            "of those totals, or merge levels that have few rows."
        )


def _grouped(rows: SurveyRows, as_solved: Callable[[Units], Units], width: float) -> Pooled:
    units = as_solved(rows.units)
    keys = np.vstack([units.levels[:, units.cell], np.floor(units.x / width) if width else units.x])
    terms = np.vstack([np.ones(len(units.cell)), units.x])
    return Pooled.of(keys, (start * own for start in units.start for own in terms))


def _outward(limit: float, side: int) -> float:
    return float(Context(4, ROUND_CEILING if side > 0 else ROUND_FLOOR).create_decimal(limit))

"""Why no weights meet the totals: margins in conflict, or bounds too tight, and which would do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.notes import MOST_NAMED, many, some
from distcal.progress import Observer, Progress
from distcal.solvers.units import Units
from distcal.solvers.weight_bounds import room_needed
from distcal.solvers.weighting import Link, Reply, TotalLimits, at_rest, fit_together, reply
from distcal.weighting.census import Census, Pooled
from distcal.weighting.population_totals import PopulationTotals

MOST_EXACT_ROWS = 20_000
_CLEARANCE = 2e-4  # A logit's factors only approach their bounds.
_WIDENINGS = (1.003, 1.01, 1.04, *[1.2] * 20)
_ROOMY = 1.1
_WORTH_NAMING = 0.3  # of the worst miss
_FINE, _COARSE = 0.005, 0.1  # how near a search comes to the tightest bound, as a part of it


class _Bounds(NamedTuple):
    """One of the two kinds. Its `side` is 1 for HIGH, and −1 for LOW."""

    flag: str
    fields: tuple[str, str]
    farthest: float
    """The factor by which a search may move one."""

    def end(self, link: Link, side: int) -> float:
        return float(getattr(link, self.fields[side > 0]))

    def moved(self, link: Link, side: int, limit: float) -> Link:
        change: dict[str, Any] = {self.fields[side > 0]: limit}
        return link._replace(**change)

    def words(self, link: Link) -> list[str]:
        low, high = self.end(link, -1), self.end(link, 1)
        return [f"{self.flag} {_plain(low)},{_plain(high)}"] if high < np.inf else []


_FACTORS = _Bounds("--bounds", ("low", "high"), 1e3)
_WEIGHTS = _Bounds("--weight-bounds", ("lightest", "heaviest"), 1e8)


@dataclass(frozen=True)
class Failure:
    census: Census
    population: PopulationTotals
    limits: TotalLimits
    as_solved: Callable[[Units], Units]
    link: Link
    allowed: float
    observe: Observer

    def explain(self, errors: Matrix, first_column: int) -> None:
        """Raise an error that names the cause, if these errors show that a solve failed."""
        if np.abs(errors).max() <= self.allowed:
            return
        if self.link.high == np.inf and not self.link.bounds_weights:
            column = int(np.abs(errors).max(axis=1).argmax())
            raise self._conflict(errors[column], first_column + column, self.link)
        self.observe(Progress("finding bounds that would do"))
        if (advice := self._advice()) is not None:
            raise InputError(advice)

    def _advice(self) -> str | None:
        """None if the bounds turn out not to be the cause."""
        if (failing := self._first_failure(self.link)) is None:
            return None
        kind, link = _FACTORS, self.link.for_cells
        if self.link.bounds_weights:
            if (alone := self._first_failure(link)) is None:
                kind, link = _WEIGHTS, self.link
            elif link.high == np.inf:
                raise self._conflict(*alone, link)
        higher, lower = self._widened(link, kind, 1), self._widened(link, kind, -1)
        if link in (higher, lower):
            return None
        about = "about " * (self.census.signed or not self._is_exact)
        found = [
            f"With {other} {_plain(kind.end(link, -side))}, "
            + (
                f"the {extreme} {name} that would do is {about}{_plain(kind.end(own, side))}"
                if own
                else f"no {name} would do"
            )
            for own, side, extreme, name, other in (
                (higher, 1, "least", "HIGH", "LOW"),
                (lower, -1, "greatest", "LOW", "HIGH"),
            )
        ]
        remedies = [own for own in (higher, lower) if own] or [self._both_widened(link, kind)]
        if link != self.link:
            remedies = [self._with_weight_bounds(own) for own in remedies]
        unweighted = " With no --weight, --bounds are multiples of the mean weight." * (
            self.census.columns.weight is None and kind is _FACTORS
        )
        place = self._place(failing[1], self._at_fault(*failing, self.link))
        subject = f" Of {kind.flag}:" * (self.link.bounds_weights and self.link.high < np.inf)
        return (
            f"No weights within {_flags(self.link)} meet the margins{place}.{subject} "
            f"{'. '.join(found)}.{unweighted} Give {' or '.join(map(_flags, remedies))}, or merge "
            "small levels."
        )

    def _with_weight_bounds(self, link: Link) -> Link:
        """With those that were asked for, widened if they must be. They need some room too."""
        low = link.low if link.low == self.link.low else outward(link.low / _ROOMY, -1)
        high = link.high if link.high == self.link.high else outward(link.high * _ROOMY, 1)
        link = self.link._replace(low=low, high=high)
        return (
            self._widened(link, _WEIGHTS, 1)
            or self._widened(link, _WEIGHTS, -1)
            or self._both_widened(link, _WEIGHTS)
        )

    def _both_widened(self, link: Link, kind: _Bounds) -> Link:
        if (widest := self._widened(kind.moved(link, -1, 0.0), kind, 1)) is None:
            if failing := self._first_failure(Link("raking")):
                raise self._conflict(*failing, Link("raking"))
            raise InputError(f"No bounds were found that meet the margins. Leave {kind.flag} out.")
        high = kind.end(widest, 1)
        roomy = kind.moved(link, 1, outward(_ROOMY * high, 1) if high > kind.end(link, 1) else high)
        return self._widened(roomy, kind, -1) or widest

    def _widened(self, link: Link, kind: _Bounds, side: int) -> Link | None:
        """With one bound moved just far enough for every column of weights, if that can be."""
        is_linear = kind is _FACTORS and not self.census.households
        for column in range(len(self.census.cells.start)):
            # Solving is far quicker than a linear programme, and clears most replicates.
            missed = np.abs(self._errors(column, link)) > self.allowed
            if not len(strata := np.unique(self.limits.stratum[missed])):
                continue
            if is_linear:
                fixed, units = kind.end(link, -side), self._groups[column]
                room = room_needed(units, self.limits, strata, fixed, side, link.reach)
                limit = fixed + side * room.max()
            else:
                limit = self._searched(column, link, kind, side)
            if not -1e-9 < limit < np.inf:
                return None
            limit = outward(max(limit, 0.0) * (1 + side * _CLEARANCE), side)
            if side * (limit - kind.end(link, side)) > 0:
                link = kind.moved(link, side, limit)
            # The solver may need more room, and with negative weights far more.
            for widening in _WIDENINGS:
                if self._solves(column, link):
                    break
                link = kind.moved(link, side, outward(kind.end(link, side) * widening**side, side))
            else:
                return None
        return link

    def _searched(self, column: int, link: Link, kind: _Bounds, side: int) -> float:
        """By bisection, with the solver itself. It is NaN if no bound would do."""

        def works(limit: float) -> bool:
            return self._solves(column, kind.moved(link, side, limit))

        near = kind.end(link, side)
        far = near * kind.farthest**side
        if not near or not works(far):
            return 0.0 if near and side < 0 and works(0.0) else np.nan
        while abs(np.log(far / near)) > (_FINE if self._is_exact else _COARSE):
            middle = float(np.sqrt(near * far))
            near, far = (near, middle) if works(middle) else (middle, far)
        return far

    def _first_failure(self, link: Link) -> tuple[Vector, int] | None:
        for column in range(len(self.census.cells.start)):
            if np.abs(errors := self._errors(column, link)).max() > self.allowed:
                return errors, column
        return None

    def _solves(self, column: int, link: Link) -> bool:
        return bool(np.abs(self._errors(column, link)).max() <= self.allowed)

    def _errors(self, column: int, link: Link, limits: TotalLimits | None = None) -> Vector:
        def ask_households(multipliers: Matrix) -> Reply:
            self.observe(Progress("finding what is at fault"))
            units = self.census.units.view(self.as_solved).view(Units.column, column)
            return units.sum(reply, link, multipliers).get()

        ask = (
            ask_households if self.census.households else partial(reply, self._groups[column], link)
        )
        limits = limits or self.limits
        fit = fit_together(ask, limits, at_rest(1, limits), self.allowed / 10, self.census.signed)
        errors: Vector = fit.errors[0]
        return errors

    def _at_fault(self, errors: Vector, column: int, link: Link) -> Vector:
        """The errors, in only those strata that fail alone.

        One stratum can hold up the rest, so the worst are set aside and the rest are solved again.
        """
        found, stratum = np.zeros(len(errors)), self.limits.stratum
        aside = np.zeros(len(errors), bool)
        while (worst := (sizes := np.abs(errors) * ~aside).max()) > self.allowed:
            guilty = np.isin(stratum, stratum[sizes >= _WORTH_NAMING * worst])
            found[guilty], aside = errors[guilty], aside | guilty
            if len((rest := self.limits.freed(aside)).binds):
                errors = self._errors(column, link, rest)
        return found

    @property
    def _is_exact(self) -> bool:
        columns = self.census.columns
        by_row = columns.numeric or columns.household or self.link.bounds_weights
        return not by_row or sum(self.census.table.sizes) <= MOST_EXACT_ROWS

    @cached_property
    def _groups(self) -> list[Units]:
        """For each column of weights, in memory. Bounds that suit groups suit their rows too."""
        census, numeric = self.census, len(self.census.columns.numeric)
        if not (numeric or self.link.bounds_weights):
            cells = self.as_solved(census.cells)
            return [cells.column(k) for k in range(len(cells.start))]
        bins = max(MOST_EXACT_ROWS / census.levels.shape[1], 8) ** (1 / max(numeric, 1))
        width = 0.0 if self._is_exact else 6 / bins  # in standard deviations
        ratio = None  # between the heaviest start in a group and the lightest
        if self.link.bounds_weights:
            ratio = 1.0 if self._is_exact or census.columns.weight is None else 1.1
        found = census.units.view(self.as_solved).sum(_grouped, width, ratio).get()
        levels, each = found.keys[: len(census.levels)], np.arange(found.keys.shape[1])
        main = None if ratio is None else (found.keys[-1], found.keys[-1] * ratio)
        groups = Units(
            len(self.limits.low), levels.astype(np.int64), each, levels, levels, main=main
        )
        return [
            replace(groups, start=own[:1], x=own[1:] / np.where(own[0], own[0], 1))
            for own in found.sums.reshape(-1, 1 + numeric, len(each))
        ]

    def _worst_by_stratum(self, errors: Vector) -> Vector:
        worst = np.zeros(len(self.population.sizes))
        np.maximum.at(worst, self.limits.stratum, np.abs(errors))
        return worst

    def _place(self, column: int, errors: Vector) -> str:
        """Every stratum that has an error, the worst first."""
        strata, worst = self.population.margins[0], self._worst_by_stratum(errors)
        names = [strata.describe(s) for s in np.argsort(-worst, kind="stable") if worst[s]]
        place = f" for {many(names)}" if strata.by else ""
        return place + (f" in {self.census.replicate(column)}" if column else "")

    def _conflict(self, errors: Vector, column: int, link: Link) -> InputError:
        sizes = np.abs(errors := self._at_fault(errors, column, link))
        least = _WORTH_NAMING * self._worst_by_stratum(errors)[self.limits.stratum]
        worst = [t for t in np.argsort(-sizes, kind="stable") if sizes[t] > least[t]]
        cases = [
            f"{self.population.named(t)} is {100 * sizes[t]:.3g}% "
            + ("short" if errors[t] > 0 else "over")
            for t in worst[:MOST_NAMED]
        ]
        kind = "weights" if self.link.method == "linear" else "positive weights"
        place = self._place(column, errors)
        if self.census.cells.start[column].min() < 0:
            kind = "factors were found that"
            place += ", whose weights have a negative sum in some cells"
        elif self.census.households:
            place += ", with one factor for each household"
        return InputError(
            f"No {kind} meet all the margins at once{place}. These conflict, even at "
            f"the nearest: {some(cases + [''] * len(worst[MOST_NAMED:]))}. Correct or blank one "
            "of those totals, or merge levels that have few rows."
        )


def _grouped(units: Units, width: float, ratio: float | None) -> Pooled:
    keys = [units.levels[:, units.cell], np.floor(units.x / width) if width else units.x]
    if ratio is not None:
        with np.errstate(divide="ignore"):
            main = units.start[0]
            keys.append(main if ratio == 1 else ratio ** np.floor(np.log(main) / np.log(ratio)))
    terms = np.vstack([np.ones(len(units.cell)), units.x])
    return Pooled.of(np.vstack(keys), (start * own for start in units.starts for own in terms))


def _flags(link: Link) -> str:
    return " ".join(_FACTORS.words(link) + _WEIGHTS.words(link))


def _plain(limit: float) -> str:
    return np.format_float_positional(limit, trim="-")


def outward(limit: float, side: int, digits: int = 4) -> float:
    return float(Context(digits, ROUND_CEILING if side > 0 else ROUND_FLOOR).create_decimal(limit))

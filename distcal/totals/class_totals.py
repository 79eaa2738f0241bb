"""A margin of class totals, matched to its rows: limits in the table's weights, or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.sums import sums_by
from distcal.notes import coded, some_of
from distcal.options import Options
from distcal.solvers.margins import MarginLimits
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns, score_classes
from distcal.totals.margin import Doubt, Margin, Unit
from distcal.totals.units import (
    COUNT_SLACK,
    Flags,
    Groups,
    Plausibility,
    are_shares,
    require_settled_mark,
)
from distcal.totals.weight_hint import weight_hint

_NAMES = {
    Unit.WEIGHT: "counts",
    Unit.GROSS_WEIGHT: "counts with the skipped rows",
    Unit.SHARE: "shares",
    Unit.PERCENT: "percentages",
}
_TREATMENTS = {
    Unit.GROSS_WEIGHT: "count the skipped rows too, so they were scaled down to the rows kept, "
    "with each class's share unchanged. That takes the skipped rows to be like the others",
    Unit.WEIGHT: "fit the rows kept, which meet them in full",
    Unit.SHARE: "are proportions, which hold among the rows kept",
}


def match_margins(
    margins: Sequence[Margin],
    levels: Sequence[Integers],
    checked: Checked,
    columns: Columns,
    options: Options,
) -> list["MatchedMargin"]:
    """`levels` are those of the table's strata, in each margin."""
    matched = [
        MatchedMargin.of(margin, own, checked, columns, options)
        for margin, own in zip(margins, levels, strict=True)
    ]
    for own in matched:
        others = [other.units for other in matched if other is not own and other.units.any()]
        own.check(bool(others) and all(map(are_shares, others)) and options.score is None)
    return matched


@dataclass(frozen=True)
class MatchedMargin:
    """A margin, with its classes in the table's order, and what its levels hold."""

    margin: Margin
    levels: Integers
    """Each stratum's. Those that the margin does not list are numbered after its own."""
    checked: Checked
    columns: Columns
    options: Options

    @classmethod
    def of(
        cls, margin: Margin, levels: Integers, checked: Checked, columns: Columns, options: Options
    ) -> "MatchedMargin":
        matched = cls(margin, levels, checked, columns, options)
        if options.score is not None:
            return replace(matched, margin=matched._with_rest())
        order = [margin.classes.index(label) for label in columns.classes]
        return replace(matched, margin=margin.select(classes=order))

    @cached_property
    def rows(self) -> Vector:
        return self._by_level(self.checked.scan.stratum_rows)

    @cached_property
    def weights(self) -> Vector:
        return self._by_level(self.checked.scan.stratum_weights)

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.margin, np.arange(len(self.rows)), self._gross, self.rows > 0)

    @cached_property
    def units(self) -> Integers:
        gross = None
        if skipped := self.checked.skipped:
            # A row with no usable weight may have had any, up to the heaviest row's.
            unknown = self._by_level(skipped.losses.unweighed) * skipped.losses.heaviest
            gross = np.nan_to_num(self.groups.sums).clip(self._gross, self._gross + unknown)
        return self.groups.units(self.weights, gross)

    @cached_property
    def limits(self) -> MarginLimits:
        count = max(len(self.rows), int(self.levels.max()) + 1)
        weights = sums_by(self.levels, count, self.checked.scan.stratum_weights)
        low = np.zeros((len(weights), len(self.margin.classes)))
        high, listed = np.full_like(low, np.inf), np.flatnonzero(self.weights)
        scale = self._scale[listed, None]
        low[listed], high[listed] = self._low[listed] * scale, self.margin.high[listed] * scale
        return MarginLimits(self.levels, weights, low, high)

    @property
    def digits(self) -> Vector:
        """The weight that each level's last digit stands for, or 0 if they were not rounded."""
        shown = self.margin.select(classes=slice(None if self.options.score is None else 1))
        finest = replace(self.groups, margin=shown).digits.min()
        unlisted = len(self.limits.weights) - len(self.rows)
        return np.pad(self._scale * finest * (finest > 5e-7), (0, unlisted))

    @property
    def counts(self) -> Matrix | None:
        """The totals, if they count something other than the table's weight, such as votes.

        A few of those may sum to 100 by chance, so the margin is judged as a whole.
        """
        sums, stated = self.groups.sums, self.groups.stated
        counted = self.groups.look_like_counts
        are_own = counted & ~np.isin(self.units, [Unit.WEIGHT, Unit.GROSS_WEIGHT])
        if not are_own.any() or not self.groups.are_mostly(counted):
            return None
        whole = (counted | (self.groups.is_complete & (stated != Unit.SHARE) & (sums > 2)))[:, None]
        unlisted = [(0, len(self.limits.weights) - len(sums)), (0, 0)]
        return np.pad(np.where(whole, self.margin.totals, np.nan), unlisted, constant_values=np.nan)

    @property
    def has_bare_limits(self) -> bool:
        """Whether a figure beside a blank, or in a range, is taken for a count of the weight."""
        groups = self.groups
        return bool(self.margin.figures[~groups.is_complete & (groups.stated == 0)].any())

    def check(self, others_are_shares: bool) -> None:
        """Refuse figures whose meaning is in doubt, or that do not fit their rows."""
        require_settled_mark([self.margin], self._plausibility, self._readings_differ)
        self.groups.require_plain_counts(self.units, others_are_shares)
        if self.has_bare_limits and self.counts is not None:
            raise mixed_units(self.margin, self.margin)
        self._require_complete_levels_fit()
        self._require_limits_fit()

    @property
    def notes(self) -> list[str]:
        """How the totals were rescaled, and how they were taken where rows were skipped."""
        sums, units, complete = self.groups.sums, self.units, self.groups.is_complete
        wholes = np.select([units == Unit.SHARE, units == Unit.PERCENT], [1, 100], self.weights)
        wholes = np.where(units == Unit.GROSS_WEIGHT, np.maximum(sums, self._gross), wholes)

        def rounded(s: int) -> str:
            return f"{self._sum(s)}, not {wholes[s]:,.10g} as {_NAMES[units[s]]}"

        off = complete & (np.abs(sums - wholes) > 1e-9 * wholes)
        reasons = {
            "rounding explains": some_of(off & (units != Unit.COUNT), rounded),
            "--rescale-targets asks": some_of(off & (units == Unit.COUNT), self._misfit),
        }
        name = f"The totals in {self.margin.name}"
        notes = [
            f"{name} were rescaled, as {why}: {cases}." for why, cases in reasons.items() if cases
        ]
        return coded("targets_with_skipped_rows", self._treatment()) + coded(
            "targets_rescaled", notes
        )

    @cached_property
    def _gross(self) -> Vector:
        """The weights with those of the skipped rows."""
        skipped = self.checked.skipped
        return self.weights + (self._by_level(skipped.losses.weights) if skipped else 0)

    @cached_property
    def _low(self) -> Matrix:
        return self.margin.low.clip(0)

    @cached_property
    def _wholes(self) -> Vector:
        """What each level's figures should sum to. Counts beside blanks cover any skipped rows."""
        partial = np.where(self.groups.stated == Unit.SHARE, 1.0, self._gross)
        return np.where(self.margin.is_complete, self._low.sum(axis=1), partial)

    @cached_property
    def _scale(self) -> Vector:
        """From each level's figures to the table's weights."""
        least = self._low.sum(axis=1)
        wholes = self._wholes.clip(least, np.maximum(self.margin.high.sum(axis=1), least))
        return self.weights / np.where(wholes > 0, wholes, 1.0)

    def _by_level(self, of_strata: Vector | Integers) -> Vector:
        count = len(self.margin.keys)
        return np.bincount(self.levels, of_strata, count)[:count].astype(float)

    def _with_rest(self) -> Margin:
        """With a second class, for what one score leaves of each level."""
        margin, shares = self.margin, self.margin.units == Unit.SHARE
        given, counts = ~margin.is_blank[:, 0], np.nan_to_num(margin.totals[~shares])
        if 0 < shares[given].sum() < given.sum():
            raise InputError(
                f"{margin.name} has both counts and percentages. Give every stratum the same."
            )
        if (largest := margin.figures[shares].max(initial=0)) > 1:
            raise InputError(
                f"{margin.name} has the share {largest:g}, which is above 1. Write it as "
                f"{largest:g}% if it is a percentage, or name the column total if it is a count."
            )
        is_stated = (margin.units == Unit.COUNT).any()
        if (
            counts.max(initial=0) <= 1
            and (counts % 1).any()
            and self._gross.max() > 2
            and not is_stated
        ):
            raise InputError(
                f"The totals in {margin.name} are counts, but none is above 1. If they are shares, "
                "name their column share."
            )
        wholes = np.where(shares, 1.0, self._gross)

        def widened(own: Margin) -> tuple[Matrix, Matrix]:
            rest = (wholes[:, None] - own.totals).clip(0)
            low, high = np.nan_to_num(rest, nan=-np.inf), np.nan_to_num(rest, nan=np.inf)
            return np.hstack([own.low, low]), np.hstack([own.high, high])

        low, high = widened(margin)
        doubt = margin.doubt and Doubt(*widened(margin.other_reading), *margin.doubt[2:])
        return replace(margin, classes=score_classes(self.options), low=low, high=high, doubt=doubt)

    def _plausibility(self, readings: Sequence[Margin]) -> Plausibility:
        own = replace(self, margin=readings[0])
        if own._unfit_limits.any():
            return Plausibility.REFUSED
        is_count = own.groups.stated != Unit.SHARE
        unchecked = is_count & (~own.groups.is_complete | (self.options.score is not None))
        if (
            own.margin.select(classes=slice(1 if self.options.score else None)).figures[unchecked]
            % 1
        ).any():
            return Plausibility.ODD  # No sum vouches for these fractions.
        # If totals are only proportions, one reading is no better for fitting by chance.
        excused = self.options.rescale_targets and not self._readings_differ()
        fits = not (own.groups.is_complete & (own.units == Unit.COUNT)).any()
        return Plausibility.LIKELY if fits or excused else Plausibility.ODD

    def _readings_differ(self) -> bool:
        usual, other = self.limits, replace(self, margin=self.margin.other_reading).limits
        return not np.allclose([usual.low, usual.high], [other.low, other.high], 1e-12, 0)

    def _require_complete_levels_fit(self) -> None:
        unfit = self.groups.is_complete & (self.units == Unit.COUNT)
        unfit &= (self.groups.sums > 0) | (self.weights > 0)
        if self.options.rescale_targets or not unfit.any():
            return
        cases = some_of(unfit, self._misfit)
        finding = f"The totals in {self.margin.name} do not fit {self.checked.table.name}: {cases}."
        finding = " ".join([finding, *self.margin.notes])  # A column left out may be the cause.
        raise InputError(
            f"{finding} {weight_hint(self.checked, self.columns, self.margin)}Totals must be "
            "counts that sum to the weight of their rows, shares that sum to 1, or percentages "
            "that sum to 100. To use only their proportions, add --rescale-targets."
        )

    @property
    def _unfit_limits(self) -> Flags:
        least, most = self._low.sum(axis=1), self.margin.high.sum(axis=1)
        whole = self._wholes
        unfit = (least > whole * (1 + COUNT_SLACK)) | (most < whole * (1 - COUNT_SLACK))
        return np.asarray(unfit & (self.rows > 0))

    def _require_limits_fit(self) -> None:
        def misfit(s: int) -> str:
            least, most, whole = self._low[s].sum(), self.margin.high[s].sum(), self._wholes[s]
            need = (
                f"need at least {least:,.10g}" if least > whole else f"allow at most {most:,.10g}"
            )
            is_share = self.groups.stated[s] == Unit.SHARE
            of = " as shares of 1" if is_share else f", for a weight of {whole:,.10g}"
            return self.margin.about(s, f"they {need}{of}")

        if cases := some_of(self._unfit_limits, misfit):
            raise InputError(
                f"The totals in {self.margin.name} do not fit the table: {cases}. With blanks or "
                "ranges, a total is in the table's weights unless it has a % or its column is "
                "named share, where a half is 0.5 or 50%. Check those, and --weight."
            )

    def _sum(self, s: int) -> str:
        place = f"in stratum {self.margin.describe(s)} " if self.margin.by else ""
        return f"{place}they sum to {self.groups.sums[s]:,.10g}"

    def _misfit(self, s: int) -> str:
        weight, gross = self.weights[s], self._gross[s]
        held = (
            f"weights that sum to {weight:,.10g}" if self.columns.weight else f"{weight:,.0f} rows"
        )
        held += f" ({gross:,.10g} with the skipped rows)" if gross > weight else ""
        return f"{self._sum(s)}, for {held}"

    def _treatment(self) -> list[str]:
        if self.checked.skipped is None:
            return []
        lost = (self._by_level(self.checked.skipped.losses.rows) > 0) & self.margin.is_complete
        units = np.where(np.isin(self.units, list(_TREATMENTS)), self.units, Unit.SHARE)

        def kept(s: int) -> str:
            whole = f" of {self.groups.sums[s]:,.10g}" if units[s] == Unit.GROSS_WEIGHT else ""
            place = f"{self.margin.describe(s)}, " if self.margin.by else ""
            return f"{place}a weight of {self.weights[s]:,.10g} kept{whole}"

        some_kept, none_kept = lost & (self.rows > 0), lost & (self.rows == 0)
        cases = {words: some_of(some_kept & (units == u), kept) for u, words in _TREATMENTS.items()}
        cases["are not met where every row was skipped"] = some_of(none_kept, self.margin.describe)
        name = self.margin.name
        return [
            f"The totals in {name} {words} ({where})." for words, where in cases.items() if where
        ]


def mixed_units(bare: Margin, counted: Margin) -> InputError:
    return InputError(
        f"The totals in {bare.name} mix units. A figure beside a blank, or in a range, is a count "
        f"of the table's weight, but the complete totals in {counted.name} count something else. "
        "Write that figure as a share, as in 40%, or give counts of the weight throughout."
    )

"""Each margin in turn is compared with those before it, and is fitted to them or refused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.notes import Note, points, some
from distcal.options import Options
from distcal.solvers.agreement import AGREED, SharedBlocks, fitted
from distcal.solvers.margins import MarginLimits
from distcal.tables.validation.check import Checked
from distcal.totals.margin import Margin
from distcal.totals.units import COUNT_SLACK

_ASKED = "--rescale-targets asks"
_MOST_ROUNDING = 0.005  # of the weight, so that few digits cannot excuse a real difference
WORTH_A_NOTE = 1e-9
_MOST_LEVERAGE = 2.0  # A fit may move a level by so many times the disagreement that it settles.


class _AcceptedMargin(NamedTuple):
    name: str
    margin: MarginLimits
    digits: Vector
    """The weight that each level's last digit stands for."""
    targets: Margin | None
    """None for what two margins imply together."""
    unfitted: MarginLimits

    def grown(self, cell_weights: Vector) -> "_AcceptedMargin":
        """With the shares that it stated, of these weights."""
        levels, weights, low, high = self.unfitted
        new = self.margin.sums(cell_weights[:, None])[:, 0]
        growth = np.divide(new, weights, out=np.ones(len(new)), where=weights > 0)[:, None]
        return self._replace(margin=MarginLimits(levels, new, low * growth, high * growth))


class _Overlap(NamedTuple):
    blocks: SharedBlocks
    digits: Vector

    @classmethod
    def of(
        cls, earlier: _AcceptedMargin, later: _AcceptedMargin, cell_weights: Vector
    ) -> "_Overlap":
        blocks = SharedBlocks.of(earlier.margin, later.margin, cell_weights)
        first, second = blocks
        digits = first.sums(earlier.digits[:, None]) + second.sums(later.digits[:, None])
        return cls(blocks, digits[:, 0])

    @property
    def unexplained(self) -> Matrix:
        """The differences, less what rounding explains."""
        rounding = self.blocks.earlier.as_shares(self.digits[:, None])
        excess: Matrix = self.blocks.differences - rounding.clip(COUNT_SLACK, _MOST_ROUNDING)
        return excess


class AgreedMargins:
    def __init__(
        self, checked: Checked, classes: Sequence[str], options: Options, own: Callable[[], Matrix]
    ) -> None:
        """`own` gives the table's totals in each cell."""
        self._classes, self._rescale, self._own = classes, options.rescale_targets, own
        self._weights = checked.scan.stratum_weights
        self._losses = checked.skipped.losses if checked.skipped else None
        self._sources: list[_AcceptedMargin] = []

    def add(
        self, targets: Margin, margin: MarginLimits, digits: Vector
    ) -> tuple[MarginLimits, float, list[str]]:
        """The margin as it will be met, the most by which a share moved, and notes."""
        later = _AcceptedMargin(targets.name, margin, digits, targets, margin)
        reasons = [why for earlier in self._sources if (why := self._excuse(earlier, later))]
        earlier = [source.margin for source in self._sources]
        moved = fitted(margin, earlier, self._own()) if reasons else margin
        if _ASKED in reasons:
            self._require_proportionate(later, moved)
        self._keep(later._replace(margin=moved))

        shifts = margin.shifts(moved)
        if (most := float(shifts.max())) <= WORTH_A_NOTE:
            return moved, most, []
        s, j = divmod(int(shifts.argmax()), len(self._classes))
        largest = targets.about(s, f"class {self._classes[j]!r} moved by {points(most)}")
        words = f"{targets.name} was fitted to the margins before it, as {min(reasons)}."
        return moved, most, [Note("margin_fitted", f"{words} At most, {largest}.")]

    def _require_proportionate(self, later: _AcceptedMargin, moved: MarginLimits) -> None:
        """A level with no totals takes all of a difference that it can, however small it is."""
        margin, own = later.margin, later.margin.sums(self._own())
        shifts, apart = margin.shifts(moved), np.zeros(len(margin.weights))
        is_free = ((margin.low == 0) & (margin.high == np.inf)).all(axis=1)
        for earlier in self._sources:
            blocks = SharedBlocks.of(earlier.margin, margin, self._weights)
            differences, block = blocks.differences, blocks.later.levels
            apart = np.maximum(apart, differences.max(axis=1)[block])
            falls = (blocks.later.low > blocks.earlier.high)[block]
            room = margin.as_shares(np.where(falls, own, margin.weights[:, None] - own))
            pressed = is_free[:, None] & (differences > _MOST_ROUNDING)[block]
            shifts = np.maximum(shifts, room * pressed)
        excess = shifts - (_MOST_LEVERAGE * apart + _MOST_ROUNDING)[:, None]
        if excess.max() <= 0:
            return
        s, j = divmod(int(excess.argmax()), len(self._classes))
        assert later.targets is not None
        listed = s < len(later.targets.keys)
        level = later.targets.describe(s) if listed else "a level that it does not list"
        raise InputError(
            f"{later.name} disagrees with the margins before it by {points(apart[s])}, but fitting "
            f"it would move class {self._classes[j]!r} by {points(shifts[s, j])} in {level}. "
            "Correct one, or give it ranges with low and high. If they are results of one "
            "election, give them all as votes."
        )

    def _keep(self, new: _AcceptedMargin) -> None:
        """Some counties' totals and the other counties' precincts fix the state's between them."""
        for old in list(self._sources):
            blocks, digits = _Overlap.of(old, new, self._weights)
            if old.targets is not None and (both := blocks.implied(old.margin.levels)):
                name = f"{old.name} with {new.name}"
                self._sources.append(_AcceptedMargin(name, both, digits, None, both))
        self._sources.append(new)

    def _excuse(self, earlier: _AcceptedMargin, later: _AcceptedMargin) -> str | None:
        """Why the later one may move, or None if it need not."""
        overlap = _Overlap.of(earlier, later, self._weights)
        if overlap.unexplained.max() <= 0:
            return "rounding explains" if overlap.blocks.differences.max() > AGREED else None
        if self._agree_with_skipped_rows(earlier, later):
            return "it counts skipped rows too"
        if self._rescale:
            return _ASKED
        raise self._disagreement(earlier, later, overlap)

    def _agree_with_skipped_rows(self, earlier: _AcceptedMargin, later: _AcceptedMargin) -> bool:
        """Totals that cover those were scaled level by level, which sets margins at odds."""
        if (losses := self._losses) is None:
            return False
        gross = self._weights + losses.weights
        earlier, later = earlier.grown(gross), later.grown(gross)
        overlap = _Overlap.of(earlier, later, gross)
        unknown = earlier.margin.sums(losses.unweighed[:, None].astype(float) * losses.heaviest)
        blocks = overlap.blocks.earlier
        return bool((overlap.unexplained <= blocks.as_shares(blocks.sums(unknown))).all())

    def _disagreement(
        self, earlier: _AcceptedMargin, later: _AcceptedMargin, found: _Overlap
    ) -> InputError:
        block, j = divmod(int(found.unexplained.argmax()), len(self._classes))
        sums = [_span(side.low[block, j], side.high[block, j]) for side in found.blocks]
        where = "over the whole table"
        if np.count_nonzero(found.blocks.earlier.weights) > 1:
            sides = zip((earlier.targets, later.targets), found.blocks, strict=True)
            members = [(own, np.flatnonzero(side.levels == block)) for own, side in sides if own]
            own, levels = min(members, key=lambda m: (m[1].max() >= len(m[0].keys), len(m[1])))
            where = "in " + some([own.describe(s) for s in levels[levels < len(own.keys)]])
        return InputError(
            f"The margins disagree: {where}, class {self._classes[j]!r} sums to {sums[0]} in "
            f"{earlier.name}, but to {sums[1]} in {later.name}. Correct one, or give it ranges "
            "with low and high, or add --rescale-targets to fit later margins to the first."
        )


def _span(low: float, high: float) -> str:
    return (
        f"{low:,.8g}" if np.isclose(low, high, 1e-9, 0) else f"between {low:,.8g} and {high:,.8g}"
    )

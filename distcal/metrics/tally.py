"""Every measure's summary of a chunk, in one value that adds up to the whole table's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from distcal.defaults import BINS, TOP
from distcal.kernels.arrays import Matrix, Mergeable, Vector, add_each
from distcal.kernels.strata import one_stratum
from distcal.kernels.sums import half_squares
from distcal.metrics.changes import Changes
from distcal.metrics.groups import GroupGaps, Partition
from distcal.metrics.measures import Measures
from distcal.metrics.outcomes import Outcomes, Predictions
from distcal.metrics.ranks import Figures, rank_figures
from distcal.metrics.rows import Observations, PoissonSample, half_width
from distcal.metrics.spread import Spread


@dataclass(frozen=True, kw_only=True)
class MeasureSettings:
    strata: int = 1
    bins: int = BINS
    top: float = TOP
    rate: float | None = math.inf
    """This is a row's chance of being ranked, for each unit of its weight. None ranks nothing."""
    seed: int = 0
    changes: bool = False


@dataclass(frozen=True)
class SetTally(Mergeable):
    spread: Spread
    row_error: Annotated[float, max]
    cost: float
    changes: Changes | None
    outcomes: Outcomes | None
    groups: Annotated[tuple[GroupGaps, ...], add_each]

    @classmethod
    def of(
        cls, rows: Observations, s: int, partitions: Sequence[Partition], wanted: MeasureSettings
    ) -> "SetTally":
        values, reference, weight = rows.sets[s], rows.sets[0], rows.weight
        outcomes, groups = None, []
        if rows.labels is not None:
            classes = Predictions(values, rows.labels)
            labelled = classes, classes.top_label(), weight * (rows.labels >= 0)
            outcomes = Outcomes.of(*labelled, wanted.bins)
            groups = [GroupGaps.of(*labelled, partition) for partition in partitions]
        return cls(
            spread=Spread.of(values, weight, rows.strata, wanted.strata),
            row_error=float(np.abs(values.sum(axis=0) - 1).max(initial=0)),
            cost=half_squares(reference, values, weight, one_stratum(weight)).item() if s else 0.0,
            changes=Changes.of(reference, values, weight) if s and wanted.changes else None,
            outcomes=outcomes,
            groups=tuple(groups),
        )

    def against_targets(self, shares: Matrix) -> dict[str, float]:
        weight = self.spread.weight
        errors = np.abs(self.spread.mean - shares.T).max(axis=0) * (weight > 0)
        return {
            "max_share_error": float(errors.max()),
            "max_total_error": float((errors * weight).max()),
        }

    def against_reference(self, reference: "SetTally") -> dict[str, Any]:
        pooled, by_class = self.spread.kept_from(reference.spread)
        return {
            "distance": math.sqrt(2 * self.cost / self.spread.weight.sum()),
            "spread_kept": pooled,
            "spread_kept_by_class": by_class.tolist(),
        }

    def against_labels(self) -> dict[str, float]:
        if self.outcomes is None or self.outcomes.weight == 0:
            return {}
        figures = self.outcomes.figures()
        if self.groups:
            errors = [gaps.errors(self.outcomes.weight) for gaps in self.groups]
            figures["pce"], figures["classwise_pce"] = np.mean(errors, axis=0).tolist()
        return figures


@dataclass(frozen=True)
class Tally(Mergeable):
    rows: int
    labelled_rows: int
    sets: Annotated[tuple[SetTally, ...], add_each]
    sample: PoissonSample | None

    @classmethod
    def of(
        cls,
        rows: Observations,
        first_row: int,
        wanted: MeasureSettings,
        partitions: Sequence[Partition] = (),
    ) -> "Tally":
        sample = None
        if wanted.rate is not None and (rows.labels is not None or rows.sets[1:]):
            chance = np.sign(rows.weight) if wanted.rate == math.inf else rows.weight * wanted.rate
            sample = PoissonSample.draw(rows, first_row, chance, wanted.seed)
        return cls(
            rows=len(rows.weight),
            labelled_rows=0 if rows.labels is None else int(np.count_nonzero(rows.labels >= 0)),
            sets=tuple(SetTally.of(rows, s, partitions, wanted) for s in range(len(rows.sets))),
            sample=sample,
        )

    def measures(self, wanted: MeasureSettings, shares: Matrix | None = None) -> list[Measures]:
        """Return each set's measures. `shares` are the targets, as strata × classes."""
        ranks: list[Figures] = [{} for _ in self.sets]
        if self.sample:
            ranks = rank_figures(self.sample.rows(), self.sample.weightings(), wanted.top)
        found = []
        for s, (tally, ranked) in enumerate(zip(self.sets, ranks, strict=True)):
            figures: dict[str, Any] = {
                **({} if shares is None else tally.against_targets(shares)),
                **(tally.against_reference(self.sets[0]) if s else {}),
                **tally.against_labels(),
                **{name: _plain(values[..., 0]) for name, values in ranked.items()},
            }
            margins = {name: _plain(half_width(v)) for name, v in ranked.items() if v.shape[-1] > 1}
            totals = tally.spread.totals.tolist()
            found.append(
                Measures(totals=totals, max_row_error=tally.row_error, **figures, margins=margins)
            )
        return found


def _plain(values: Vector) -> Any:
    """Convert an array to a number or a list of numbers, with None for NaN."""
    return np.where(np.isnan(values), np.array(None), values).tolist()

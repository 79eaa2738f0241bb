"""Sets of probabilities side by side: what every page about one table is drawn from."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.metrics import Measures
from distcal.metrics.outcomes import NLL_FLOOR
from distcal.metrics.ranks import pooled_pairs_kept
from distcal.metrics.tally import MeasureSettings, Tally

MOST_CLASSES = 12
MOST_STRATA = 10
_THIN_STRATUM = 500  # sampled rows


@dataclass(frozen=True)
class Comparison:
    classes: list[str]
    sets: dict[str, Measures]
    tally: Tally
    wanted: MeasureSettings
    shares: Matrix | None
    """The targets, as strata × classes."""

    @classmethod
    def of(
        cls,
        classes: list[str],
        names: list[str],
        tally: Tally,
        wanted: MeasureSettings,
        shares: Matrix | None,
    ) -> "Comparison":
        sets = dict(zip(names, tally.measures(wanted, shares), strict=True))
        return cls(classes, sets, tally, wanted, shares)

    @property
    def weight(self) -> float:
        return float(self.tally.sets[0].spread.weight.sum())

    @cached_property
    def targets(self) -> list[float] | None:
        """In the table's weights, whatever units they came in."""
        if self.shares is None:
            return None
        return list(map(math.fsum, self.shares.T * self.tally.sets[0].spread.weight))

    @property
    def sample_rows(self) -> int | None:
        sample = self.tally.sample
        return None if sample is None or self.wanted.rate == math.inf else len(sample)

    @cached_property
    def pairs_kept_overall(self) -> float | None:
        """By the last set, whatever the rows' strata. None if there is only one stratum."""
        sample = self.tally.sample
        return pooled_pairs_kept(sample.rows()) if sample and self.wanted.strata > 1 else None

    @cached_property
    def moved(self) -> Vector:
        """For each class, the furthest that a set's total, or the target, is from the scores'."""
        before, *after = (measures.totals for measures in self.sets.values())
        moved: Vector = np.abs(np.array([*after, self.targets or before]) - before).max(axis=0)
        return moved

    @cached_property
    def shown(self) -> list[int]:
        """The classes that moved most, or else the largest. In their own order."""
        order = np.lexsort((self.tally.sets[0].spread.totals, self.moved))
        return sorted(order[::-1][:MOST_CLASSES].tolist())

    def furthest_strata(self) -> list[dict[str, Any]]:
        """Those in which the last set misses a share by most, or else the scores do."""
        assert self.shares is not None
        weight = self.tally.sets[0].spread.weight
        errors = np.array([np.abs(s.spread.mean - self.shares.T).max(0) for s in self.tally.sets])
        worst = [s for s in np.lexsort(errors.round(6))[::-1].tolist() if weight[s] > 0]
        return [
            {"number": s, "share": weight[s] / self.weight, "errors": errors[:, s].tolist()}
            for s in worst[:MOST_STRATA]
        ]

    def caveats(self) -> list[str]:
        """What a reader must know to trust the figures."""
        tally, notes = self.tally, []
        outcomes = {name: s.outcomes for name, s in zip(self.sets, tally.sets, strict=True)}
        if tally.sets[0].outcomes and (unlabelled := tally.rows - tally.labelled_rows):
            notes.append(
                f"{unlabelled:,} of {tally.rows:,} rows have no label, and are left out of the "
                "measures that need one."
            )
        if floored := [
            f"{found.floored_rows:,} row{'s' * (found.floored_rows > 1)} ({name})"
            for name, found in outcomes.items()
            if found and found.floored_rows
        ]:
            notes.append(
                f"The true class has a probability under {NLL_FLOOR:.1e} in {', '.join(floored)}. "
                f"The log loss counts each as {-math.log(NLL_FLOOR):.0f}, and no more."
            )
        if (sampled := self.sample_rows) is not None:
            notes.append(
                f"AUC, pairs and top overlap are estimated from a sample of {sampled:,} rows, and "
                "± is half a 95% interval. A sample can miss rare reversals: `distcal verify` "
                "checks every row."
            )
            if self.wanted.strata > 1 and sampled < _THIN_STRATUM * self.wanted.strata:
                notes.append(
                    "The sample has few rows in each stratum, which biases the top overlap beyond "
                    "its interval. `distcal evaluate --sample-rows` takes more."
                )
        return notes

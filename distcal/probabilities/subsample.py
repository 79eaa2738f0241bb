"""A problem small enough to solve many times: the whole table, or a sample that stands for it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.metrics.rows import Observations, PoissonSample, uniforms
from distcal.metrics.spread import Spread
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.reporting import observations_of
from distcal.tables.validation.scan import Raw

# The fewer rows a stratum has, the less its order costs. So strata are dropped before they thin.
_ROWS_PER_STRATUM = 2_000
_MOST_DRAWS = 6


@dataclass(frozen=True)
class Subsample:
    rows: Observations
    """Its one set is the scores as probabilities, and its strata are numbered afresh."""
    given: Matrix
    """The scores as the user gave them, which decide the order."""
    shares: Matrix  # strata × classes
    is_sample: bool

    @classmethod
    def of(
        cls, matched: MatchedTable, labels: Partitions[Integers] | None, most_rows: int, seed: int
    ) -> "Subsample":
        scan, count = matched.scan, len(matched.strata.shares)
        is_sample = scan.rows > most_rows
        rates, factors = np.full(count, np.inf), np.ones(count)
        if is_sample:
            rates, factors = _design(scan.stratum_rows, scan.stratum_weights, most_rows, seed)
        rates[scan.stratum_weights == 0] = 0  # Such a stratum counts toward no measure.
        chunks = observations_of(matched, matched.raw.view(_given), labels)
        quota = np.where(np.isfinite(rates), rates, 0.0) * scan.stratum_weights
        for _ in range(_MOST_DRAWS):  # A very heavy row takes many rows' chances, and counts once.
            drawn = chunks.sum(_draw, matched.table.first_rows, rates, seed).get()
            rows = drawn.sample.rows()
            counts = np.bincount(rows.strata, minlength=count)
            if not (short := counts < quota / 2).any():
                break
            rates[short] *= quota[short] / np.maximum(counts[short], 1)
        (p, given), strata = rows.sets, rows.strata
        weight = rows.weight * factors[strata]
        own = Spread.of(p, weight, strata, count)
        if not own.weight.any():
            raise InputError("The sample drew no row. Raise --sample-rows.")
        shares = (
            _moved(matched.strata.shares, drawn.spread, own) if is_sample else matched.strata.shares
        )
        present, renumbered = np.unique(strata, return_inverse=True)
        rows = Observations((p,), rows.keys, weight, rows.labels, renumbered.astype(np.uint32))
        return cls(rows, given, shares[present], is_sample)

    @property
    def shift(self) -> float:
        """How far a typical row's class has to move: the root mean square of share − mean."""
        rows = self.rows
        spread = Spread.of(rows.sets[0], rows.weight, rows.strata, len(self.shares))
        squares = ((spread.mean - self.shares.T) ** 2).mean(axis=0)
        return float(np.sqrt(np.average(squares, weights=spread.weight)))

    def arguments(self) -> tuple[pa.Table, dict[int, dict[str, float]]]:
        """A table and its totals, for `calibrate` with weight="weight" and by="stratum"."""
        classes = [f"c{j}" for j in range(len(self.given))]
        scores = {f"p_{label}": column for label, column in zip(classes, self.given, strict=True)}
        table = pa.table(scores | {"weight": self.rows.weight, "stratum": self.rows.strata})
        return table, {
            s: dict(zip(classes, shares, strict=True))
            for s, shares in enumerate(self.shares.tolist())
        }


@dataclass(frozen=True)
class _Draw(Mergeable):
    sample: PoissonSample
    spread: Spread  # of the whole table


def _design(rows: Integers, weights: Vector, most_rows: int, seed: int) -> tuple[Vector, Vector]:
    """Each stratum's rate for a unit of weight, and the strata that it stands for.

    Strata are chosen by priority sampling (Duffield, Lund and Thorup), which is unbiased for sums.
    """
    priority = weights / (1 - uniforms(-1 - np.arange(len(rows)), seed)[0])
    order = np.argsort(-priority, kind="stable")[: np.count_nonzero(weights)]
    needs = np.minimum(rows[order], _ROWS_PER_STRATUM)
    count = max(1, np.count_nonzero(needs.cumsum() <= most_rows))
    chosen, threshold = order[:count], priority[order[count:]].max(initial=0)
    represented = np.maximum(weights[chosen], threshold)
    spare = most_rows - needs[:count].sum()
    quota = needs[:count] + spare * represented / represented.sum()
    rates, factors = np.zeros(len(rows)), np.ones(len(rows))
    rates[chosen] = np.where(quota >= rows[chosen], np.inf, quota / weights[chosen])
    factors[chosen] = represented / weights[chosen]
    return rates, factors


def _moved(shares: Matrix, whole: Spread, sample: Spread) -> Matrix:
    """Shares that ask each class of the sample to grow or shrink as it must in the whole table."""
    known = (whole.mean > 0) & (sample.mean > 0)
    moved = shares * np.divide(sample.mean, whole.mean, out=np.ones(known.shape), where=known).T
    sums = moved.sum(axis=1, keepdims=True)
    return moved / np.where(sums > 0, sums, 1.0)


def _given(raw: Raw) -> tuple[Matrix, ...]:
    return (raw.values,)


def _draw(rows: Observations, first_row: int, rates: Vector, seed: int) -> _Draw:
    rate = rates[rows.strata]
    chance = np.multiply(rate, rows.weight, out=np.ones(len(rate)), where=rate < np.inf)
    spread = Spread.of(rows.sets[0], rows.weight, rows.strata, len(rates))
    return _Draw(PoissonSample.draw(rows, first_row, chance, seed), spread)

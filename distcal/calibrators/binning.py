"""Each class's label frequency in bins of its probability. A bin holds its upper edge."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, expit, softmax

from distcal.calibrators.base import Calibrator
from distcal.calibrators.rows import CalibratorInput, Labelled, normalised
from distcal.kernels.arrays import Matrix, Vector

_MOST_COUNTED = 1e8  # Beyond this, whole weights are taken for units of measure and not counts.
_NEGLIGIBLE_LOG_SCORE = 40  # below the best: such a binning changes no bit of the average


class Binning(Calibrator):
    """Each class has a step function, with inner `edges_` and the steps' heights in `values_`."""

    _state = ("edges", "values")
    _state_is_ragged = True

    @abstractmethod
    def _steps(self, p: Vector, outcome: Vector, weight: Vector) -> tuple[Vector, Vector]: ...

    def _learn(self, rows: Labelled) -> None:
        pairs = zip(self._scale(rows), rows.outcomes, strict=True)
        fits = [self._steps(*pair, rows.weight) for pair in pairs]
        self.edges_, self.values_ = map(list, zip(*fits, strict=True))

    def _map(self, rows: CalibratorInput) -> Matrix:
        steps = zip(self._scale(rows), self.edges_, self.values_, strict=True)
        return normalised([values[np.searchsorted(edges, p)] for p, edges, values in steps])


@dataclass(kw_only=True, eq=False, repr=False)
class HistogramBinning(Binning):
    """Histogram binning uses `bins` bins of equal width. An empty one predicts 0."""

    bins: int = 15

    def _scale(self, rows: CalibratorInput) -> Matrix:
        return rows.p  # Equal widths are of p, however near 0 or 1 it comes.

    def _steps(self, p: Vector, outcome: Vector, weight: Vector) -> tuple[Vector, Vector]:
        self._require("bins", int, 1, 10_000)
        edges = np.arange(1, self.bins) / self.bins
        place = np.searchsorted(edges, p)
        hits, mass = (np.bincount(place, w, self.bins) for w in (weight * outcome, weight))
        return edges, np.divide(hits, mass, out=np.zeros(self.bins), where=mass > 0)


class BayesianBinning(Binning):
    """BBQ: equal-frequency binnings of many sizes, averaged by their marginal likelihood.

    That depends on how much evidence there is. Whole weights count as repeated rows, and any
    others are scaled to sum to Kish's effective sample size.
    """

    def _steps(self, p: Vector, outcome: Vector, weight: Vector) -> tuple[Vector, Vector]:
        order = np.argsort(p, kind="stable")
        p, counts = p[order], _as_counts(weight)[order]
        sides = np.array([outcome[order], 1 - outcome[order]]) * counts
        running = np.pad(np.cumsum(sides, axis=1), [(0, 0), (1, 0)])
        seen, root = np.cumsum(counts), math.cbrt(counts.sum())
        fewest = max(1, math.floor(root / 10 + 1e-9))
        most = min(math.ceil(seen[-1] / 5 - 1e-9), math.ceil(10 * root - 1e-9))
        # A prior as sure as saturated scores are would charge 35 nats for each further bin.
        least = 1 / (seen[-1] + 1) if self.on_log_odds_ else 1e-15

        kept: list[tuple[float, Vector, Vector]] = []
        for bins in range(fewest, most + 1):
            quantiles = seen[-1] * np.arange(1, bins) / bins
            edges = np.unique(p[np.searchsorted(seen, quantiles * (1 - 1e-12))])
            ends = np.concatenate([[0], np.searchsorted(p, edges, "right"), [len(p)]])
            hits, misses = np.diff(running[:, ends])
            cuts = expit(edges) if self.on_log_odds_ else edges
            centres = np.clip((np.append(0, cuts) + np.append(cuts, 1)) / 2, least, 1 - least)
            alpha, beta = 2 * centres / bins, 2 * (1 - centres) / bins
            score = (betaln(hits + alpha, misses + beta) - betaln(alpha, beta)).sum()
            values = np.divide(hits, hits + misses, out=centres, where=hits + misses > 0)
            kept.append((score, edges, values))
            best = max(binning[0] for binning in kept)
            kept = [binning for binning in kept if binning[0] > best - _NEGLIGIBLE_LOG_SCORE]

        union = np.unique(np.concatenate([edges for _, edges, _ in kept]))
        tops = np.append(union, np.inf)
        average = np.zeros(len(tops))
        for chance, (_, edges, values) in zip(softmax([b[0] for b in kept]), kept, strict=True):
            average += chance * values[np.searchsorted(edges, tops)]
        return union, average


def _as_counts(weight: Vector) -> Vector:
    if (weight == np.rint(weight)).all() and weight.sum() <= _MOST_COUNTED:
        return weight
    share = weight / weight.sum()
    counts: Vector = share / (share @ share)
    return counts

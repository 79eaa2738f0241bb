"""Whether keeping an order would harm a table, judged with no labels.

The raked table meets the same totals and keeps no order, so it stands in for the truth. Any table
then has a Brier score and a log loss that it can expect.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector, compiled
from distcal.kernels.factors import log_in_place
from distcal.kernels.measuring import StratumSums, stratum_sums
from distcal.kernels.strata import span
from distcal.kernels.sums import TILE, drained, spread_ratio
from distcal.problem.chunks import Scores

TOLERANCE = 0.02
"""The part by which a result's expected losses may pass the input's."""
_LEAST_PROBABILITY = 2.0**-52  # as in the log loss that `evaluate` measures
_ROUNDING = 1e-9  # for each unit of weight


class Harm(IntEnum):
    """Why an order was given up. Summaries store the names, in lower case."""

    NONE = 0
    SPREAD = 1
    ACCURACY = 2
    CONVERGENCE = 3


@dataclass(frozen=True)
class Forecast(Mergeable):
    """What a table can expect in each of some strata."""

    sums: Annotated[StratumSums, StratumSums.merged]
    losses: Matrix  # strata × (Brier score, log loss), times the weight

    @classmethod
    def of(cls, scores: Scores, q: Matrix, truth: Matrix, ends: Integers | None) -> "Forecast":
        """`ends` say where each stratum's rows end. None stands for one stratum."""
        ends = np.array([len(scores.weight)]) if ends is None else ends
        p, q, truth = map(np.ascontiguousarray, (scores.p, q, truth))
        sums = stratum_sums(p, q, scores.weight, ends, np.zeros(len(ends), np.bool_))
        return cls(sums, _expected_losses(q, truth, scores.weight, ends))

    @property
    def scatter(self) -> Vector:
        return self.sums.scatters[:, 1]

    def keeps_spread(self, reference: Vector, least: float) -> NDArray[np.bool_]:
        kept: NDArray[np.bool_] = spread_ratio(self.scatter, reference, self.sums.weight) >= least
        return kept

    def is_as_accurate_as(self, other: "Forecast", tolerance: float) -> NDArray[np.bool_]:
        allowed = (1 + tolerance) * other.losses + _ROUNDING * self.sums.weight[:, None]
        return np.asarray((self.losses <= allowed).all(axis=1))


@compiled
def _expected_losses(q: Matrix, truth: Matrix, w: Vector, ends: Integers) -> Matrix:
    losses, logs = np.empty((len(ends), 2)), np.empty(TILE)
    brier, log_loss = np.zeros(TILE), np.zeros(TILE)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for j in range(len(q)):
            for start in range(first, last, TILE):
                tile = slice(start, min(start + TILE, last))
                values, chances, weights = q[j, tile], truth[j, tile], w[tile]
                for i in range(len(weights)):
                    logs[i] = max(values[i], _LEAST_PROBABILITY)
                log_in_place(logs, len(weights))
                for i in range(len(weights)):
                    chance = chances[i]
                    brier[i] += weights[i] * ((values[i] - chance) ** 2 + chance * (1 - chance))
                    log_loss[i] -= weights[i] * chance * logs[i]
        losses[s, 0], losses[s, 1] = drained(brier, last - first), drained(log_loss, last - first)
    return losses

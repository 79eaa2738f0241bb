"""Probabilities against true classes: Brier score, log loss, accuracy and binned calibration."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector, compiled
from distcal.kernels.sums import dot

NLL_FLOOR = float(np.finfo(np.float64).eps)
"""A true class with less probability than this costs −log of this, 36.04, not infinity."""


class Predictions(NamedTuple):
    """Probabilities of events, and the index of each row's true event (negative if none)."""

    values: Matrix
    happened: Integers

    def top_label(self) -> "Predictions":
        """Reduce each row to one event: that its likeliest class is true. The first wins a tie."""
        confidence, predicted = _likeliest(self.values)
        return Predictions(confidence[None], np.where(predicted == self.happened, 0, -1))


@dataclass(frozen=True)
class Reliability(Mergeable):
    """Weighted sums, as events × bins. Bins are of equal width, and hold their upper edges."""

    weight: Matrix
    predicted: Matrix
    observed: Matrix

    @classmethod
    def of(cls, predictions: Predictions, weight: Vector, bins: int) -> "Reliability":
        return cls(*_binned(*predictions, weight, np.arange(bins + 1) / bins))

    @property
    def mean_gap(self) -> float:
        return float(np.abs(self.predicted - self.observed).sum() / self.weight.sum())

    @property
    def largest_gap(self) -> float:
        used = self.weight > 0
        return float((np.abs(self.predicted - self.observed)[used] / self.weight[used]).max())


@dataclass(frozen=True)
class Outcomes(Mergeable):
    weight: float
    squared_error: float
    log_loss: float
    floored_rows: int
    top_label: Reliability
    classwise: Reliability

    @classmethod
    def of(cls, classes: Predictions, top: Predictions, weight: Vector, bins: int) -> "Outcomes":
        """A row with no label must come with a weight of 0."""
        own, squared_errors = _against_labels(*classes)
        return cls(
            weight=float(weight.sum()),
            squared_error=dot(squared_errors, weight),
            log_loss=dot(-np.log(own.clip(NLL_FLOOR, 1)), weight),
            floored_rows=int(np.count_nonzero((own < NLL_FLOOR) & (weight > 0))),
            top_label=Reliability.of(top, weight, bins),
            classwise=Reliability.of(classes, weight, bins),
        )

    def figures(self) -> dict[str, float]:
        return {
            "brier": self.squared_error / self.weight,
            "nll": self.log_loss / self.weight,
            "accuracy": min(float(self.top_label.observed.sum()) / self.weight, 1.0),
            "ece": self.top_label.mean_gap,
            "mce": self.top_label.largest_gap,
            "classwise_ece": self.classwise.mean_gap,
        }


@compiled
def _likeliest(values: Matrix) -> tuple[Vector, Integers]:
    confidence, predicted = values[0].copy(), np.zeros(values.shape[1], np.int64)
    for j in range(1, len(values)):
        for i in range(values.shape[1]):
            predicted[i] = j if values[j, i] > confidence[i] else predicted[i]
            confidence[i] = max(confidence[i], values[j, i])
    return confidence, predicted


@compiled
def _against_labels(values: Matrix, labels: Integers) -> tuple[Vector, Vector]:
    """Return each row's probability for its true class, and its squared distance from the truth."""
    own, squared_errors = np.ones(len(labels)), np.zeros(len(labels))
    for j in range(len(values)):
        for i in range(len(labels)):
            true = labels[i] == j
            own[i] = values[j, i] if true else own[i]
            squared_errors[i] += (values[j, i] - true) ** 2
    return own, squared_errors


@compiled
def _binned(values: Matrix, happened: Integers, weight: Vector, edges: Vector) -> Matrix:
    bins = len(edges) - 1
    sums = np.zeros((3, len(values), bins))
    for j in range(len(values)):
        for i in range(len(weight)):
            value = values[j, i]
            k = min(max(int(value * bins), 0), bins - 1)
            k -= (k > 0) & (value <= edges[k])
            sums[0, j, k] += weight[i]
            sums[1, j, k] += weight[i] * value
            sums[2, j, k] += weight[i] * (happened[i] == j)
    return sums

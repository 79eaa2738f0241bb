"""Mergeable statistics of a table's columns."""

from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import scatters, weighted_sums


@dataclass(frozen=True)
class Moments:
    """Weighted, but for the extremes, which cover rows of weight 0 too."""

    rows: int
    weight: float
    mean: Vector
    scatter: Vector  # Σ weight·(value − mean)²
    minimum: Vector
    maximum: Vector

    @classmethod
    def of(cls, values: Matrix, weight: Vector) -> "Moments":
        total = float(weight.sum())
        mean = weighted_sums(values, weight) / (total or 1.0)
        return cls(
            rows=len(weight),
            weight=total,
            mean=mean,
            scatter=scatters(values, mean, weight),
            minimum=values.min(axis=1, initial=np.inf),
            maximum=values.max(axis=1, initial=-np.inf),
        )

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        step, part = other.mean - self.mean, other.weight / (weight or 1.0)
        return Moments(
            rows=self.rows + other.rows,
            weight=weight,
            mean=self.mean + step * part,
            scatter=self.scatter + other.scatter + step**2 * self.weight * part,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
        )

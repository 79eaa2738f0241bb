"""Class totals and spreads within strata, in mergeable form."""

from dataclasses import dataclass

import numpy as np

from distcal.kernels.arrays import Matrix, Positions, Vector
from distcal.kernels.strata import one_stratum
from distcal.kernels.sums import scatters, spread_ratio, sums_by, weighted_sums


@dataclass(frozen=True)
class Spread:
    weight: Vector  # of each stratum
    mean: Matrix  # classes × strata
    scatter: Vector  # of each class: Σ weight·(value − its stratum's mean)²

    @classmethod
    def of(cls, values: Matrix, weight: Vector, strata: Positions, count: int) -> "Spread":
        ends = one_stratum(weight)
        if count == 1:
            total = weight.sum(keepdims=True)
            mean = weighted_sums(values, weight) / (total[0] or 1.0)
            return cls(total, mean[:, None], scatters(values, mean[None], weight, ends)[0])
        totals = sums_by(strata, count, weight)
        means = np.array([sums_by(strata, count, column * weight) for column in values])
        means /= np.where(totals > 0, totals, 1.0)
        centred = values - means.take(strata, axis=1)
        return cls(totals, means, scatters(centred, np.zeros((1, len(values))), weight, ends)[0])

    def __add__(self, other: "Spread") -> "Spread":
        weight = self.weight + other.weight
        step, part = other.mean - self.mean, other.weight / np.where(weight > 0, weight, 1.0)
        between = (step**2 * self.weight * part).sum(axis=1)
        return Spread(weight, self.mean + step * part, self.scatter + other.scatter + between)

    @property
    def totals(self) -> Vector:
        return weighted_sums(self.mean, self.weight)

    def kept_from(self, reference: "Spread") -> tuple[float, Vector]:
        """Return the ratio of standard deviations, pooled and by class. It is 1 for a constant."""
        before, after = (np.append(s.scatter, s.scatter.sum()) for s in (reference, self))
        ratios = spread_ratio(after, before, self.weight.sum())
        return float(ratios[-1]), ratios[:-1]

"""Each class's map from p to q, in a fixed number of bins however many rows there are."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Mergeable, Vector, compiled

_BINS = 128  # equal in √p, so that a rare class has bins enough


class Curve(NamedTuple):
    """Each bin with weight has its mean p, and that p plus its mean, least and greatest change."""

    p: Vector
    q: Vector
    lowest: Vector
    highest: Vector


@dataclass(frozen=True)
class Changes(Mergeable):
    sums: Matrix  # weight, weight·p and weight·q, each classes × bins
    least: Annotated[Matrix, np.minimum]  # of q − p
    most: Annotated[Matrix, np.maximum]

    @classmethod
    def of(cls, p: Matrix, q: Matrix, weight: Vector) -> "Changes":
        return cls(*_binned(p, q, weight))

    def curve(self, j: int) -> Curve:
        used = self.sums[0, j] > 0
        p, q = self.sums[1:, j, used] / self.sums[0, j, used]
        return Curve(p, q, p + self.least[j, used], p + self.most[j, used])


@compiled
def _binned(p: Matrix, q: Matrix, weight: Vector) -> tuple[Matrix, Matrix, Matrix]:
    sums = np.zeros((3, len(p), _BINS))
    least, most = np.full((len(p), _BINS), np.inf), np.full((len(p), _BINS), -np.inf)
    for j in range(len(p)):
        for i in range(len(weight)):
            if weight[i] > 0:
                k = min(int(np.sqrt(max(p[j, i], 0.0)) * _BINS), _BINS - 1)
                sums[0, j, k] += weight[i]
                sums[1, j, k] += weight[i] * p[j, i]
                sums[2, j, k] += weight[i] * q[j, i]
                least[j, k] = min(least[j, k], q[j, i] - p[j, i])
                most[j, k] = max(most[j, k], q[j, i] - p[j, i])
    return sums, least, most

"""What an audit measures of each stratum in a chunk. `ends` says where each one's rows end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled, copy_into
from distcal.kernels.bins import as_units, sorted_bands
from distcal.kernels.chains import tie_groups_of
from distcal.kernels.disorder import measure_ranked
from distcal.kernels.factors import divergence
from distcal.kernels.sums import clipped_sums, half_squares, scatters

_RISEN = 1e-12  # Less than this is rounding.


class StratumSums(NamedTuple):
    """Each field has the strata along its first axis. A pair is the scores', and the results'."""

    rows: Integers
    weight: Vector
    means: Matrix  # (strata, 2, classes)
    scatters: Matrix  # (strata, 2): Σ weight·(value − its class's mean)²
    cost: Vector
    risen: Vector  # how many scores of 0 have a result above 0
    peaks: Matrix  # (strata, 4): a row's error, a score row's sum, minus that sum, and a risen 0

    def merged(self, other: "StratumSums") -> "StratumSums":
        """With the sums of other rows of the same strata."""
        weight, step = self.weight + other.weight, other.means - self.means
        part = other.weight / np.where(weight > 0, weight, 1.0)
        between = (step**2).sum(axis=2) * (self.weight * part)[:, None]
        return StratumSums(
            self.rows + other.rows,
            weight,
            self.means + step * part[:, None, None],
            self.scatters + other.scatters + between,
            self.cost + other.cost,
            self.risen + other.risen,
            np.maximum(self.peaks, other.peaks),
        )


@compiled
def stratum_sums(
    p: Matrix, q: Matrix, w: Vector, ends: Integers, by_factors: NDArray[np.bool_]
) -> StratumSums:
    """`by_factors` says which strata's cost is KL divergence."""
    count, classes = len(ends), len(p)
    rows, figures = np.empty(count, np.int64), np.zeros((3, count))
    means, spreads, peaks = (
        np.empty((count, 2, classes)),
        np.empty((count, 2)),
        np.zeros((count, 4)),
    )
    for s in range(count):
        own = slice(ends[s - 1] if s else 0, ends[s])
        pair, weight = (p, q) if count == 1 else (p[:, own].copy(), q[:, own].copy()), w[own]
        rows[s], figures[0, s], sums = len(weight), weight.sum(), np.zeros((2, len(weight)))
        for k in range(2):
            mean = clipped_sums(pair[k], weight, -np.inf) / (figures[0, s] or 1.0)
            copy_into(means[s, k], mean)
            spreads[s, k] = scatters(pair[k], mean, weight).sum()
            for j in range(classes):
                for i in range(len(weight)):
                    sums[k, i] += pair[k][j, i]
        figures[1, s] = divergence(*pair, weight) if by_factors[s] else half_squares(*pair, weight)
        peaks[s, 1] = peaks[s, 2] = -np.inf
        for i in range(len(weight)):  # A loop, since Numba is slow to compile `.max()`.
            for k, value in enumerate((abs(sums[1, i] - 1), sums[0, i], -sums[0, i])):
                if value > peaks[s, k] or value != value:  # A NaN stays.
                    peaks[s, k] = value
        for j in range(classes):
            for i in range(len(weight)):
                if pair[0][j, i] == 0 and pair[1][j, i] > _RISEN:
                    figures[2, s], peaks[s, 3] = figures[2, s] + 1, max(peaks[s, 3], pair[1][j, i])
    return StratumSums(rows, figures[0], means, spreads, figures[1], figures[2], peaks)


@compiled
def stratum_disorder(
    keys: Matrix,
    q: Matrix,
    w: Vector,
    ends: Integers,
    rule: tuple[bool, bool],
    slack: float,
    bands: int,
) -> Matrix:
    """(strata, 3): the first fields of `Disorder`, by a sort. `rule` is (equal, stable) ties."""
    found, low = np.zeros((len(ends), 3)), -np.inf
    for s in range(len(ends)):
        own = slice(ends[s - 1] if s else 0, ends[s])
        units = as_units(w[own], w[own].max(), len(w[own]))
        for j in range(len(keys)):
            order = np.argsort(keys[j, own], kind="mergesort")
            ranked, values = keys[j, own][order], q[j, own][order]
            violations, reversal, fall, broken_ties = measure_ranked(
                values, tie_groups_of(ranked), *rule, slack, low, low, low, low
            )
            if bands:
                groups = tie_groups_of(sorted_bands(ranked, units[order], bands))
                between = measure_ranked(values, groups, False, False, 0.0, low, low, low, low)
                violations = between[0] + broken_ties
            found[s, 0] += violations
            found[s, 1] = max(found[s, 1], reversal)
            found[s, 2] += fall
    return found

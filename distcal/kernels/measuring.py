"""What an audit measures of each stratum in a chunk. `ends` says where each one's rows end."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector, compiled
from distcal.kernels.bins import stratum_bands
from distcal.kernels.chains import chain_of_strata, tie_groups_in
from distcal.kernels.disorder import measure_ranked
from distcal.kernels.factors import divergence
from distcal.kernels.strata import reduced, sizes_of, span
from distcal.kernels.sums import half_squares, scatters, stratum_totals
from distcal.options import Ties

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


def stratum_sums(p: Matrix, q: Matrix, w: Vector, ends: Integers, by_factors: Flags) -> StratumSums:
    """`by_factors` says in which strata the cost is KL divergence."""
    weight, cost = reduced(np.add, w, ends, 0.0), np.zeros(len(ends))
    divisor = np.where(weight > 0, weight, 1.0)[:, None]
    means = [stratum_totals(table, w, ends) / divisor for table in (p, q)]
    spreads = [scatters(t, m, w, ends).sum(axis=1) for t, m in zip((p, q), means, strict=True)]
    for chosen, distance in (by_factors, divergence), (~by_factors, half_squares):
        cost = np.where(chosen, distance(p, q, w, ends), cost) if chosen.any() else cost
    sums, risen, peaks = p.sum(axis=0), np.zeros(len(ends)), np.zeros((len(ends), 4))
    for k, values in enumerate((np.abs(q.sum(axis=0) - 1), sums, -sums)):
        peaks[:, k] = reduced(np.maximum, values, ends, -np.inf)
    if not p.all():
        rises = np.where((p == 0) & (q > _RISEN), q, 0.0)
        risen = reduced(np.add, np.count_nonzero(rises, axis=0).astype(float), ends, 0.0)
        peaks[:, 3] = reduced(np.maximum, rises.max(axis=0), ends, 0.0)
    return StratumSums(
        sizes_of(ends), weight, np.stack(means, 1), np.stack(spreads, 1), cost, risen, peaks
    )


def stratum_disorder(
    keys: Matrix, q: Matrix, w: Vector, ends: Integers, ties: Ties, slack: float, bands: int
) -> Matrix:
    """Strata × 3: the first fields of `Disorder`, by a sort."""
    found = np.zeros((len(ends), 3))
    for own, values in zip(keys, q, strict=True):
        chain = chain_of_strata(own, ties, ends)
        ranked, rule = values[chain.order], (ties == "equal", ties == "stable", slack)
        figures = _measure_each(ranked, chain.tie_groups, ends, *rule)
        if bands:
            groups = tie_groups_in(
                stratum_bands(own[chain.order], w[chain.order], ends, bands), ends
            )
            between = _measure_each(ranked, groups, ends, False, False, 0.0)
            figures[:, 0] = between[:, 0] + figures[:, 3]
        found[:, ::2] += figures[:, :3:2]
        found[:, 1] = np.maximum(found[:, 1], figures[:, 1])
    return found


@compiled
def _measure_each(
    ranked: Vector, tie_groups: Integers, ends: Integers, equal: bool, stable: bool, slack: float
) -> Matrix:
    found, groups, low, g = (
        np.empty((len(ends), 4)),
        np.empty(tie_groups.shape, np.int64),
        -np.inf,
        0,
    )
    for s in range(len(ends)):
        (first, last), own = span(ends, s), g
        while g < len(groups) and tie_groups[g, 0] < last:
            groups[g, 0], groups[g, 1] = tie_groups[g, 0] - first, tie_groups[g, 1] - first
            g += 1
        found[s, 0], found[s, 1], found[s, 2], found[s, 3] = measure_ranked(
            ranked[first:last], groups[own:g], equal, stable, slack, low, low, low, low
        )
    return found

"""How the best table under fixed cuts answers to a move of the cuts, and which rows forbid one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector, compiled
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.factors import FLOOR, log_in_place, tile_dot
from distcal.kernels.strata import one_stratum
from distcal.kernels.sums import dot

_BLOCK_VALUES = 1 << 15  # Temporaries stay in the cache.
_FREE = 1e-13  # A value that its cuts pull by less is free.


@dataclass(frozen=True)
class Expansion(Mergeable):
    """The Lagrangian to second order. Its unknowns are the cuts, flattened, and then c."""

    cost: float
    totals: Vector
    gradient: Vector  # in the cuts
    hessian: Matrix


def expand(
    p: Matrix, w: Vector, sums: Vector, bands: Bands, cuts: Cuts, c: Vector, by_factors: bool
) -> tuple[Expansion, Vector]:
    """The rows' multipliers come too."""
    size = cuts.size + len(c)
    half, by_unknown, u, cost = np.zeros((size, size)), np.zeros((size, 3)), np.empty(len(w)), 0.0
    for start in range(0, len(w), length := max(_BLOCK_VALUES // len(c), 1)):
        rows = slice(start, start + length)
        own, places = np.ascontiguousarray(p[:, rows]), np.ascontiguousarray(bands[:, rows])
        intervals = boxes.Intervals.between(cuts[None], places, ends := one_stratum(own))
        x, t = boxes.solve_rows(own, intervals, c[None], sums[rows], by_factors)
        theta = boxes.row_multipliers(t, c[None], ends, by_factors)
        pulls, rates, costs = _pulls(own, x, theta, c, by_factors)
        _add_rows(w[rows], x, pulls, rates, places, by_unknown, half)
        cost += dot(costs, w[rows])
        u[rows] = w[rows] * theta
    totals, gradient = _add_unknowns(by_unknown, half, len(c), by_factors)
    return Expansion(cost, totals, gradient, half + half.T), u


@compiled
def _pulls(
    p: Matrix, x: Matrix, theta: Vector, c: Vector, by_factors: bool
) -> tuple[Matrix, Matrix, Vector]:
    """How far its cuts move each value, on the scale of the link, and its rate if it is free.

    Each row's cost comes too. In a row with none free, `theta` moves to where the first would
    come free.
    """
    pulls, rates, least = np.empty(x.shape), np.empty(x.shape), np.full(len(theta), np.inf)
    costs = np.zeros(len(theta))
    for j in range(len(c)):
        before, after, pull, shift = p[j], x[j], pulls[j], c[j]
        if by_factors:
            for i in range(len(theta)):
                pull[i] = max(after[i], FLOOR**2) / max(before[i], FLOOR)
            log_in_place(pull, len(theta))
        for i in range(len(theta)):
            rise = after[i] - before[i]
            costs[i] += after[i] * pull[i] - rise if by_factors else rise**2 / 2
            own = (pull[i] if by_factors else rise) - (shift + theta[i])
            pull[i], least[i] = own, own if abs(own) < abs(least[i]) else least[i]
    for i in range(len(theta)):
        theta[i] += least[i]
    for j in range(len(c)):
        after, pull, rate = x[j], pulls[j], rates[j]
        for i in range(len(theta)):
            own = pull[i] - least[i]
            is_free = abs(own) < _FREE
            pull[i], rate[i] = 0.0 if is_free else own, is_free * (after[i] if by_factors else 1.0)
    return pulls, rates, costs


@compiled
def _add_rows(
    w: Vector, x: Matrix, pulls: Matrix, rates: Matrix, bands: Bands, sums: Matrix, half: Matrix
) -> None:
    """A value at a cut follows that cut. The free ones follow c, and share what the row lacks.

    Each unknown has the `sums` of its values' weights, values and pulls. The Hessian is `half` plus
    its transpose. Most values are free, and those add up by class.
    """
    classes, cuts = len(x), len(half) - len(x)
    share, part, held = np.zeros(len(w)), np.empty(len(w)), np.empty(len(w) + 1, np.uint32)
    unknowns, beside = np.empty(x.shape, np.uint32), np.empty(x.shape)
    for j in range(classes):
        pull, rate, band, lowest = pulls[j], rates[j], bands[j], j * (cuts // classes)
        for i in range(len(w)):
            share[i] += rate[i]
            unknowns[j, i] = cuts + j if pull[i] == 0 else lowest + band[i] + (pull[i] < 0)
            beside[j, i] = rate[i] + 0.5 * (pull[i] != 0)  # Two held values meet twice below.
    for i in range(len(w)):
        share[i] = w[i] / max(share[i], FLOOR)
    for j in range(classes):
        pull, rate, count = pulls[j], rates[j], np.uint64(0)
        for i in range(len(w)):
            part[i] = w[i] * (pull[i] == 0)
        sums[cuts + j, 0] += tile_dot(w, rate)
        sums[cuts + j, 1] += tile_dot(part, x[j])
        for i in range(len(w)):
            part[i] = share[i] * rate[i]
        for k in range(j + 1):
            half[cuts + j, cuts + k] += tile_dot(part, rates[k]) / (2 if k == j else 1)
        for i in range(len(w)):  # with no branch
            held[count] = i
            count += np.uint64(pull[i] != 0)
        for i in held[:count]:
            at, weight, own = unknowns[j, i], w[i], share[i]
            sums[at, 0] += weight
            sums[at, 1] += weight * x[j, i]
            sums[at, 2] += weight * pull[i]
            for k in range(classes):
                half[at, unknowns[k, i]] += own * beside[k, i]


@compiled
def _add_unknowns(
    by_unknown: Matrix, half: Matrix, classes: int, by_factors: bool
) -> tuple[Vector, Vector]:
    """Finish `half`, and give the totals and the gradient."""
    size, cuts = len(half), len(half) - classes
    totals, gradient = np.zeros(classes), np.zeros(cuts)
    for at in range(size):
        mass, total = by_unknown[at, 0], by_unknown[at, 1]
        j = at // (cuts // classes) if at < cuts else at - cuts
        mobility = max(total, FLOOR * mass) if by_factors else mass
        totals[j] += total
        if at >= cuts:
            half[at, at] -= mobility / 2
        elif mass > 0:
            gradient[at] = by_unknown[at, 2]
            half[at, at] += mass * (mass / mobility) / 2
            half[at, cuts + j] -= mass
    return totals, gradient


class Blocking(NamedTuple):
    """Rows that cannot reach their sums: the worst for each cut and side. Two of these add."""

    lacking: Vector
    """By how much, or 0 where there is no such row."""
    rows: Integers
    sums: Vector
    at: Integers
    """(rows, classes): each one's cuts, flattened. They lie below the rows in the first half."""

    def __add__(self, other: "Blocking") -> "Blocking":  # type: ignore[override]
        worse = other.lacking > self.lacking
        return Blocking(*(np.where(worse, b.T, a.T).T for a, b in zip(self, other, strict=True)))


@compiled
def blocking_rows(
    bands: Bands, cuts: Cuts, sums: Vector, first_row: int, tolerance: float
) -> Blocking:
    classes, width = cuts.shape
    slots = 2 * cuts.size
    lacking, rows, own_sums = np.zeros(slots), np.zeros(slots, np.int64), np.zeros(slots)
    at = np.zeros((slots, classes), np.int64)
    for i in range(len(sums)):
        least = most = 0.0
        for j in range(classes):
            least += cuts[j, bands[j, i]]
            most += cuts[j, np.uint64(bands[j, i]) + np.uint64(1)]
        lack = max(least - sums[i], sums[i] - most)
        if lack > tolerance:
            side = 1 if most < sums[i] else 0
            for j in range(classes):
                slot = side * cuts.size + j * width + bands[j, i]
                if lack > lacking[slot]:
                    lacking[slot], rows[slot], own_sums[slot] = lack, first_row + i, sums[i]
                    for k in range(classes):
                        at[slot, k] = k * width + bands[k, i] + side
    return Blocking(lacking, rows, own_sums, at)

"""How the best table under fixed cuts answers to a move of the cuts, and which rows forbid one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector, compiled
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.factors import FLOOR
from distcal.kernels.strata import one_stratum

_AS_FLOAT = np.array([0.0, 1.0])  # Looking up leaves no branch to mispredict.


@dataclass(frozen=True)
class Expansion(Mergeable):
    """The Lagrangian to second order. Its unknowns are the cuts, flattened, and then c."""

    cost: float
    totals: Vector
    gradient: Vector  # in the cuts
    hessian: Matrix


def expand(
    p: Matrix,
    linked: Matrix,
    w: Vector,
    sums: Vector,
    bands: Bands,
    cuts: Cuts,
    c: Vector,
    by_factors: bool,
) -> tuple[Expansion, Vector]:
    """`linked` is link(p). The rows' multipliers come too."""
    intervals = boxes.Intervals.between(cuts[None], bands, ends := one_stratum(w))
    x, t = boxes.solve_rows(p, intervals, c[None], sums, by_factors)
    theta, limits = boxes.row_multipliers(t, c[None], ends, by_factors), cuts
    if by_factors:
        limits = np.log(np.maximum(cuts, FLOOR**2))
    cost, totals, gradient, half = _expand(p, linked, w, x, theta, bands, limits, c, by_factors)
    return Expansion(cost, totals, gradient, half + half.T), w * theta


@compiled
def _expand(
    p: Matrix,
    linked: Matrix,
    w: Vector,
    x: Matrix,
    theta: Vector,
    bands: Bands,
    limits: Cuts,
    c: Vector,
    by_factors: bool,
) -> tuple[float, Vector, Vector, Matrix]:
    """A value at a cut follows that cut. The free ones follow c, and share what the row lacks.

    In a row with none free, `theta` moves to where the first would come free. The Hessian is the
    last result plus its transpose.
    """
    classes, width = limits.shape
    size = limits.size + classes
    half, by_unknown = np.zeros((size, size)), np.zeros((size, 4))
    unknown, rate, pull = np.empty(classes, np.uint64), np.empty(classes), np.empty(classes)
    cost, choices = 0.0, np.empty(2, np.uint64)
    for i in range(len(w)):
        for _ in range(2):
            free = 0.0
            for j in range(classes):
                band, wanted = np.uint64(bands[j, i]), linked[j, i] + c[j] + theta[i]
                pull[j] = min(max(wanted, limits[j, band]), limits[j, band + np.uint64(1)]) - wanted
                is_inside = np.uint64(abs(pull[j]) < 1e-13)
                inside, cut = _AS_FLOAT[is_inside], np.uint64(j * width) + band
                choices[0], choices[1] = cut + np.uint64(pull[j] < 0), limits.size + j
                unknown[j] = choices[is_inside]
                rate[j] = inside * x[j, i] + (1 - inside) if by_factors else 1.0
                free += inside * rate[j]
            if free > 0:
                break
            nearest = np.inf
            for own in pull:
                nearest = own if abs(own) < abs(nearest) else nearest
            theta[i] += nearest
        share, own_cost = w[i] / max(free, FLOOR), 0.0
        for j in range(classes):
            value, at, part = x[j, i], unknown[j], share * rate[j]
            if by_factors:
                own_cost += value * (c[j] + theta[i] + pull[j] - 1) + p[j, i]
            else:
                own_cost += (value - p[j, i]) ** 2 / 2
            by_unknown[at, 0] += w[i]
            by_unknown[at, 1] += w[i] * value
            by_unknown[at, 2] += w[i] * pull[j]
            by_unknown[at, 3] += part * rate[j]
            for k in range(j):
                half[at, unknown[k]] += part * rate[k]
        cost += w[i] * own_cost
    totals, gradient = np.zeros(classes), np.zeros(limits.size)
    for at in range(size):
        mass, total = by_unknown[at, 0], by_unknown[at, 1]
        j = at // width if at < limits.size else at - limits.size
        mobility = max(total, FLOOR * mass) if by_factors else mass
        totals[j] += total
        half[at, at] += by_unknown[at, 3] / 2
        if at >= limits.size:
            half[at, at] -= mobility / 2
        elif mass > 0:
            gradient[at] = by_unknown[at, 2]
            half[at, at] += mass * (mass / mobility) / 2
            half[at, limits.size + j] -= mass
    return cost, totals, gradient, half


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

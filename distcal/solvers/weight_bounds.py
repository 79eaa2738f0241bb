"""The tightest bound on the factors that still lets weights meet their totals, given the other.

With one bound fixed, write each factor as bound ± y/s, for y from 0 to 1. Multiplied by s, the
totals are linear in y and s, and the largest s gives the other bound: a linear programme.
"""

from itertools import pairwise

import numpy as np
import scipy
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Vector
from distcal.solvers.dual_newton import Sparse
from distcal.solvers.units import Units
from distcal.solvers.weighting import TotalLimits

_UNITS_AT_ONCE = 1_000  # The simplex method's time grows faster than its size.
_LEAST_S, _MOST_S = 1e-6, 1e6


def room_needed(
    units: Units, limits: TotalLimits, strata: Integers, bound: float, side: int, reach: float
) -> Vector:
    """How far above (`side` 1) or below (−1) the bound the factors of each stratum must go.

    It is infinite where no distance would do. The units have one column of weights, `strata` are
    in order, and `reach` is about the size of the factors.
    """
    (start,), of_unit = units.start, limits.stratum[units.levels[0]][units.cell]
    kept = np.flatnonzero((start != 0) & np.isin(of_unit, strata))
    kept = kept[np.argsort(of_unit[kept], kind="stable")]
    rows, (mixing, low, high, scale) = limits.constraints()
    of_row = limits.stratum[rows % units.totals]
    binds = np.argsort(of_row, kind="stable")
    binds = binds[np.isin(of_row[binds], strata)]
    mixing = scipy.sparse.diags_array(1 / scale[binds]) @ mixing[binds]
    design = (mixing @ units.shares_in_totals(start)[kept].T).tocsr()
    at_bound = bound * design.sum(axis=1)
    low, high = (limit[binds] / scale[binds] - at_bound for limit in (low, high))

    block = np.searchsorted(strata, of_row[binds])
    first_unit = np.append(np.searchsorted(of_unit[kept], strata), len(kept))
    edges = np.unique(first_unit[:-1] // _UNITS_AT_ONCE, return_index=True)[1].tolist()
    found = []
    for a, b in pairwise([*edges, len(strata)]):
        some = slice(*np.searchsorted(block, [a, b]))
        own = side * reach * design[some][:, first_unit[a] : first_unit[b]]
        found.append(_largest_s(own, low[some], high[some], block[some] - a, b - a))
    s = np.concatenate(found)
    return np.where(s > _LEAST_S, reach / s.clip(_LEAST_S), np.inf)


def _largest_s(design: Sparse, low: Vector, high: Vector, block: Integers, blocks: int) -> Vector:
    """Each block has its own s, and s·low ≤ design·y ≤ s·high. Blocks share no y."""
    sparse, units = scipy.sparse, design.shape[1]

    def excess(limit: Vector, where: NDArray[np.bool_]) -> Sparse:
        (rows,) = np.nonzero(where & np.isfinite(limit))
        places = np.arange(len(rows)), block[rows]
        return sparse.hstack(
            [design[rows], sparse.csr_array((-limit[rows], places), (len(rows), blocks))]
        )

    equal = excess(low, low == high)
    ranges = sparse.vstack([-excess(low, low < high), excess(high, low < high)])
    is_s = np.arange(units + blocks) >= units
    result = scipy.optimize.linprog(
        -1.0 * is_s,
        ranges,
        np.zeros(ranges.shape[0]),
        equal,
        np.zeros(equal.shape[0]),
        np.column_stack([np.zeros(len(is_s)), np.where(is_s, _MOST_S, 1.0)]),
        "highs-ipm",
    )
    return np.asarray(result.x[units:]) if result.success else np.full(blocks, np.nan)

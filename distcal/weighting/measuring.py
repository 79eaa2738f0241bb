"""What the written weights give, measured in the pass that writes them and without the solver."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.kernels.sums import sums_by
from distcal.solvers.weighting import Link
from distcal.weighting.survey import SurveyRows

BINS = 30
NEAR_A_BOUND = 0.01  # of the way back to a factor of 1
# A float's leading bits number its size, in 64 steps for each doubling. These run from 2⁻²⁰ to 2²⁰.
_SHIFT, _FIRST_SIZE, _SIZES = 46, (1023 - 20) * 64, 40 * 64
_ROWS_SIZED = 50_000  # of a large piece, evenly spaced


@dataclass(frozen=True)
class Weighed(Mergeable):
    """The first four have a row for each column of weights. The rest are of the main weight."""

    totals: Matrix
    least_factor: Annotated[Vector, np.minimum]
    most_factor: Annotated[Vector, np.maximum]
    negative: Integers
    """Those that did not start so."""
    kish: Matrix
    """Before and then after, for each stratum: the rows with a weight, and its sum of squares."""
    least: Annotated[float, min]
    largest: Annotated[Vector, np.maximum]
    """Among the rows of each total."""
    histogram: Integers
    at_bounds: Integers
    """The rows at LOW and at HIGH, of the factor and then of the weight."""
    sizes: Integers
    """The positive weights, by their size relative to their stratum's typical one."""

    @property
    def median(self) -> float:
        """Of those relative sizes, to about 1%."""
        middle = np.searchsorted(self.sizes.cumsum(), self.sizes.sum() / 2)
        return float(np.int64((2 * (middle + _FIRST_SIZE) + 1) << (_SHIFT - 1)).view(np.float64))


def kish(rows: Any, squares: Any, total: Any) -> tuple[Any, Any]:
    """The design effect of unequal weights, and the effective sample size. Both are 0 for none."""
    effective = total**2 / np.where(squares > 0, squares, 1.0)
    return rows / np.where(effective > 0, effective, np.inf), effective


def histogram_edges(span: tuple[float, float]) -> Vector:
    least, most = span
    room = max(0.0, 0.01 * (abs(most) or 1.0) - (most - least)) / 2
    return np.linspace(least - room, most + room, BINS + 1)


def weigh(rows: SurveyRows, weights: Matrix, typical: Vector, link: Link, edges: Vector) -> Weighed:
    """`typical` is about the mean weight in each stratum."""
    units, strata = rows.units, len(typical)
    weights = weights if rows.bad is None else np.where(rows.bad, 0.0, weights)
    extremes: list[tuple[float, float]] = []
    negative = []
    for own, start in zip(weights, units.starts, strict=False):  # Some may not be written.
        counted = slice(None) if start.min() > 0 else start != 0
        ratios = own[counted] / start[counted]
        if not extremes:
            used, factors = counted, ratios
        extremes.append((ratios.min(initial=np.inf), ratios.max(initial=-np.inf)))
        negative.append(np.count_nonzero((own < 0) & (start >= 0)))
    least, most = np.array(extremes).T

    cells, main = units.levels.shape[1], weights[0]
    terms = (term for own in (units.start[0], main) for term in (own != 0, own * own))
    if strata == 1:
        kish = [np.array([term.sum()], np.float64) for term in terms]
    else:
        kish = [sums_by(units.levels[0], strata, sums_by(units.cell, cells, t)) for t in terms]
    of_cells, largest = np.zeros(cells), np.zeros(units.totals)
    np.maximum.at(of_cells, units.cell, main)
    np.maximum.at(largest, units.levels.ravel(), np.tile(of_cells, len(units.levels)))
    bins = ((factors - edges[0]) / (edges[1] - edges[0])).astype(np.int64).clip(0, BINS - 1)
    at_bounds = np.zeros(4, np.int64)
    if link.high < np.inf:
        low, high = (end + NEAR_A_BOUND * (link.rest - end) for end in (link.low, link.high))
        at_bounds[:2] = np.count_nonzero(factors <= low), np.count_nonzero(factors >= high)
    if link.bounds_weights:
        low, high = link.lightest * (1 + 1e-12), link.heaviest * (1 - 1e-12)
        at_bounds[2:] = np.count_nonzero(main[used] <= low), np.count_nonzero(main >= high)
    step = (len(main) // _ROWS_SIZED) | 1
    relative = main[::step] / typical[units.levels[0]][units.cell[::step]]
    sizes = ((relative.view(np.int64) >> _SHIFT) - _FIRST_SIZE).clip(0, _SIZES - 1)
    sizes = step * np.bincount(sizes, minlength=_SIZES)
    sizes[0] = 0  # It holds every weight of 0 or less.
    return Weighed(
        totals=np.array([units.sums(own) for own in weights]),
        least_factor=least,
        most_factor=most,
        negative=np.array(negative),
        kish=np.array(kish),
        least=float(main[used].min(initial=np.inf)),
        largest=largest,
        histogram=np.bincount(bins, minlength=BINS),
        at_bounds=at_bounds,
        sizes=sizes,
    )

"""What the written weights give, measured in the pass that writes them and without the solver."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Vector
from distcal.solvers.weighting import Link
from distcal.weighting.survey import SurveyRows

BINS = 30
NEAR_A_BOUND = 0.01  # of the way back to a factor of 1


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


def histogram_edges(span: tuple[float, float]) -> Vector:
    least, most = span
    room = max(0.0, 0.01 * (abs(most) or 1.0) - (most - least)) / 2
    return np.linspace(least - room, most + room, BINS + 1)


def weigh(rows: SurveyRows, weights: Matrix, strata: int, link: Link, edges: Vector) -> Weighed:
    units = rows.units
    weights = weights if rows.bad is None else np.where(rows.bad, 0.0, weights)
    extremes = []
    for start, own in zip(units.start[::-1], weights[::-1], strict=True):  # The main one is last.
        used = slice(None) if start.min() > 0 else start != 0
        factors = own[used] / start[used]
        extremes.append((factors.min(initial=np.inf), factors.max(initial=-np.inf)))
    least, most = np.array(extremes[::-1]).T

    cells, main = units.levels.shape[1], weights[0]
    terms = (term for own in (units.start[0], main) for term in (own != 0, own * own))
    kish = [np.bincount(units.levels[0], np.bincount(units.cell, t, cells), strata) for t in terms]
    of_cells, largest = np.zeros(cells), np.zeros(units.totals)
    np.maximum.at(of_cells, units.cell, main)
    np.maximum.at(largest, units.levels.ravel(), np.tile(of_cells, len(units.levels)))
    bins = ((factors - edges[0]) / (edges[1] - edges[0])).astype(np.int64).clip(0, BINS - 1)
    at_bounds = np.zeros(2, np.int64)
    if link.high < np.inf:
        low, high = (end + NEAR_A_BOUND * (link.rest - end) for end in (link.low, link.high))
        at_bounds += [np.count_nonzero(factors <= low), np.count_nonzero(factors >= high)]
    return Weighed(
        totals=np.array([units.sums(own) for own in weights]),
        least_factor=least,
        most_factor=most,
        negative=np.count_nonzero((weights < 0) & (units.start >= 0), axis=1),
        kish=np.array(kish),
        least=float(main[used].min(initial=np.inf)),
        largest=largest,
        histogram=np.bincount(bins, minlength=BINS),
        at_bounds=at_bounds,
    )

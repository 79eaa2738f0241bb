"""Finding a table's bands, in passes that sort nothing."""

from dataclasses import dataclass

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Vector
from distcal.kernels.bands import Banding
from distcal.kernels.bins import Marks
from distcal.kernels.hashing import group_few
from distcal.kernels.order import Order
from distcal.kernels.quantiles import Histogram, as_units, marks_within
from distcal.options import Options
from distcal.solvers.engine import Scores

_MOST_GRID_SCORES = 2_000  # three decimals, or a forest's votes
_LEAST_ROWS_PER_SCORE = 8  # With fewer, sorting the ties is quicker.
_MOST_BINS = 1 << 14


def order_for(scores: Partitions[Scores], options: Options) -> Order:
    """Bands come from the rows as they were given, so find this before merging any."""
    banding = None if options.bands is None else find_bands(scores, options.bands)
    return Order(options.tie_rule, options.slack or 0.0, options.penalty, banding)


def find_bands(scores: Partitions[Scores], count: int) -> Banding:
    """Edge k is the lowest score that has k / count of the weight at or below it."""
    span = scores.sum(_Span.of).get()
    if count == 1:
        return Banding([None] * len(span.lowest))
    brackets = list(zip(span.lowest[:, None], span.highest[:, None], strict=True))
    bins = min(_MOST_BINS, span.rows)
    while any((low < high).any() for low, high in brackets):
        marks = [marks_within(low, high, max(bins, 4 * count)) for low, high in brackets]
        found = scores.sum(_histograms, marks, span).get()
        brackets = [histogram.brackets(count) for histogram in found]
    return Banding.at(
        [low[low < top] for (low, _), top in zip(brackets, span.highest, strict=True)]
    )


def find_grid(scores: Partitions[Scores]) -> Banding | None:
    """A band for each distinct score, if every class has few."""
    grid = scores.subset([0]).sum(_Grid.of).get()  # One chunk usually says no.
    if grid.scores is not None and len(scores) > 1:
        grid = scores.sum(_Grid.of).get()
    if grid.scores is None or _LEAST_ROWS_PER_SCORE * max(map(len, grid.scores)) > grid.rows:
        return None
    return Banding.at([own[:-1] for own in grid.scores])


@dataclass(frozen=True)
class _Span:
    rows: int
    heaviest: float
    lowest: Vector
    highest: Vector

    @classmethod
    def of(cls, scores: Scores) -> "_Span":
        keys, weight = scores.keys, scores.weight
        extremes = keys.min(axis=1, initial=np.inf), keys.max(axis=1, initial=0.0)
        return cls(len(weight), float(weight.max(initial=0.0)), *extremes)

    def __add__(self, other: "_Span") -> "_Span":
        return _Span(
            self.rows + other.rows,
            max(self.heaviest, other.heaviest),
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
        )


def _histograms(scores: Scores, marks: list[Marks], span: _Span) -> np.ndarray:
    """An array of objects, so that two add class by class."""
    units = as_units(scores.weight, span.heaviest, span.rows)
    pairs = zip(scores.keys, marks, strict=True)
    return np.array([Histogram.of(keys, units, own) for keys, own in pairs])


@dataclass(frozen=True)
class _Grid:
    rows: int
    scores: list[Vector] | None
    """Each class's distinct ones, or None once there are too many."""

    @classmethod
    def of(cls, scores: Scores) -> "_Grid":
        return cls(len(scores.weight), _distinct(list(scores.keys)))

    def __add__(self, other: "_Grid") -> "_Grid":
        if self.scores is None or other.scores is None:
            return _Grid(0, None)
        joined = map(np.append, self.scores, other.scores)
        return _Grid(self.rows + other.rows, _distinct(list(joined)))


def _distinct(columns: list[Vector]) -> list[Vector] | None:
    distinct = []
    for keys in columns:
        if (found := group_few(keys, _MOST_GRID_SCORES)) is None:
            return None
        distinct.append(np.sort(keys[found[0]]))
    return distinct

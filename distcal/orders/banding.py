"""Finding a table's bands, with no sort across chunks."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

import numpy as np

from distcal.kernels.arrays import Mergeable, Vector
from distcal.kernels.bands import Banding
from distcal.kernels.bins import Histogram, Marks, as_units, marks_within, quantile_places
from distcal.kernels.disorder import KeyRanges
from distcal.problem.chunks import Chunked, Scores

_MOST_GRID_SCORES = 2_000  # three decimals, or a forest's votes
_LEAST_ROWS_PER_SCORE = 8  # With fewer, sorting the ties is quicker.
_MOST_BINS = 1 << 14


def find_bands(scores: Chunked[Scores], count: int) -> Banding:
    """Edge k is the lowest score that has k / count of the weight at or below it."""
    if len(scores) == 1:
        return scores.sum(_bands_by_sorting, count).get()
    span = scores.sum(_KeyRange.of).get()
    if count == 1:
        return Banding([None] * len(span.lowest))
    brackets = list(zip(span.lowest[:, None], span.highest[:, None], strict=True))
    bins = min(_MOST_BINS, span.rows // 32)
    while any((low < high).any() for low, high in brackets):
        marks = [marks_within(low, high, max(bins, 4 * count)) for low, high in brackets]
        found = scores.sum(_histograms, marks, span).get()
        brackets = [histogram.brackets(count) for histogram in found]
    return Banding.at(
        [low[low < top] for (low, _), top in zip(brackets, span.highest, strict=True)]
    )


def _bands_by_sorting(scores: Scores, count: int) -> Banding:
    weight, edges = scores.weight, []
    units, is_even = as_units(weight, weight.max(), len(weight)), weight.min() == weight.max()
    for keys in scores.keys:
        order = None if is_even else np.argsort(keys)
        ranked = np.sort(keys) if order is None else keys[order]
        own = ranked[quantile_places(units if order is None else units[order], count)]
        edges.append(own[own < ranked[-1]])
    return Banding.at(edges)


def find_grid(scores: Chunked[Scores]) -> Banding | None:
    """A band for each distinct score, if every class has few."""
    keys = scores.view(attrgetter("keys"))
    for part in [keys.subset([0]), keys][: len(keys)]:  # One chunk usually says no.
        if (found := part.sum(KeyRanges.of, part, _MOST_GRID_SCORES).get().classes) is None:
            return None
    assert found is not None
    rows = scores.view(attrgetter("weight")).sum(len).get()
    few = _LEAST_ROWS_PER_SCORE * max(len(own.keys) for own in found) <= rows
    return Banding.at([np.sort(own.keys)[:-1] for own in found]) if few else None


@dataclass(frozen=True)
class _KeyRange(Mergeable):
    rows: int
    heaviest: Annotated[float, max]
    lowest: Annotated[Vector, np.minimum]
    highest: Annotated[Vector, np.maximum]

    @classmethod
    def of(cls, scores: Scores) -> "_KeyRange":
        keys, weight = scores.keys, scores.weight
        extremes = keys.min(axis=1, initial=np.inf), keys.max(axis=1, initial=0.0)
        return cls(len(weight), float(weight.max(initial=0.0)), *extremes)


def _histograms(scores: Scores, marks: list[Marks], span: _KeyRange) -> np.ndarray:
    """An array of objects, so that two add class by class."""
    units = as_units(scores.weight, span.heaviest, span.rows)
    pairs = zip(scores.keys, marks, strict=True)
    return np.array([Histogram.of(keys, units, own) for keys, own in pairs])

"""Samples of a table: random rows by weight, extreme rows, and the rows that cuts bind most."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Positions, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.boxes import Intervals
from distcal.kernels.chains import stable_argsort
from distcal.kernels.hashing import group_identical
from distcal.kernels.sums import weighted_sums
from distcal.problem.chunks import Rows, Scores
from distcal.problem.distance import Distance
from distcal.problem.engine import OpenEngine, Order
from distcal.problem.maps import AffineMap
from distcal.problem.problem import Problem

_EXTREMES = 200  # at each end of each class: they set the slope, and carry the largest multipliers


@dataclass(frozen=True)
class Sample:
    """Random rows and each class's extremes. Samples add, and keep the whole table's extremes."""

    scores: Scores
    """The rows, each with its own weight."""
    chunk: Integers
    row: Integers
    drawn: NDArray[np.bool_]
    """False for a row that is here only as an extreme."""
    more: Integers
    """How many more of each class's lowest rows count as extremes."""

    @classmethod
    def draw(
        cls, scores: Scores, chunk: int, rate: float, seed: list[int], more: Integers | None = None
    ) -> "Sample":
        """Each row is drawn with a chance of `rate` times its weight."""
        uniform = np.random.default_rng([*seed, chunk]).random(len(scores.weight))
        drawn = uniform < rate * scores.weight
        more = np.zeros(len(scores.p), np.int64) if more is None else more
        rows = np.flatnonzero(drawn | _extreme(scores, more))
        return cls(scores.select(rows), np.full(len(rows), chunk), rows, drawn[rows], more)

    def __add__(self, other: "Sample") -> "Sample":
        scores = Scores.concatenate([self.scores, other.scores])
        chunk = np.concatenate([self.chunk, other.chunk])
        row = np.concatenate([self.row, other.row])
        drawn = np.concatenate([self.drawn, other.drawn])
        both = Sample(scores, chunk, row, drawn, self.more)
        return both.select(np.flatnonzero(drawn | _extreme(scores, self.more)))

    def select(self, rows: Integers | Positions) -> "Sample":
        own = self.chunk[rows], self.row[rows], self.drawn[rows]
        return Sample(self.scores.select(rows), *own, self.more)

    def design_weights(self, rate: float) -> Vector:
        """The weight that each row stands for. An extreme row stands for itself alone."""
        own = self.scores.weight
        return np.where(_extreme(self.scores, self.more), own, np.maximum(own, 1 / rate))


def sample_problem(
    open_engine: OpenEngine, weighted: Scores, order: Order, distance: Distance, affine: AffineMap
) -> Problem:
    """A sample's own problem, given the weights that its rows stand for and the table's map."""
    # With totals moved by this much, the sample's affine table is the whole table's.
    error = weighted_sums(weighted.p, weighted.weight) / weighted.weight.sum() - affine.means
    shares = np.maximum(affine.shares + affine.slopes * error, 0.0)
    problem = Problem(open_engine(weighted, order), distance, shares)
    problem.keep_rows()
    return problem


def _extreme(scores: Scores, more: Integers) -> NDArray[np.bool_]:
    rows = len(scores.weight)
    extreme = np.zeros(rows, dtype=bool)
    for column, lowest in zip(scores.p, _EXTREMES + more, strict=True):
        for signed, count in (column, lowest), (-column, _EXTREMES):
            # Selecting among all rows is slow. A limit from a few leaves only some to look at.
            few = signed[:: max(1, rows // (100 * count))]
            limit = np.partition(few, count)[count] if count < len(few) else np.inf
            beyond = np.flatnonzero(signed <= limit)
            extreme[beyond[stable_argsort(signed[beyond])[:count]]] = True
    return extreme


@dataclass(frozen=True)
class TightRows:
    """The rows with the least leeway under some cuts, one for each combination of bands."""

    scores: Scores
    """The rows, with bands as keys."""
    ids: Integers
    sums: Vector
    leeway: Vector
    most: int

    @classmethod
    def of(cls, rows: Rows, bands: Bands, chunk: int, cuts: Cuts, most: int) -> "TightRows":
        leeway, wanted = (
            boxes.leeway(Intervals.between(cuts, bands, rows.ends), rows.sums),
            2 * most,
        )
        while True:
            few = np.arange(len(leeway))
            if wanted < len(leeway):
                few = np.sort(np.argpartition(leeway, wanted)[:wanted])
            scores = Scores(rows.p.take(few, 1), bands.take(few, 1).astype(float), rows.w[few])
            found = cls(scores, row_ids(chunk, few), rows.sums[few], leeway[few], most)._thinned()
            if len(found.ids) == most or wanted >= len(leeway):
                return found
            wanted *= 8

    def __add__(self, other: "TightRows") -> "TightRows":
        scores = Scores.concatenate([self.scores, other.scores])
        ids, leeway = np.append(self.ids, other.ids), np.append(self.leeway, other.leeway)
        return TightRows(
            scores, ids, np.append(self.sums, other.sums), leeway, self.most
        )._thinned()

    def _thinned(self) -> "TightRows":
        order = np.argsort(self.leeway, kind="stable")
        firsts = group_identical(self.scores.keys.take(order, axis=1))[0]
        kept = order[np.sort(firsts)[: self.most]]
        return TightRows(
            self.scores.select(kept), self.ids[kept], self.sums[kept], self.leeway[kept], self.most
        )


def row_ids(chunk: int | Integers, row: Integers) -> Integers:
    return (np.asarray(chunk, np.int64) << 32) + row

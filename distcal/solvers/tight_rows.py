"""The rows that have least room to reach their sums, under given cuts."""

from dataclasses import dataclass

import numpy as np

from distcal.kernels import boxes
from distcal.kernels.arrays import Integers, Vector
from distcal.kernels.bands import Bands, Cuts
from distcal.kernels.hashing import group_identical
from distcal.solvers.engine import Scores
from distcal.solvers.problem import Rows


@dataclass(frozen=True)
class TightRows:
    """One for each combination of bands, from the tightest. Mergeable."""

    scores: Scores
    """With bands as keys."""
    ids: Integers
    margins: Vector
    most: int

    @classmethod
    def of(cls, rows: Rows, bands: Bands, chunk: int, cuts: Cuts, most: int) -> "TightRows":
        margins, wanted = boxes.margins(bands, cuts, rows.sums), 2 * most
        while True:
            few = np.arange(len(margins))
            if wanted < len(margins):
                few = np.sort(np.argpartition(margins, wanted)[:wanted])
            scores = Scores(rows.p.take(few, 1), bands.take(few, 1).astype(float), rows.w[few])
            found = cls(scores, row_ids(chunk, few), margins[few], most)._thinned()
            if len(found.ids) == most or wanted >= len(margins):
                return found
            wanted *= 8

    def __add__(self, other: "TightRows") -> "TightRows":
        scores = Scores.concatenate([self.scores, other.scores])
        ids, margins = np.append(self.ids, other.ids), np.append(self.margins, other.margins)
        return TightRows(scores, ids, margins, self.most)._thinned()

    def _thinned(self) -> "TightRows":
        order = np.argsort(self.margins, kind="stable")
        firsts = group_identical(self.scores.keys.take(order, axis=1))[0]
        kept = order[np.sort(firsts)[: self.most]]
        return TightRows(self.scores.select(kept), self.ids[kept], self.margins[kept], self.most)


def row_ids(chunk: int | Integers, row: Integers) -> Integers:
    return (np.asarray(chunk, np.int64) << 32) + row

"""Measures of order: pairs kept, overlap of the top rows, and AUC. They need whole columns.

Each is found under several weightings at once, so that a sample's error costs no more sorts.
"""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled
from distcal.kernels.sums import sums_by
from distcal.metrics.rows import Observations

Figures = dict[str, Matrix | Vector]
"""Keys are fields of `Measures`. The last axis is the weighting, and NaN means undefined."""


class _Ranking(NamedTuple):
    """Equal values in one stratum are a level. Levels rise by stratum, and then by value."""

    order: Integers
    level: Integers  # of each row
    stratum: Integers  # of each level

    @classmethod
    def of(cls, values: Vector, strata: Positions) -> "_Ranking":
        within = strata.astype(np.int64)
        order = np.lexsort((values, within)) if within.any() else np.argsort(values)
        values, within = values[order], within[order]
        begins = np.append(True, (values[1:] != values[:-1]) | (within[1:] != within[:-1]))
        level = np.empty(len(order), np.int64)
        level[order] = np.cumsum(begins) - 1
        return cls(order, level, within[begins])

    def masses(self, weight: Vector) -> Vector:
        return sums_by(self.level, len(self.stratum), weight)

    def in_top(self, weight: Vector, share: float) -> Vector:
        """Find how much of each row is in its stratum's top. Rows tied at the cut share it."""
        return _top_parts(self.masses(weight), self.stratum, share)[self.level]


def rank_figures(rows: Observations, weightings: Matrix, top: float) -> list[Figures]:
    """Measure each set. Pairs and tops are within strata, as order is; AUC is over all rows."""
    weightings = weightings / (weightings[0].sum() or 1.0)  # so that products cannot overflow
    shape = (len(rows.sets), len(rows.keys), len(weightings))
    pairs, overlap, auc = np.empty((3, *shape)), np.empty(shape), np.empty(shape)
    for j, keys in enumerate(rows.keys):
        before = _Ranking.of(keys, rows.strata)
        tops = [before.in_top(weight, top) for weight in weightings] if rows.sets[1:] else []
        for s, values in enumerate((rows.keys, *rows.sets[1:])):
            after = _Ranking.of(values[j], rows.strata) if s else before
            if s > 0:
                pairs[:, s, j] = _pairs(before, after, weightings)
                overlap[s, j] = [
                    _jaccard(old, after.in_top(weight, top), weight)
                    for old, weight in zip(tops, weightings, strict=True)
                ]
            if rows.labels is not None:
                overall = _Ranking.of(values[j], 0 * rows.strata) if rows.strata.any() else after
                auc[s, j] = [_auc(overall, rows.labels, j, weight) for weight in weightings]

    found: list[Figures] = [{} for _ in rows.sets]
    for s, figures in enumerate(found):
        if s > 0:
            ordered, tied, reversed_ = pairs[:, s]
            figures["pairs_kept"] = 1 - _ratio(reversed_.sum(axis=0), ordered.sum(axis=0))
            figures["pairs_kept_by_class"] = 1 - _ratio(reversed_, ordered)
            figures["pairs_tied"] = _ratio(tied.sum(axis=0), ordered.sum(axis=0))
            figures["top_overlap"] = overlap[s].mean(axis=0)
            figures["top_overlap_by_class"] = overlap[s]
        if rows.labels is not None:
            figures["auc"] = _ratio(np.nansum(auc[s], axis=0), (~np.isnan(auc[s])).sum(axis=0))
            figures["auc_by_class"] = auc[s]
    return found


def pooled_pairs_kept(rows: Observations) -> float | None:
    """Measure the last set's pairs kept over all the rows, as if they were one stratum."""
    if not rows.weight.any():
        return None
    pooled, weight = 0 * rows.strata, rows.weight[None] / rows.weight.sum()
    ordered, _, reversed_ = np.sum(
        [
            _pairs(_Ranking.of(keys, pooled), _Ranking.of(values, pooled), weight)[:, 0]
            for keys, values in zip(rows.keys, rows.sets[-1], strict=True)
        ],
        axis=0,
    )
    return float(1 - reversed_ / ordered) if ordered else None


def _ratio(part: Vector, whole: Vector) -> Vector:
    """Divide a part by its whole, without letting rounding take the ratio over 1."""
    ratio = np.full(part.shape, np.nan)
    np.divide(np.minimum(part, whole), whole, out=ratio, where=whole > 0)
    return ratio


def _pairs(before: _Ranking, after: _Ranking, weightings: Matrix) -> Matrix:
    old, new, levels = before.level[before.order], after.level[before.order], len(after.stratum)
    found = [_count_pairs(old, before.stratum, new, levels, w[before.order]) for w in weightings]
    return np.array(found).T


def _jaccard(old: Vector, new: Vector, weight: Vector) -> float:
    union = (weight * np.maximum(old, new)).sum()
    return float((weight * np.minimum(old, new)).sum() / union) if union else np.nan


def _auc(ranking: _Ranking, labels: Integers, j: int, weight: Vector) -> float:
    """Find the chance that a row of class j outscores a row of another. A tie counts half."""
    own = ranking.masses(weight * (labels == j))
    other = ranking.masses(weight * ((labels != j) & (labels >= 0)))
    pairs = own.sum() * other.sum()
    return min(float((own * (other.cumsum() - other / 2)).sum() / pairs), 1) if pairs else np.nan


@compiled
def _count_pairs(
    old: Integers, stratum: Integers, new: Integers, levels: int, weight: Vector
) -> tuple[float, float, float]:
    """Weigh the pairs that had an order, and those of them now tied and now reversed.

    Rows come by rising old level. A Fenwick tree holds the rows passed, by falling new level. No
    sum is a difference, so no reversal gives exactly 0.
    """
    tree, at_level = np.zeros(levels + 1), np.zeros(levels)
    ordered = tied = reversed_ = passed = 0.0
    start = 0
    for i in range(len(old)):
        if old[i] != old[start]:
            for k in range(start, i):
                passed += weight[k]
                at_level[new[k]] += weight[k]
                node = levels - new[k]
                while node <= levels:
                    tree[node] += weight[k]
                    node += node & -node
            if stratum[old[i]] != stratum[old[start]]:
                passed = 0.0  # The tree may stay: earlier strata hold only lower levels.
            start = i
        above, node = 0.0, levels - new[i] - 1
        while node > 0:
            above += tree[node]
            node -= node & -node
        ordered += weight[i] * passed
        tied += weight[i] * at_level[new[i]]
        reversed_ += weight[i] * above
    return ordered, tied, reversed_


@compiled
def _top_parts(mass: Vector, stratum: Integers, share: float) -> Vector:
    quota, parts = np.zeros(stratum[-1] + 1), np.zeros(len(mass))
    for level in range(len(mass)):
        quota[stratum[level]] += share * mass[level]
    for level in range(len(mass) - 1, -1, -1):
        if mass[level] > 0:
            parts[level] = min(max(quota[stratum[level]] / mass[level], 0.0), 1.0)
            quota[stratum[level]] -= mass[level]
    return parts

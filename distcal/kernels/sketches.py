"""Joining isotonic fits of separate segments into the fit of the whole column.

Segments have levels: each value of a lower level must end at or below each value of a higher one,
and the pieces of a tie group share a level. The whole fit is then each segment's own fit, clipped
to two cuts. The cuts come from PAV on small sketches of the segments' blocks, and are exact unless
one falls inside a bucket where the sketch lumps blocks together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Vector, compiled
from distcal.kernels.chains import Chain
from distcal.kernels.isotonic import Blocks, fit_above

Sketch = NDArray[np.float64]
"""One row a bucket: its mass, its mean, its floor, and the values of its first and last block."""

_RESOLUTION = 8  # A bucket that is d blocks from the nearest anchor holds d / 8 blocks.


class SegmentCuts(NamedTuple):
    """The interval to which each segment's fit is clipped."""

    low: Vector
    high: Vector
    exact: bool


def sketch(blocks: Blocks, focus: Vector) -> Sketch:
    """Summarise blocks in O(log n) buckets: one to a block near both ends and each focus value."""
    value = blocks.value
    anchors = np.concatenate([[0, len(value) - 1], np.searchsorted(value, focus)])
    buckets, ends = _sketch(blocks.mean, value, blocks.mass, anchors)
    buckets[:, 2] = -np.inf if blocks.floor is None else blocks.floor[ends - 1]
    return buckets


@compiled
def _sketch(
    mean: Vector, value: Vector, mass: Vector, anchors: Integers
) -> tuple[Sketch, Integers]:
    edges = [0]
    while edges[-1] < len(mean):
        distance = len(mean)
        for anchor in anchors:
            distance = min(distance, abs(anchor - edges[-1]))
        edges.append(edges[-1] + max(1, distance // _RESOLUTION))
    buckets = np.empty((len(edges) - 1, 5))
    for c in range(len(buckets)):
        first, last = value[edges[c]], value[edges[c + 1] - 1]
        excess = weight = 0.0
        for b in range(edges[c], edges[c + 1]):
            excess += (mean[b] - first) * mass[b]
            weight += mass[b]
        buckets[c, 0], buckets[c, 1] = weight, first + excess / weight
        buckets[c, 3], buckets[c, 4] = first, last
    return buckets, np.array(edges)[1:]


def find_cuts(
    sketches: Sequence[Sketch], levels: Integers, pooled: NDArray[np.bool_]
) -> SegmentCuts:
    """SegmentCuts for one column's segments. The `pooled` ones of a level must end at one value."""
    segment = np.repeat(np.arange(len(sketches)), [len(buckets) for buckets in sketches])
    mass, mean, floor, first, last = np.concatenate(sketches).T.copy()
    level, level_count = levels[segment], levels.max() + 1
    if (shared := pooled[segment]).any():
        totals, masses = np.bincount(level, mass * mean), np.bincount(level, mass)
        mean[shared] = totals[level[shared]] / masses[level[shared]]

    order = np.lexsort((np.maximum(mean, floor), level)).astype(np.uint32)
    fit = np.empty_like(mean)
    fit_above(mean, Chain.along(order), mass[order], floor[order], fit)

    low, high = np.full(level_count, np.inf), np.full(level_count, -np.inf)
    np.minimum.at(low, level, fit)
    np.maximum.at(high, level, fit)
    exact = not any(((first < cut[level]) & (cut[level] < last)).any() for cut in (low, high))
    return SegmentCuts(low[levels], high[levels], exact)


@compiled
def scatter_clipped(
    values: Vector, positions: NDArray[np.uint32], sizes: Integers, cuts: Vector, out: Vector
) -> None:
    """`out[positions] = values`, with segment s, of `sizes[s]` values, clipped to `cuts[s]`."""
    start = 0
    for s in range(len(sizes)):
        low, high = cuts[s, 0], cuts[s, 1]
        for k in range(start, start + sizes[s]):
            out[positions[k]] = min(max(values[k], low), high)
        start += sizes[s]

"""Raking many cells at once, each by factors of its own."""

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector, compiled, copy_into
from distcal.kernels.factors import raked, softmax_slopes
from distcal.kernels.sums import weighted_sums


@compiled
def cell_responses(
    p: Matrix, weight: Vector, ends: Integers, factors: Matrix, floor: float
) -> tuple[Matrix, Matrix]:
    """Each cell's raked totals, and their slopes in its log factors. Its rows lie together."""
    classes = len(p)
    totals, slopes = np.empty((len(ends), classes)), np.empty((len(ends), classes, classes))
    for cell in range(len(ends)):
        own = slice(ends[cell - 1] if cell else 0, ends[cell])
        q = raked(np.ascontiguousarray(p[:, own]), factors[cell], floor)[0]
        copy_into(totals[cell], weighted_sums(q, weight[own]))
        copy_into(slopes[cell], softmax_slopes(q, weight[own]))
    return totals, slopes

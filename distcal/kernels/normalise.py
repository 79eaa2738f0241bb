"""From the numbers that users have to probabilities."""

from functools import reduce

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, compiled

MOST_DECIMALS = 9
CERTAIN = 1e15  # stands for infinite log-odds, which neither JSON nor interpolation takes


def softmax(logits: Matrix) -> Matrix:
    """In one buffer: this is most of the work of most calibrators."""
    shifted = logits - logits.max(axis=0)
    return _divided_by_sums(np.exp(shifted, out=shifted))


def log_odds(logits: Matrix) -> Matrix:
    """Each class's against the rest. They keep the order that the softmax loses at 0 and 1."""
    top = np.arange(len(logits))[:, None] == logits.argmax(axis=0)
    with np.errstate(over="ignore", divide="ignore"):
        shifted = logits - logits.max(axis=0)
        others = np.where(top, -np.inf, shifted)
        second = others.max(axis=0, initial=-CERTAIN)
        terms = np.exp(others - second)
        sums = reduce(np.add, terms)
        odds = shifted - np.where(
            top, second + np.log(sums), np.log1p((sums - terms) * np.exp(second))
        )
    # The order of a sum must not break a tie.
    rounded: Matrix = np.round(np.clip(odds, -CERTAIN, CERTAIN), 12)
    return rounded


def proportions(scores: Matrix) -> Matrix:
    # Scaling by a power of two is exact, and keeps the sum of huge scores finite.
    return _divided_by_sums(np.ldexp(scores, -np.frexp(scores.max(axis=0))[1]))


def _divided_by_sums(own: Matrix) -> Matrix:
    # `sum` adds a single row in another order, and a row's bits must not depend on its chunk.
    own /= reduce(np.add, own)
    return own


def decimals(values: Matrix, whole: float) -> int:
    """The fewest decimals of value / whole that hold every value, or more than MOST_DECIMALS."""
    unexplained = values.ravel()
    for places in range(1, MOST_DECIMALS + 1):
        snapped = np.rint(unexplained / whole * 10**places) * whole / 10**places
        as_float32 = snapped.astype(np.float32) == unexplained
        unexplained = unexplained[~as_float32 & (np.abs(snapped - unexplained) > 1e-14 * whole)]
        if not len(unexplained):
            return places
    return MOST_DECIMALS + 1


def repair_rounding(values: Matrix, whole: float, places: int) -> Matrix:
    """Project rows onto the simplex, counting in units of the last decimal.

    In whole units, two rows that move half a unit toward each other meet exactly and never cross.
    """
    units = 10.0**places
    return project_rows(np.rint(values / whole * units), np.full(values.shape[1], units)) / units


def project_rows(values: Matrix, sums: Vector) -> Matrix:
    """Each row onto the non-negative vectors with its sum: the paper's Π_row."""
    projected: Matrix = np.maximum(values - thresholds(values, sums), 0.0)
    return projected


@compiled
def thresholds(values: Matrix, sums: Vector) -> Vector:
    """For each row, the θ at which Σ max(value − θ, 0) is the row's positive sum.

    Michelot's method: θ rises as values fall below it, so it ends within one pass a class.
    """
    classes, rows = values.shape
    result = np.empty(rows)
    for i in range(rows):
        threshold, previous = -np.inf, classes + 1
        while True:
            total, above = 0.0, 0
            for j in range(classes):
                if values[j, i] > threshold:
                    total += values[j, i]
                    above += 1
            if above >= previous or above == 0:
                break
            threshold, previous = (total - sums[i]) / above, above
        result[i] = threshold
    return result

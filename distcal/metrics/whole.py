"""Measuring arrays that are whole in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distcal.defaults import BINS, TOP
from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.metrics.groups import Partition
from distcal.metrics.measures import Measures, require_bins, require_top
from distcal.metrics.rows import Observations
from distcal.metrics.tally import MeasureSettings, Tally


def measure(
    Q: ArrayLike,
    labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    reference: ArrayLike | None = None,
    totals: ArrayLike | None = None,
    groups: Sequence[ArrayLike] = (),
    bins: int = BINS,
    top: float = TOP,
    ranks: bool = True,
) -> Measures:
    """Compute every measure that the arguments allow, exactly: nothing is sampled.

    Args:
        Q: Probabilities, as rows × classes.
        labels: Each row's true class as a column number, or −1 where it is not known.
        weights: A value for each row.
        reference: The probabilities that `Q` was made from, for distance, spread and order.
        totals: The classes' targets, used as proportions.
        groups: Partitions for the partitioned calibration error, each a value for each row.
        bins: Of equal width, for ECE and MCE.
        top: The share of the weight whose overlap is measured, in each class.
        ranks: Whether to measure AUC, pairs kept and overlap, which need sorts.

    >>> found = measure([[0.8, 0.2], [0.4, 0.6]], labels=[0, 0])
    >>> round(found.brier, 6), found.accuracy
    (0.4, 0.5)
    """
    q = _probabilities("Q", Q)
    classes, count = q.shape
    sets = (q,) if reference is None else (_probabilities("reference", reference), q)
    if sets[0].shape != q.shape:
        raise InputError(f"`reference` has shape {sets[0].T.shape}, but `Q` has {q.T.shape}.")
    if labels is None and len(groups):
        raise InputError("`groups` are for the partitioned calibration error, so give `labels`.")
    weight = np.ones(count) if weights is None else _masses("weights", weights, count)
    known = None if labels is None else _labels(labels, count, classes)
    partitions = [
        Partition(*np.unique(_vector("groups", values, count), return_inverse=True))
        for values in groups
    ]
    target = None if totals is None else _masses("totals", totals, classes)
    wanted = MeasureSettings(
        bins=require_bins(bins), top=require_top(top), rate=np.inf if ranks else None
    )
    rows = Observations(sets, sets[0], weight, known, np.zeros(len(weight), np.uint32))
    tally = Tally.of(rows, 0, wanted, partitions)
    return tally.measures(wanted, None if target is None else target[None] / target.sum())[-1]


def _numbers(name: str, given: ArrayLike) -> Vector:
    try:
        return np.asarray_chkfinite(given, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array of finite numbers: {error}.") from error


def _probabilities(name: str, given: ArrayLike) -> Matrix:
    values = _numbers(name, given)
    if values.ndim != 2 or len(values) == 0 or values.shape[1] < 2:
        raise InputError(f"`{name}` has shape {values.shape}. Give rows × at least two classes.")
    return np.ascontiguousarray(values.T)


def _vector(name: str, given: ArrayLike, count: int) -> NDArray[Any]:
    values = np.asarray(given)
    if values.shape != (count,):
        raise InputError(f"`{name}` has an array of shape {values.shape}. Give {count:,} values.")
    return np.ascontiguousarray(values)


def _masses(name: str, given: ArrayLike, count: int) -> Vector:
    values: Vector = _vector(name, _numbers(name, given), count)
    if values.min() < 0 or values.sum() == 0:
        raise InputError(f"`{name}` must not be negative, nor all 0.")
    return values


def _labels(given: ArrayLike, count: int, classes: int) -> Integers:
    values = _vector("labels", _numbers("labels", given), count)
    if not np.isin(values, np.arange(-1, classes)).all():
        raise InputError(f"`labels` must be column numbers from 0 to {classes - 1}, or −1.")
    return values.astype(np.int64)

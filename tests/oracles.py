"""Reference answers that share no code with distcal. Tables here are rows × classes."""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression

from tests import convex


def must_not_exceed(keys, ties):
    """A matrix that is true where row i's value may not exceed row k's."""
    below = keys[:, None] < keys[None, :]
    tied = keys[:, None] == keys[None, :]
    if ties == "equal":
        return below | tied
    if ties == "stable":
        return below | np.triu(tied, 1)
    return below


def violations(keys, values, ties):
    """By comparing every pair."""
    return sum(
        int((must_not_exceed(k, ties) & (v[:, None] > v[None, :])).any(axis=0).sum())
        for k, v in zip(keys.T, values.T, strict=True)
    )


def assert_guarantees(p, q, totals, weights=None, ties="free", tol=1e-9):
    weights = np.ones(len(p)) if weights is None else np.asarray(weights)
    assert q.dtype == np.float64
    assert q.min() >= 0
    assert q.max() <= 1
    assert abs(q.sum(axis=1) - 1).max() <= tol
    assert abs(weights @ q / weights.sum() - np.divide(totals, np.sum(totals))).max() <= tol
    for keys, values in zip(np.asarray(p).T, q.T, strict=True):
        order = np.lexsort((values, keys)) if ties == "free" else np.argsort(keys, kind="stable")
        steps = np.diff(values[order])
        assert (steps >= 0).all()
        assert ties != "equal" or not steps[np.diff(keys[order]) == 0].any()


def _pairs(keys, ties):
    """Ordered and tied pairs, spelt out between neighbouring levels with no cut variables."""
    if ties == "stable":
        return list(pairwise(np.argsort(keys, kind="stable"))), []
    levels = [np.flatnonzero(keys == value) for value in np.unique(keys)]
    if ties == "free":
        return [(i, k) for low, high in pairwise(levels) for i in low for k in high], []
    tied = [pair for level in levels for pair in pairwise(level)]
    return [(low[0], high[0]) for low, high in pairwise(levels)], tied


def _differences(pairs, size):
    eye = sparse.eye(size, format="csr")
    first, second = np.array(pairs, dtype=int).reshape(-1, 2).T
    return eye[first] - eye[second]


def _nearest(point, weights, keys, ties, sums=None, limits=(), floored=False):
    """PIQP's nearest ordered point, solved for the move so that tolerances are relative to it."""
    ordered, tied = zip(*(_pairs(column, ties) for column in keys.T), strict=True)
    rising = sparse.block_diag([_differences(pairs, len(keys)) for pairs in ordered])
    equal = sparse.block_diag([_differences(pairs, len(keys)) for pairs in tied])
    equalities = [equal] if sums is None else [sums, equal]
    A = sparse.vstack([*equalities, rising] + [-sparse.eye(len(point))] * floored)
    b = np.concatenate([limits, np.zeros(A.shape[0] - len(limits))])
    move = convex.Programme(sparse.diags(weights), np.zeros(len(point)), A, b - A @ point)
    return point + convex.by_piqp(move, sum(block.shape[0] for block in equalities))[0]


def isotonic(values, keys, weights, ties):
    return _nearest(values, weights, keys[:, None], ties)


def optimum(p, totals, weights=None, ties="free", keys=None):
    """The best table, and its cost with weights scaled to a mean of 1."""
    rows, classes = p.shape
    weights = np.ones(rows) if weights is None else weights / weights.mean()
    row_sums = sparse.hstack([sparse.eye(rows)] * classes)
    class_sums = sparse.kron(sparse.eye(classes).tocsr()[1:], weights[None, :])
    limits = np.concatenate([np.ones(rows), (np.divide(totals, np.sum(totals)) * rows)[1:]])
    sums, keys = sparse.vstack([row_sums, class_sums]), p if keys is None else keys
    q = _nearest(p.T.ravel(), np.tile(weights, classes), keys, ties, sums, limits, True)
    q = q.reshape(classes, rows).T
    return q, 0.5 * weights @ ((q - p) ** 2).sum(axis=1)


def simplex_by_sorting(row, total=1.0):
    falling = np.sort(row)[::-1]
    thresholds = (falling.cumsum() - total) / np.arange(1, len(row) + 1)
    return np.maximum(row - thresholds[falling > thresholds][-1], 0)


def algorithm_1(P, T):
    """The paper's Algorithms 1 and 2, line for line, yielding each Q in place of stopping."""
    Q, U, V = P, np.zeros_like(P), np.zeros_like(P)
    while True:
        Y = Q + U
        Z = np.array([simplex_by_sorting(row) for row in Y])
        U = Y - Z
        W = Z + V
        Q = np.empty_like(P)
        for j in range(P.shape[1]):
            order = np.argsort(P[:, j], kind="stable")
            y = isotonic_regression(W[order, j]).x
            c = (T[j] - y.sum()) / len(y)
            Q[order, j] = y + c
        V = W - Q
        yield Q

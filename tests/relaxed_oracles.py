"""Relaxed orders, spelt out pair by pair for CVXPY. Tables here are rows × classes."""

from fractions import Fraction
from itertools import accumulate, pairwise

import cvxpy as cp
import numpy as np

from tests.convex import minimum
from tests.oracles import must_not_exceed


def bands(keys, weights, count):
    """By a sort and exact arithmetic: count × the share of the weight that lies below a score."""
    scores, place = np.unique(keys, return_inverse=True)
    held = [Fraction(0)] * len(scores)
    for k, weight in zip(place, weights, strict=True):
        held[k] += Fraction(weight)
    *below, total = accumulate(held, initial=0)
    return np.array([min(count * part // total, count - 1) for part in below])[place]


def _ties(keys):
    return [np.flatnonzero(keys == value) for value in np.unique(keys)]


def _pairs(keys, weights, ties, slack=0.0, **relaxation):
    """(i, k, allowed): value i may exceed value k by so much."""
    levels = bands(keys, weights, relaxation["bands"]) if "bands" in relaxation else keys
    pairs = [(i, k, slack) for low, high in pairwise(_ties(levels)) for i in low for k in high]
    tied = [(i, k, 0.0) for tie in _ties(keys) for i, k in pairwise(tie)]
    pairs += tied * (ties != "free") + [(k, i, 0.0) for i, k, _ in tied] * (ties == "equal")
    first, second, allowed = np.array(pairs).reshape(-1, 3).T
    return first.astype(int), second.astype(int), allowed


def worst_excess(keys, values, weights, ties="free", **relaxation):
    """The most by which any pair breaks the promise. At most 0 if none does."""
    found = [_pairs(column, weights, ties, **relaxation) for column in keys.T]
    pairs = zip(values.T, found, strict=True)
    return max((v[i] - v[k] - allowed).max(initial=0) for v, (i, k, allowed) in pairs)


def falls(keys, values):
    ranked = np.take_along_axis(values, keys.argsort(axis=0, kind="stable"), axis=0)
    return np.maximum(-np.diff(ranked, axis=0), 0).sum()


def largest_reversal(keys, values, ties="free"):
    pairs = zip(keys.T, values.T, strict=True)
    return max(np.subtract.outer(v, v)[must_not_exceed(k, ties)].max(initial=0) for k, v in pairs)


def nearest(point, keys, mass, ties="free", totals=None, floored=True, weights=None, **relaxation):
    """The nearest table under the relaxed order, and its cost. With `totals`, rows sum to 1."""
    x = cp.Variable(point.shape)
    cost = cp.sum(cp.multiply(mass[:, None] / 2, cp.square(x - point)))
    constraints = [x >= 0] * floored
    if totals is not None:
        constraints += [cp.sum(x, axis=1) == 1, (mass @ x)[1:] == (totals * mass.sum())[1:]]
    for j, column in enumerate(keys.T):
        if "penalty" in relaxation:
            order = np.argsort(column, kind="stable")
            cost += relaxation["penalty"] * cp.sum(cp.pos(x[order[:-1], j] - x[order[1:], j]))
            continue
        i, k, allowed = _pairs(column, mass if weights is None else weights, ties, **relaxation)
        constraints += [x[i, j] - x[k, j] <= allowed] if len(i) else []
    least = minimum(cp.Problem(cp.Minimize(cost), constraints))
    return x.value, least


def optimum(p, shares, weights=None, ties="free", **relaxation):
    """With weights scaled to a mean of 1."""
    weights = np.ones(len(p)) if weights is None else weights
    return nearest(p, p, weights / weights.mean(), ties, shares, weights=weights, **relaxation)

"""Seeded tables, and small helpers to put them on an engine or on disk."""

import numpy as np
import pandas as pd

from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner
from distcal.problem.chunks import Scores

TIES = ("free", "equal", "stable")
SHARES = np.array([0.18, 0.22, 0.27, 0.33])
CLASSES = ("a", "b", "c", "d")


def softmax(rows, classes=4, seed=0, scale=1.5):
    p = np.exp(scale * np.random.default_rng(seed).standard_normal((rows, classes)))
    return p / p.sum(axis=1, keepdims=True)


def votes(rows, classes=4, seed=0, trees=16):
    """Like a forest's output: many ties, zeros and repeated rows, with sums of exactly 1."""
    return np.random.default_rng(seed).multinomial(trees, softmax(rows, classes, seed)) / trees


def shares(classes, seed):
    return np.random.default_rng([seed, 1]).dirichlet(np.full(classes, 6.0))


def weights(rows, seed=0):
    return np.random.default_rng([seed, 2]).lognormal(0, 1, rows)


def frame(p):
    return pd.DataFrame(p, columns=[f"p_{name}" for name in CLASSES[: p.shape[1]]])


def write_targets(path, totals=SHARES):
    lines = [f"{name},{total}" for name, total in zip(CLASSES, totals, strict=False)]
    path.write_text("\n".join(["class,total", *lines, ""]))
    return path


def chunked(values, edges=(), runner=None):
    """Split rows × classes, or a vector, at `edges`, in the layout that solvers use."""
    parts = [np.ascontiguousarray(part.T) for part in np.split(values, edges)]
    return Partitions(runner or InlineRunner(), parts).map(np.asarray)


def scores(p, weight=None, edges=(), runner=None):
    table = chunked(p, edges, runner)
    return table.map(
        Scores, table, chunked(np.ones(len(p)) if weight is None else weight, edges, runner)
    )


def joined(chunks):
    return np.hstack(chunks.collect(np.asarray)).T

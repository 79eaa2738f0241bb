"""Seeded scores with labels, and one way to fit and use any calibrator."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from distcal.calibrators import METHODS

CLASSES = ["a", "b", "c"]
GROUPED = ("gc-ts", "gc-ets")
PRIORS = ("em", "bbse")


class Sample(NamedTuple):
    z: np.ndarray
    p: np.ndarray
    y: np.ndarray
    features: np.ndarray

    def take(self, rows):
        return Sample(*(array[rows] for array in self))

    def frame(self):
        columns = {f"p_{name}": p for name, p in zip(CLASSES, self.p.T, strict=True)}
        columns |= {f"f_{k}": values for k, values in enumerate(self.features.T)}
        return pd.DataFrame(columns | {"label": np.array(CLASSES)[self.y]})


def overconfident(rows, seed=0):
    """Logits that are biased, and too large: more so where the first feature is positive."""
    random = np.random.default_rng(seed)
    truth, features = 1.5 * random.standard_normal((rows, 3)), random.standard_normal((rows, 2))
    y = (truth + random.gumbel(size=truth.shape)).argmax(axis=1)
    z = np.where(features[:, :1] > 0, 3.0, 1.0) * truth + [0.4, 0, -0.2]
    return Sample(z, softmax(z, axis=1), y, features)


def fitted(method, sample, weight=None, **parameters):
    if method in GROUPED:
        calibrator = METHODS[method](**{"partitions": 2} | parameters)
        return calibrator.fit(sample.p, sample.y, weight, features=sample.features)
    return METHODS[method](**parameters).fit(sample.p, sample.y, weight)


def predicted(calibrator, sample, weight=None):
    if hasattr(calibrator, "adapt"):
        calibrator.adapt(sample.p, weight)
    more = {"features": sample.features} if hasattr(calibrator, "gates_") else {}
    return calibrator.predict_proba(sample.p, **more)


def nll(q, y):
    return -np.log(q[np.arange(len(y)), y]).mean()

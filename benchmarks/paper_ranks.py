"""The first paper: rank-preserving calibration against its five baselines, under label shift.

Each repeat halves a table. One half, with its labels, fits the baselines. The other is thinned,
each class at its own rate, and is the population. The baselines are not told its true totals, so
one more line gives rank-preserving calibration EM's estimate. Two more give the truth to raking,
and to KL distance with ten bands.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distcal
from benchmarks.paper_common import interval, print_table, scores_and_labels, tuned
from distcal import calibrators
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.metrics import Measures, measure

TABLES = "cifar10_vgg16", "nhanes_health", "crash_injury_forest"
_MOST_ROWS = 10_000
_LEAST_RATE = 0.2
_FIGURES = {
    "ece": "ECE",
    "classwise_ece": "Classwise ECE",
    "brier": "Brier",
    "nll": "Log loss",
    "pairs_kept": "Pairs kept",
    "top_overlap": "Top 10% Jaccard",
    "max_share_error": "Share error",
    "spread_kept": "Spread kept",
}


def run(folder: Path, shifts: int) -> None:
    for name in TABLES:
        P, y = scores_and_labels(pd.read_parquet(folder / f"{name}.parquet"), "p_")
        found: dict[str, list[Measures]] = defaultdict(list)
        mishaps: Counter[str] = Counter()
        for seed in range(shifts):
            source, population = _shifted(y, np.random.default_rng(seed))
            p, labels = P[population], y[population]
            totals = np.bincount(labels, minlength=P.shape[1]).astype(np.float64)
            for method, make in _methods(P[source], y[source], p, totals, mishaps).items():
                try:
                    found[method].append(measure(make(), labels, reference=p, totals=totals))
                except calibrators.FitError:
                    mishaps[f"{method}: no fit"] += 1
        row_error = max(m.max_row_error for measures in found.values() for m in measures)
        print(f"{name}: {shifts} shifts; rows miss 1 by at most {row_error:.0e}; {dict(mishaps)}")
        print_table(
            ["Method", *_FIGURES.values()],
            (
                [method, *(interval([getattr(m, f) for m in measures], 3) for f in _FIGURES)]
                for method, measures in found.items()
            ),
        )


def _shifted(y: Integers, random: np.random.Generator) -> tuple[Integers, Integers]:
    source, rest = np.array_split(random.permutation(len(y))[:_MOST_ROWS], 2)
    rates = random.permutation(np.geomspace(_LEAST_RATE, 1, y.max() + 1))
    return source, rest[random.random(len(rest)) < rates[y[rest]]]


def _methods(
    X: Matrix, y: Integers, p: Matrix, totals: Vector, mishaps: Counter[str]
) -> dict[str, Callable[[], Matrix]]:
    def calibrated(totals: Vector, given: str, **how: Any) -> Matrix:
        result = distcal.calibrate(p, totals, **how)
        if not result.converged:
            mishaps[f"{given} totals: {result.status}"] += 1
        q: Matrix = result.q
        return q

    def em() -> calibrators.EMCorrection:
        return calibrators.EMCorrection().fit(X, y).adapt(p)

    def dirichlet() -> calibrators.MatrixScaling:
        return tuned(calibrators.DirichletCalibration, X, y, len(y) * 2 // 3)

    return {
        "Uncalibrated": lambda: p,
        "Rank-preserving, true totals": lambda: calibrated(
            totals, "true", order="strict", gap=0.01
        ),
        "Rank-preserving, EM's totals": lambda: calibrated(
            em().shares_, "EM's", order="strict", gap=0.01
        ),
        "KL, 10 bands, true totals": lambda: calibrated(
            totals, "KL to true", distance="kl", bands=10, gap=0.01
        ),
        "Raking, true totals": lambda: calibrated(totals, "raked to true", method="rake"),
        "EM": lambda: em().predict_proba(p),
        "BBSE": lambda: calibrators.BBSECorrection().fit(X, y).adapt(p).predict_proba(p),
        "Temperature": lambda: calibrators.TemperatureScaling().fit(X, y).predict_proba(p),
        "Dirichlet": lambda: dirichlet().fit(X, y).predict_proba(p),
        "NA isotonic": lambda: calibrators.NormalisationAwareIsotonic().fit(X, y).predict_proba(p),
    }

"""The second paper: group calibration against its baselines, on `letter_features`.

As in the paper, a random tenth of the test rows is the holdout, which fits every method, and the
rest are scored. The validation rows learn the groups, and choose the ODIR penalties.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from benchmarks.paper_common import interval, print_table, scores_and_labels, tuned
from distcal.calibrators import METHODS, DirichletCalibration, FitError, MatrixScaling
from distcal.kernels.arrays import Matrix
from distcal.metrics import Measures, measure

_BASE_OF = {"gc-ts": "temperature", "gc-ets": "ets"}
_TUNED = {"dirichlet": DirichletCalibration, "matrix, ODIR": MatrixScaling}
_COMPARED = [name for name in {**METHODS, **_TUNED} if name not in ("em", "bbse", "na-isotonic")]
_FIGURES = {
    "ece": "ECE",
    "classwise_ece": "Classwise ECE",
    "mce": "MCE",
    "nll": "NLL",
    "brier": "Brier",
    "accuracy": "Accuracy",
}


def run(folder: Path, splits: int) -> None:
    table = pd.read_parquet(folder / "letter_features.parquet")
    Z, y = scores_and_labels(table, "logit_")
    features = table.filter(regex="^f_").to_numpy(np.float64)
    validation, test = (np.flatnonzero(table.split == name) for name in ("val", "test"))
    size = len(test) // 10
    mixed = np.random.default_rng(0).permutation(validation)
    penalised = {
        name: tuned(kind, Z[mixed], y[mixed], size, input_kind="logits")
        for name, kind in _TUNED.items()
    }

    found: dict[str, list[Measures]] = defaultdict(list)
    for seed in range(splits):
        holdout, scored = np.split(np.random.default_rng(seed).permutation(test), [size])
        both = np.concatenate([holdout, validation])
        results: dict[str, Matrix] = {"uncalibrated": softmax(Z[scored], axis=1)}
        for name in _COMPARED:
            method: Any = penalised[name] if name in _TUNED else METHODS[name](input_kind="logits")
            if "random_state" in method.get_params():
                method.set_params(random_state=seed)
            try:
                if name in _BASE_OF:
                    more = {"features": features[both], "holdout": np.arange(len(both)) < size}
                    fitted = method.fit(Z[both], y[both], **more)
                    results[name] = fitted.predict_proba(Z[scored], features=features[scored])
                else:
                    results[name] = method.fit(Z[holdout], y[holdout]).predict_proba(Z[scored])
            except FitError:
                continue
        for name, q in results.items():
            found[name].append(measure(q, y[scored], ranks=False))

    chosen = (f"{method.off_diagonal_penalty:g} for {name}" for name, method in penalised.items())
    print(f"{splits} splits; the penalty is {' and '.join(chosen)}")
    lines = [
        [name, str(len(found[name])), *(interval(_of(found[name], f), 4) for f in _FIGURES)]
        for name in ("uncalibrated", *_COMPARED)
    ]
    for name, base in _BASE_OF.items():
        if len(found[name]) == len(found[base]) == splits:
            gaps = (np.subtract(_of(found[name], f), _of(found[base], f)) for f in _FIGURES)
            paired = (interval(gap.tolist(), 4, "+") for gap in gaps)
            lines.append([f"{name} − {base}", str(splits), *paired])
    print_table(["Method", "Fits", *_FIGURES.values()], lines)


def _of(measures: list[Measures], figure: str) -> list[float]:
    return [getattr(found, figure) for found in measures]

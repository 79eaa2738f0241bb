"""What both papers' experiments use: labelled tables, a tuned baseline, and intervals."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from distcal.calibrators import FitError, MatrixScaling
from distcal.kernels.arrays import Integers, Matrix
from distcal.metrics import measure

_PENALTIES = 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0


def scores_and_labels(table: pd.DataFrame, prefix: str) -> tuple[Matrix, Integers]:
    names = [name for name in table.columns if name.startswith(prefix)]
    number_of = {name.removeprefix(prefix): j for j, name in enumerate(names)}
    return table[names].to_numpy(np.float64), table.label.astype(str).map(number_of).to_numpy()


def tuned(
    kind: type[MatrixScaling], X: Matrix, y: Integers, fitted_on: int, **settings: Any
) -> MatrixScaling:
    """Unfitted, with the penalty that has the best NLL on the rows after the first `fitted_on`."""

    def with_penalty(penalty: float) -> MatrixScaling:
        return kind(off_diagonal_penalty=penalty, intercept_penalty=penalty, **settings)

    def loss(penalty: float) -> float:
        try:
            fitted = with_penalty(penalty).fit(X[:fitted_on], y[:fitted_on])
        except FitError:
            return np.inf
        return measure(fitted.predict_proba(X[fitted_on:]), y[fitted_on:], ranks=False).nll or 0.0

    return with_penalty(min(_PENALTIES, key=loss))


def interval(values: Sequence[float], places: int, sign: str = "") -> str:
    """The mean, and half the width of its 95% t interval."""
    if len(values) < 2:
        return f"{values[0]:{sign}.{places}f}" if values else "-"
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):{sign}.{places}f} ± {half:.{places}f}"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("\n| " + " | ".join(heading) + " |\n" + "|---" * len(heading) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |")
    print(flush=True)

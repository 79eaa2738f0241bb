"""SciPy's optimisers, held to a measured result: a fit that did not converge is an error."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from distcal.calibrators.rows import Labelled, Mask
from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector

Objective = Callable[[Vector], tuple[float, Vector]]
"""An objective returns a value and its gradient."""

_MOST_ITERATIONS = 10_000
_GRADIENT_SOUGHT, _GRADIENT_ACCEPTED = 1e-8, 1e-5


class FitError(InputError):
    """These rows cannot support this method, or its optimiser did not converge."""


def minimise(objective: Objective, start: Vector, floor: Vector | float = -np.inf) -> Vector:
    """Minimise a smooth convex mean loss, over variables of about unit scale."""
    found = _search(objective, start, floor, _MOST_ITERATIONS)
    x: Vector = found.x
    slope = np.abs(np.minimum(found.jac, x - floor)).max()
    if not slope <= _GRADIENT_ACCEPTED:
        raise FitError(
            f"The fit did not converge: its gradient is {slope:.1e} after {found.nit:,} "
            "iterations. Check the scores for extreme values, add labelled rows, or use a method "
            "with fewer parameters, such as temperature."
        )
    return x


def approach(objective: Objective, start: Vector, iterations: int) -> Vector:
    """Take a few iterations, to give `minimise` a better start."""
    x: Vector = _search(objective, start, -np.inf, iterations).x
    return x


def _search(objective: Objective, start: Vector, floor: Vector | float, iterations: int) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):  # NaN is not taken for convergence.
        return optimize.minimize(
            objective,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(floor, np.inf),
            options={"ftol": 0, "gtol": _GRADIENT_SOUGHT, "maxiter": iterations},
        )


def descend(slope: Callable[[float], float], low: float, high: float) -> float:
    """Go downhill from 1 to the first minimum of a function of a positive number, or to a limit."""
    here, sign = 1.0, np.sign(slope(1.0))
    while sign and low < here < high:
        there = min(max(here * 2.0**-sign, low), high)
        if np.sign(slope(there)) != sign:
            return float(optimize.brentq(slope, here, there, xtol=1e-13 * here))
        here = there
    return float(here)


def log_loss(logits: Matrix, rows: Labelled) -> tuple[float, Matrix]:
    """Return the mean negative log likelihood of softmax(logits), and its gradient in them."""
    shifted = logits - logits.max(axis=0)
    gradient = np.exp(shifted)
    sums = gradient.sum(axis=0)
    gradient *= rows.share / sums
    gradient[rows.y, np.arange(len(rows))] -= rows.share
    return float(rows.share @ (np.log(sums) - rows.at_label(shifted))), gradient


def standard_scale(values: Matrix, share: Vector) -> tuple[Vector, Vector]:
    """Return each variable's mean and spread. Optimising in these units saves most iterations."""
    mean = values @ share
    with np.errstate(over="ignore"):
        spread = np.sqrt((values - mean[:, None]) ** 2 @ share)
    if not spread.max() < math.inf:
        raise FitError("Some scores are too large to fit. Check their scale.")
    return mean, np.where(spread > 1e-8, spread, 1.0)


def separable() -> FitError:
    return FitError(
        "The scores can tell every labelled row's class without an error, so the best fit would "
        "be infinitely confident. Add labelled rows that the model was not trained on, or use a "
        "method with fewer parameters."
    )


def separated_classes(q: Matrix, rows: Labelled) -> Mask:
    result: Mask = np.abs(q - rows.outcomes).max(axis=1) < 0.5
    return result


def overconfidence_notes(separated: Mask, rows: Labelled) -> list[str]:
    if not separated.any():
        return []
    return [
        f"The fit makes no error on {rows.named(separated)} in the labelled rows, so it may be "
        "overconfident there. More labelled rows would help."
    ]

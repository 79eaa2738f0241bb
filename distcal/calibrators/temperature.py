"""Temperature scaling, alone and in an ensemble. Both keep the order within every row."""

from contextlib import suppress

import numpy as np
from scipy.optimize import nnls

from distcal.calibrators.base import Calibrator
from distcal.calibrators.optimise import FitError, descend, separable
from distcal.calibrators.rows import SATURATED, CalibratorInput, Labelled
from distcal.kernels.arrays import Matrix, Vector

_ANY_TEMPERATURE = 1e-8, 1e8
_ENSEMBLE_TEMPERATURE = 0.05, 5.0
_UNINFORMATIVE = (
    "The scores predict the labels no better than equal probabilities do. Check that the labels "
    "and the score columns name the same classes, and that no true class has a huge negative logit."
)


class TemperatureScaling(Calibrator):
    """softmax(z / `temperature_`), by maximum likelihood."""

    _state = ("temperature",)
    _needs_every_class = False

    def _learn(self, rows: Labelled) -> None:
        self.temperature_ = likeliest_temperature(rows)

    def _map(self, rows: CalibratorInput) -> Matrix:
        return tempered(rows.shifted, self.temperature_)


class EnsembleTemperature(Calibrator):
    """ETS: a `mixture_` of softmax(z / `temperature_`), softmax(z) and 1 / J, by least squares."""

    _state = ("temperature", "mixture")
    _needs_every_class = False

    def _learn(self, rows: Labelled) -> None:
        self.temperature_, self.mixture_ = best_ensemble(rows)
        if self.temperature_ in _ENSEMBLE_TEMPERATURE:
            self.notes_.append(f"The temperature stopped at its limit of {self.temperature_:g}.")

    def _map(self, rows: CalibratorInput) -> Matrix:
        members = tempered(rows.shifted, self.temperature_), tempered(rows.shifted, 1.0)
        return mixed(*members, self.mixture_)


def tempered(shifted: Matrix, temperature: float | Vector) -> Matrix:
    q: Matrix = shifted / temperature
    np.exp(q, out=q)
    q /= q.sum(axis=0)
    return q


def mixed(scaled: Matrix, plain: Matrix, mixture: Vector | Matrix) -> Matrix:
    q: Matrix = mixture[0] * scaled + mixture[1] * plain + mixture[2] / len(plain)
    return q


def likeliest_temperature(rows: Labelled) -> float:
    z = rows.shifted
    observed = rows.share @ rows.at_label(z)
    if observed == 0 and z.any():
        raise separable()
    if observed <= rows.share @ z.mean(axis=0):
        raise FitError(_UNINFORMATIVE)

    def slope(temperature: float) -> float:
        """Give the slope up to a positive factor. The loss is convex in 1 / t: it has one root."""
        return float(observed - rows.share @ (tempered(z, temperature) * z).sum(axis=0))

    temperature = descend(slope, *_ANY_TEMPERATURE)
    if temperature in _ANY_TEMPERATURE:
        raise FitError(
            f"The best temperature lies beyond {temperature:g}. Check the scores' scale."
        )
    return temperature


def best_ensemble(rows: Labelled) -> tuple[float, Vector]:
    """Fit ETS: find the temperature first, and then the mixture."""
    z = rows.shifted

    def slope(temperature: float) -> float:
        q = tempered(z, temperature)
        change = q * ((q * z).sum(axis=0) - z)  # dq/dt, times t²
        return float(rows.share @ ((q - rows.outcomes) * change).sum(axis=0))

    unit = 1.0
    with suppress(FitError):
        # If most rows saturate at every temperature allowed, the range moves to the likeliest.
        if rows.share @ (tempered(z, _ENSEMBLE_TEMPERATURE[1]).min(axis=0) < SATURATED) > 0.5:
            unit = likeliest_temperature(rows)
    temperature = unit * descend(lambda t: slope(unit * t), *_ENSEMBLE_TEMPERATURE)
    members = tempered(z, temperature), tempered(z, 1.0), np.full(z.shape, 1 / len(z))
    errors = np.array([((q - rows.outcomes) * np.sqrt(rows.share)).ravel() for q in members])
    # The point of the errors' convex hull that is nearest 0, which Lawson and Hanson's
    # least-distance form finds exactly.
    system = np.vstack([np.linalg.qr(errors.T, "r"), np.ones(3)])
    mixture: Vector = nnls(system, np.eye(len(system))[-1])[0]
    if not z.any() or not mixture[:2].any():
        raise FitError(_UNINFORMATIVE)
    return temperature, mixture / mixture.sum()

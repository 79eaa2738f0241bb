"""Beta calibration of each class against the rest."""

import numpy as np
from scipy.special import expit, log_expit

from distcal.calibrators import optimise
from distcal.calibrators.base import Calibrator
from distcal.calibrators.rows import CalibratorInput, Labelled
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import CERTAIN, softmax

_EDGE = float(np.finfo(np.float64).eps)  # as near 0 as p can come to 1


class BetaCalibration(Calibrator):
    """sigmoid(a·log p − b·log(1 − p) + c), then rows are normalised. `coef_` is classes × 3.

    Holding a and b at 0 or more keeps each map rising, as dropping a negative one would.
    """

    @property
    def _state(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("coef", "limit") if self.on_log_odds_ else ("coef",)

    def _learn(self, rows: Labelled) -> None:
        if self.on_log_odds_:
            # Far past the worst error the labels teach nothing, and a mask of −1e9 would swamp all.
            own = rows.at_label(rows.log_odds)
            self.limit_ = max(-2 * own[own > -CERTAIN].min(initial=0), -np.log(_EDGE))
        pairs = zip(self._scale(rows), rows.outcomes, strict=True)
        self.coef_ = np.array([_logistic(self._terms(x), y, rows.share) for x, y in pairs])
        separated = optimise.separated_classes(expit(self._log_odds(rows)), rows)
        if separated.all():
            raise optimise.separable()
        self.notes_ += optimise.overconfidence_notes(separated, rows)

    def _map(self, rows: CalibratorInput) -> Matrix:
        return softmax(log_expit(self._log_odds(rows)))

    def _log_odds(self, rows: CalibratorInput) -> Matrix:
        (rising, falling), (a, b, c) = self._terms(self._scale(rows)), self.coef_.T[..., None]
        result: Matrix = a * rising + b * falling + c
        return result

    def _terms(self, x: Matrix) -> Matrix:
        """Return log p and −log(1 − p)."""
        if self.on_log_odds_:
            inside = np.clip(x, -self.limit_, self.limit_)
            return np.array([log_expit(inside), -log_expit(-inside)])
        inside = np.clip(x, _EDGE, 1 - _EDGE)
        return np.array([np.log(inside), -np.log1p(-inside)])


def _logistic(terms: Matrix, outcome: Vector, share: Vector) -> Vector:
    mean, spread = optimise.standard_scale(terms, share)
    design = np.vstack([(terms - mean[:, None]) / spread[:, None], np.ones(len(share))])
    design *= 2 * outcome - 1

    def objective(variables: Vector) -> tuple[float, Vector]:
        log_likelihood = log_expit(variables @ design)
        return -share @ log_likelihood, design @ (share * np.expm1(log_likelihood))

    found = optimise.minimise(objective, np.zeros(3), np.array([0, 0, -np.inf]))
    slopes = found[:2] / spread
    return np.append(slopes, found[2] - slopes @ mean)

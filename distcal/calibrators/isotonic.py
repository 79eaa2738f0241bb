"""Rising maps of p or its log-odds, with no other assumption: one for each class, or for all."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.isotonic import IsotonicRegression

from distcal.calibrators import newton, optimise
from distcal.calibrators.base import Calibrator
from distcal.calibrators.rows import CalibratorInput, Labelled, normalised
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.normalise import softmax

_DAMPING = 1e-13  # more than the rounding in a Hessian


class OneVsRestIsotonic(Calibrator):
    """Each class's least-squares rising map, through `knots_` and `values_`."""

    _state = ("knots", "values")
    _state_is_ragged = True

    def _learn(self, rows: Labelled) -> None:
        pairs = zip(self._scale(rows), rows.outcomes, strict=True)
        fits = [_rising(*pair, rows.share) for pair in pairs]
        self.knots_, self.values_ = map(list, zip(*fits, strict=True))

    def _map(self, rows: CalibratorInput) -> Matrix:
        return normalised(list(map(np.interp, self._scale(rows), self.knots_, self.values_)))


@dataclass(kw_only=True, eq=False, repr=False)
class SharedIsotonic(Calibrator):
    """IRM: one least-squares rising map, plus `epsilon`·p to keep the order within each row."""

    epsilon: float = 1e-9

    _state = ("knots", "values")
    _needs_every_class = False

    def _learn(self, rows: Labelled) -> None:
        self._require("epsilon", float, 1e-15)
        self.knots_, self.values_ = _rising_for_all(self._scale(rows), rows)

    def _map(self, rows: CalibratorInput) -> Matrix:
        q: Matrix = np.interp(self._scale(rows), self.knots_, self.values_)
        q += self.epsilon * rows.p
        q /= q.sum(axis=0)
        return q


class NormalisationAwareIsotonic(Calibrator):
    """Our reading of Arad and Rosset's NA-FIR, whose full definition we could not obtain.

    One rising step function g maximises the likelihood of g(p) / Σ g(p). It may step where IRM's
    map does, at `edges_`. Given those, the problem is convex in `log_values_`, and is solved.
    """

    _state = ("edges", "log_values")
    _needs_every_class = False

    def _learn(self, rows: Labelled) -> None:
        knots, values = _rising_for_all(self._scale(rows), rows)
        rises = np.flatnonzero(np.diff(values) > 1e-12)  # and not by rounding alone
        self.edges_ = knots[rises] + np.diff(knots)[rises] / 2
        measure = partial(_likelihood, rows, np.searchsorted(self.edges_, self._scale(rows)))
        start = np.diff(np.log(np.maximum(values[np.append(0, rises + 1)], 1e-6)))
        self.log_values_ = np.append(0, np.cumsum(newton.minimise(measure, start, measure(start))))

    def _map(self, rows: CalibratorInput) -> Matrix:
        # A step that no true class fell in has no lowest likely height, so it too needs the floor.
        steps = np.searchsorted(self.edges_, self._scale(rows))
        return normalised(softmax(self.log_values_[steps]))


def _likelihood(rows: Labelled, steps: Integers, jumps: Vector) -> newton.Measured:
    """Measure the mean NLL as a function of the jumps of log g from each step to the next."""
    count, logits = len(jumps) + 1, np.append(0, np.cumsum(jumps))[steps]
    loss, by_value = optimise.log_loss(logits, rows)
    gradient = np.bincount(steps.ravel(), by_value.ravel(), count)
    places = np.tile(np.arange(len(rows)), len(steps)), steps.ravel()
    root = (softmax(logits) * np.sqrt(rows.share)).ravel()
    masses = sparse.csr_array((root, places), shape=(len(rows), count))
    overlaps = (masses.T @ masses).toarray()
    np.fill_diagonal(overlaps, 0)
    hessian = np.diag(overlaps.sum(axis=1)) - overlaps
    raises = np.tri(count, count - 1, -1)  # A jump raises every step after it.
    return loss, gradient @ raises, raises.T @ hessian @ raises + _DAMPING * np.eye(count - 1)


def _rising(x: Vector, outcome: Vector, weight: Vector) -> tuple[Vector, Vector]:
    fitted = IsotonicRegression(y_min=0, y_max=1).fit(x, outcome, weight)
    return fitted.X_thresholds_, fitted.y_thresholds_


def _rising_for_all(x: Matrix, rows: Labelled) -> tuple[Vector, Vector]:
    return _rising(x.ravel(), rows.outcomes.ravel(), np.tile(rows.share, len(x)))

"""Corrections for label shift: estimate a population's class shares, and reweight each row to them.

`fit` describes the labelled source, and `adapt` estimates from the unlabelled population. The
latter needs only sums over rows, so the population may be in pieces anywhere.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

from distcal.calibrators import newton
from distcal.calibrators.base import Calibrator
from distcal.calibrators.optimise import FitError
from distcal.calibrators.rows import CalibratorInput, Labelled, named, row_weights
from distcal.errors import CalibrationWarning, InputError
from distcal.kernels.arrays import Matrix, Vector

Mean = Callable[..., Any]
"""`mean(f, *args)` is the sum of f(p, weight, *args) over all pieces, divided by all the weight."""

_LEAST_SINGULAR_VALUE = 0.01  # BBSE would magnify sampling error over a hundredfold
_NOTABLE_BBSE_ERROR = 0.1  # in its bound
_NOTABLE_EM_ERROR = 0.05  # in half of its 95% interval


class PriorCorrection(Calibrator):
    """q ∝ p × `column_shares_` / `source_shares_`. It can reverse the order within a class."""

    source_shares_: Vector
    column_shares_: Vector

    @property
    def shares_(self) -> Vector:
        """The population's estimated shares, in the order of `classes_`."""
        return self.column_shares_[self.order_]

    def adapt(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Estimate `shares_` from the population's scores. This comes before `predict_proba`."""
        rows = self._rows(X)
        weight = row_weights(sample_weight, len(rows))
        for note in adapt_by(self, lambda f, *args: f(rows.p, weight, *args) / weight.sum()):
            warnings.warn(note, CalibrationWarning, stacklevel=2)
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        remedy = "Call fit and then adapt, before using %(name)s."
        check_is_fitted(self, "column_shares_", msg=remedy)
        return super().predict_proba(X)

    @abstractmethod
    def _estimate(self, mean: Mean) -> Vector:
        """Estimate the population's shares, up to a factor."""

    def _map(self, rows: CalibratorInput) -> Matrix:
        shares = self.column_shares_
        q: Matrix = rows.p * (shares / self.source_shares_)[:, None]
        q[:, ~q.any(axis=0)] = shares[:, None]  # All that the row allows is thought absent.
        q /= q.sum(axis=0)
        return q


def adapt_by(correction: PriorCorrection, mean: Mean) -> list[str]:
    """Do what `adapt` does, for a population in pieces, and return any notes for the user."""
    shares = correction._estimate(mean)
    correction.column_shares_ = shares / shares.sum()
    if shares.all():
        return []
    return [
        f"The estimated share of {named(correction.column_classes_, shares == 0)} is 0. That often "
        "means that more than the class shares has shifted. As a target, 0 flattens every class."
    ]


@dataclass(kw_only=True, eq=False, repr=False)
class EMCorrection(PriorCorrection):
    """The fixed point of Saerens's EM, which assumes that the scores are calibrated on the source.

    `source` says whose mean gives the source's shares. That point maximises a concave likelihood,
    so Newton's method finds it, in about ten passes where EM itself can need thousands.
    """

    source: Literal["scores", "labels"] = "scores"

    _state = ("source_shares",)

    def _learn(self, rows: Labelled) -> None:
        if self.source not in ("scores", "labels"):
            raise InputError(f"source must be scores or labels, not {self.source!r}.")
        averaged = rows.p if self.source == "scores" else rows.outcomes
        self.source_shares_ = averaged @ rows.share
        if (unscored := self.source_shares_ < 1e-100).any():
            raise FitError(
                f"The labelled rows give {rows.named(unscored)} no probability, so its share "
                "cannot be corrected. Calibrate the scores first."
            )
        errors = 1.96 * _standard_errors(rows, averaged)
        if errors.max() > _NOTABLE_EM_ERROR:
            self.notes_.append(
                "These scores tell the classes apart too weakly for so few labelled rows. Their "
                f"sampling error alone may put EM's share of {rows.named(errors == errors.max())}"
                f" off by {min(errors.max(), 1):.0%} of the total (a 95% margin)."
            )

    def _estimate(self, mean: Mean) -> Vector:
        """Minimise Σx − mean log(x · p / source) over x ≥ 0, where Σx comes out as 1."""
        source = self.source_shares_

        def measure(x: Vector) -> newton.Measured:
            sums = mean(_likelihood_sums, x / source)
            hessian = sums[2:] / np.outer(source, source)
            return x.sum() - sums[0, 0], 1 - sums[1] / source, hessian

        start: Vector = source / source.sum()
        measured = measure(start)
        if newton.is_singular(measured[2]):
            raise FitError(
                "The scores vary too little between rows to tell the classes' shares apart. Give "
                "the whole population, scored by a model that distinguishes the classes."
            )
        return newton.minimise(measure, start, measured)


class BBSECorrection(PriorCorrection):
    """Lipton's black-box shift estimate, from the `confusion_` of predicted class with label."""

    _state = ("source_shares", "confusion")

    def _learn(self, rows: Labelled) -> None:
        self.confusion_ = np.array([_predicted(rows.p, rows.share * y) for y in rows.outcomes]).T
        self.source_shares_ = self.confusion_.sum(axis=0)
        least = np.linalg.svd(self.confusion_ / self.source_shares_, compute_uv=False)[-1]
        if least < _LEAST_SINGULAR_VALUE:
            never = self.confusion_.sum(axis=1) == 0
            cause = f", as no row has its top score in {rows.named(never)}" if never.any() else ""
            raise FitError(
                f"The confusion matrix is nearly singular (its least singular value is {least:.1g})"
                f"{cause}. So BBSE cannot tell the classes' shares apart. Use em."
            )
        if (error := np.sqrt(rows.share @ rows.share) / least) > _NOTABLE_BBSE_ERROR:
            self.notes_.append(
                f"The confusion matrix magnifies sampling error up to {1 / least:.0f} times, so "
                f"BBSE's shares may be off by as much as {min(error, 1):.0%} of the total. Add "
                "labelled rows, or use em."
            )

    def _estimate(self, mean: Mean) -> Vector:
        ratios = np.linalg.solve(self.confusion_, mean(_predicted))
        return np.maximum(ratios, 0) * self.source_shares_


def _standard_errors(rows: Labelled, averaged: Matrix) -> Vector:
    """Find the standard errors of EM's shares by the delta method, for a large, unshifted table.

    The ratios r solve mean(p / (r · p)) = s, so an error ds in the source's shares moves the
    estimate r·s by ds − s·mean(ppᵀ)⁻¹·ds.
    """
    source = (averaged @ rows.share)[:, None]
    moments = (rows.p * rows.share) @ rows.p.T + 1e-14 * np.eye(len(source))
    errors = (averaged - source) * rows.share
    found: Vector = np.linalg.norm(errors - source * np.linalg.solve(moments, errors), axis=1)
    return found


def _predicted(p: Matrix, weight: Vector) -> Vector:
    return np.bincount(p.argmax(axis=0), weight, len(p)).astype(np.float64)


def _likelihood_sums(p: Matrix, weight: Vector, ratios: Vector) -> Matrix:
    """Stack Σ w·log(ratios · p), its gradient, and minus its Hessian, without using BLAS."""
    sums = np.zeros((len(p) + 2, len(p)))
    density = np.where(weight > 0, np.einsum("j,ji->i", ratios, p), 1.0)
    if density.min(initial=1.0) < 1e-120:  # These ratios make a row all but impossible.
        sums[0] = -np.inf
        return sums
    scaled = p / density
    weighted = scaled * weight
    sums[0], sums[1] = (weight * np.log(density)).sum(), weighted.sum(axis=1)
    sums[2:] = np.einsum("ji,ki->jk", weighted, scaled)
    return sums

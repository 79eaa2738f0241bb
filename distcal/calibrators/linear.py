"""softmax(W·x + b), by maximum likelihood: vector scaling, matrix scaling and Dirichlet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from distcal.calibrators import optimise
from distcal.calibrators.base import Calibrator
from distcal.calibrators.rows import CalibratorInput, Labelled
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.normalise import softmax

_MOST_CLASSES = 300  # `_whitening` holds several arrays of this many cubed.
_ROWS_PER_TERM = 10  # the usual rule of thumb for a logistic regression
_ADVICE = "Add rows, use vector, or set a penalty, such as --parameter off_diagonal_penalty=1."
_ROUNDS = 10, 20, 40, 80  # iterations, after each of which the curvature is measured again


class LinearScaling(Calibrator):
    """`coef_` is W, or its diagonal if the rest is 0, and `intercept_` is b."""

    _state = ("coef", "intercept")

    def _inputs(self, rows: CalibratorInput) -> Matrix:
        return rows.z

    def _map(self, rows: CalibratorInput) -> Matrix:
        # Not `@`: the rounding of BLAS depends on its number of threads.
        product = "j,ji->ji" if self.coef_.ndim == 1 else "jk,ki->ji"
        scaled = np.einsum(product, self.coef_, self._inputs(rows))
        return softmax(scaled + self.intercept_[:, None])

    def _adopt(self, coef: Matrix, intercept: Vector, rows: Labelled, unbounded: Matrix) -> None:
        """`unbounded` is the part of the fitted logits that no penalty keeps from growing."""
        rivals = np.where(rows.outcomes == 1, -np.inf, unbounded).max(axis=0)
        if (rows.at_label(unbounded) > rivals).all():
            raise self._separable(rows)
        self.coef_, self.intercept_ = coef, intercept
        separated = optimise.separated_classes(self._map(rows), rows)
        self.notes_ += optimise.overconfidence_notes(separated, rows)

    def _separable(self, rows: Labelled) -> optimise.FitError:
        return optimise.separable()


class VectorScaling(LinearScaling):
    """A slope and an intercept for each class's logit."""

    def _learn(self, rows: Labelled) -> None:
        mean, spread = optimise.standard_scale(rows.z, rows.share)
        x = (rows.z - mean[:, None]) / spread[:, None]

        def objective(variables: Vector) -> tuple[float, Vector]:
            slope, shift = variables.reshape(2, -1, 1)
            loss, gradient = optimise.log_loss(slope * x + shift, rows)
            return loss, np.concatenate([(gradient * x).sum(axis=1), gradient.sum(axis=1)])

        slope, shift = optimise.minimise(objective, np.zeros(2 * len(x))).reshape(2, -1)
        coef = slope / spread
        self._adopt(coef, shift - coef * mean, rows, slope[:, None] * x + shift[:, None])


@dataclass(kw_only=True, eq=False, repr=False)
class MatrixScaling(LinearScaling):
    """A full matrix on the logits. Without a penalty, it needs many rows for each of J² terms.

    The penalties are ODIR's, on the squares of b and of W off its diagonal.
    """

    off_diagonal_penalty: float = 0.0
    intercept_penalty: float = 0.0

    def _learn(self, rows: Labelled) -> None:
        self._require("off_diagonal_penalty", float, 0)
        self._require("intercept_penalty", float, 0)
        x = self._inputs(rows)
        coef, intercept = _full_matrix(x, rows, self.off_diagonal_penalty, self.intercept_penalty)
        free = np.diag(coef)[:, None] * x if self.off_diagonal_penalty else coef @ x
        self._adopt(coef, intercept, rows, free + intercept[:, None] * (not self.intercept_penalty))
        terms = coef.size + intercept.size
        if not self.off_diagonal_penalty and len(rows) < _ROWS_PER_TERM * terms:
            self.notes_.append(
                f"{len(rows):,} labelled rows are few for {terms:,} free terms, so the fit may be "
                f"far worse than the scores on other rows. {_ADVICE}"
            )

    def _separable(self, rows: Labelled) -> optimise.FitError:
        if self.off_diagonal_penalty or not rows.at_label(rows.shifted).any():
            return optimise.separable()
        count = len(rows.classes)
        return optimise.FitError(
            f"With {count * (count + 1):,} free terms, a full matrix can fit all {len(rows):,} "
            "labelled rows without an error, so the best fit would be infinitely confident. "
            + _ADVICE
        )


@dataclass(kw_only=True, eq=False, repr=False)
class DirichletCalibration(MatrixScaling):
    """Matrix scaling of log p, with ODIR's penalties."""

    off_diagonal_penalty: float = 0.01
    intercept_penalty: float = 0.01

    def _inputs(self, rows: CalibratorInput) -> Matrix:
        log_p: Matrix = rows.shifted - np.log(np.exp(rows.shifted).sum(axis=0))
        return log_p


def _full_matrix(
    x: Matrix, rows: Labelled, off_diagonal_penalty: float, intercept_penalty: float
) -> tuple[Matrix, Vector]:
    count = len(x)
    if count > _MOST_CLASSES:
        raise optimise.FitError(
            f"A full matrix is offered for up to {_MOST_CLASSES} classes, not {count:,}. Use "
            "vector or temperature."
        )
    optimise.standard_scale(x, rows.share)  # refuses what would overflow
    design = np.vstack([x, np.ones(len(rows))])
    penalty = np.column_stack(
        [off_diagonal_penalty * (1 - np.eye(count)), np.full(count, intercept_penalty)]
    )

    def improved(start: Matrix, search: Callable[[optimise.Objective, Vector], Vector]) -> Matrix:
        basis = _whitening(softmax(start @ design), design, rows.share, penalty)

        def moved(step: Vector) -> Matrix:
            return start + (basis @ step.reshape(count, -1, 1))[..., 0]

        def objective(step: Vector) -> tuple[float, Vector]:
            both = moved(step)
            loss, gradient = optimise.log_loss(both @ design, rows)
            gradient = gradient @ design.T + 2 * penalty * both
            return loss + (penalty * both**2).sum(), (gradient[:, None] @ basis).ravel()

        return moved(search(objective, np.zeros(start.size)))

    both = np.zeros(penalty.shape)
    for iterations in _ROUNDS:
        both = improved(both, partial(optimise.approach, iterations=iterations))
    both = improved(both, optimise.minimise)
    return both[:, :-1].copy(), both[:, -1].copy()


def _whitening(q: Matrix, design: Matrix, share: Vector, penalty: Matrix) -> Matrix:
    """Find for each class a basis in which its block of the Hessian at `q` is near the identity.

    Logits are strongly correlated and most rows nearly certain, so L-BFGS crawls without this.
    """
    blocks = np.array([(design * w) @ design.T for w in share * (q * (1 - q) + 1e-6)])
    curvature, axes = np.linalg.eigh(blocks + 2 * penalty[:, None] * np.eye(len(design)))
    floor = 1e-13 * np.trace(blocks, axis1=1, axis2=2)[:, None]
    scale = np.where(curvature > floor, np.maximum(curvature, floor) ** -0.5, 0)
    basis: Matrix = axes * scale[:, None]
    return basis

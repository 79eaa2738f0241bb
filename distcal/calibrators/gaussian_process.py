"""Gaussian-process calibration, by Wenger, Kjellström and Triebel: softmax(g(z)), with one g.

g is its prior mean plus a Gaussian process. Given the inducing values, the process is a·v plus a
residual that is independent between scores, where a is a score's basis and v is standard normal
under the prior. The variational posterior of v is N(m, S).

To second order, a row's expected log loss is its loss at g's mean plus tr(C (diag q − q qᵀ)) / 2,
where C is g's covariance in that row. That is linear in S, so the best S has a closed form, and
only m and the kernel's two hyperparameters are searched for.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from distcal.calibrators import optimise
from distcal.calibrators.base import Calibrator
from distcal.calibrators.binning import _as_counts
from distcal.calibrators.rows import CalibratorInput, Labelled
from distcal.calibrators.temperature import likeliest_temperature
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.normalise import softmax

_NOISE = 1e-4  # A variance. It is fixed, because the bound would take it to 0.
_LIKELY_KERNEL = np.array([1.0, 0.5])  # the amplitude, and the length scale in spans of the scores
_HYPERPRIOR_SPREAD = 2.0  # of their logarithms
_LOG_LIMITS = np.array([6.0, 4.0])  # Within these, the kernel matrix has a Cholesky factor.
_MOST_TEMPERATURE_LEARNED = 5.0
_NEGLIGIBLE_LOGIT = -50.0
_ROUNDS = 5, 10, 20, 80  # iterations, after each of which the curvature is measured again
_BLOCK_VALUES = 1 << 16


@dataclass(kw_only=True, eq=False, repr=False)
class GaussianProcessCalibration(Calibrator):
    """GPC: the mean of softmax(g(z)) over `draws` of g, or softmax of g's mean if `draws` is 0.

    Each g is z / `temperature_` plus RBFs of `length_scale_` at the `inducing_` points, weighted by
    one line of `coef_`. The temperature is 1 unless the scores are far too large.
    """

    inducing_points: int = 10
    draws: int = 100
    random_state: int = 0

    _state = ("temperature", "inducing", "length_scale", "coef")
    _needs_every_class = False

    def _learn(self, rows: Labelled) -> None:
        self._require("inducing_points", int, 2, 100)
        self._require("draws", int, 0, 10_000)
        self._require("random_state", int, 0, np.inf)
        if rows.shifted.any() and not rows.at_label(rows.shifted).any():
            raise optimise.separable()  # Only the hyperprior would limit the amplitude.
        with np.errstate(over="ignore"):  # A masked class may have the lowest float.
            self.temperature_ = _prior_temperature(rows)
            x = rows.z / self.temperature_
        self.inducing_ = _inducing_points(x, rows, self.inducing_points)
        bound = VariationalBound(x, rows.y, _as_counts(rows.weight), self.inducing_)
        kernel, mean = bound.optimum()

        # The draws are stored, so that a row's result depends on neither its partition nor NumPy.
        normal = _antithetic(self.random_state, self.draws, len(mean))
        v = mean + normal @ bound.covariance_root(kernel, mean).T
        self.length_scale_, self.coef_ = kernel.length_scale, kernel.variance * v @ kernel.whitener
        separated = optimise.separated_classes(self._predict(rows, slice(None)).T, rows)
        self.notes_ += optimise.overconfidence_notes(separated & rows.outcomes.any(axis=1), rows)

    def _map(self, rows: CalibratorInput) -> Matrix:
        x = rows.z / self.temperature_
        bumps = np.exp(-0.5 * _squared_distances(x, self.inducing_, self.length_scale_))
        q = np.zeros(x.shape)
        for coef in self.coef_:
            g = x.copy()
            # Not `@`: the rounding of BLAS depends on the number of rows and of threads.
            for factor, bump in zip(coef, bumps, strict=True):
                g += factor * bump
            q += softmax(g)
        q /= len(self.coef_)
        return q


@dataclass(frozen=True)
class InducedKernel:
    """An RBF kernel plus noise, seen through its inducing points."""

    inducing: Vector
    variance: float
    length_scale: float

    @cached_property
    def whitener(self) -> Matrix:
        """The inverse Cholesky factor of the inducing values' prior covariance."""
        identity = np.eye(len(self.inducing))
        root = np.linalg.cholesky(self.covariance(self.inducing) + _NOISE * identity)
        result: Matrix = solve_triangular(root, identity, lower=True)
        return result

    def distances(self, x: Matrix) -> Matrix:
        """Squared, in length scales: inducing points × the flattened scores."""
        return _squared_distances(x.ravel(), self.inducing, self.length_scale)

    def covariance(self, x: Matrix) -> Matrix:
        result: Matrix = self.variance * np.exp(-0.5 * self.distances(x))
        return result

    def gradient(self, by_basis: Matrix, by_stretch: Matrix) -> Vector:
        """In the log amplitude and the log length scale, of a loss that depends on the basis.

        The arguments are its gradient in the basis, times the transposes of the basis and of the
        covariance's derivative in the log length scale.
        """
        prior = self.covariance(self.inducing)
        # A Cholesky factor moves by the whitened change's lower triangle, with half its diagonal.
        lower = np.tril(by_basis) - np.diag(np.diag(by_basis)) / 2
        by_prior = self.whitener.T @ lower @ self.whitener
        amplitude = 2 * np.trace(by_basis) - 2 * np.vdot(by_prior, prior)
        stretched = prior * self.distances(self.inducing)
        length = np.vdot(by_stretch, self.whitener) - np.vdot(by_prior, stretched)
        return np.array([amplitude, length])


class _LatentBlock(NamedTuple):
    """Some rows at g's mean. The two bases are inducing points × the flattened scores."""

    rows: slice
    log_q: Matrix
    q: Matrix
    basis: Matrix
    centred: Matrix  # the basis less its mean under each row's q
    residual: Matrix  # the variance that the inducing values leave


@dataclass(frozen=True)
class VariationalBound:
    """Minus the evidence lower bound at the best S, for each unit of weight."""

    x: Matrix
    y: Integers
    counts: Vector
    inducing: Vector

    def optimum(self) -> tuple[InducedKernel, Vector]:
        """The kernel and m. Searched together, they form a narrow, curved valley."""
        best, least = (self.kernel(np.zeros(2)), np.zeros(len(self.inducing))), np.inf

        def profile(variables: Vector) -> tuple[float, Vector]:
            nonlocal best, least
            kernel = self.kernel(variables)
            # A line search may try an absurd kernel. Its m need not converge, and is not reused.
            mean = self._near_best_mean(kernel, *best)
            loss, _, gradient = self.measure(kernel, mean)
            if loss < least:
                best, least = (kernel, mean), loss
            gradient *= 1 - np.tanh(variables / _LOG_LIMITS) ** 2
            # Without a hyperprior, calibrated scores would leave the length scale undetermined.
            pull = variables / (_HYPERPRIOR_SPREAD**2 * self.counts.sum())
            return loss + pull @ variables / 2, gradient + pull

        kernel = self.kernel(optimise.minimise(profile, np.zeros(2)))
        return kernel, self._improved(
            kernel, self._near_best_mean(kernel, *best), optimise.minimise
        )

    def kernel(self, variables: Vector) -> InducedKernel:
        amplitude, spans = _LIKELY_KERNEL * np.exp(_LOG_LIMITS * np.tanh(variables / _LOG_LIMITS))
        return InducedKernel(self.inducing, amplitude**2, spans * np.ptp(self.inducing))

    def covariance_root(self, kernel: InducedKernel, mean: Vector) -> Matrix:
        """An upper triangle R, where R Rᵀ is the best S."""
        identity = np.eye(len(mean))
        precision = identity.copy()
        for block in self._blocks(kernel, mean):
            weight = (block.q * self.counts[block.rows]).ravel()
            precision += (block.centred * weight) @ block.centred.T
        root: Matrix = solve_triangular(np.linalg.cholesky(precision), identity, lower=True).T
        return root

    def measure(self, kernel: InducedKernel, mean: Vector) -> tuple[float, Vector, Vector]:
        """The value, and its gradients in m and in the logarithms of the hyperparameters."""
        root = self.covariance_root(kernel, mean)
        # At the best S, its terms in the divergence and the expansion add up to −log det R.
        loss = mean @ mean / 2 - np.log(np.diag(root)).sum()
        by_mean, by_amplitude = mean.copy(), 0.0
        by_basis, by_stretch = np.zeros((2, len(mean), len(mean)))
        for rows, log_q, q, basis, centred, residual in self._blocks(kernel, mean):
            counts, labels = self.counts[rows], (self.y[rows], np.arange(q.shape[1]))
            weighted = counts * q
            curvature = weighted * (1 - q)
            loss += np.vdot(curvature, residual) / 2 - counts @ log_q[labels]

            spread = root @ root.T @ centred
            by_q = ((spread * centred).sum(axis=0).reshape(q.shape) + (1 - 2 * q) * residual) / 2
            by_g = weighted * (1 + by_q - (q * by_q).sum(axis=0))
            by_g[labels] -= counts
            by_mean += basis @ by_g.ravel()

            slope = np.outer(mean, by_g) + weighted.ravel() * spread - curvature.ravel() * basis
            x = self.x[:, rows]
            by_basis += slope @ basis.T
            by_stretch += slope @ (kernel.covariance(x) * kernel.distances(x)).T
            by_amplitude += kernel.variance * curvature.sum()
        by_kernel = kernel.gradient(by_basis, by_stretch) + np.array([by_amplitude, 0])
        total = self.counts.sum()
        return float(loss / total), by_mean / total, by_kernel / total

    def _blocks(self, kernel: InducedKernel, mean: Vector) -> Iterator[_LatentBlock]:
        """The basis is many times the size of the scores, so it is never held whole."""
        step = max(1, _BLOCK_VALUES // (len(mean) * len(self.x)))
        for start in range(0, len(self.y), step):
            rows = slice(start, start + step)
            x = self.x[:, rows]
            basis = kernel.whitener @ kernel.covariance(x)
            log_q = x + (mean @ basis).reshape(x.shape)
            log_q -= log_q.max(axis=0)
            log_q -= np.log(np.exp(log_q).sum(axis=0))
            q, by_class = np.exp(log_q), basis.reshape(-1, *x.shape)
            centred = by_class - np.einsum("mji,ji->mi", by_class, q)[:, None]
            residual = kernel.variance + _NOISE - np.einsum("mc,mc->c", basis, basis)
            yield _LatentBlock(
                rows, log_q, q, basis, centred.reshape(basis.shape), residual.reshape(x.shape)
            )

    def _near_best_mean(self, kernel: InducedKernel, earlier: InducedKernel, m: Vector) -> Vector:
        """The search starts from the inducing values of `m` under the `earlier` kernel."""
        mean: Vector = kernel.whitener @ solve_triangular(earlier.whitener, m, lower=True)
        for iterations in _ROUNDS:
            mean = self._improved(kernel, mean, partial(optimise.approach, iterations=iterations))
        return mean

    def _improved(
        self,
        kernel: InducedKernel,
        start: Vector,
        search: Callable[[optimise.Objective, Vector], Vector],
    ) -> Vector:
        # In the posterior's own units, the Hessian is near the identity.
        units = self.covariance_root(kernel, start) * np.sqrt(self.counts.sum())

        def objective(step: Vector) -> tuple[float, Vector]:
            loss, gradient, _ = self.measure(kernel, start + units @ step)
            return loss, gradient @ units

        mean: Vector = start + units @ search(objective, np.zeros(len(start)))
        return mean


def _prior_temperature(rows: Labelled) -> float:
    """1, unless that prior mean is wrong by more than the process can undo."""
    likeliest = likeliest_temperature(rows) if rows.saturate else 1.0
    return likeliest if likeliest > _MOST_TEMPERATURE_LEARNED else 1.0


def _inducing_points(x: Matrix, rows: Labelled, count: int) -> Vector:
    """Evenly spaced over the scores that can matter, which a masked class's cannot."""
    matters = x > x.max(axis=0) + _NEGLIGIBLE_LOGIT
    low = min(x.min(where=matters, initial=np.inf), rows.at_label(x).min())
    if not np.abs([low, x.max()]).max() < 1e12:
        raise optimise.FitError("Some scores are too large to fit. Check their scale.")
    return np.linspace(low, x.max() if x.max() > low + 1e-8 else low + 1, count)


def _squared_distances(x: Matrix, inducing: Vector, length_scale: float) -> Matrix:
    # Beyond the inducing points the process is held level. Its decay could reverse the order.
    held = np.clip(x, inducing[0], inducing[-1])
    result: Matrix = np.subtract.outer(inducing / length_scale, held / length_scale)
    result *= result
    return result


def _antithetic(seed: int, draws: int, size: int) -> Matrix:
    """Standard normal lines in opposite pairs, which cancel the first-order sampling error."""
    half = np.random.default_rng(seed).standard_normal((draws // 2, size))
    middle = np.zeros((draws % 2 if draws else 1, size))
    return np.vstack([half, -half, middle])

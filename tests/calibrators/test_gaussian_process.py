"""Gaussian-process calibration, against finite differences, Monte Carlo and a known truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from distcal import CalibrationWarning
from distcal.calibrators import FitError, GaussianProcessCalibration, gaussian_process
from distcal.calibrators.gaussian_process import InducedKernel, VariationalBound
from tests.labelled import fitted, nll, overconfident

TRAIN, TEST = overconfident(300), overconfident(200, seed=1)
X = TRAIN.z.T / 3
INDUCING = np.linspace(X.min(), X.max(), 6)
BOUND = VariationalBound(X, TRAIN.y, 1.0 + np.arange(300) % 3, INDUCING)
MEAN = np.random.default_rng(0).standard_normal(6)


@pytest.fixture(scope="module")
def calibrator():
    return fitted("gpc", TRAIN)


@pytest.mark.parametrize("hyperparameters", [(1, 2), (0.1, 0.5), (4, 1), (30, 10)])
def test_the_gradients_are_the_finite_differences(hyperparameters, monkeypatch):
    monkeypatch.setattr(gaussian_process, "_BLOCK_VALUES", 2000)  # three blocks

    def measured(point):
        amplitude, length_scale = np.exp(point[:2])
        return BOUND.measure(InducedKernel(INDUCING, amplitude**2, length_scale), point[2:])

    point = np.append(np.log(hyperparameters), MEAN)
    _, by_mean, by_kernel = measured(point)
    differences = [
        (measured(point + h)[0] - measured(point - h)[0]) / 2e-4 for h in 1e-4 * np.eye(8)
    ]
    assert_allclose(np.append(by_kernel, by_mean), differences, rtol=1e-5, atol=1e-7)


def test_the_expansion_is_the_monte_carlo_expectation():
    kernel, random = InducedKernel(INDUCING, 0.5, 1.0), np.random.default_rng(1)
    root = BOUND.covariance_root(kernel, MEAN)
    divergence = (np.sum(root**2) + MEAN @ MEAN - 6 - np.linalg.slogdet(root @ root.T)[1]) / 2
    expansion = BOUND.measure(kernel, MEAN)[0] * BOUND.counts.sum() - divergence

    def rbf(a):
        return 0.5 * np.exp(-(np.subtract.outer(INDUCING, a) ** 2) / 2)

    noise, x = gaussian_process._NOISE, X.ravel()
    basis = np.linalg.solve(np.linalg.cholesky(rbf(INDUCING) + noise * np.eye(6)), rbf(x))
    residual = np.sqrt(0.5 + noise - (basis**2).sum(axis=0))
    errors = random.standard_normal((2000, 6)) @ root.T @ basis
    errors += residual * random.standard_normal(errors.shape)

    def loss(error):
        g = (x + MEAN @ basis + error).reshape(-1, *X.shape)
        return np.mean(-log_softmax(g, axis=1)[:, TRAIN.y, np.arange(300)] @ BOUND.counts)

    # The loss at the mean would hide an error in the second-order term, so it is taken off.
    sampled = (loss(errors) + loss(-errors)) / 2 - loss(0)
    assert sampled > 3
    assert expansion - loss(0) == pytest.approx(sampled, rel=0.03)


def test_a_known_distortion_is_recovered():
    def truth(z):
        return softmax(0.5 * z + np.sin(z), axis=1)

    random = np.random.default_rng(0)
    z, later = random.uniform(-4, 4, (2, 3000, 4))
    y = (np.log(truth(z)) + random.gumbel(size=z.shape)).argmax(axis=1)
    sample = TRAIN._replace(p=z, y=y)
    gpc, temperature = (
        np.abs(fitted(method, sample, input_kind="logits").predict_proba(later) - truth(later))
        for method in ("gpc", "temperature")
    )
    assert gpc.mean() < 0.015
    assert temperature.mean() > 0.06


def test_calibrated_scores_are_left_nearly_alone():
    y = (TRAIN.z + np.random.default_rng(0).gumbel(size=(300, 3))).argmax(axis=1)
    assert np.abs(fitted("gpc", TRAIN._replace(y=y)).predict_proba(TEST.p) - TEST.p).mean() < 0.02


def test_probabilities_give_what_their_logarithms_give(calibrator):
    on_logs = fitted("gpc", TRAIN._replace(p=np.log(TRAIN.p)), input_kind="logits")
    assert_allclose(on_logs.predict_proba(np.log(TEST.p)), calibrator.predict_proba(TEST.p))


def test_the_seed_chooses_the_draws_around_one_mean(calibrator):
    assert np.array_equal(fitted("gpc", TRAIN).coef_, calibrator.coef_)
    other, mean = fitted("gpc", TRAIN, random_state=1, draws=101), fitted("gpc", TRAIN, draws=0)
    assert (other.coef_.shape, mean.coef_.shape) == ((101, 10), (1, 10))
    assert not np.allclose(other.coef_[0], calibrator.coef_[0])
    for drawn in calibrator, other:
        assert_allclose(drawn.coef_.mean(axis=0), mean.coef_[0], atol=1e-8)
    assert_allclose(other.predict_proba(TEST.p), calibrator.predict_proba(TEST.p), atol=0.02)


def test_a_rows_bits_do_not_depend_on_its_partition():
    random = np.random.default_rng(0)
    z = random.standard_normal((100, 12))
    y = (z + random.gumbel(size=z.shape)).argmax(axis=1)
    wide = GaussianProcessCalibration(input_kind="logits", draws=10).fit(z, y)
    pieces = [wide.predict_proba(piece) for piece in np.split(z, [1, 2, 5, 42])]
    assert np.array_equal(np.vstack(pieces), wide.predict_proba(z))


def test_scores_beyond_the_fitted_range_keep_their_order(calibrator):
    tiny = np.exp(calibrator.inducing_[0] - np.arange(1, 30))
    q = calibrator.predict_proba(np.column_stack([tiny, 0.5 - tiny, tiny * 0 + 0.5]))
    assert (np.diff(q[:, 0]) < 0).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mask", [-1e9, np.finfo(float).min])
def test_masked_classes_take_no_inducing_points(mask):
    def masked(sample):
        return np.where((sample.z < -4) & (np.arange(3) != sample.y[:, None]), mask, sample.z)

    found = fitted("gpc", TRAIN._replace(p=masked(TRAIN)), input_kind="logits")
    assert found.inducing_[0] > -10
    assert nll(found.predict_proba(masked(TEST)), TEST.y) < nll(TEST.p, TEST.y) - 0.05


@pytest.mark.parametrize(("scale", "tempered"), [(1.8, False), (100, True)])
def test_only_far_too_large_logits_change_the_prior_mean(scale, tempered):
    large = TRAIN._replace(p=scale * TRAIN.z)
    found, likeliest = (fitted(m, large, input_kind="logits") for m in ("gpc", "temperature"))
    assert found.on_log_odds_
    assert found.temperature_ == (likeliest.temperature_ if tempered else 1)


def test_equal_scores_give_equal_probabilities():
    flat = np.full((300, 3), 1 / 3)
    assert_allclose(fitted("gpc", TRAIN._replace(p=flat)).predict_proba(flat), flat)


def test_a_separable_class_is_named():
    y = np.where(TRAIN.p[:, 2] > 0.9, 2, TRAIN.y % 2)
    clear = TRAIN._replace(y=y).take((TRAIN.p[:, 2] > 0.9) | (TRAIN.p[:, 2] < 0.1))
    with pytest.warns(CalibrationWarning, match="no error on class 2 in"):
        fitted("gpc", clear)


def test_huge_scores_are_refused():
    with pytest.raises(FitError, match="too large"):
        fitted("gpc", TRAIN._replace(p=TRAIN.z / 3 + 1e13), input_kind="logits")

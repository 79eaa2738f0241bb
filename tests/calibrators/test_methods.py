"""Each method against an independent implementation, or else a worked example and properties."""

import itertools
import math

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression

from distcal import CalibrationWarning, calibrators
from tests import convex
from tests.labelled import fitted, nll, overconfident, predicted
from tests.tools import oracle

TRAIN, TEST = overconfident(250), overconfident(200, seed=1)
Y = np.eye(3)[TRAIN.y]


def by_row(values):
    return values / values.sum(axis=1, keepdims=True)


def log_loss(logits):
    return (cp.sum(cp.log_sum_exp(logits, axis=1)) - cp.sum(cp.multiply(Y, logits))) / len(Y)


def solve(loss, *constraints):
    return convex.minimum(cp.Problem(cp.Minimize(loss), list(constraints)))


class Logits(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


def test_temperature_is_scikit_learns():
    oracle("sklearn", minversion="1.8")
    frozen = FrozenEstimator(Logits().fit(TRAIN.z, TRAIN.y))
    theirs = CalibratedClassifierCV(frozen, method="temperature").fit(TRAIN.z, TRAIN.y)
    ours = predicted(fitted("temperature", TRAIN), TEST)
    assert_allclose(ours, theirs.predict_proba(TEST.z), atol=1e-6)


def test_ets_minimises_squared_error_in_two_stages():
    ours = fitted("ets", TRAIN)
    best = optimize.minimize_scalar(
        lambda t: ((softmax(TRAIN.z / t, axis=1) - Y) ** 2).sum(), bounds=(0.05, 5)
    )
    assert ours.temperature_ == pytest.approx(best.x, abs=1e-4)

    def mixed(z, a):
        return a[0] * softmax(z / best.x, axis=1) + a[1] * softmax(z, axis=1) + a[2] / 3

    a = cp.Variable(3, nonneg=True)
    solve(cp.sum_squares(mixed(TRAIN.z, a) - Y), cp.sum(a) == 1)
    assert_allclose(predicted(ours, TEST), mixed(TEST.z, a.value), atol=1e-4)


def test_ets_says_when_its_temperature_is_at_a_limit():
    with pytest.warns(CalibrationWarning, match="limit of 5"):
        fitted("ets", TRAIN._replace(p=10 * TRAIN.z), input_kind="logits")


@pytest.mark.parametrize(
    ("method", "odir"),
    [("vector", False), ("matrix", False), ("matrix", True), ("dirichlet", True)],
)
def test_linear_maps_are_the_convex_optimum(method, odir):
    W, b, off = cp.Variable((3, 3)), cp.Variable((1, 3)), 1 - np.eye(3)
    x, later, penalty, parameters = TRAIN.z, TEST.z, 0, {}
    if method == "dirichlet":
        x, later = np.log(TRAIN.p), np.log(TEST.p)
    if odir:
        penalty = 0.3 * cp.sum_squares(cp.multiply(off, W)) + 0.05 * cp.sum_squares(b)
        parameters = {"off_diagonal_penalty": 0.3, "intercept_penalty": 0.05}
    diagonal = [cp.multiply(off, W) == 0] if method == "vector" else []
    solve(log_loss(x @ W.T + np.ones((len(x), 1)) @ b) + penalty, *diagonal)
    ours = fitted(method, TRAIN._replace(p=TRAIN.z), input_kind="logits", **parameters)
    assert_allclose(
        ours.predict_proba(TEST.z), softmax(later @ W.value.T + b.value, axis=1), atol=1e-4
    )


def test_matrix_scaling_takes_logits_that_sum_to_zero():
    centred = TRAIN.z - TRAIN.z.mean(axis=1, keepdims=True)
    W = cp.Variable((3, 3))
    best = solve(log_loss(np.column_stack([centred[:, :2], np.ones(250)]) @ W))
    ours = fitted("matrix", TRAIN._replace(p=centred), input_kind="logits")
    assert nll(ours.predict_proba(centred), TRAIN.y) == pytest.approx(best, abs=1e-7)


@pytest.mark.parametrize("bent", [False, True])
def test_beta_is_betacals(bent):
    betacal = oracle("betacal")
    # Labels that turn back at high p would make b negative, so it is dropped.
    train = TRAIN._replace(y=np.where(TRAIN.p[:, 0] > 0.99, 1, TRAIN.y)) if bent else TRAIN
    theirs = [
        betacal.BetaCalibration("abm").fit(train.p[:, [j]], train.y == j).predict(TEST.p[:, j])
        for j in range(3)
    ]
    ours = fitted("beta", train)
    assert ours.coef_[0, 1] == 0 or not bent
    assert_allclose(predicted(ours, TEST), by_row(np.column_stack(theirs)), atol=2e-3)


def test_isotonic_maps_are_scikit_learns():
    def rising(p, y, later):
        return IsotonicRegression(out_of_bounds="clip").fit(p, y).predict(later)

    each = np.column_stack(list(map(rising, TRAIN.p.T, Y.T, TEST.p.T)))
    assert_allclose(predicted(fitted("isotonic", TRAIN), TEST), by_row(each + 1e-10), atol=1e-12)
    shared = rising(TRAIN.p.ravel(), Y.ravel(), TEST.p.ravel()).reshape(-1, 3) + 1e-9 * TEST.p
    ours = predicted(fitted("irm", TRAIN), TEST)
    assert_allclose(ours, by_row(shared), atol=1e-12)
    assert np.array_equal(ours.argmax(axis=1), TEST.p.argmax(axis=1))


def test_normalisation_aware_isotonic_is_the_likeliest_rising_map_on_its_steps():
    ours = fitted("na-isotonic", TRAIN)
    steps = np.searchsorted(ours.edges_, TRAIN.p)
    heights = cp.Variable(len(ours.log_values_))
    logits = cp.vstack([heights[column] for column in steps.T]).T
    best = solve(log_loss(logits), cp.diff(heights) >= 0, heights[0] == 0, heights <= 40)
    reached = nll(predicted(ours, TRAIN), TRAIN.y)
    assert reached == pytest.approx(best, abs=1e-6)
    assert reached < nll(predicted(fitted("irm", TRAIN), TRAIN), TRAIN.y)
    assert np.diff(ours.log_values_).min() >= 0


def test_normalisation_aware_isotonic_on_a_worked_example():
    """g(0.8) / g(0.1) = r, and the top class is right 3 times in 5: r / (r + 2) = 3 / 5."""
    ours = calibrators.NormalisationAwareIsotonic().fit([[0.8, 0.1, 0.1]] * 5, [0, 0, 0, 1, 2])
    assert_allclose(ours.predict_proba([[0.2, 0.7, 0.1]]), [[0.2, 0.6, 0.2]], atol=1e-7)


def test_histogram_is_scipys():
    columns = []
    for p, y, later in zip(TRAIN.p.T, Y.T, TEST.p.T, strict=True):
        means = stats.binned_statistic(p, y, bins=15, range=(0, 1)).statistic
        columns.append(np.nan_to_num(means)[(later * 15).astype(int)] + 1e-10)
    ours = predicted(fitted("histogram", TRAIN), TEST)
    assert_allclose(ours, by_row(np.column_stack(columns)), atol=1e-12)


def test_a_bin_holds_its_upper_edge_and_an_empty_one_predicts_0():
    ours = calibrators.HistogramBinning(bins=4).fit([[0.25, 0.75]] * 4, [0, 1, 1, 1])
    assert_allclose(ours.values_, [[0.25, 0, 0, 0], [0, 0, 0.75, 0]])


def test_bbq_on_a_worked_example():
    """Six rows allow one bin or two. Each likelihood is a product of Pólya urn draws."""
    p = np.array([0.1, 0.2, 0.4, 0.6, 0.7, 0.9])
    ours = calibrators.BayesianBinning().fit(np.column_stack([p, 1 - p]), [1, 1, 1, 0, 0, 0])
    one = math.factorial(3) ** 2 / math.factorial(7)
    two = (0.8 * 1.8 * 2.8 / 6) * (0.7 * 1.7 * 2.7 / 6)
    assert ours.edges_[0].tolist() == [0.4]
    assert_allclose(ours.values_[0], np.array([one / 2, one / 2 + two]) / (one + two))


def test_bbq_is_its_definition_written_out():
    def one_class(p, y, later):
        scores, predictions = [], []
        for bins in range(1, 51):
            edges = [0, *np.sort(p)[[-(-250 * k // bins) - 1 for k in range(1, bins)]], 1]
            score, prediction = 0.0, np.empty(len(later))
            for low, high in itertools.pairwise(edges):
                inside, centre = y[(low < p) & (p <= high)], (low + high) / 2
                urn = [2 * (1 - centre) / bins, 2 * centre / bins]
                for outcome in inside.astype(int).tolist():
                    score += math.log(urn[outcome] / sum(urn))
                    urn[outcome] += 1
                prediction[(low < later) & (later <= high)] = inside.mean()
            scores.append(score)
            predictions.append(prediction)
        return softmax(scores) @ predictions + 1e-10

    expected = by_row(np.column_stack(list(map(one_class, TRAIN.p.T, Y.T, TEST.p.T))))
    assert_allclose(predicted(fitted("bbq", TRAIN), TEST), expected, atol=1e-9)

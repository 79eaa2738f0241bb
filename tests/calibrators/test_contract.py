"""What every calibrator owes: row weights, scikit-learn's conventions, and honest failure."""

import doctest
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from distcal import CalibrationWarning, InputError, calibrators
from distcal.calibrators import METHODS, FitError, optimise
from tests.labelled import GROUPED, PRIORS, fitted, nll, overconfident, predicted

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")

TRAIN, TEST = overconfident(400), overconfident(300, seed=1)
SHARE_ONE_MAP = {"temperature", "ets", "irm", "na-isotonic", "gpc", *GROUPED}
SEE_A_ROWS_OFFSET = {"vector", "matrix", "gpc"}
every_method = pytest.mark.parametrize("method", METHODS)


def assert_probabilities(q):
    assert q.min() >= 0
    assert_allclose(q.sum(axis=1), 1, atol=1e-14, rtol=0)


@every_method
def test_whole_weights_are_repeated_rows_and_0_drops_a_row(method):
    weight, later = np.arange(400) % 4, np.arange(300) % 3
    weighted = predicted(fitted(method, TRAIN, weight), TEST, later)
    repeated = fitted(method, TRAIN.take(np.repeat(np.arange(400), weight)[::-1]))
    rows = np.repeat(np.arange(300), later)
    assert_allclose(weighted[rows], predicted(repeated, TEST.take(rows)), atol=2e-6)
    assert np.abs(weighted - predicted(fitted(method, TRAIN), TEST)).max() > 1e-4
    assert_probabilities(weighted)


@every_method
def test_the_unit_of_the_weights_does_not_matter(method):
    weight = np.random.default_rng(0).lognormal(size=400)
    small, large = (predicted(fitted(method, TRAIN, weight * unit), TEST) for unit in (1e-9, 1e9))
    assert_allclose(small, large, atol=2e-6)


@pytest.mark.parametrize("method", [m for m in METHODS if m not in PRIORS])
def test_overconfidence_is_corrected(method):
    train, test = overconfident(3000, seed=2), overconfident(3000, seed=3)
    assert nll(predicted(fitted(method, train), test), test.y) < nll(test.p, test.y) - 0.05


@every_method
def test_exact_zeros_and_ones_even_at_the_true_class(method):
    votes = TRAIN._replace(p=np.random.default_rng(0).multinomial(4, TRAIN.p) / 4)
    assert (votes.p[np.arange(400), votes.y] == 0).any()
    assert_probabilities(predicted(fitted(method, votes), votes))


def test_a_zero_stays_below_the_tiniest_probability():
    q = fitted("temperature", TRAIN).predict_proba([[1.0, 1e-200, 0.0]])[0]
    assert q[0] > q[1] > q[2] > 0


@pytest.mark.parametrize("method", [m for m in METHODS if m not in (*SEE_A_ROWS_OFFSET, *GROUPED)])
def test_logits_give_what_their_probabilities_give(method):
    calibrator = fitted(method, TRAIN._replace(p=TRAIN.z), input_kind="logits")
    expected = predicted(fitted(method, TRAIN), TEST)
    assert_allclose(predicted(calibrator, TEST._replace(p=TEST.z)), expected, atol=1e-6)


@every_method
def test_a_class_without_labels(method):
    weight = TRAIN.y != 2
    if method in SHARE_ONE_MAP:
        assert predicted(fitted(method, TRAIN, weight), TEST)[:, 2].max() > 0.4
    else:
        with pytest.raises(FitError, match="labelled with class 2"):
            fitted(method, TRAIN, weight)


@pytest.mark.parametrize("method", ["temperature", "gc-ts", "vector", "matrix", "dirichlet", "gpc"])
def test_separable_rows_have_no_likeliest_fit(method):
    with pytest.raises(FitError, match="infinitely confident"):
        fitted(method, TRAIN._replace(y=TRAIN.p.argmax(axis=1)))


def test_a_matrix_with_too_few_rows_names_the_penalty_that_gives_it_a_fit():
    random = np.random.default_rng(0)
    z = random.standard_normal((60, 12))
    y = np.arange(60) % 12
    z[np.arange(60), y] += 1.5
    with pytest.raises(FitError, match=r"156 free terms.* all 60 .*off_diagonal_penalty=1"):
        calibrators.MatrixScaling(input_kind="logits").fit(z, y)
    penalised = calibrators.MatrixScaling(input_kind="logits", off_diagonal_penalty=1).fit(z, y)
    assert 0.5 < nll(penalised.predict_proba(z), y) < nll(softmax(z, axis=1), y)


def test_only_a_matrix_with_few_rows_for_each_free_term_has_a_note():
    few = TRAIN.take(slice(100))
    assert "100 labelled rows are few for 12 free terms" in fitted("matrix", few).notes_[0]
    assert not fitted("matrix", TRAIN).notes_
    assert not fitted("matrix", few, off_diagonal_penalty=1).notes_


@pytest.mark.parametrize("method", ["vector", "matrix", "beta"])
def test_one_separable_class_is_named(method):
    y = np.where(TRAIN.p[:, 2] > 0.9, 2, TRAIN.y % 2)
    clear = TRAIN._replace(y=y).take(np.abs(TRAIN.p[:, 2] - 0.7) > 0.25)
    with pytest.warns(CalibrationWarning, match="no error on class 2 in"):
        fitted(method, clear)


def test_beta_refuses_when_every_class_is_separable():
    sure = TRAIN._replace(y=TRAIN.p.argmax(axis=1)).take(TRAIN.p.max(axis=1) > 0.6)
    with pytest.raises(FitError, match="infinitely confident"):
        fitted("beta", sure)


@pytest.mark.parametrize("method", ["temperature", "ets"])
def test_scores_that_know_nothing_are_refused(method):
    for sample in TRAIN._replace(y=TRAIN.p.argmin(axis=1)), TRAIN._replace(p=TRAIN.p * 0 + 1 / 3):
        with pytest.raises(FitError, match="no better than equal"):
            fitted(method, sample)


def test_a_full_matrix_has_a_limit_on_classes():
    with pytest.raises(FitError, match="up to 300 classes, not 301"):
        calibrators.DirichletCalibration().fit(np.eye(301), np.arange(301))


def test_a_fit_that_stops_short_raises_and_forgets_the_last_one(monkeypatch):
    calibrator = fitted("vector", TRAIN)
    monkeypatch.setattr(optimise, "_MOST_ITERATIONS", 1)
    with pytest.raises(FitError, match="did not converge"):
        calibrator.fit(TRAIN.p, TRAIN.y)
    with pytest.raises(NotFittedError):
        calibrator.predict_proba(TEST.p)


@every_method
def test_cloning_pickling_and_use_before_a_fit(method):
    calibrator, before = fitted(method, TRAIN), TEST.p.copy()
    q = predicted(calibrator, TEST)
    assert np.array_equal(TEST.p, before)
    assert np.array_equal(predicted(pickle.loads(pickle.dumps(calibrator)), TEST), q)
    fresh = clone(calibrator)
    assert vars(fresh) == fresh.get_params() == calibrator.get_params()
    with pytest.raises(NotFittedError):
        fresh.predict_proba(TEST.p)


def test_the_example_in_the_docstring():
    assert doctest.testmod(calibrators) == (0, 2)


def test_a_grid_search_tunes_a_parameter():
    grid = {"bins": [1, 4, 300]}
    search = GridSearchCV(calibrators.HistogramBinning(), grid, scoring="neg_log_loss", cv=2)
    assert search.fit(TRAIN.p, TRAIN.y).best_params_ == {"bins": 4}


def test_classes_name_the_columns_in_their_own_order():
    names = np.array(["z", "a", "m"])
    calibrator = calibrators.TemperatureScaling().fit(TRAIN.p, names[TRAIN.y], classes=names)
    assert calibrator.temperature_ == fitted("temperature", TRAIN).temperature_
    assert np.array_equal(calibrator.predict(TEST.p), names[TEST.p.argmax(axis=1)])


def test_many_rows_and_none():
    calibrator, z = fitted("temperature", TRAIN), np.tile(TEST.z, (160, 1))
    expected = softmax(z / calibrator.temperature_, axis=1)
    assert_allclose(calibrator.predict_proba(softmax(z, axis=1)), expected, atol=1e-14)
    assert calibrator.predict_proba(np.empty((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": TRAIN.z}, "unless input_kind is 'logits'"),
        ({"X": TRAIN.p * np.nan}, "Rows that do not: 400"),
        ({"X": TRAIN.p[:, 0]}, "rows × classes"),
        ({"X": [["one", "two"]]}, "array of numbers"),
        ({"y": TRAIN.y + 1}, "column number below 3"),
        ({"y": TRAIN.y[1:]}, "one label for each"),
        ({"classes": ["a", "a", "b"]}, "a different name"),
        ({"sample_weight": -np.ones(400)}, "not negative"),
        ({"sample_weight": np.zeros(400)}, "positive, finite sum"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        calibrators.TemperatureScaling().fit(**{"X": TRAIN.p, "y": TRAIN.y} | change)


@pytest.mark.parametrize(
    ("method", "parameter", "value"),
    [
        ("histogram", "bins", 2.5),
        ("irm", "epsilon", 0),
        ("dirichlet", "intercept_penalty", -1),
        ("gc-ts", "groups", 0),
        ("gpc", "inducing_points", 1),
        ("gpc", "draws", -1),
        ("gpc", "random_state", 0.5),
        ("em", "source", "both"),
        ("ets", "input_kind", "percent"),
    ],
)
def test_bad_parameters_are_refused(method, parameter, value):
    with pytest.raises(InputError, match=f"{parameter} must be"):
        fitted(method, TRAIN, **{parameter: value})


def test_prediction_refuses_other_classes_and_never_gives_nan():
    with pytest.raises(InputError, match="3 classes were fitted"):
        fitted("temperature", TRAIN).predict_proba([[0.5, 0.5]])
    steep = fitted("vector", TRAIN._replace(p=TRAIN.z / 100), input_kind="logits")
    with pytest.raises(InputError, match="too large"):
        steep.predict_proba([[1e308, 1e308, 0]])

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import distcal
from distcal import CalibrationWarning, InputError
from distcal.calibrators import TotalsCalibrator

X, NUMBERS = make_classification(300, 6, n_informative=3, n_classes=3, flip_y=0.3, random_state=0)
Y = np.array(["left", "centre", "right"])[NUMBERS]
SHARES = {"left": 0.25, "centre": 0.35, "right": 0.4}
IN_ORDER = [0.35, 0.25, 0.4]


@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
@parametrize_with_checks([TotalsCalibrator(LogisticRegression())])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "totals",
    [
        SHARES,
        IN_ORDER,
        pd.Series(SHARES) * 300,
        pd.DataFrame({"class": list(SHARES), "total": [25, 35, 40]}),
    ],
)
def test_the_fitted_rows_meet_the_totals_as_calibrate_has_them(totals):
    fitted = TotalsCalibrator(LogisticRegression(), totals, distance="kl", bands=5).fit(X, Y)
    q, p = fitted.predict_proba(X), LogisticRegression().fit(X, Y).predict_proba(X)
    assert fitted.classes_.tolist() == ["centre", "left", "right"]
    assert_allclose(q.mean(axis=0), IN_ORDER, rtol=0, atol=1e-9)
    assert_allclose(q, distcal.calibrate(p, IN_ORDER, distance="kl", bands=5).q, rtol=0, atol=1e-8)
    assert_array_equal(fitted.predict(X), fitted.classes_[q.argmax(axis=1)])
    assert fitted.summary_.converged


@pytest.mark.parametrize("order", [None, "auto", "strict"])
def test_the_default_gives_up_an_order_that_would_do_harm(order):
    far = [0.2, 0.4, 0.4]
    fitted = TotalsCalibrator(LogisticRegression(), far, order=order).fit(X, Y)
    assert (fitted.summary_.order_promise == "strict") == (order == "strict")
    expected = distcal.calibrate(fitted.estimator_.predict_proba(X), far, order=order).q
    assert_allclose(fitted.predict_proba(X), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("labels", [NUMBERS, NUMBERS.astype(float), NUMBERS > 0])
def test_totals_name_labels_of_any_type(labels):
    totals = {1: 0.3, 0: 0.7} if labels.dtype == bool else {2: 0.2, 1: 0.1, 0: 0.7}
    fitted = TotalsCalibrator(LogisticRegression(), totals, method="rake").fit(X, labels)
    assert fitted.predict_proba(X)[:, 0].mean() == pytest.approx(0.7)


def test_a_fitted_classifier_is_calibrated_on_unlabelled_rows(tmp_path):
    trained, weight = LogisticRegression().fit(X[:100], Y[:100]), np.linspace(0, 2, 200)
    fitted = TotalsCalibrator(trained, SHARES, bands=4).fit(X[100:], sample_weight=weight)
    q = fitted.predict_proba(X[100:])
    assert_allclose(np.average(q, 0, weight), IN_ORDER, rtol=0, atol=1e-9)

    frozen = TotalsCalibrator(FrozenEstimator(trained), SHARES, bands=4)
    assert_array_equal(frozen.fit(X[100:], Y[100:], weight).predict_proba(X[100:]), q)

    fitted.model_.write(tmp_path / "m.json")
    scores = pd.DataFrame(trained.predict_proba(X[100:]), columns=trained.classes_)
    scores.add_prefix("p_").to_parquet(tmp_path / "in.parquet")
    distcal.apply(tmp_path / "in.parquet", tmp_path / "m.json", tmp_path / "out.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet").filter(like="q_"), q)


def test_it_wraps_a_pipeline_of_text_and_can_be_searched():
    texts = [" ".join(f"f{k}{value > 0}" for k, value in enumerate(row)) for row in X]
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    grid = {"estimator__logisticregression__C": [0.1, 1.0], "bands": [3]}
    search = GridSearchCV(TotalsCalibrator(pipeline, SHARES), grid, cv=2, scoring="neg_log_loss")
    assert_allclose(search.fit(texts, Y).predict_proba(texts).mean(axis=0), IN_ORDER, atol=1e-9)
    with pytest.warns(CalibrationWarning, match="Pipeline takes no weights"):
        search.best_estimator_.fit(texts, Y, np.ones(300))


@pytest.mark.parametrize(
    ("wrapped", "message"),
    [
        (TotalsCalibrator(LinearSVC(), SHARES), "no predict_proba"),
        (TotalsCalibrator(LogisticRegression(), {"left": 0.5, "right": 0.5}), "class 'centre'"),
        (TotalsCalibrator(LogisticRegression(), SHARES | {"green": 0}), "class 'green'"),
        (TotalsCalibrator(LogisticRegression(), [0.5, 0.5]), "3 classes"),
        (TotalsCalibrator(LogisticRegression(), SHARES, ties="stable"), "--ties stable"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(wrapped, message):
    with pytest.raises(InputError, match=message):
        wrapped.fit(X, Y)
    assert not hasattr(wrapped, "classes_")

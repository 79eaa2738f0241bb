"""The order of a data frame's columns, or of `classes`, never changes a result."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV

import distcal
from distcal import InputError, Model
from distcal.calibrators import METHODS, TotalsCalibrator, VectorScaling
from tests.labelled import CLASSES, GROUPED, PRIORS, fitted, nll, overconfident, predicted

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")

TRAIN = overconfident(300)
SCORES, FEATURES, MOVED = ["low", "mid", "high"], ["age", "income"], [2, 0, 1]
FRAMES = TRAIN._replace(
    p=pd.DataFrame(TRAIN.p, columns=SCORES), features=pd.DataFrame(TRAIN.features, columns=FEATURES)
)
SHUFFLED = FRAMES._replace(p=FRAMES.p.iloc[:, MOVED], features=FRAMES.features.iloc[:, ::-1])


def reopened(model, folder):
    model.write(folder / "m.json")
    return Model.read(folder / "m.json")


@pytest.mark.parametrize("method", METHODS)
def test_columns_are_matched_by_name_before_and_after_saving(method, tmp_path):
    calibrator = fitted(method, FRAMES)
    expected = predicted(calibrator, TRAIN)
    assert_allclose(expected, predicted(fitted(method, TRAIN), TRAIN), atol=1e-6)
    assert_allclose(predicted(calibrator, SHUFFLED), expected, atol=1e-12)
    saved = reopened(Model(calibrator), tmp_path)
    assert_allclose(predicted(saved.calibrator, SHUFFLED), expected, atol=1e-12)
    assert list(saved.features) == FEATURES * (method in GROUPED)


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table])
def test_other_libraries_frames(kind):
    train, later = (kind(sample.p.to_dict("list")) for sample in (FRAMES, SHUFFLED))
    calibrator = VectorScaling().fit(train, TRAIN.y)
    assert_allclose(calibrator.predict_proba(later), calibrator.predict_proba(TRAIN.p), atol=1e-12)


@pytest.mark.parametrize("names", [None, SCORES])
@pytest.mark.parametrize("prefix", ["", "q_"])
def test_columns_that_name_their_classes_need_no_fitted_names(names, prefix):
    X = TRAIN.p if names is None else FRAMES.p
    calibrator = VectorScaling().fit(X, np.array(CLASSES)[TRAIN.y], classes=CLASSES)
    later = pd.DataFrame(TRAIN.p, columns=CLASSES).add_prefix(prefix).iloc[:, MOVED]
    assert_allclose(calibrator.predict_proba(later), calibrator.predict_proba(TRAIN.p), atol=1e-12)


def test_numbered_columns_are_matched_among_themselves_and_otherwise_taken_in_order():
    numbered, labels = pd.DataFrame(TRAIN.p), np.array([2, 0, 1])
    for X, later in (numbered, numbered[MOVED]), (numbered, FRAMES.p), (FRAMES.p, numbered):
        calibrator = VectorScaling().fit(X, labels[TRAIN.y], classes=labels)
        expected = calibrator.predict_proba(TRAIN.p)
        assert_allclose(calibrator.predict_proba(later), expected, atol=1e-12)


@pytest.mark.parametrize("names", [["low", "mid", "top"], ["low", "low", "high"]])
def test_other_names_are_refused_until_a_fit_to_an_array(names):
    calibrator, later = fitted("gc-ts", FRAMES), FRAMES.p.set_axis(names, axis=1)
    with pytest.raises(InputError, match=r"X has the columns .* were 'low', 'mid', 'high'"):
        calibrator.predict_proba(later, features=FRAMES.features)
    with pytest.raises(InputError, match="features has the columns 'low'"):
        calibrator.predict_proba(FRAMES.p, features=later.iloc[:, :2])
    calibrator.fit(TRAIN.p, TRAIN.y, features=TRAIN.features)
    q = calibrator.predict_proba(later, features=later.iloc[:, :2])
    assert_allclose(q, calibrator.predict_proba(TRAIN.p, features=TRAIN.p[:, :2]), atol=1e-12)


def test_a_fit_refuses_classes_that_contradict_the_columns():
    table = TRAIN.frame()
    with pytest.raises(InputError, match=r"'p_c', 'p_a', 'p_b', but .* 'a', 'b', 'c'"):
        VectorScaling().fit(table[["p_c", "p_a", "p_b"]], table.label, classes=CLASSES)


def test_a_model_keeps_its_features_in_the_fitted_order():
    calibrator = fitted("gc-ts", FRAMES)
    assert Model(calibrator, FEATURES[::-1]).features == tuple(FEATURES)
    assert Model(calibrator, ["x", "y"]).features == ["x", "y"]
    assert calibrator.gate_features_.tolist() == FEATURES


def test_a_model_from_a_table_takes_that_table_s_columns_in_any_order(tmp_path):
    (table := TRAIN.frame()).to_parquet(tmp_path / "in.parquet")
    table.iloc[:, ::-1].to_parquet(tmp_path / "moved.parquet")
    groups = {"features_prefix": "f_", "parameters": {"partitions": 2}}
    model = distcal.fit(tmp_path / "in.parquet", "label", "gc-ts", **groups)
    expected = predicted(model.calibrator, TRAIN)
    moved = TRAIN._replace(p=table[["p_c", "p_a", "p_b"]], features=table[["f_1", "f_0"]])
    for own in model, reopened(model, tmp_path):
        assert_allclose(predicted(own.calibrator, moved), expected, atol=1e-12)
    distcal.apply(tmp_path / "moved.parquet", model, tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert_allclose(found[["q_a", "q_b", "q_c"]], expected, atol=1e-12)


def test_a_saved_map_matches_columns_by_name():
    table = TRAIN.frame()[["p_a", "p_b", "p_c"]]
    solved = distcal.calibrate(
        table, {"a": 0.3, "b": 0.3, "c": 0.4}, method="rake", keep_model=True
    )
    found = distcal.predict(table.iloc[:, MOVED], solved.model).q
    assert_allclose(found[solved.q.columns], solved.q, atol=1e-9)


def test_a_totals_calibrator_treats_columns_as_its_classifier_does():
    matching = TotalsCalibrator(VectorScaling(), method="rake").fit(FRAMES.p, TRAIN.y)
    assert_array_equal(matching.predict(SHUFFLED.p), matching.predict(FRAMES.p))
    refusing = TotalsCalibrator(LogisticRegression(), method="rake").fit(FRAMES.p, TRAIN.y)
    with pytest.raises(ValueError, match="same order"):
        refusing.predict(SHUFFLED.p)


UNSORTED = np.array(["rep", "dem", "ind"])
SORTING = [1, 2, 0]


@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy", "roc_auc_ovr"])
@pytest.mark.parametrize("classes", [UNSORTED, UNSORTED[:2]], ids=len)
def test_a_grid_search_scores_unsorted_classes_as_sorted_ones(scoring, classes):
    rows = TRAIN.take(TRAIN.y < len(classes))
    p = rows.p[:, : len(classes)] / rows.p[:, : len(classes)].sum(axis=1, keepdims=True)
    order = np.argsort(classes)
    scoring = scoring.removesuffix("_ovr") if len(classes) == 2 else scoring
    search = GridSearchCV(VectorScaling(), {}, scoring=scoring, cv=2, error_score="raise")
    expected = search.fit(p[:, order], classes[rows.y], classes=classes[order]).best_score_
    found = search.fit(p, classes[rows.y], classes=classes).best_score_
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_results_follow_the_sorted_classes_and_apply_follows_the_names(method, tmp_path):
    plain = fitted(method, TRAIN)
    expected = predicted(plain, TRAIN)
    more = {"features": TRAIN.features} if method in GROUPED else {}
    calibrator = clone(plain).fit(TRAIN.p, UNSORTED[TRAIN.y], classes=UNSORTED, **more)
    model = Model(calibrator, ["f_0", "f_1"] * (method in GROUPED))
    for own in calibrator, reopened(model, tmp_path).calibrator:
        assert own.classes_.tolist() == ["dem", "ind", "rep"]
        assert_array_equal(predicted(own, TRAIN), expected[:, SORTING])
        likeliest = UNSORTED[SORTING][expected[:, SORTING].argmax(axis=1)]
        assert_array_equal(own.predict(TRAIN.p, **more), likeliest)

    names = {f"p_{old}": f"p_{new}" for old, new in zip(CLASSES, UNSORTED, strict=True)}
    TRAIN.frame().rename(columns=names).to_parquet(table := tmp_path / "in.parquet")
    distcal.apply(table, tmp_path / "m.json", tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")[["q_rep", "q_dem", "q_ind"]]
    assert_allclose(found, expected, atol=1e-7)
    if method in PRIORS:
        assert_array_equal(calibrator.shares_, plain.shares_[SORTING])
        totals = distcal.estimate_targets(table, model=model).totals
        assert_allclose([totals[name] for name in UNSORTED], 300 * plain.shares_)


@pytest.mark.parametrize(("kind", "order"), [(int, [1, 2, 0]), (str, [1, 0, 2])])
def test_numerals_sort_as_they_did_before_saving(kind, order, tmp_path):
    classes = np.array([10, 1, 2]).astype(kind)
    calibrator = VectorScaling().fit(TRAIN.p, classes[TRAIN.y], classes=classes)
    for own in calibrator, reopened(Model(calibrator), tmp_path).calibrator:
        assert own.classes_.astype(kind).tolist() == classes[order].tolist()


def test_classes_that_cannot_be_sorted_are_refused():
    classes = np.array(["a", 1, 2], object)
    with pytest.raises(InputError, match="all text or all numbers"):
        VectorScaling().fit(TRAIN.p, classes[TRAIN.y], classes=classes)


def test_a_totals_calibrator_sorts_the_classes_of_a_classifier_that_does_not():
    trained = LogisticRegression().fit(TRAIN.z, TRAIN.y)
    trained.classes_ = UNSORTED
    wrapped = TotalsCalibrator(trained, [0.5, 0.3, 0.2], method="rake").fit(TRAIN.z)
    q = wrapped.predict_proba(TRAIN.z)
    assert wrapped.classes_.tolist() == ["dem", "ind", "rep"]
    assert_allclose(q.mean(axis=0), [0.3, 0.2, 0.5], atol=1e-8)
    score = get_scorer("neg_log_loss")(wrapped, TRAIN.z, UNSORTED[TRAIN.y])
    assert score == pytest.approx(-nll(q[:, np.argsort(SORTING)], TRAIN.y))

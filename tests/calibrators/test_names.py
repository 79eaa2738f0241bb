"""The order of a data frame's columns never changes a result."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import distcal
from distcal import InputError, Model
from distcal.calibrators import METHODS, TotalsCalibrator, VectorScaling
from tests.labelled import CLASSES, GROUPED, fitted, overconfident, predicted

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

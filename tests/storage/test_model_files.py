"""A model that any release stored must still open, and give the same probabilities."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from distcal import InputError
from distcal.api import apply as applying
from distcal.calibrators import METHODS, TemperatureScaling
from distcal.storage import model_document
from distcal.storage.model_file import Model
from tests.labelled import GROUPED, fitted, overconfident, predicted
from tests.tools import TESTS

SAMPLES = sorted((TESTS / "formats").glob("*/models"))
TRAIN = overconfident(300)


def test_every_method_has_a_sample_of_the_current_format():
    for method in METHODS:
        stored = json.loads((SAMPLES[-1] / f"{method}.json").read_text())
        assert stored["format_version"] == model_document.FORMAT_VERSION


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.parent.name)
def test_stored_models_give_their_stored_outputs(folder, tmp_path):
    summary = json.loads((folder / "apply_summary.json").read_text())
    for method, expected in pd.read_csv(folder / "outputs.csv").groupby("method"):
        output = tmp_path / f"{method}.parquet"
        done = applying.apply(folder / "input.csv", folder / f"{method}.json", output)
        found = pd.read_parquet(output).filter(like="q_")
        assert_allclose(found, expected[found.columns], rtol=1e-8, atol=1e-15, err_msg=method)
        assert summary.keys() <= asdict(done).keys()
        stored = json.loads((folder / f"{method}.json").read_text())
        assert done.model_checksum == stored["checksum"]


@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("saturated", [False, True])
def test_a_file_keeps_every_bit(method, saturated, tmp_path):
    train = TRAIN._replace(p=softmax(10 * TRAIN.z, axis=1)) if saturated else TRAIN
    model = Model(fitted(method, train), ["x", "y"] * (method in GROUPED))
    model.write(tmp_path / "new" / "m.json")
    read = Model.read(tmp_path / "new" / "m.json")
    assert (read.method, read.classes, read.checksum) == (method, ["0", "1", "2"], model.checksum)
    assert np.array_equal(predicted(read.calibrator, train), predicted(model.calibrator, train))


def resigned(text, **changes):
    content = json.loads(text) | changes
    del content["version"], content["checksum"]
    return json.dumps(content | {"checksum": model_document.checksum(content)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[1, 2]", "is not a model"),
        (lambda text: '{"format_version": 1}', "is not a model"),
        (lambda text: text.replace('"temperature": ', '"temperature": 1'), "edited or damaged"),
        (lambda text: text.replace('"a"', '"A"'), "edited or damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "later release"),
        (lambda text: resigned(text, method="gaussian-process"), "Upgrade distcal"),
        (lambda text: resigned(text, parameters={"new": 1}), "Upgrade distcal"),
        (lambda text: resigned(text, fitted={}), "not a model that this release can use"),
    ],
)
def test_a_changed_file_is_refused(change, message, tmp_path):
    (tmp_path / "m.json").write_text(change((SAMPLES[0] / "temperature.json").read_text()))
    with pytest.raises(InputError, match=message):
        Model.read(tmp_path / "m.json")


def test_layout_may_change_in_transit(tmp_path):
    stored = json.loads((SAMPLES[0] / "ets.json").read_text())
    text = json.dumps(stored, indent=8, sort_keys=True)
    (tmp_path / "m.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Model.read(tmp_path / "m.json").checksum == stored["checksum"]


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="no model file"):
        Model.read(tmp_path)
    with pytest.raises(InputError, match="already fitted"):
        Model(TemperatureScaling())
    with pytest.raises(InputError, match="the 2 feature columns"):
        Model(fitted("gc-ts", TRAIN))

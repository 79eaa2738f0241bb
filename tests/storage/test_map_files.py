"""A saved map that any release stored must still open, and give the same probabilities."""

import base64
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal import InputError, Model
from distcal.storage import model_document
from tests.tools import TESTS

SAMPLES = sorted((TESTS / "formats").glob("*/maps"))
STORED = (SAMPLES[-1] / "margins.json").read_text()


def test_the_current_format_has_a_sample():
    assert json.loads(STORED)["format_version"] == model_document.FORMAT_VERSION


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.parent.name)
def test_stored_maps_give_their_stored_outputs(folder, tmp_path):
    for name, expected in pd.read_csv(folder / "outputs.csv").groupby("model"):
        model, output = folder / f"{name}.json", tmp_path / f"{name}.parquet"
        done = distcal.apply(folder / "input.csv", model, output)
        found = pd.read_parquet(output).filter(like="q_")
        assert_allclose(found, expected[found.columns], rtol=0, atol=1e-12, err_msg=name)
        assert done.model_checksum == json.loads(model.read_text())["checksum"]


def test_layout_may_change_in_transit(tmp_path):
    text = json.dumps(json.loads(STORED), indent=8, sort_keys=True)
    (tmp_path / "m.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Model.read(tmp_path / "m.json").checksum == json.loads(STORED)["checksum"]


def resigned(part, **changes):
    """As another program might write it: with a true checksum, and parts that do not fit."""
    content = json.loads(STORED)
    del content["version"], content["checksum"]
    {"": content, "cells": content["cells"], "map": content["maps"][0]}[part].update(changes)
    return json.dumps(content | {"checksum": model_document.checksum(content)})


def encoded(values, kind="<f8"):
    return base64.b64encode(np.array(values, kind).tobytes()).decode()


UNUSABLE = "not a model that this release can use"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STORED[:-300], "is damaged"),
        (STORED.replace('"x"', '"X"'), "edited or damaged"),
        (STORED.replace('"keys": "', '"keys": "A'), "edited or damaged"),
        (STORED.replace('"format_version": 4', '"format_version": 5'), "later release"),
        (resigned("map", keys=""), UNUSABLE),
        (resigned("map", cuts=""), UNUSABLE),
        (resigned("map", values="not base 64"), UNUSABLE),
        (resigned("map", starts=encoded([0, 9_999, *range(14)], "<i8")), UNUSABLE),
        (resigned("map", forms=encoded([9] * 5, "u1")), UNUSABLE),
        (resigned("map", slopes=encoded([np.nan] * 5)), UNUSABLE),
        (resigned("cells", by=["g"]), UNUSABLE),
        (resigned("", classes=["a", "b"]), UNUSABLE),
        (resigned("", maps=[]), UNUSABLE),
        (resigned("", settings={}), UNUSABLE),
        (resigned("", margins=[json.loads(STORED)["cells"]]), UNUSABLE),
    ],
    ids=lambda value: value[-20:].strip(),
)
def test_a_changed_file_is_refused(text, message, tmp_path):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Model.read(tmp_path / "m.json")

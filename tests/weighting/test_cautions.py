"""Weights that need a second look are called out, with the level at fault and a flag that helps."""

import re

import numpy as np
import pytest

import distcal
from tests import surveys

SAMPLE = surveys.survey(400)
SAMPLE["w"] = np.random.RandomState(0).lognormal(3, 0.5, 400)
SAMPLE["group"] = np.where(SAMPLE.index < 8, "rare", "common")


def notes(margins, table=SAMPLE, **options):
    summary = distcal.weights(table, margins, weight="w", **options).attrs["distcal"]
    return dict(zip(summary["warning_codes"], summary["warnings"], strict=True))


def test_mild_weights_have_no_note_even_in_strata_of_very_different_sizes():
    table = SAMPLE.assign(
        w=SAMPLE["w"] * SAMPLE["region"].map({"north": 1, "south": 30, "west": 900})
    )
    assert notes({"sex": {"f": 0.5, "m": 0.5}}, table, each="region") == {}


def test_each_note_names_the_level_and_the_flag_helps(tmp_path):
    margins = {"sex": {"f": 0.5, "m": 0.5}, "group": {"rare": 0.2, "common": 0.8}}
    found = notes(margins, report=tmp_path / "r.html")
    assert list(found) == ["design_effect", "extreme_weights", "thin_levels"]
    assert all("group='rare'" in words and "--" in words for words in found.values())
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "need a second look" in page
    assert "--weight-bounds" in page

    before = distcal.weights(SAMPLE, margins, weight="w")["calibrated_weight"]
    times = float(re.search(r"is (\d+) times the median", found["extreme_weights"])[1])
    assert times == pytest.approx(before.max() / before.median(), abs=0.8)
    bounds = re.search(r"--weight-bounds (0,\d+)", found["design_effect"])[1]
    after = distcal.weights(SAMPLE, margins, weight="w", weight_bounds=bounds)["calibrated_weight"]
    assert after.max() < 0.9 * before.max()
    assert after.std() < before.std()


def test_starting_weights_are_blamed_when_they_are_the_cause():
    found = notes({"sex": {"f": 0.5, "m": 0.5}}, SAMPLE.assign(w=SAMPLE["w"] ** 2.5))
    assert "starting weights" in found["design_effect"]
    assert "Try --weight-bounds" in found["design_effect"]

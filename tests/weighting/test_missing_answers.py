"""A margin's shares hold among those who answered, however the gaps are written."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import surveys

SAMPLE = surveys.fieldwork()
SEX, EDU = {"f": 2600, "m": 2400}, {"college": 1500, "none": 1250, "school": 2250}
RESULT = "calibrated_weight"


def weighted(table=SAMPLE, edu=EDU, **options):
    return distcal.weights(table, {"sex": SEX, "edu": edu}, weight="w", **options)


def shares(table, name):
    sums = table.groupby(name)[RESULT].sum()
    return sums / sums.sum()


def test_every_row_gets_a_weight_and_a_note_counts_each_variable():
    margins = {"sex": SEX, "edu": EDU, "hours": 31 * 5000}
    found = distcal.weights(SAMPLE, margins, weight="w", partition_rows=50)
    summary, counts = found.attrs["distcal"], SAMPLE[["edu", "hours"]].isna().sum()
    assert (found[RESULT] > 0).all()
    assert found[RESULT].sum() == pytest.approx(5000)
    assert_allclose(shares(found, "edu"), [0.3, 0.25, 0.45])
    answered = found.dropna(subset="hours")
    assert np.average(answered["hours"], weights=answered[RESULT]) == pytest.approx(31)
    assert summary["missing_answers"] == counts.to_dict()
    assert summary["warning_codes"] == ["missing_answers"]
    assert all(f"{name!r} in {n} rows" in summary["warnings"][0] for name, n in counts.items())


@pytest.mark.parametrize("line", ["", "edu,,\n", "edu,NA,\n"])
@pytest.mark.parametrize("blank", ["", "NA"])
def test_files_give_the_same_weights_even_with_a_free_line_for_the_gaps(cli, blank, line):
    SAMPLE.to_csv("in.csv", index=False, na_rep=blank)
    lines = surveys.stacked({"sex": SEX, "edu": EDU}).to_csv(index=False)
    Path("margins.csv").write_text(lines + line)
    ran = cli("weights in.csv --margins margins.csv --weight w --output out.csv")
    assert ran.status == 0, ran.err
    assert f"'edu' in {SAMPLE['edu'].isna().sum()} rows" in ran.out
    assert_allclose(pd.read_csv("out.csv")[RESULT], weighted()[RESULT], 1e-8)


def test_spss_codes_for_missing_are_gaps(cli):
    codes = SAMPLE["edu"].map({"college": 1, "none": 2, "school": 3}).fillna(9)
    labels = {"edu": {1: "college", 2: "none", 3: "school", 9: "refused"}}
    tags = {"variable_value_labels": labels, "missing_ranges": {"edu": [9]}}
    pyreadstat.write_sav(SAMPLE.assign(edu=codes), "in.sav", **tags)
    job = {"weight": "w", "estimate": "edu"}
    summary = distcal.weights("in.sav", {"sex": SEX, "edu": EDU}, "out.parquet", **job)
    assert_allclose(pd.read_parquet("out.parquet")[RESULT], weighted()[RESULT], 1e-8)
    found = {own["level"]: 5000 * own["mean"] for own in summary.estimates}
    assert found == pytest.approx(EDU)


def test_a_free_line_still_takes_what_the_others_leave():
    edu = {"college": 1400, "none": 1200, "school": 2000, "": None}
    found = distcal.weights(SAMPLE, surveys.stacked({"sex": SEX, "edu": edu}), weight="w")
    assert found[RESULT][SAMPLE["edu"].isna()].sum() == pytest.approx(400)


@pytest.mark.parametrize(("low", "high", "share"), [(0.5, 0.6, 0.5), (0.1, 0.2, 0.2)])
def test_a_range_is_of_the_share_among_those_who_answered(low, high, share):
    edu = {"edu": list(EDU), "low": [5000 * low, None, None], "high": [5000 * high, None, None]}
    assert shares(weighted(edu=pd.DataFrame(edu)), "edu")["college"] == pytest.approx(share)


def test_a_cross_is_met_among_those_who_answered_both():
    cross = {(s, e): SEX[s] * EDU[e] / 5000 for s in SEX for e in EDU}
    table = SAMPLE.assign(sex=SAMPLE["sex"].mask(SAMPLE.index % 11 == 0))
    found = distcal.weights(table, {("sex", "edu"): cross}, weight="w")
    assert (5000 * shares(found, ["sex", "edu"])).to_dict() == pytest.approx(cross)


def test_rows_that_overlapping_margins_leave_no_room_are_called_out():
    table = SAMPLE.dropna(subset="edu").reset_index(drop=True)
    table.loc[0, "edu"] = None
    cross = {(s, e): SEX[s] * EDU[e] / 5000 for s in SEX for e in EDU}
    found = distcal.weights(table, {"sex": SEX, ("sex", "edu"): cross}, weight="w")
    assert found[RESULT][0] < 1e-3
    assert "weigh almost nothing" in " ".join(found.attrs["distcal"]["warnings"])


def test_each_wave_is_weighted_as_if_alone_even_one_that_lacks_a_question():
    waves = [SAMPLE, surveys.fieldwork(seed=5), surveys.fieldwork(seed=7).assign(edu=None)]
    table = pd.concat([own.assign(wave=k) for k, own in enumerate(waves)], ignore_index=True)
    margins = {"sex": {"f": 0.52, "m": 0.48}, "edu": {k: v / 5000 for k, v in EDU.items()}}
    job = {"weight": "w", "household": "home", "estimate": "hours", "make_replicates": "jackknife"}
    job |= {"psu": "psu"}
    found = distcal.weights(table, margins, each="wave", estimate_by="wave", **job)
    summary = found.attrs["distcal"]
    for k, own in enumerate(waves):
        alone = distcal.weights(own, margins if k < 2 else {"sex": margins["sex"]}, **job)
        assert_allclose(found[RESULT][table["wave"] == k], alone[RESULT], 1e-7)
        (expected,) = alone.attrs["distcal"]["estimates"]
        assert summary["estimates"][1 + k] | {"group": None} == pytest.approx(expected)
    assert "No one answered 'edu' in wave='2'" in " ".join(summary["warnings"])


def test_advised_bounds_allow_for_the_gaps():
    with pytest.raises(distcal.InputError) as raised:
        weighted(bounds=(0.5, 1.1))
    high = float(re.search(r"Give --bounds 0.5,([\d.]*\d)", str(raised.value))[1])
    assert weighted(bounds=(0.5, high)).attrs["distcal"]["status"] == "converged"
    with pytest.raises(distcal.InputError):
        weighted(bounds=(0.5, 0.995 * high))

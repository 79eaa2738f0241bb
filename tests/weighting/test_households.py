"""Members share a factor wherever they lie, and totals of people and of households are met."""

import re
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from distcal.weighting import households
from tests import surveys

SAMPLE = surveys.fieldwork()
SEX, TENURE = {"sex": {"f": 2600, "m": 2400}}, {"tenure": {"own": 950, "rent": 950}}
RESULT = "calibrated_weight"


def weighted(table=SAMPLE, margins=SEX, **options):
    job = {"weight": "w", "household": "home", "household_margin": TENURE} | options
    return distcal.weights(table, margins, **job)


def homes_by_tenure(table, column=RESULT):
    homes = table.groupby("home").agg({"tenure": "first", column: "mean"})
    return homes.groupby("tenure")[column].sum()


def test_on_a_cluster_from_files_with_text_for_identifiers(cli, client):
    SAMPLE.assign(home=SAMPLE["home"].map("h{:03}".format)).to_csv("in.csv", index=False)
    surveys.stacked(SEX).to_csv("margins.csv", index=False)
    Path("tenure.csv").write_text("tenure,total\nown,950\nrent,950\n")
    Path("job.toml").write_text(
        '[weights]\ninput = "in.csv"\nmargins = "margins.csv"\noutput = "out"\nweight = "w"\n'
        'household = "home"\npartition_rows = 40\nmake_replicates = "jackknife"\npsu = "psu"\n'
        '[weights.household_margin]\ntenure = "tenure.csv"\n'
    )
    summary = distcal.weights(**distcal.read_job("job.toml", "weights", client=client))
    assert (summary.engine, summary.partitions, summary.households) == ("dask", 4, 60)
    out = pd.read_parquet("out")
    assert_allclose(out[RESULT], weighted()[RESULT], 1e-8)
    for column in RESULT, "calibrated_rep_3":
        assert (out.groupby("home")[column].nunique() == 1).all()
        assert_allclose(homes_by_tenure(out, column), 950)
        surveys.assert_met(out, SEX, column)
    lazy = weighted(dd.from_pandas(SAMPLE, 3), client=client)
    assert_allclose(lazy.compute(scheduler=client)[RESULT], out[RESULT], 1e-8)


def test_members_who_start_apart_share_a_factor_and_still_meet_the_totals():
    table = SAMPLE.assign(w=SAMPLE["w"] * (1 + SAMPLE.index % 3 / 4))
    found = weighted(table, partition_rows=50)
    assert (found[RESULT] / found["w"]).groupby(found["home"]).std().max() < 1e-14
    surveys.assert_met(found, SEX)
    assert_allclose(homes_by_tenure(found), 950)
    assert found.attrs["distcal"]["warning_codes"] == ["households"]


def test_one_member_may_answer_for_the_household_and_some_households_not_at_all():
    heads = SAMPLE.assign(tenure=SAMPLE["tenure"].mask(SAMPLE.duplicated("home")))
    assert_allclose(weighted(heads)[RESULT], weighted()[RESULT], 1e-8)
    found = weighted(heads.assign(tenure=heads["tenure"].mask(heads["home"] <= 6)))
    assert homes_by_tenure(found).std() < 1e-5
    assert found.groupby("home")[RESULT].mean().sum() == pytest.approx(1900)
    assert "'tenure' in 6 households" in found.attrs["distcal"]["warnings"][0]


def test_shares_of_people_follow_counts_of_households():
    found = weighted(margins={"sex": {"f": 0.52, "m": 0.48}}, weight=None)
    assert_allclose(homes_by_tenure(found), 950)
    assert np.average(found["sex"] == "f", weights=found[RESULT]) == pytest.approx(0.52)
    assert_allclose(homes_by_tenure(weighted(margins=None)), 950)


def test_skipped_rows_leave_their_households_smaller():
    table = SAMPLE.assign(home=SAMPLE["home"].mask(SAMPLE.index < 3))
    table.loc[9, "w"] = -1
    found = weighted(table, on_bad_row="skip", partition_rows=50)[RESULT]
    assert_array_equal(np.flatnonzero(found.isna()), [0, 1, 2, 9])
    assert_allclose(found.dropna(), weighted(SAMPLE.drop([0, 1, 2, 9]))[RESULT], 1e-8)


def test_a_total_of_0_takes_out_the_whole_household():
    table = SAMPLE.assign(sex=SAMPLE["sex"].mask(SAMPLE.index == 0, "x"))
    found = weighted(table, {"sex": SEX["sex"] | {"x": 0}})
    assert_array_equal(found[RESULT] == 0, SAMPLE["home"] == SAMPLE["home"][0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"household": None}, "needs --household"),
        (
            {"household_margin": {"age": dict.fromkeys(surveys.LEVELS["age"], 475)}},
            r"such as home='\d+', the members differ in 'age'",
        ),
        ({"household_margin": {"income": 5e7}}, "has no levels"),
        (
            {"household_margin": {"tenure": {"own": 3000, "rent": 3000}}},
            "one factor for each household",
        ),
        ({"table": SAMPLE.assign(home=SAMPLE["home"].mask(SAMPLE.index == 4))}, "row 5: home is"),
        (
            {
                "by": "region",
                "household_margin": None,
                "margins": surveys.margins_of(SAMPLE, ["sex"], by=["region"]),
            },
            "differ in 'region', and strata are weighted apart",
        ),
    ],
)
def test_the_cause_is_named(options, cause):
    with pytest.raises(distcal.InputError, match=cause):
        weighted(**options)


def test_a_column_that_is_no_identifier_is_refused(monkeypatch):
    monkeypatch.setattr(households, "MOST_MEMBERS", 10)
    with pytest.raises(distcal.InputError, match="too many for households"):
        weighted(household="tenure", partition_rows=30)


def test_advised_bounds_allow_for_households():
    with pytest.raises(distcal.InputError) as raised:
        weighted(bounds=(0.3, 1.15))
    high = float(re.search(r"Give --bounds 0.3,([\d.]*\d)", str(raised.value))[1])
    assert_allclose(homes_by_tenure(weighted(bounds=(0.3, high))), 950)

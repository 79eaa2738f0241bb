"""Margins counted from a population's rows equal those that are worked out by hand."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import surveys

SAMPLE, CENSUS = surveys.fieldwork(120), surveys.fieldwork(400, seed=9)
RESULT = "calibrated_weight"


def test_from_a_file_in_pieces_with_weights_and_gaps(cli, client):
    SAMPLE.to_parquet("in.parquet")
    CENSUS.to_csv("census.csv", index=False)
    size, edu, worked = (
        CENSUS["w"].sum(),
        CENSUS.groupby("edu")["w"].sum(),
        CENSUS.dropna(subset="hours"),
    )
    margins = {
        ("sex", "region"): CENSUS.groupby(["sex", "region"])["w"].sum(),
        "edu": edu * size / edu.sum(),
        "hours": size * (worked["hours"] @ worked["w"]) / worked["w"].sum(),
    }
    job = (
        "weights in.parquet --weight w --population census.csv --population-weight w --match "
        "sex,region --match edu --match hours:total --output out --reuse --partition-rows 400 "
        f"--scheduler {client.scheduler.address}"
    )
    ran = cli(job)
    assert ran.status == 0, ran.err
    expected = distcal.weights(SAMPLE, margins, weight="w")[RESULT]
    assert_allclose(pd.read_parquet("out")[RESULT], expected, 1e-8)
    assert "Reused" in cli(job).out
    CENSUS[1:].to_csv("census.csv", index=False)
    assert "Add --overwrite" in cli(job).err
    assert "would change the input" in cli(f"{job} --output census.csv --overwrite").err


@pytest.mark.parametrize("how", ["by", "each"])
def test_strata_have_their_own_populations_and_waves_share_one(how):
    found = distcal.weights(SAMPLE, population=CENSUS, match=[("sex", "tenure")], **{how: "area"})
    for area, rows in found.groupby("area"):
        own = CENSUS[CENSUS["area"] == area] if how == "by" else CENSUS
        assert_allclose(
            *(t.groupby(["sex", "tenure"])[RESULT].sum() for t in (rows, own.assign(**{RESULT: 1})))
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"match": None}, "go together"),
        ({"match": "county"}, "`population` has no column 'county' for --match"),
        ({"population_weight": "hours"}, "`population` has .* a weight that is missing"),
        ({"match": "sex:total"}, "not a number"),
        ({"population": CENSUS[CENSUS["sex"] == "f"]}, "no total in `population` .sex.: sex='m'"),
    ],
)
def test_the_cause_is_named(options, cause):
    with pytest.raises(distcal.InputError, match=cause):
        distcal.weights(SAMPLE, **{"population": CENSUS, "match": "sex"} | options)

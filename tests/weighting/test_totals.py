"""Units, strata, zeros and gaps, against what each should equal."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import surveys

SAMPLE = surveys.survey(replicates=2)
MARGINS = surveys.margins_of(SAMPLE)
SIZE = sum(MARGINS["sex"].values())
METHODS = [{}, {"method": "linear"}, {"bounds": (0, 4)}]


def weighted(margins, table=SAMPLE, **options):
    return distcal.weights(table, margins, **{"weight": "w"} | options)["calibrated_weight"]


def scaled(factor, form=float):
    return {name: {k: form(v * factor) for k, v in own.items()} for name, own in MARGINS.items()}


@pytest.mark.parametrize(
    "shares", [scaled(1 / SIZE), scaled(100 / SIZE), scaled(100 / SIZE, "{}%".format)]
)
def test_shares_keep_the_sum_of_the_main_weight_even_in_replicates(shares):
    found = distcal.weights(SAMPLE, shares, weight="w", replicates="rw_*")
    assert_allclose(found["calibrated_weight"], weighted(MARGINS) * SAMPLE["w"].sum() / SIZE)
    assert_allclose(found.filter(like="calibrated_").sum(), SAMPLE["w"].sum())


def test_shares_beside_counts_are_of_that_population():
    assert_allclose(weighted(scaled(1 / SIZE) | {"sex": MARGINS["sex"]}), weighted(MARGINS))
    lines = surveys.stacked(scaled(1 / SIZE) | {"": SIZE})
    assert_allclose(weighted(lines), weighted(MARGINS))


def test_rounding_is_forgiven_with_a_note():
    rounded = {"region": dict.fromkeys(surveys.LEVELS["region"], 0.333)}
    found = distcal.weights(SAMPLE, rounded)
    assert_allclose(found.groupby("region")["calibrated_weight"].sum(), len(SAMPLE) / 3)
    assert found.attrs["distcal"]["warning_codes"] == ["targets_rescaled"]
    for factor, options in (1.0002, {}), (1.5, {"rescale_targets": True}):
        found = distcal.weights(
            SAMPLE, MARGINS | {"sex": scaled(factor)["sex"]}, weight="w", **options
        )
        surveys.assert_met(found, MARGINS)
        assert found.attrs["distcal"]["warning_codes"] == ["margin_fitted"]


def test_a_rounded_cross_of_two_earlier_margins_is_fitted_to_both():
    margins = surveys.margins_of(SAMPLE, ["age", "sex", ("age", "sex")])
    margins["age", "sex"] = {key: round(total) for key, total in margins["age", "sex"].items()}
    found = distcal.weights(SAMPLE, margins, weight="w")
    surveys.assert_met(found, {name: margins[name] for name in ("age", "sex")})
    crossed = found.groupby(["age", "sex"])["calibrated_weight"].sum()
    assert crossed.to_dict() == pytest.approx(margins["age", "sex"], abs=1)


@pytest.mark.parametrize("method", ["raking", "linear"])
def test_the_scale_of_the_starting_weights_does_not_matter(method):
    margins = surveys.margins_of(SAMPLE, numeric=["income"])
    for unit in 1e-7, 1e4:
        found = weighted(margins, SAMPLE.assign(w=SAMPLE["w"] * unit), method=method)
        assert_allclose(found, weighted(margins, method=method), 1e-7)


@pytest.mark.parametrize(("unit", "origin"), [(1e9, 0), (1e-9, 0), (1, -1e5), (1e-4, 2020)])
def test_the_unit_and_origin_of_a_numeric_column_do_not_matter(unit, origin):
    margins = surveys.margins_of(SAMPLE, numeric=["income"])
    moved = margins | {"income": unit * margins["income"] + origin * SIZE}
    found = weighted(moved, SAMPLE.assign(income=unit * SAMPLE["income"] + origin))
    assert_allclose(found, weighted(margins), 1e-6)


def test_a_numeric_total_alone_is_the_regression_estimator_through_the_origin():
    x, d = SAMPLE["income"], SAMPLE["w"]
    expected = d * (1 + x * 0.1 * (d @ x) / (d @ x**2))
    assert_allclose(weighted({"income": 1.1 * (d @ x)}, method="linear"), expected)


@pytest.mark.parametrize("options", METHODS)
def test_each_stratum_is_weighted_alone(options):
    table = surveys.survey(450)
    margins = surveys.margins_of(table, ["age", "sex"], ["income"], by=["region"], pull=0.15)
    found = distcal.weights(table, margins, weight="w", by="region", partition_rows=200, **options)
    for region, rows in found.groupby("region"):
        own = {name: pd.Series(totals)[region] for name, totals in margins.items()}
        assert_allclose(rows["calibrated_weight"], weighted(own, table.loc[rows.index], **options))


def test_two_thousand_strata_share_one_solve():
    table = surveys.survey(40_000).assign(area=np.arange(40_000) % 2_000)
    margins = surveys.margins_of(table, ["region", "sex"], by=["area"])
    found = distcal.weights(table, margins, weight="w", by="area")
    assert found.attrs["distcal"]["iterations"] < 20
    sums = found.groupby(["area", "sex"])["calibrated_weight"].sum()
    assert_allclose(sums, pd.Series(margins["sex"]), 1e-9)


def test_a_stratum_of_100_among_counts_is_counted():
    totals = {"north": {"f": 60, "m": 40}, "south": {"f": 70, "m": 80}, "west": {"f": 0, "m": 0}}
    sums = weighted({"sex": totals}, by="region").groupby(SAMPLE["region"]).sum()
    assert_allclose(sums, [100, 150, 0])


@pytest.mark.parametrize("options", METHODS)
def test_zero_weights_and_zero_totals_leave_the_rest_as_if_those_rows_were_gone(options):
    table = SAMPLE.assign(w=SAMPLE["w"].mask(SAMPLE.index % 7 == 0, 0))
    rest = table[(table["w"] > 0) & (table["age"] != "65+")]
    margins = surveys.margins_of(rest, numeric=["income"], pull=0.1)
    expected = distcal.weights(rest, margins, weight="w", **options)
    margins["age"] |= {"65+": 0, "under 18": 0}
    found = distcal.weights(table, margins, weight="w", **options)
    assert_allclose(
        found["calibrated_weight"], expected["calibrated_weight"].reindex(table.index, fill_value=0)
    )
    effects = (own.attrs["distcal"]["design_effect"] for own in (found, expected))
    assert next(effects) == pytest.approx(next(effects))


def test_a_blank_total_is_free_and_a_range_binds_only_if_it_must():
    given = SAMPLE.groupby("sex")["w"].sum()
    found = weighted({"sex": {"f": 1000, "m": None}})
    assert_allclose(found / SAMPLE["w"], np.where(SAMPLE["sex"] == "f", 1000 / given["f"], 1))
    ranges = pd.DataFrame({"sex": ["f", "m"], "low": [10, 9000], "high": [9000, None]})
    assert_allclose(weighted({"sex": ranges}).groupby(SAMPLE["sex"]).sum(), [given["f"], 9000])
    part = weighted({"sex": {"f": "70%", "m": None}}).groupby(SAMPLE["sex"]).sum()
    assert_allclose(part, np.array([0.7, 0.3]) * given.sum())


def test_with_no_starting_weight_a_blank_level_gets_the_mean_weight_of_the_others(cli):
    SAMPLE.to_csv("in.csv", index=False)
    Path("sex.csv").write_text("sex,total\nf,5200\nm,\n")
    assert cli("weights in.csv --margin sex=sex.csv --output out.csv").status == 0
    assert_allclose(pd.read_csv("out.csv").calibrated_weight, 5200 / (SAMPLE["sex"] == "f").sum())


def test_missing_values_may_be_a_level():
    table = SAMPLE.assign(sex=SAMPLE["sex"].mask(SAMPLE.index < 10))
    assert weighted({"sex": {"f": 500, "m": 400, None: 70}}, table)[:10].sum() == pytest.approx(70)


def test_skipped_rows_are_empty_and_the_rest_make_up_the_totals():
    margins, table = surveys.margins_of(SAMPLE, numeric=["income"]), SAMPLE.copy()
    table.loc[:19, "age"], table.loc[50, "w"] = None, -1
    table.loc[60, "income"], table.loc[70, "rw_2"] = np.nan, np.inf
    job = {"weight": "w", "replicates": "rw_*", "partition_rows": 20}
    found = distcal.weights(table, margins, on_bad_row="skip", **job)
    bad, results = [*range(20), 50, 60, 70], found.filter(like="calibrated_")
    assert results.loc[bad].isna().all(axis=None)
    expected = distcal.weights(SAMPLE.drop(bad), margins, **job)
    assert_allclose(results.drop(bad), expected[results.columns], 1e-8)
    assert (found.attrs["distcal"]["rows"], found.attrs["distcal"]["skipped_rows"]) == (177, 23)

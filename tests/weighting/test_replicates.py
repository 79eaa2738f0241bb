"""Replicates made from a design, and what --estimate makes of each kind of column."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.solvers import resampling
from distcal.weighting import design, estimating
from tests import surveys

SAMPLE = surveys.fieldwork()
SEX = {"sex": {"f": 2600, "m": 2400}}
DESIGN = {"make_replicates": "jackknife", "psu": "psu", "design_strata": "area"}


def weighted(table=SAMPLE, **options):
    return distcal.weights(table, SEX, **{"weight": "w"} | options)


def estimates(table=SAMPLE, **options):
    return pd.DataFrame(weighted(table, **options).attrs["distcal"]["estimates"])


def test_the_bootstrap_draws_all_but_one_psu_in_each_stratum():
    strata = np.repeat([0, 1, 2], [2, 3, 7])
    scheme, values = (
        resampling.Bootstrap(strata, 4000, 1),
        np.random.RandomState(0).normal(5, 1, 12),
    )
    multipliers, sizes = np.array([scheme.multipliers(r) for r in range(4000)]), np.bincount(strata)
    draws = multipliers * ((sizes - 1) / sizes)[strata]
    assert_allclose(draws, draws.round(), atol=1e-12)
    assert_allclose(np.add.reduceat(draws, [0, 2, 5], axis=1), np.tile(sizes - 1, (4000, 1)))
    totals = np.append(values.sum(), multipliers @ values)[:, None]
    exact = np.sqrt((sizes * pd.Series(values).groupby(strata).var()).sum())
    assert resampling.standard_errors(totals, scheme.scales) == pytest.approx(exact, rel=0.04)


@pytest.mark.parametrize(
    "options",
    [
        DESIGN,
        {"make_replicates": "bootstrap", "replicate_count": 9},
        DESIGN | {"replicate_count": 3},
    ],
)
def test_written_replicates_give_the_standard_errors_of_unwritten_ones(options, monkeypatch):
    found = weighted(**options)
    weights, made = (
        found.filter(like="calibrated_").to_numpy(),
        found.attrs["distcal"]["replication"],
    )
    assert_allclose(weights[SAMPLE["sex"] == "f"].sum(axis=0), [2600] * (1 + made["count"]))
    totals = SAMPLE["income"].to_numpy() @ weights
    monkeypatch.setattr(resampling, "_MOST_VALUES", 30)
    (error,) = estimates(estimate="income", partition_rows=45, **options)["total_se"]
    assert error == pytest.approx(np.sqrt(made["scales"] @ (totals[1:] - totals[0]) ** 2))


def test_the_seed_alone_decides_the_draws():
    job = DESIGN | {"make_replicates": "bootstrap", "replicate_count": 5}
    first = weighted(**job)["calibrated_rep_5"]
    other = weighted(SAMPLE[::-1].astype({"psu": str}), partition_rows=40, **job)
    assert_allclose(other["calibrated_rep_5"].sort_index(), first, 1e-9)
    assert not np.allclose(weighted(seed=1, **job)["calibrated_rep_5"], first)


@pytest.mark.parametrize("scheme", ["jackknife", "bootstrap"])
def test_too_many_psus_are_pooled_and_a_note_says_so(scheme, monkeypatch):
    monkeypatch.setattr(design, "MOST_PSUS", 3000)
    monkeypatch.setattr(design, "MOST_REPLICATES", 300)
    table = surveys.survey(6000).assign(w=1.0).sort_values("income")
    job = {"make_replicates": scheme, "estimate": "income"}
    summary = distcal.weights(table, {"sex": table["sex"].value_counts()}, **job).attrs["distcal"]
    assert summary["estimates"][0]["mean_se"] == pytest.approx(table["income"].sem(), rel=0.15)
    assert summary["replication"]["count"] == 200
    assert "pooled at random" in summary["warnings"][0]


def test_the_command_prints_a_table_and_text_is_read_as_it_was_meant(cli):
    SAMPLE.to_csv("in.csv", index=False, sep=";", decimal=",")
    surveys.stacked(SEX).to_csv("margins.csv", index=False)
    asked = ["hours", "vote", "area:shares"]
    ran = cli(
        "weights in.csv --margins margins.csv --weight w --output out.csv --summary - --report "
        "r.html --make-replicates jackknife --psu psu --design-strata area --estimate-by edu",
        *(f"--estimate={name}" for name in asked),
    )
    assert ran.status == 0, ran.err
    found = pd.DataFrame(json.loads(ran.out)["estimates"])
    pd.testing.assert_frame_equal(found, estimates(estimate=asked, estimate_by="edu", **DESIGN))
    assert found["level"].dropna().unique().tolist() == ["no", "yes", "1", "2", "3"]
    for shown in ran.err, Path("r.html").read_text("utf-8"):
        assert "vote=yes | edu=(blank)" in shown
        assert "12 by jackknife, from 12 PSUs in 3 strata" in shown


def test_what_cannot_be_estimated_is_null_and_has_a_note():
    table = SAMPLE.assign(hours=SAMPLE["hours"].mask(SAMPLE["psu"] == 4))
    job = {"estimate": "hours", "estimate_by": ["psu", "area"]}
    summary = weighted(table, **job, **DESIGN).attrs["distcal"]
    assert [summary["estimates"][-1][name] for name in ("mean", "mean_se", "rows")] == [
        None,
        None,
        0,
    ]
    assert "no one who answered in psu='1', area='1'" in summary["warnings"][-1]
    summary = weighted(estimate="hours").attrs["distcal"]
    assert summary["estimates"][0]["mean_se"] is None
    assert "--make-replicates" in summary["warnings"][-1]


LONELY = SAMPLE.assign(psu=SAMPLE["psu"].mask(SAMPLE["area"] > 1, 1))
RARE = SAMPLE.assign(sex=np.where(SAMPLE.eval("psu == 2 and area == 3"), "f", "m"))


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (LONELY, DESIGN, "only one PSU: area='2'; area='3'. Merge"),
        (SAMPLE.assign(psu=1), {"make_replicates": "bootstrap", "psu": "psu"}, "only one PSU"),
        (SAMPLE.assign(psu=SAMPLE["psu"].mask(SAMPLE.index == 1)), DESIGN, "row 2: psu is"),
        (RARE, DESIGN, r"'rep_10' \(which drops area='3', psu='2'\): sex='f'"),
        (SAMPLE.assign(calibrated_rep_2=1), DESIGN, "already has 'calibrated_rep_2'"),
        (SAMPLE, {"psu": "psu"}, "--psu needs --make-replicates"),
        (SAMPLE, DESIGN | {"replicates": "income"}, "Choose one"),
        (SAMPLE, DESIGN | {"replicate_count": 1}, "from 2 to"),
        (SAMPLE, {"replicates": "income", "estimate": "vote"}, "need --replicate-scale"),
        (SAMPLE, {"replicates": "income", "replicate_scale": "4/0"}, "positive number"),
        (SAMPLE, {"replicates": "income", "replicate_kind": "multipliers"}, "average about 1"),
        (SAMPLE, {"estimate": "turnout"}, "no column 'turnout' for --estimate"),
        (SAMPLE.assign(hours=np.inf), {"estimate": "hours"}, "infinite value"),
        (SAMPLE.assign(x=[*map(str, SAMPLE.index[1:]), "no"]), {"estimate": "x"}, "make 'no' and"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_the_cause_is_named(table, options, cause, monkeypatch):
    monkeypatch.setattr(estimating, "MOST_LEVELS", 50)
    with pytest.raises(distcal.InputError, match=cause):
        weighted(table, **options)

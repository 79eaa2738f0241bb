"""What counts as flattened, and `--on-flatten rake`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import samples

RUN = "run in.parquet --targets by.csv --by precinct --output out.parquet --min-spread 0.5"
VERIFY = "verify out.parquet --targets by.csv --by precinct --tol 1e-5"


@pytest.mark.parametrize("options", [{"method": "rake"}, {"distance": "kl"}])
def test_a_rare_class_that_raking_shrinks_is_not_flattened(options):
    result = distcal.calibrate(samples.softmax(2000, 2, scale=0.5), [0.005, 0.995], **options)
    assert (result.status, result.warnings) == ("converged", [])
    assert result.spread_kept < 0.1


def test_with_two_classes_the_advice_is_kl_and_not_bands():
    with pytest.warns(distcal.CalibrationWarning, match="--distance kl") as caught:
        distcal.calibrate(samples.softmax(2000, 2, scale=0.5), [0.0001, 0.9999], order="strict")
    assert "--bands" not in str(caught[0].message)


@pytest.fixture
def precincts(cli):
    table = samples.frame(samples.softmax(1200, 3)).assign(precinct=["x", "y", "z"] * 400)
    table.to_parquet("in.parquet")
    Path("by.csv").write_text("precinct,a,b,c\nx,30,35,35\ny,57,0,43\nz,35,35,30\n")
    return table


@pytest.mark.parametrize(
    "flags", ["", "--distance kl", "--partition-rows 250 --gap 0.1 --tol 1e-5"]
)
def test_only_the_strata_that_would_be_flattened_are_raked(cli, precincts, flags, in_process):
    outcome = cli(f"{RUN} --on-flatten rake {flags}")
    summary = distcal.Summary.read("out.parquet.summary.json")
    assert (outcome.status, summary.order_promise) == (0, "none")
    assert [s["order_promise"] for s in summary.strata] == ["strict", "none", "strict"]
    assert [s["order_violations"] > 0 for s in summary.strata] == [False, True, False]
    assert "precinct='y'" in summary.warnings[0]
    own = precincts.precinct == "y"
    raked = distcal.calibrate(precincts[own], {"a": 57, "b": 0, "c": 43}, method="rake").q
    assert_allclose(pd.read_parquet("out.parquet").filter(like="q_")[own], raked, atol=1e-4)
    asked = "--on-flatten rake", "", "--order strict"
    assert [cli(f"{VERIFY} {flags}").status for flags in asked] == [0, 0, 1]


def test_verify_excuses_only_the_strata_that_the_summary_names(cli, precincts):
    assert cli(f"{RUN} --on-flatten rake --summary s.json").status == 0
    written = pd.read_parquet("out.parquet")
    written.to_parquet("out.parquet")  # which drops the file's own record
    assert "--summary" in cli(f"{VERIFY} --on-flatten rake").err
    assert cli(f"{VERIFY} --on-flatten rake --summary s.json").status == 0
    results = ["q_a", "q_b", "q_c"]
    written.loc[[0, 3], results] = written.loc[[3, 0], results].to_numpy()
    written.to_parquet("out.parquet")
    outcome = cli(f"{VERIFY} --on-flatten rake --summary s.json")
    assert (outcome.status, "precinct='x'" in outcome.out) == (1, True)
    assert json.loads(Path("s.json").read_text())["strata"][1]["solver"] == "rake"


def test_a_table_without_strata_is_raked_too():
    p, shares = samples.softmax(1000, 3), [0.6, 0, 0.4]
    result = distcal.calibrate(p, shares, on_flatten="rake", min_spread=0.5)
    assert (result.status, result.solver, result.order_promise) == ("converged", "rake", "none")
    assert_allclose(result.q, distcal.calibrate(p, shares, method="rake").q, atol=1e-9)


def test_a_zero_in_the_way_of_raking_rises_and_is_counted():
    p = np.vstack([samples.softmax(1000, 3), [0, 1, 0]])
    result = distcal.calibrate(p, [0.6, 0, 0.4], on_flatten="rake", min_spread=0.5)
    assert (result.status, result.solver, result.zeros_raised) == ("converged", "rake", 2)


def test_totals_that_allow_only_one_table_do_not_flatten_under_kl():
    assert distcal.calibrate(samples.softmax(100, 3), [1, 0, 0], distance="kl").converged

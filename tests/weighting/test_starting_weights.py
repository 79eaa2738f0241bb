"""Replicates of every kind, negative replicate weights, and bounds with no starting weights."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import hadamard

import distcal
from distcal.solvers.replicates import are_multipliers
from tests import surveys

SCHEMES = ["jackknife", "paired", "brr", "fay", "bootstrap", "successive", "bayesian"]
METHODS = [("raking", None), ("linear", None), *((m, (0.05, 9)) for m in ("raking", "logit"))]
RESULT = "calibrated_weight"


def multipliers(scheme, rows, random):
    """32 replicates, for 30 clusters of neighbouring rows in 15 pairs."""
    cluster, signs = np.arange(rows) * 30 // rows, hadamard(32)
    half = signs[:, 1 + cluster // 2] * (-1) ** cluster
    turn = np.arange(rows) % 31
    return {
        "jackknife": (cluster != np.arange(30)[:, None]) * 30 / 29,
        "paired": 1.0 + (cluster // 2 == np.arange(15)[:, None]) * (-1) ** cluster,
        "brr": 1.0 + half,
        "fay": 1 + half / 2,
        "bootstrap": random.multinomial(29, [1 / 30] * 30, 32)[:, cluster] * 30 / 29,
        "successive": 1 + (signs[:, 1 + turn] - signs[:, 1 + (turn + 1) % 31]) / 2**1.5,
        "bayesian": random.exponential(size=(32, rows)),
    }[scheme]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mean", [1 / 300, 0.9, 1, 1.2, 3, 500])
def test_multipliers_are_told_from_whole_weights(scheme, mean):
    for seed in range(6):
        random = np.random.RandomState(seed)
        main = np.exp(random.normal(0, 0.5, 30).repeat(10) + random.normal(0, seed / 10, 300))
        main *= mean / main.mean()
        own = multipliers(scheme, 300, random)
        assert are_multipliers(main, own).all()
        for count in 1, 2, 5, 32:
            assert not are_multipliers(main, own[:count] * main).any()


@pytest.mark.parametrize("mean", [1, 30])
def test_multipliers_are_refused_and_the_remedy_works(mean):
    table, names = surveys.survey(300), ["rw_1", "rw_2", "rw_3"]
    table["w"] *= mean / table["w"].mean()
    table[names] = multipliers("fay", 300, np.random.RandomState(0))[1:4].T
    margins, job = surveys.margins_of(table), {"replicates": "rw_*", "partition_rows": 70}
    with pytest.raises(distcal.InputError, match="--replicates needs --weight"):
        distcal.weights(table, margins, **job)
    for wrong in names, names[1:], names[2:]:
        with pytest.raises(distcal.InputError, match="Multiply each by 'w'") as raised:
            distcal.weights(table, margins, weight="w", **job)
        assert re.findall(r"rw_\d", str(raised.value)) == wrong
        table[wrong[0]] *= table["w"]
    surveys.assert_met(
        distcal.weights(table, margins, weight="w", **job), margins, "calibrated_rw_3"
    )


def test_multipliers_of_equal_weights_are_refused():
    table = pd.DataFrame({"sex": list("ffmm"), "w": 10, "r1": [0, 2, 1, 1], "r2": [1, 1, 2, 0]})
    with pytest.raises(distcal.InputError, match="multipliers"):
        distcal.weights(table, {"sex": {"f": 30, "m": 20}}, weight="w", replicates="r?")


def assert_calibrated(found, margins, method, bounds):
    """The totals are met, and F's inverse of the factors is linear in the margins' columns."""
    assert found.attrs["distcal"]["status"] == "converged"
    assert found.attrs["distcal"]["negative_weights"] == 0
    surveys.assert_met(found, margins, "calibrated_rw")
    factors = (found["calibrated_rw"] / found["rw"]).to_numpy()
    u = np.log(factors) if method == "raking" else factors
    if method == "logit":
        u = np.log((factors - bounds[0]) / (bounds[1] - factors))
    x = surveys.design(found, margins)[0].T
    assert_allclose(x @ np.linalg.lstsq(x, u, rcond=None)[0], u, atol=1e-7)


@pytest.mark.parametrize("numeric", [[], ["income"]])
@pytest.mark.parametrize(("method", "bounds"), METHODS)
def test_negative_replicate_weights_are_calibrated(method, bounds, numeric):
    table = surveys.survey(300)
    cell = table.eval("age == '65+' and sex == 'f' and region == 'west'")
    table["rw"] = table["w"] * np.where(cell | (table.index % 40 == 0), -0.3, 1.05)
    margins = surveys.margins_of(table, numeric=numeric, pull=0.1)
    job = {"weight": "w", "replicates": "rw", "method": method, "bounds": bounds}
    found = distcal.weights(table, margins, partition_rows=100, **job)
    assert_calibrated(found, margins, method, bounds)
    assert (found["calibrated_rw"] < 0).equals(table["rw"] < 0)


@pytest.mark.parametrize(("method", "bounds"), METHODS)
def test_a_cell_so_negative_that_the_solution_is_a_saddle_point(method, bounds):
    table = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "w": [14, 5, 5, 2]})
    table["rw"] = [10, 10, 10, -6]
    margins = {"a": {"x": 21, "y": 4}, "b": {"u": 20.5, "v": 4.5}}
    job = {"weight": "w", "replicates": "rw", "method": method, "bounds": bounds}
    assert_calibrated(distcal.weights(table, margins, **job), margins, method, bounds)


def test_a_range_binds_only_where_it_must_beside_a_negative_cell():
    table = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "w": 10, "rw": [15, 14, 13, -1]})
    lines = [("a", "x", 22, 22), ("a", "y", 18, 18), ("b", "u", 0, 99), ("b", "v", 10, 30)]
    margins = pd.DataFrame(lines, columns=["variable", "level", "low", "high"])
    found = distcal.weights(table, margins, weight="w", replicates="rw")
    assert_allclose(found.groupby("b")["calibrated_rw"].sum(), [30, 10])
    assert_allclose(found[RESULT], [11, 11, 9, 9])


@pytest.mark.parametrize("bounds", [None, (0.5, 2)])
def test_a_level_whose_sum_is_negative_is_named(bounds):
    table = pd.DataFrame({"sex": list("ffmm"), "w": 10, "rw": [20, 22, 1, -3]})
    with pytest.raises(distcal.InputError, match=r"'rw'.*negative sum.*sex='m'"):
        distcal.weights(
            table, {"sex": {"f": 20, "m": 20}}, weight="w", replicates="rw", bounds=bounds
        )


@pytest.mark.parametrize("method", ["logit", "raking", "linear"])
def test_advised_bounds_work_beside_negative_cells(method):
    table = surveys.survey(120)
    table["rw"] = table["w"] * np.where(table.eval("age == '65+' and region == 'west'"), -0.2, 1)
    job = {
        "margins": surveys.margins_of(table),
        "weight": "w",
        "replicates": "rw",
        "method": method,
    }
    with pytest.raises(distcal.InputError) as raised:
        distcal.weights(table, bounds=(0.5, 1.5), **job)
    advised = re.findall(r"--bounds ([\d.]+,[\d.]*\d)", str(raised.value))[1:]
    assert advised
    for bounds in advised:
        surveys.assert_met(
            distcal.weights(table, bounds=bounds, **job), job["margins"], "calibrated_rw"
        )


def test_with_no_weight_every_figure_is_about_the_mean_weight(cli):
    Path("in.csv").write_text("sex,x\nf,1\nf,2\nm,3\nm,6\n")
    Path("sex.csv").write_text("sex,total\nf,5200\nm,4800\n")
    job = "weights in.csv --margin sex=sex.csv --output out.csv --report r.html --bounds"
    assert "--bounds 0.3,1.041" in " ".join(cli(f"{job} 0.3,1.01").err.split())
    ran = cli(f"{job} 0.3,3")
    assert ran.status == 0, ran.err
    assert_allclose(pd.read_csv("out.csv")[RESULT], [2600, 2600, 2400, 2400])
    summary = distcal.WeightsSummary.read("out.csv.summary.json")
    assert_allclose(summary.factor_range, [0.96, 1.04])
    assert [level["before"] for level in summary.levels] == [5000, 5000]
    assert "1.04 times the mean weight" in ran.out
    assert "over the mean weight" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("method", ["logit", "raking", "linear"])
def test_each_stratum_has_its_own_mean_weight(method):
    table = surveys.survey(600)
    table["w"] = table["region"].map({"north": 0.01, "south": 1, "west": 4000})
    margins = surveys.margins_of(table, ["age", "sex"], ["income"], ["region"], pull=0.15)
    job = {"by": "region", "bounds": (0.6, 1.6), "method": method}
    found = distcal.weights(table, margins, **job)[RESULT]
    table["mean"] = found.groupby(table["region"]).transform("mean")
    assert (found / table["mean"]).between(0.6 - 1e-8, 1.6 + 1e-8).all()
    assert_allclose(found, distcal.weights(table, margins, weight="mean", **job)[RESULT], 1e-7)


@pytest.mark.parametrize("margins", [{"sex": {"f": 5200, "m": None}}, {"x": 31200}])
def test_an_open_size_takes_its_mean_weight_from_the_totals_given(margins):
    table = pd.DataFrame({"sex": list("ffmm"), "x": [1, 2, 3, 6]})
    assert_allclose(distcal.weights(table, margins, bounds=(0.3, 3))[RESULT], 2600)

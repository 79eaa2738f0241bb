"""Gaps, households, bounds and standard errors, against R's survey. See r_fieldwork.R."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.solvers import units
from tests import surveys

SAMPLE = surveys.fieldwork()
FAY = np.random.RandomState(0).choice([0.5, 1.5], (60, 8))[SAMPLE["home"] - 1]
SAMPLE[[f"m_{k}" for k in range(8)]] = FAY
SEX = {"sex": {"f": 2600, "m": 2400}}
GAPS = SEX | {"edu": {"college": 1500, "none": 1250, "school": 2250}}
HOMES = {"household": "home", "household_margin": {"tenure": {"own": 950, "rent": 950}}}
METHODS = {"raking": None, "linear": None, "logit": (0.3, 3)}
JACKKNIFE = {"make_replicates": "jackknife", "psu": "psu", "design_strata": "area"}
BOOTSTRAP = JACKKNIFE | {"make_replicates": "bootstrap", "replicate_count": 20}

WEIGHTS = {
    **{
        f"{name} {method}": (margins, {"method": method, "bounds": bounds, **more})
        for name, margins, more in (
            ("missing", GAPS | {"hours": 31 * 5000}, {}),
            ("households", GAPS, HOMES),
        )
        for method, bounds in METHODS.items()
    },
    "household shares": (SEX, HOMES | {"household_margin": {"tenure": {"own": 0.6, "rent": 0.4}}}),
    "weight bounds raking": (GAPS, {"weight_bounds": (20, 50)}),
    "weight bounds linear": (GAPS, {"weight_bounds": "20,50", "method": "linear"}),
    "both bounds": (GAPS, {"weight_bounds": (20, 50), "bounds": (0.5, 3.5), "method": "raking"}),
}
ESTIMATES = {
    "jackknife": (GAPS, JACKKNIFE),
    "numeric": (SEX | {"income": 1.35e8}, JACKKNIFE | {"method": "linear"}),
    "households": (SEX, JACKKNIFE | HOMES),
    "bounded": (GAPS, JACKKNIFE | {"weight_bounds": (15, 56)}),
    "rows": (GAPS, {"make_replicates": "jackknife"}),
    "given": (
        GAPS,
        {"replicates": "m_*", "replicate_kind": "multipliers", "replicate_scale": "4/8"},
    ),
    "bootstrap": (GAPS, BOOTSTRAP),
}


def in_r(name):
    lines = Path(__file__).with_name("r_fieldwork.csv").read_text().splitlines()[1:]
    return np.array(dict(line.split(",") for line in lines)[name].split(), float)


def weighted(margins, options, **more):
    return distcal.weights(SAMPLE, margins, weight="w", partition_rows=60, **options, **more)


@pytest.mark.filterwarnings("ignore:negative_weights")  # as in R, for linear households
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_weight(name):
    found = weighted(*WEIGHTS[name])
    assert_allclose(found["calibrated_weight"], in_r(name), 1e-7)
    if bounded := found.attrs["distcal"]["rows_at_weight_bounds"]:
        assert found["calibrated_weight"].between(20, 50).all()
        assert bounded == {
            end: np.isclose(in_r(name), at).sum() for end, at in (("low", 20), ("high", 50))
        }
        assert min(bounded.values()) > 0


def test_households_with_many_totals(monkeypatch):
    steps = weighted(*WEIGHTS["households raking"]).attrs["distcal"]["iterations"]
    monkeypatch.setattr(units, "MOST_DENSE_TOTALS", 0)
    found = weighted(*WEIGHTS["households raking"])
    assert_allclose(found["calibrated_weight"], in_r("households raking"), 1e-7)
    assert found.attrs["distcal"]["iterations"] == steps < 15


@pytest.mark.parametrize("name", ESTIMATES)
def test_every_estimate_and_its_standard_error(name):
    found = weighted(*ESTIMATES[name], estimate=["hours", "vote"], estimate_by="region")
    ours = pd.DataFrame(found.attrs["distcal"]["estimates"])
    assert ours["group"].tolist()[:2] == [None, {"region": "north"}]
    for variable, own in ours.groupby("variable"):
        figures = own[["mean", "mean_se", "total", "total_se"]].to_numpy().ravel()
        assert_allclose(figures, in_r(f"{name} {variable}"), 1e-6)
    assert ours["rows"][0] == SAMPLE["hours"].count()
    assert len(found.filter(like="calibrated_").columns) == (9 if name == "given" else 1)


def test_the_mean_score_of_its_manual_s_schools():
    """A linear fit sees only these moments of apiclus1, so two rows stand for each type."""
    types = pd.DataFrame(
        [
            ("E", 144, 607.791667, 648.868056, 114.067589, 11648.1670),
            ("H", 14, 595.714286, 618.571429, 102.779534, 9458.5204),
            ("M", 25, 608.600000, 631.440000, 108.505484, 11285.8160),
        ],
        columns=["stype", "rows", "api99", "api00", "spread", "covariance"],
    )
    table, side = pd.concat([types, types], ignore_index=True), np.repeat([-1, 1], 3)
    table["api99"] += side * table["spread"]
    table["api00"] += side * table["covariance"] / table["spread"]
    table["pw"] = 33.8469963074 * table["rows"] / 2
    margins = {"stype": {"E": 4421, "H": 755, "M": 1018}, "api99": 3914069}
    found = distcal.weights(table, margins, weight="pw", method="linear", estimate="api00")
    assert round(found.attrs["distcal"]["estimates"][0]["mean"], 4) == 665.3091


if __name__ == "__main__":
    SAMPLE.to_csv(Path(sys.argv[1], "sample.csv"), index=False)
    (made := weighted(GAPS, BOOTSTRAP)).to_csv(Path(sys.argv[1], "bootstrap.csv"), index=False)
    np.savetxt(Path(sys.argv[1], "scales.txt"), made.attrs["distcal"]["replication"]["scales"])

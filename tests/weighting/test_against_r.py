"""Agreement with R's survey. r_survey.R says how its figures were made."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distcal
from tests import surveys

SAMPLE = surveys.survey(60, seed=3, replicates=2)
MARGINS = surveys.margins_of(SAMPLE, numeric=["income"], seed=3, pull=0.2)
METHODS = [
    ("raking", ""),
    ("linear", ""),
    ("logit", "0.4 2"),
    ("raking", "0.4 2"),
    ("linear", "0.4 2"),
]

# survey 4.5: calibrate(svydesign(~dnum, weights = ~pw, data = apiclus1), ~stype + sch.wide, totals,
# calfun = METHOD, bounds = BOUNDS, epsilon = 1e-12). These are the six distinct weights.
SCHOOLS = {
    ("raking", None): [29.870675, 36.791025, 39.839236, 49.069072, 50.329401, 67.125529],
    ("linear", None): [29.743630, 37.042205, 41.236739, 48.535314, 51.465762, 62.958872],
    ("logit", (0.7, 1.7)): [29.673102, 36.477315, 42.012543, 49.735705, 53.185104, 56.654617],
}


@pytest.mark.parametrize(("method", "bounds"), SCHOOLS)
def test_the_schools_of_its_manual(method, bounds):
    cells = pd.DataFrame({"stype": list("EEHHMM"), "sch.wide": ["No", "Yes"] * 3})
    table = cells.loc[cells.index.repeat([12, 132, 3, 11, 8, 17])].assign(pw=33.8469963074)
    margins = {"stype": {"E": 4421, "H": 755, "M": 1018}, "sch.wide": {"No": 1072, "Yes": 5122}}
    found = distcal.weights(table, margins, weight="pw", method=method, bounds=bounds)
    distinct = np.unique(found["calibrated_weight"])
    np.testing.assert_allclose(distinct, SCHOOLS[method, bounds], rtol=0, atol=1e-6)


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize(("method", "bounds"), METHODS)
def test_every_weight_and_replicate(method, bounds, numeric):
    theirs = pd.read_csv(Path(__file__).with_name("r_survey.csv"), comment="#", na_filter=False)
    theirs = theirs.set_index(["method", "bounds", "numeric", "column"]).sort_index()
    theirs = theirs.loc[method, bounds, numeric]
    margins = {name: own for name, own in MARGINS.items() if numeric or name != "income"}
    asked = {"method": method, "bounds": bounds.split() or None, "replicates": "rw_*"}
    ours = distcal.weights(SAMPLE, margins, weight="w", partition_rows=25, **asked)
    assert list(theirs.index) == ["rw_1", "rw_2", "weight"]
    np.testing.assert_allclose(ours["calibrated_" + theirs.index].T, theirs, rtol=0, atol=1e-6)
    if bounds and numeric and method != "logit":  # The bounds matter.
        factors = theirs.to_numpy().T / SAMPLE[["rw_1", "rw_2", "w"]].replace(0, np.nan)
        assert np.isclose(factors, 0.4).any() or np.isclose(factors, 2).any()


if __name__ == "__main__":
    SAMPLE.to_csv(Path(sys.argv[1], "sample.csv"), index=False)
    surveys.stacked(MARGINS).to_csv(Path(sys.argv[1], "margins.csv"), index=False)

"""`--each`: every posterior draw is calibrated as if it were a table of its own."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import margins, samples

CELLS = margins.voters(90)
DRAWS = pd.concat(
    [CELLS.assign(draw=k, **samples.frame(samples.softmax(90, 3, k, 1.0))) for k in (2, 10, 11)]
).sample(frac=1, random_state=0, ignore_index=True)
COUNTIES, AGES = (margins.sums(CELLS, by, weight="w") for by in ("county", "age"))


@pytest.mark.parametrize(
    "job",
    [
        {"totals": COUNTIES.groupby("class").total.sum(), "bands": 3},
        {"totals": COUNTIES, "by": "county", "method": "rake"},
        {"totals": COUNTIES, "by": "county", "margins": {"age": AGES}, "method": "rake"},
        {"totals": {"Adams": 0.4, "Brown": 0.3}, "by": "county", "score": "a"},
    ],
)
def test_each_draw_gets_what_it_would_alone(job):
    together = distcal.calibrate(DRAWS, weights="w", each="draw", **job)
    assert together.converged
    for _, own in DRAWS.groupby("draw"):
        alone = distcal.calibrate(own, weights="w", **job)
        assert_allclose(together.q.loc[own.index], alone.q, atol=2e-3 if "bands" in job else 1e-7)


def test_every_command_that_takes_totals_takes_it(cli):
    DRAWS.to_csv("draws.csv", index=False)
    COUNTIES.to_csv("counties.csv", index=False)
    AGES.to_csv("ages.csv", index=False)
    job = "--targets counties.csv --by county --margin age=ages.csv --weight w --each DRAW"
    more = "--method rake --output out.parquet --reuse"
    assert cli(f"run draws.csv {job} {more} --save-model map.json").status == 0
    assert "Reused" in cli(f"run draws.csv {job} {more} --report page.html").out
    assert cli(f"verify out.parquet {job}").status == 0
    assert cli(f"evaluate out.parquet {job}").status == 0
    assert cli("apply draws.csv --model map.json --output again.parquet").status == 0
    table, again = pd.read_parquet("out.parquet"), pd.read_parquet("again.parquet")
    assert_allclose(again[margins.Q], table[margins.Q], atol=1e-9)

    changed = table.draw == "10"
    table.loc[changed, margins.Q] = table.loc[changed, margins.P].to_numpy()
    table.to_parquet("changed.parquet")
    broken = cli(f"verify changed.parquet {job} --method rake").out
    assert ("draw='10'" in broken, "draw='11'" in broken) == (True, False)


def test_totals_that_fit_one_draw_and_not_all_of_them_suggest_it(cli):
    DRAWS.to_csv("draws.csv", index=False)
    COUNTIES.to_csv("counties.csv", index=False)
    job = "run draws.csv --targets counties.csv --by county --weight w --output out"
    assert "one in 3 of the rows: try --each draw" in cli(job).err

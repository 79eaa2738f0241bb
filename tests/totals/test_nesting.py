"""Election results in votes, where turnout differs between precincts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import samples

CLASSES = [*"abc"]
ASKED = {"missing_strata": "free", "rescale_targets": True}
TABLE = samples.frame(samples.softmax(410, 3)).assign(
    precinct=np.repeat([*"ABC"], [200, 200, 10]), county="X", w=10
)


def results(column, **levels):
    return pd.DataFrame(levels, CLASSES).T.rename_axis(column)


PRECINCTS = results("precinct", A=[700, 250, 50], B=[450, 975, 75])
COUNTY = results("county", X=[1186, 1246, 128])


def shares(found, by="precinct"):
    return found.table.groupby(by)[["q_a", "q_b", "q_c"]].mean().to_numpy()


def calibrated(county=COUNTY, precincts=PRECINCTS, step=1, table=TABLE, **options):
    margins = dict([("county", county), ("precinct", precincts)][::step])
    return distcal.calibrate(table, weights="w", margins=margins, **ASKED | options)


@pytest.mark.parametrize("step", [1, -1])
def test_the_remainder_belongs_to_the_precinct_that_has_not_reported(step):
    found = calibrated(step=step)
    assert_allclose(shares(found), [[0.7, 0.25, 0.05], [0.3, 0.65, 0.05], [0.6, 0.35, 0.05]])
    assert "margin_restated" in found.warning_codes
    assert "margin_fitted" not in found.warning_codes


def test_with_no_remainder_a_precinct_has_its_county_s_shares():
    found = calibrated(results("county", X=PRECINCTS.sum().tolist()))
    assert_allclose(shares(found), [[0.7, 0.25, 0.05], [0.3, 0.65, 0.05], [0.46, 0.49, 0.05]])


@pytest.mark.parametrize("step", [1, -1])
def test_three_levels_with_uneven_turnout_keep_every_official_share(step):
    random, precinct = np.random.default_rng(0), np.arange(1200) % 30
    table = samples.frame(samples.softmax(1200, 3)).assign(precinct=precinct, county=precinct // 10)
    votes = pd.DataFrame(random.integers(5, 90, (30, 3)), columns=CLASSES).rename_axis("precinct")
    votes.iloc[4] = [50, 30, 20]  # They sum to 100, and are still votes.
    counties = votes.groupby(votes.index // 10).sum().rename_axis("county")
    margins = dict([("county", counties[:2]), ("precinct", votes.drop([3, 25]))][::step])
    found = distcal.calibrate(table, votes.sum().to_dict(), margins=margins, **ASKED)
    assert_allclose(shares(found), votes.div(votes.sum(axis=1), axis=0), 1e-7)


def test_a_county_in_percentages_of_its_precincts_votes_asks_nothing_more():
    found = calibrated(results("county", X=["46.0%", "49.0%", "5.0%"]), table=TABLE[:400])
    assert_allclose(shares(found), [[0.7, 0.25, 0.05], [0.3, 0.65, 0.05]])


def test_a_real_disagreement_moves_the_later_source_by_that_alone():
    found = calibrated(results("county", X=[1175, 1200, 125]), table=TABLE[:400])
    assert_allclose(shares(found).mean(axis=0), [0.51, 0.44, 0.05])


@pytest.mark.parametrize(
    ("county", "precincts", "cause"),
    [
        (results("county", X=["46.3%", "48.7%", "5%"]), PRECINCTS, "Give both as counts"),
        (COUNTY, results("precinct", A=[70, 25, 5], B=[30, 65, 5]), "fitting it would move"),
        (results("county", X=[1186, None, None]), PRECINCTS, "mix units"),
    ],
)
def test_a_remainder_that_cannot_be_known_is_refused(county, precincts, cause):
    with pytest.raises(distcal.InputError, match=cause):
        calibrated(county, precincts)


def test_a_poll_s_respondents_are_not_taken_for_votes():
    poll = results("precinct", A=[210, 75, 15], B=[45, 98, 7], C=[20, 20, 10])
    found = calibrated(results("county", X=[1_960_000, 1_840_000, 200_000]), poll)
    assert_allclose(shares(found, "county"), [[0.49, 0.46, 0.05]])


def test_an_altered_target_is_not_shown_as_met(cli):
    TABLE.to_csv("in.csv", index=False)
    COUNTY.to_csv("county.csv")
    PRECINCTS.to_csv("precinct.csv")
    job = "--margin county=county.csv --margin precinct=precinct.csv --weight w --rescale-targets"
    ran = cli(f"run in.csv {job} --missing-strata free --output out.csv --report out.html")
    county, precinct = (line for line in ran.out.splitlines() if line.startswith("margin"))
    assert ("altered by up to 3.9 points" in county, "altered" in precinct) == (True, False)
    page = Path("out.html").read_text()
    assert (page.count("✓ Met"), page.count(">Altered<")) == (1, 1)
    assert "totals are met" not in page
    assert cli(f"verify out.csv {job} --missing-strata free").status == 0

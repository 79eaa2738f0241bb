"""Results files as they are published: lines with no rows, and precincts with no votes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal import InputError
from distcal.totals.pairs import likely_pairs
from tests import samples

Q = ["q_a", "q_b", "q_c"]
TABLE = samples.frame(samples.softmax(240, 3)).assign(
    county=np.repeat([*"XY"], 120),
    precinct=np.repeat([*"ABCDEF"], 40),
    p_voted=np.linspace(0.1, 0.9, 240),
)
VOTES = {
    ("X", "A"): [14, 5, 1],
    ("X", "B"): [9, 18, 3],
    ("X", "C"): [12, 7, 1],
    ("Y", "D"): [5, 15, 5],
    ("Y", "E"): [8, 8, 4],
    ("Y", "F"): [3, 24, 3],
}
ABSENTEE = {("X", "ABSENTEE"): [20, 2, 1], ("Y", "ABSENTEE"): [1, 9, 0]}
SHARES = np.array([np.divide(own, sum(own)) for own in VOTES.values()])
ASKED = {"missing_strata": "free", "rescale_targets": True, "unmatched_targets": "drop"}
RUN = "run in.parquet --targets votes.csv --by county,precinct --output out.parquet"


def lines(votes):
    frame = pd.DataFrame(votes, [*"abc"]).T
    return frame.rename_axis(["county", "precinct"]).astype(int)


def calibrated(margins, totals=None, table=TABLE, **options):
    return distcal.calibrate(
        table.drop(columns="p_voted"), totals, margins=margins, method="rake", **ASKED | options
    )


def shares(table):
    return table.groupby("precinct")[Q].mean().to_numpy()


@pytest.fixture
def run(cli):
    TABLE.drop(columns="p_voted").to_parquet("in.parquet")

    def with_votes(votes, flags=""):
        lines(votes).to_csv("votes.csv")
        return cli(f"{RUN} --rescale-targets --method rake --overwrite {flags}")

    return with_votes


def test_votes_with_no_rows_are_refused_or_dropped_and_reported(cli, run):
    refused = run(VOTES | ABSENTEE)
    assert refused.status == 2
    assert "--unmatched-targets drop" in refused.err
    assert "Only in the totals: 2, with 18.5% of their sum" in refused.err
    assert run(VOTES | ABSENTEE, "--unmatched-targets drop").status == 0
    assert_allclose(shares(pd.read_parquet("out.parquet")), SHARES)
    summary = distcal.Summary.read("out.parquet.summary.json")
    (record,) = summary.unmatched
    assert (record["dropped_levels"], record["dropped_total"]) == (2, 33)
    assert sum(summary.targets.values()) == 145
    note = summary.warnings[summary.warning_codes.index("targets_dropped")]
    assert "33 (18.5%)" in note
    assert "precinct='ABSENTEE', with 23" in note
    verify = "verify out.parquet --targets votes.csv --by county,precinct --rescale-targets"
    assert cli(f"{verify} --unmatched-targets drop").status == 0


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("unreported", ["", "C", "CF"])
def test_dropped_votes_stay_out_of_every_remainder(step, unreported):
    every = lines(VOTES | ABSENTEE)
    reported = every.drop([*unreported], level="precinct")
    margins = [("county", every.groupby("county").sum()), (("county", "precinct"), reported)]
    found = calibrated(dict(margins[::step]), every.sum().to_dict())
    assert_allclose(shares(found.table), SHARES, 1e-7)
    assert "margin_fitted" not in found.warning_codes


def test_a_county_that_does_not_include_the_dropped_votes_loses_nothing():
    counties = lines(VOTES).groupby("county").sum()
    found = calibrated({"county": counties, ("county", "precinct"): lines(VOTES | ABSENTEE)})
    assert_allclose(shares(found.table), SHARES, 1e-7)


def test_votes_that_name_no_county_are_placed_by_arithmetic_or_refused():
    every = lines(VOTES | {("X", "MAIL"): [20, 2, 1]})
    counties, precincts = every.groupby("county").sum(), every.droplevel("county")
    for unreported in [], ["F"]:  # X has reported in full, so its excess shows where they lie.
        found = calibrated({"county": counties, "precinct": precincts.drop(unreported)})
        assert_allclose(shares(found.table), SHARES, 1e-7)
    with pytest.raises(InputError, match=r"lie 23 of .* --margin county,precinct=FILE"):
        calibrated({"county": counties, "precinct": precincts.drop(["C", "F"])})


def test_a_poll_is_not_taken_to_include_the_votes():
    poll = pd.DataFrame({"X": [500, 400, 100], "Y": [200, 600, 200]}, [*"abc"]).T
    found = calibrated(
        {("county", "precinct"): lines(VOTES | ABSENTEE), "county": poll.rename_axis("county")}
    )
    assert not any("includes" in note for note in found.warnings)


def test_a_precinct_with_no_votes_counts_as_missing(run):
    votes = VOTES | {("X", "C"): [0, 0, 0]}
    refused = run(votes).err
    assert "1 stratum with 40 rows and 16.7% of the weight: county='X', precinct='C'" in refused
    assert "--missing-strata free" in refused
    assert run(votes, "--missing-strata free").status == 0
    table = pd.read_parquet("out.parquet")
    assert_allclose(table[Q][80:120], table[["p_a", "p_b", "p_c"]][80:120])
    assert_allclose(np.delete(shares(table), 2, 0), np.delete(SHARES, 2, 0))

    counties = lines(VOTES).groupby("county").sum()
    found = calibrated({"county": counties, ("county", "precinct"): lines(votes)})
    assert_allclose(shares(found.table), SHARES, 1e-7)
    assert found.unmatched[0]["free_rows"] == 40


def test_every_precinct_with_more_votes_than_rows_is_listed(cli):
    TABLE.assign(precinct=np.arange(240) // 8).to_parquet("in.parquet")
    totals = np.where(np.arange(30) < 14, 11, 4)
    pd.DataFrame({"precinct": range(30), "total": totals}).to_csv("votes.csv", index=False)
    job = "run in.parquet --score voted --by precinct --targets votes.csv --output out.parquet"
    refused = cli(job).err
    assert all(f"precinct='{k}', the total is 11, for a weight of 8" in refused for k in range(14))
    assert "--unmatched-targets drop" in refused
    done = cli(f"{job} --unmatched-targets drop")
    assert (done.status, "42 (19.3%)" in done.out) == (0, True)
    found = pd.read_parquet("out.parquet").groupby("precinct").q_voted.sum()
    assert_allclose(found, totals.clip(max=8))


def test_one_score_s_dropped_votes_stay_out_of_the_remainder():
    precincts = {("X", "A"): 45, ("X", "B"): 20, ("X", "ABSENTEE"): 9, ("Y", "D"): 10}
    margins = {"county": {"X": 45 + 20 + 9 + 15, "Y": 50}, ("county", "precinct"): precincts}
    options = ASKED | {"rescale_targets": False}
    found = distcal.calibrate(TABLE, margins=margins, score="voted", **options)
    assert_allclose(found.table.groupby("precinct").q_voted.sum()[:4], [40, 20, 15, 10], 1e-7)


def test_one_message_tells_all_that_is_amiss_and_matches_nothing(cli):
    names = ["Ward 01", "Ward 02", "St. Mary", "D", "E", "F"]
    table = TABLE.assign(precinct=np.repeat(names, 40), w=np.repeat([1, 1, 2, 2, 2, 2], 40))
    table.drop(columns="p_voted").to_parquet("in.parquet")
    theirs = ["WARD 2", "WARD 1", "Saint Mary", "ABSENTEE", "D", "E"]
    Path("votes.csv").write_text(
        "precinct,a,b,c\n" + "".join(f"{name},10,10,10\n" for name in theirs) + "F,0,0,0\n"
    )
    job = "run in.parquet --targets votes.csv --by precinct --weight w --rescale-targets --output o"
    said = cli(job).err
    assert "in.parquet has 6, votes.csv has 7, and 3 are in both" in said
    assert "Only in the table: 3, with 40.0% of its weight" in said
    assert "Only in the totals: 4, with 66.7% of their sum" in said
    assert "'Ward 01' and 'WARD 1'; 'Ward 02' and 'WARD 2'; 'St. Mary' and 'Saint Mary'." in said
    assert "totals of 0" in said
    done = cli(f"{job} --missing-strata free --unmatched-targets drop --method rake")
    assert "'Ward 01' and 'WARD 1'" in " ".join(done.out.split())
    table = pd.read_parquet("o")[:120]
    assert_allclose(table[Q], table[["p_a", "p_b", "p_c"]])


def test_a_job_in_which_nothing_matches_is_refused_whatever_the_flags():
    with pytest.raises(InputError, match=r"No row is under any total.*'A' and 'A\.'"):
        calibrated({"precinct": lines(VOTES).droplevel("county").rename(lambda name: name + ".")})


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (["Doña Ana"], ["DONA_ANA"], "'Doña Ana' and 'DONA_ANA'"),
        (["7"], ["Precinct 007", "Precinct 8"], "'7' and 'Precinct 007'"),
        (["Ward 1"], ["Ward 2", "Ward 11"], None),
        (["Adams"], ["ABSENTEE"], None),
        (["County 1/Smith"], ["County 1/ABSENTEE"], None),
    ],
)
def test_likely_pairs(ours, theirs, expected):
    found = likely_pairs(*([tuple(name.split("/")) for name in own] for own in (ours, theirs)))
    assert found.endswith(f": {expected}.") if expected else found == ""


def test_what_each_draw_repeats_is_reported_once():
    draws = pd.concat([TABLE.assign(draw=k) for k in range(3)], ignore_index=True)
    every = lines(VOTES | ABSENTEE)
    reported = every.drop("C", level="precinct")
    margins = {"county": every.groupby("county").sum(), ("county", "precinct"): reported}
    found = calibrated(margins, table=draws, each="draw")
    assert_allclose(shares(found.table), SHARES, 1e-7)
    assert [found.unmatched[0][k] for k in ("dropped_total", "free_levels")] == [33, 1]
    notes = [note for note in found.warnings if "left out" in note or "free" in note]
    assert len(notes) == 3
    assert not any("draw=" in note for note in notes)

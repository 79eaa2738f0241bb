"""`--assign`, from each command that has it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distcal
from distcal import InputError
from tests import margins, samples
from tests.labelled import overconfident

TABLE = margins.voters(600).filter(regex="^(?!true_)")
SIZES = TABLE.groupby("precinct").size()
VOTES = pd.DataFrame({"a": SIZES // 2, "b": SIZES // 3, "c": SIZES - SIZES // 2 - SIZES // 3})
JOB = "--targets votes.csv --by precinct"


def counts(table, by="precinct", weight=None):
    ones = pd.get_dummies(table.party).mul(table[weight] if weight else 1, axis=0)
    return ones.groupby(table[by]).sum()


def misses(table, by, weight=None):
    expected = table[margins.Q].mul(table[weight] if weight else 1, axis=0).groupby(table[by]).sum()
    return np.abs(counts(table, by, weight).to_numpy() - expected.to_numpy()).max(axis=1)


def assigned(table=TABLE, totals=VOTES, **options):
    options = {"by": "precinct", "assign": "party", "method": "rake"} | options
    return distcal.calibrate(table, totals, **options)


@pytest.fixture
def files(cli):
    TABLE.to_parquet("in.parquet")
    VOTES.to_csv("votes.csv")


@pytest.mark.parametrize("options", [{}, {"partition_rows": 25}, {"method": "project"}])
def test_whole_totals_are_met_exactly(options):
    found = assigned(**options)
    assert (counts(found.table) == VOTES).all(axis=None)
    assert found.assigned["max_error"] == 0
    assert found.assigned["totals"] == VOTES.sum().to_dict()
    assert list(found.q) == margins.Q


def test_scores_in_single_precision_still_meet_them():
    found = assigned(TABLE.astype(dict.fromkeys(margins.P, np.float32)), method="project")
    assert (counts(found.table) == VOTES).all(axis=None)


def test_over_many_seeds_each_row_has_its_odds():
    table = samples.frame(samples.softmax(12, 3)).assign(precinct=0)
    table.loc[0, margins.P] = [0, 0.4, 0.6]
    draws = pd.concat([table.assign(draw=k) for k in range(100)], ignore_index=True)
    totals = {0: {"a": 5, "b": 4, "c": 3}}
    runs = [assigned(draws, totals, each="draw", seed=k) for k in range(25)]
    seen = np.mean([pd.get_dummies(own.table.party).to_numpy() for own in runs], axis=0)
    seen, q = seen.reshape(100, 12, 3).mean(axis=0), runs[0].q.to_numpy()[:12]
    assert q[0, 0] == 0
    assert (np.abs(seen - q) <= 4.5 * np.sqrt(q * (1 - q) / 2500)).all()


def test_with_weights_the_error_is_under_the_heaviest_row_and_is_reported():
    table = TABLE.assign(w=TABLE.w.mask(TABLE.index % 9 == 0, 0))
    found = assigned(table, weights="w", rescale_targets=True, partition_rows=200)
    errors = misses(found.table, "precinct", "w")
    assert (errors < table.groupby("precinct").w.max()).all()
    assert found.assigned["max_error"] == pytest.approx(errors.max())
    assert found.assigned["margins"][0]["bound"] == table.w.max()
    assert found.table.party.notna().all()


def test_the_finest_margin_is_met_and_the_others_errors_are_reported():
    given = {"precinct": VOTES}
    given["sex"] = pd.DataFrame({"sex": ["f"], "a": ["52%"], "b": [None], "c": [None]})
    given["age"] = pd.DataFrame({"age": ["65+"], "a": ["40%"], "b": [None], "c": [None]})
    found = assigned(totals=None, by=None, margins=given, missing_strata="free", partition_rows=200)
    assert (counts(found.table) == VOTES).all(axis=None)
    for own in found.assigned["margins"]:
        assert own["max_error"] == pytest.approx(misses(found.table, *own["by"]).max(), abs=1e-6)
        assert own["max_error"] <= own["bound"]
    assert found.assigned["max_error"] > 1
    assert "assigned" in found.warning_codes


def test_the_seed_and_not_the_workers_decide_the_column(files, client, in_process):
    here = assigned(partition_rows=130, seed=5).table.party
    assert here.equals(assigned(partition_rows=130, seed=5, client=client).table.party)
    assert not here.equals(assigned(partition_rows=130, seed=6).table.party)
    job = {"by": "precinct", "assign": "party", "method": "rake", "partition_rows": 130, "seed": 5}
    distcal.run("in.parquet", "votes.csv", "out", **job)
    assert pd.read_parquet("out").party.tolist() == here.tolist()


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_verify_finds_a_changed_class_with_no_flag(cli, files, output):
    done = cli(f"run in.parquet {JOB} --method rake --assign party --output {output}")
    assert "assigned     party, by precinct: every total is met exactly" in done.out
    checked = cli(f"verify {output} {JOB}")
    assert (checked.status, "assigned     party" in checked.out) == (0, True)

    def verified(first, flags=""):
        if output.endswith("csv"):
            table = pd.read_csv(output, dtype=str)
            table.assign(party=[first, *table.party[1:]]).to_csv(output, index=False)
        else:
            table = pq.read_table(output)
            party = pa.array([first, *table["party"].to_pylist()[1:]])
            pq.write_table(table.set_column(table.num_columns - 1, "party", party), output)
        return cli(f"verify {output} {JOB} {flags}")

    outcomes = [verified(name) for name in "abc"]
    assert sorted(own.status for own in outcomes) == [0, 1, 1]
    assert sum("miss its total by 1" in own.out for own in outcomes) == 2
    assert "1 rows have no class in 'party'" in verified("d", "--assign party").out
    assert "no column 'side' for --assign" in verified("a", "--assign side").err


def test_verify_finds_a_class_that_has_no_probability(cli):
    table = pd.DataFrame({"p_a": [0, 1.0], "p_b": [1.0, 0], "q_a": [0, 1.0], "q_b": [1.0, 0]})
    table.assign(party=["a", "b"]).to_parquet("out.parquet")
    (found,) = distcal.verify("out.parquet", {"a": 1, "b": 1}, assign="party").broken
    assert found == "2 rows have a class in 'party' whose probability is 0"


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_one_score_gives_0_and_1_and_a_skipped_row_nothing(cli, output):
    TABLE.assign(p_a=TABLE.p_a.mask(TABLE.index == 4)).to_parquet("in.parquet")
    (totals := VOTES.a.rename("total") - 5).to_csv("votes.csv")
    job = f"{JOB} --score a --on-bad-row skip --assign voted"
    assert cli(f"run in.parquet {job} --output {output}").status == 0
    table = pd.read_csv(output) if output.endswith("csv") else pd.read_parquet(output)
    assert table.voted.isna().tolist() == (TABLE.index == 4).tolist()
    assert set(table.voted.dropna()) == {0, 1}
    assert (table.groupby("precinct").voted.sum() - totals).abs().sum() <= 1
    assert cli(f"verify {output} {job}").status == 0


def test_apply_draws_classes_that_meet_the_new_rows_own_sums(cli, files):
    cli(f"run in.parquet {JOB} --method rake --output out --save-model map.json")
    (new := margins.voters(200, seed=1)).to_parquet("new.parquet")
    done = cli("apply new.parquet --model map.json --assign party --seed 2 --output new.csv")
    assert "assigned     party, by precinct: off by at most 0." in done.out
    assert misses(table := pd.read_csv("new.csv"), "precinct").max() < 1
    predicted = distcal.predict(new, "map.json", assign="party", seed=2)
    assert predicted.table.party.tolist() == table.party.tolist()

    overconfident(200).frame().assign(one=1).to_parquet("labelled.parquet")
    cli("fit labelled.parquet --label label --method temperature --model fit.json")
    assert cli("apply labelled.parquet --model fit.json --assign party --output o").status == 0
    assert misses(pd.read_parquet("o"), "one").max() < 1


def test_every_kind_of_table_gets_the_column():
    expected = assigned().table.party.tolist()
    assert assigned(pa.table(TABLE)).table["party"].to_pylist() == expected
    assert assigned(pl.from_pandas(TABLE)).table["party"].to_list() == expected
    assert assigned(dd.from_pandas(TABLE, 1)).table.party.compute().tolist() == expected
    array = assigned(TABLE[margins.P].to_numpy(), [300, 200, 100], by=None)
    assert (array.q.shape, array.table.party.value_counts().tolist()) == ((600, 3), [300, 200, 100])


@pytest.mark.parametrize("name", ["county", "q_a"])
def test_no_column_is_overwritten(name):
    with pytest.raises(InputError, match="Give --assign a new name"):
        assigned(assign=name)

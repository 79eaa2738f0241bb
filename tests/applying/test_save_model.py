"""`run --save-model`, and `apply` with the file that it writes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.execution import strata
from distcal.probabilities.job import ProbabilitiesJob
from distcal.storage.single_file import SingleFile
from tests import samples, stores

JOB = "run in.parquet --targets targets.csv --output out.csv"
SAVING = f"{JOB} --bands 4 --distance kl --save-model m.json"


def assert_same_results(cli, table="in.parquet", model="m.json"):
    done = cli(f"apply {table} --model {model} --output again.parquet --overwrite")
    assert done.status == 0, done.err
    written = pd.read_csv("out.csv").filter(regex="^[qr]_")
    assert_allclose(pd.read_parquet("again.parquet")[written.columns], written, rtol=0, atol=1e-9)
    return done


def test_the_saved_map_gives_the_output_again(cli, table):
    ran = cli(SAVING, "--weight", "w")
    assert "model        m.json" in ran.out
    summary = distcal.Summary.read("out.csv.summary.json")
    assert summary.saved_map == distcal.Model.read("m.json").fidelity
    done = assert_same_results(cli, "in.csv")
    assert "overall: shares are met" in done.out
    assert "every row took its place" in done.out
    record = json.loads(Path("again.parquet.summary.json").read_text())
    assert record["model_checksum"] == json.loads(Path("m.json").read_text())["checksum"]
    assert record["totals_after"] == pytest.approx(summary.totals_after)


def test_new_rows_are_reported_in_words_and_as_json(cli, table):
    cli(f"{JOB} --order strict --save-model m.json")
    samples.frame(samples.softmax(500, seed=1)).assign(year=2020).to_csv("new.csv", index=False)
    done = cli("apply new.csv --model m.json --output new --partition-by year --summary -")
    record = json.loads(done.out)
    assert f"{record['out_of_order_rows']} rows could not take their place" in done.err
    assert f"off by up to {100 * record['max_share_error']:.2g} points" in done.err
    shares = pd.read_parquet("new/year=2020").filter(like="q_").mean()
    assert record["max_share_error"] == pytest.approx(np.abs(shares - samples.SHARES).max())


def test_the_table_is_read_as_the_run_read_its_own(cli, table):
    logits = np.log(table.filter(like="p_")).rename(columns=lambda name: f"z{name[1:]}")
    logits.to_parquet("in.parquet")
    cli(f"{SAVING} --input-kind logits --input-prefix z_ --output-prefix r_")
    assert "--input-kind logits" in assert_same_results(cli).out
    assert_same_results(cli, "in.csv --input-kind probabilities --input-prefix p_")


def test_one_score_by_stratum(cli, table):
    table.assign(g=["x", "y"] * 30).to_parquet("in.parquet")
    Path("targets.csv").write_text("g,share\nx,0.3\ny,0.5\n")
    cli(f"{JOB} --score a --by g --save-model m.json")
    assert "g: shares are met" in assert_same_results(cli).out


@pytest.mark.parametrize("dry", ["", "--dry-run"])
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--slack 0.01", "--slack"),
        ("--penalty 1", "--penalty"),
        ("--ties stable", "--ties stable"),
        ("--bands 4 --ties equal", "bands and --ties equal"),
    ],
)
def test_an_order_with_no_map_is_refused_before_solving(cli, table, monkeypatch, flags, named, dry):
    monkeypatch.setattr(strata, "solve", None)
    done = cli(f"{JOB} {flags} --save-model m.json {dry}")
    assert done.status == 2
    assert f"--save-model does not work with {named}:" in done.err


@pytest.mark.parametrize(
    "path",
    ["in.parquet", "targets.csv", "out.csv", "out.csv/m", "out.csv.summary.json", "r.html", "."],
)
def test_the_model_replaces_no_other_file_of_the_job(cli, table, path):
    done = cli(f"{JOB} --overwrite --report r.html --save-model {path}")
    assert done.status == 2
    assert not Path("out.csv").exists()


def test_a_model_is_replaced_only_when_asked_and_never_by_a_dry_run(cli, table):
    Path("m.json").write_text("mine")
    assert "m.json exists. Add --overwrite" in cli(SAVING).err
    assert "find the map" in cli(f"{SAVING} --overwrite --dry-run").out
    assert Path("m.json").read_text() == "mine"
    assert cli(f"{SAVING} --overwrite").status == 0
    assert_same_results(cli)


def test_the_model_is_written_only_with_the_output(cli, table):
    job = f"{JOB} --order strict --min-spread 0.99 --save-model m.json"
    assert "The model was not saved" in cli(job).out
    assert not Path("m.json").exists()
    assert cli(f"{job} --keep-unconverged --overwrite").status == 4
    assert "ended as flattened" in assert_same_results(cli).out


@pytest.mark.parametrize(
    "flags",
    [
        "--bands 4",
        "--bands 4 --distance euclidean",
        "--method rake",
        "--on-flatten rake --min-spread 1",
    ],
)
def test_a_missing_model_is_made_for_the_reused_output(cli, table, monkeypatch, flags):
    table.assign(g=["x", "y", "z"] * 20).to_parquet("in.parquet")
    Path("g.csv").write_text("g,a,b,c,d\nx,15%,,,\ny,20%,25%,,\nz,,,,\n")
    job = f"{JOB} --margin g=g.csv {flags} --reuse"
    assert cli(job).status == 0
    monkeypatch.setattr(ProbabilitiesJob, "apply", None)
    assert "Reused" in cli(job, "--save-model", "m.json").out
    assert_same_results(cli)
    monkeypatch.setattr(SingleFile, "write", None)
    assert "model        m.json" in cli(job, "--save-model", "m.json").out


def test_another_runs_model_is_not_reused(cli, table):
    cli(f"{JOB} --save-model m.json")
    assert cli(SAVING.replace("m.json", "other.json"), "--overwrite").status == 0
    assert "m.json exists" in cli(f"{SAVING} --reuse").err
    assert "Reused" in cli(f"{SAVING} --reuse --overwrite").out
    assert_same_results(cli)


def test_a_failure_to_save_loses_no_result(cli, table, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("distcal.storage.single_file.publish_bytes", full)
        done = cli(SAVING)
    assert done.status == 5
    assert "out.csv was written, but its model was not" in done.err
    assert "Reused" in cli(f"{SAVING} --reuse").out
    assert_same_results(cli)


def test_a_job_file_saves_and_applies(cli, table):
    Path("job.toml").write_text(
        'input = "in.parquet"\ntargets = "targets.csv"\noutput = "out.csv"\nsave_model = "m.json"\n'
        '[apply]\nmodel = "m.json"\noutput = "new.csv"\n'
    )
    assert [cli(f"{name} --config job.toml").status for name in ("run", "apply")] == [0, 0]
    pd.testing.assert_frame_equal(pd.read_csv("new.csv"), pd.read_csv("out.csv"), atol=1e-6)


def test_a_model_at_a_url(cli, table):
    with stores.local_s3() as s3:
        s3.fs.mkdir("bucket")
        assert cli(SAVING.replace("m.json", "s3://bucket/m.json")).status == 0
        assert_same_results(cli, model="s3://bucket/m.json")


def test_strata_on_a_cluster(cli, table, scheduler):
    table.assign(g=["x", "y", "y", "z"] * 15).to_parquet("in.parquet")
    Path("targets.csv").write_text("g,a,b,c,d\nx,3,4,4,4\ny,5,6,9,10\nz,2,3,5,5\n")
    there = f"--scheduler {scheduler} --partition-rows 20"
    assert cli(f"{SAVING} --by g {there}").status == 0
    assert "on Dask" in assert_same_results(cli, f"in.parquet {there}").out


def test_a_saved_map_estimates_no_targets(cli, table):
    cli(SAVING)
    assert "saved map" in cli("estimate-targets in.csv --model m.json --output e.csv").err


def test_a_model_made_for_a_reused_output_is_measured_against_that_output(cli, table, monkeypatch):
    job = f"{JOB} --method rake --reuse"
    assert cli(job).status == 0
    solve = strata.solve

    def solve_otherwise(own, *rest):
        own.shares[:] = own.shares[:, ::-1].copy()
        return solve(own, *rest)

    monkeypatch.setattr(strata, "solve", solve_otherwise)
    done = cli(job, "--save-model", "m.json")
    assert (done.status, Path("m.json").exists()) == (2, False)
    assert "misses its own rows" in done.err


def test_a_default_that_comes_to_bands_with_equal_ties_keeps_its_output(cli, table):
    Path("targets.csv").write_text("class,total\na,12%\nb,20%\nc,30%\nd,38%\n")
    done = cli(f"{JOB} --ties equal --save-model m.json")
    assert (done.status, Path("m.json").exists()) == (2, False)
    assert "bands and --ties equal" in done.err
    assert distcal.Summary.read("out.csv.summary.json").order_promise == "bands"

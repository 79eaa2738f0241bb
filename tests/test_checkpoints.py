"""Resuming, in process: stop a job at a chosen point, and repeat the command."""

from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import distcal
from distcal.engines import strata
from tests import samples

JOB = {"input": "in.parquet", "targets": "targets.csv", "weight": "w"}
SAVING = {"checkpoint": "saved", "checkpoint_every": 0}


@pytest.fixture
def table(table):
    """Large enough to need hundreds of sweeps."""
    table = samples.frame(samples.softmax(300)).assign(w=samples.weights(300))
    table.to_parquet("in.parquet")
    return table


class Interrupted(Exception):
    pass


def interrupt(stage, sweeps=0, **options):
    def watch(progress):
        if progress.stage.startswith(stage) and (progress.sweeps or 0) >= sweeps:
            raise Interrupted

    with pytest.raises(Interrupted):
        distcal.run(**JOB, output="out", progress=watch, **SAVING, **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("stage", "sweeps", "options"),
    [
        ("solving with admm", 60, {"solver": "admm"}),
        (
            "solving with admm",
            350,
            {"solver": "admm", "gap": 1e-8, "max_iter": 500, "keep_unconverged": True},
        ),
        ("making feasible", 0, {"gap": 1e-3}),
        ("solving with dykstra", 60, {"solver": "dykstra", "tol": 1e-4}),
        ("measuring", 0, {"solver": "admm"}),
        ("measuring", 0, {}),
    ],
)
def test_a_resumed_job_gives_the_undisturbed_result(table, stage, sweeps, options):
    plain = distcal.run(**JOB, output="plain", **options)
    interrupt(stage, sweeps, **options)
    seen = []
    resumed = distcal.run(**JOB, output="out", progress=seen.append, **SAVING, **options)
    assert "Resumed from a checkpoint" in resumed.warnings[0]
    assert (resumed.path, resumed.iterations, resumed.gap) == (
        plain.path,
        plain.iterations,
        plain.gap,
    )
    assert all(event.sweeps >= sweeps for event in seen if event.sweeps)
    assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("plain"), check_exact=True)


def test_finished_strata_are_not_solved_again(table, monkeypatch):
    totals = {s: dict(zip("abcd", samples.shares(4, s), strict=True)) for s in range(3)}
    table.assign(state=[0, 1, 2] * 100).to_parquet("in.parquet")
    first = distcal.run("in.parquet", totals, "first", by="state", **SAVING)
    monkeypatch.setattr(strata.placement, "solve", None)
    second = distcal.run("in.parquet", totals, "second", by="state", **SAVING)
    assert second.strata == first.strata
    assert_frame_equal(pd.read_parquet("second"), pd.read_parquet("first"), check_exact=True)


RUN = (
    "run in.parquet --targets targets.csv --weight w --output out --solver admm --checkpoint saved"
)


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (lambda table: table[::-1].to_parquet("in.parquet"), "", "the input"),
        (lambda table: table.assign(w=1.0).to_parquet("in.parquet"), "", "the input"),
        (lambda _: samples.write_targets(Path("targets.csv"), [25] * 4), "", "the targets"),
        (lambda _: None, "--ties equal", "--ties"),
        (lambda _: None, "--gap 0.01 --dry-run", "--gap"),
        (lambda _: next(Path("saved").rglob("z-0.npy")).write_bytes(b""), "", "damaged"),
        (lambda _: Path("saved/checkpoint.json").write_text("{"), "", "damaged"),
    ],
)
def test_a_checkpoint_of_another_job_is_refused(cli, table, change, flags, named):
    interrupt("solving with admm", 60, solver="admm")
    change(table)
    outcome = cli(f"{RUN} {flags}")
    assert (outcome.status, named in outcome.err) == (2, True)


def test_a_checkpoint_takes_over_no_other_folder(cli, table):
    Path("saved").mkdir()
    Path("saved/notes.txt").touch()
    assert "not a checkpoint" in cli(RUN).err
    assert "lies in the input or the output" in cli(RUN.replace("saved", "out/saved")).err


def test_only_the_last_snapshot_is_kept(table):
    interrupt("solving with admm", 100, solver="admm")
    assert len(list(Path("saved").rglob("z-0.npy"))) == 1

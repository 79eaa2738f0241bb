"""Resuming, in process: stop a job at a chosen point, and repeat the command."""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import distcal
from distcal.solvers import qp
from distcal.solvers.epochs import AdmmSolver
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
            {"solver": "admm", "gap": 1e-8, "max_iter": 1000, "keep_unconverged": True},
        ),
        ("making feasible", 0, {"order": "strict", "gap": 1e-3}),
        ("solving with dykstra", 60, {"solver": "dykstra", "tol": 1e-4}),
        ("measuring", 0, {"solver": "admm"}),
        ("measuring", 0, {"order": "strict"}),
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


@pytest.mark.parametrize("count", [3, 75])  # a task for each, and several to a task
def test_finished_strata_are_not_solved_again(table, monkeypatch, count):
    totals = {s: dict(zip("abcd", samples.shares(4, s), strict=True)) for s in range(count)}
    table.assign(state=table.index % count).to_parquet("in.parquet")
    first = distcal.run("in.parquet", totals, "first", by="state", **SAVING)
    monkeypatch.setattr(qp, "solve", None)
    monkeypatch.setattr(AdmmSolver, "solve", None)
    second = distcal.run("in.parquet", totals, "second", by="state", **SAVING)
    assert second.strata == first.strata
    assert_frame_equal(pd.read_parquet("second"), pd.read_parquet("first"), check_exact=True)


def test_a_stratum_with_a_task_to_itself_is_saved_part_way(table):
    sizes = {"large": 21_000, "small": 50, "smaller": 40}
    p = np.random.default_rng(0).dirichlet(np.ones(4), sum(sizes.values()))
    frame = pd.DataFrame(p, columns=[f"p_{name}" for name in "abcd"])
    frame.assign(state=np.repeat(*zip(*sizes.items(), strict=True))).to_parquet("in.parquet")
    totals = {key: dict(zip("abcd", [0.2, 0.2, 0.3, 0.3], strict=True)) for key in sizes}
    distcal.run("in.parquet", totals, "out", by="state", order="strict", gap=0.01, checkpoint="c")
    (state,) = Path("c").glob("state/*.alone/state.json")
    assert json.loads(state.read_text())["facts"]["sweeps"] > 0


def flip_a_bit(name):
    content = bytearray((file := next(Path("saved").rglob(name))).read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def raise_the_bound(checksum=False):
    record = json.loads((file := Path("saved/state/state.json")).read_text())
    record["facts"] |= {"bound": [1e9, 0.0, 0.0], "cost": 1e9}
    if checksum:
        del record["checksum"]
        record["checksum"] = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    file.write_text(json.dumps(record))


def test_a_stored_bound_is_never_believed(table):
    plain = distcal.run(**JOB, output="plain", solver="admm")
    interrupt("solving with admm", 60, solver="admm")
    raise_the_bound(checksum=True)
    resumed = distcal.run(**JOB, output="out", solver="admm", **SAVING)
    assert (resumed.cost, resumed.lower_bound) == (plain.cost, plain.lower_bound)


@pytest.mark.parametrize("options", [{"solver": "admm"}, {"solver": "dykstra", "tol": 1e-4}])
@pytest.mark.parametrize("by", [None, "state"])
def test_a_higher_limit_goes_on_from_the_checkpoint(table, options, by):
    table.assign(state="all").to_parquet("in.parquet")
    totals = dict(zip("abcd", samples.SHARES, strict=True))
    job = JOB | options | {"targets": {"all": totals} if by else totals, "by": by}
    stopped = distcal.run(**job, output="out", checkpoint="saved", max_iter=60)
    assert (stopped.status, "higher --max-iter" in stopped.warnings[-1]) == (
        "iteration_limit",
        True,
    )
    again = distcal.run(**job, output="out", checkpoint="saved", max_iter=60)
    assert (again.iterations, again.gap) == (stopped.iterations, stopped.gap)
    resumed = distcal.run(**job, output="out", checkpoint="saved")
    assert resumed.converged, resumed.warnings
    assert "Resumed" in resumed.warnings[0]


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
        (lambda _: flip_a_bit("z-0.npy"), "", "damaged"),
        (lambda _: flip_a_bit("u_bound-0.npy"), "", "damaged"),
        (lambda _: raise_the_bound(), "", "damaged"),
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

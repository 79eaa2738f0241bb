"""Real processes, really killed."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, WorkerPlugin

import distcal
from distcal.execution import placement
from tests import oracles, samples
from tests.processes import DISTCAL, dask_cluster, started, wait_until
from tests.samples import SHARES

P = samples.softmax(300)
OPTIONS = {"solver": "admm", "partition_rows": 170, "gap": 0.05, "tol": 1e-2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
RUN = [*DISTCAL, "run", "in.parquet", "--targets", "targets.csv", "--output", "out"]
FILES = ["in.parquet", "targets.csv"]


@pytest.fixture
def job(tmp_path, monkeypatch):
    (folder := tmp_path / "job").mkdir()
    monkeypatch.chdir(folder)
    samples.frame(P).to_parquet("in.parquet")
    samples.write_targets(Path("targets.csv"))


def assert_as_if_undisturbed():
    plain, summary = (
        distcal.calibrate(P, SHARES, **OPTIONS),
        distcal.Summary.read("out/_summary.json"),
    )
    q = pd.read_parquet("out").filter(like="q_").to_numpy()
    assert (summary.status, summary.gap, summary.partitions) == ("converged", plain.gap, 2)
    assert plain.iterations > 20
    assert np.array_equal(q, plain.q)
    oracles.assert_guarantees(P, q, SHARES, tol=OPTIONS["tol"])
    return summary


def listing():
    return sorted(path.name for path in Path().iterdir())


class DieOnce(WorkerPlugin):
    """SIGKILLs the first worker to start its n-th task of each kind, and counts every start."""

    def __init__(self, folder, moments):
        self.folder, self.moments = folder, moments

    def transition(self, key, start, finish, **details):
        kind = str(key[0]).split("-")[0]
        if finish != "executing" or kind not in self.moments or key[1] < 0:
            return
        with (self.folder / f"{kind}.starts").open("a") as starts:
            starts.write("x")
        if (self.folder / f"{kind}.starts").stat().st_size >= self.moments[kind]:
            try:
                (self.folder / f"{kind}.killed").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("cramped", [False, True])
def test_workers_killed_in_the_sort_a_sweep_and_the_write(job, tmp_path, monkeypatch, cramped):
    monkeypatch.setattr(placement, "sweeps_fit_in_memory", lambda *_: not cramped)
    moments = {"pack_keys": 2, "row_step": 2 * 25, "in_one_pass": 2}
    if cramped:  # Only sweeps read the disk cache.
        moments = {"row_step": moments["row_step"]}
    with (
        dask_cluster(tmp_path, workers=len(moments) + 1) as cluster,
        Client(cluster.address, set_as_default=False) as client,
    ):
        client.register_plugin(DieOnce(tmp_path, moments))
        distcal.run("in.parquet", "targets.csv", "out", client=client, **OPTIONS)
        assert sum(worker.poll() == -signal.SIGKILL for worker in cluster.workers) == len(moments)
    summary = assert_as_if_undisturbed()
    assert listing() == sorted([*FILES, "out"])
    assert len(list(Path("out").iterdir())) == 3
    # Sweep 25 is 5 past a snapshot. Without one, all 25 would have run again.
    replayed = (tmp_path / "row_step.starts").stat().st_size / 2
    assert replayed - summary.iterations - summary.feasibility_sweeps <= 6


def has_snapshot():
    return any(Path("saved").rglob("state.json"))


def test_the_client_and_then_the_scheduler_are_killed_and_the_job_resumes(job, tmp_path, scheduler):
    command = [*RUN, *FLAGS, "--checkpoint", "saved", "--timeout", "5", "--scratch", "."]
    with started([*command, "--workers", "1"]) as process:
        wait_until(has_snapshot)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: not any(map(is_alive, children)), 20)

    with dask_cluster(tmp_path, workers=1) as cluster:
        joined = [*command, "--scheduler", cluster.address]
        with started(joined, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "bounding" in line)
            cluster.scheduler.kill()
            complaint = process.stderr.read()
            assert process.wait() == 5
    assert "Traceback" not in complaint
    assert "out" not in listing()

    subprocess.run([*command, "--scheduler", scheduler], check=True)
    assert "Resumed from a checkpoint" in assert_as_if_undisturbed().warnings[0]
    assert listing() == sorted([*FILES, "out", "saved"])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("number", "to_group"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_leaves_no_output_and_no_process(job, number, to_group):
    command = [*RUN, *FLAGS, "--workers", "1", "--scratch", "spill"]
    with started(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if "bounding" in line)
        children = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if to_group else os.kill)(process.pid, number)  # Ctrl-C reaches the whole group.
        complaint = process.stderr.read()
        assert process.wait() == 128 + number
    assert children
    wait_until(lambda: not any(map(is_alive, children)), 5)
    assert "Traceback" not in complaint
    assert listing() == FILES


def test_a_disk_that_fills_leaves_no_output(job):
    """A limit on file size fails writes in the workers just as a full disk does."""
    samples.frame(samples.softmax(100_000) / 2 + 0.125).to_parquet("in.parquet")
    limited = ["bash", "-c", 'ulimit -f 2000; exec "$@"', "-", *RUN, "--workers", "1"]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert (done.returncode, "Storage failed" in done.stderr) == (5, True)
    assert "Traceback" not in done.stderr
    assert listing() == FILES


def test_a_scheduler_that_does_not_answer(cli, table):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        outcome = cli(
            "run in.csv --targets targets.csv --output out --timeout 1 --scheduler", address
        )
    assert (outcome.status, "No Dask scheduler answered" in outcome.err) == (5, True)


def test_a_cluster_that_loses_its_last_worker_or_has_none(job, tmp_path):
    with dask_cluster(tmp_path, workers=1) as cluster:

        def kill_worker(progress):
            if progress.stage == "bounding":
                cluster.workers[0].kill()

        options = {"scheduler": cluster.address, "timeout": 1, **OPTIONS}
        with pytest.raises(distcal.ResourceError, match="has had no workers"):
            distcal.run("in.parquet", "targets.csv", "out", progress=kill_worker, **options)
        with pytest.raises(distcal.ResourceError, match="had no workers after 1 s"):
            distcal.run("in.parquet", "targets.csv", "out", **options)
    assert listing() == FILES

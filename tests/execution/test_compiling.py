"""A job's progress says "compiling" while it waits for Numba, wherever that runs."""

import subprocess

import numba

import distcal
from distcal.execution.dask_runner import DaskRunner
from tests import samples
from tests.processes import DISTCAL, wait_until
from tests.tools import activated, with_descendants


def test_a_first_run_says_so_in_its_log(table, tmp_path):
    command = [*DISTCAL, "run", "in.parquet", "--targets", "targets.csv", "--output", "out"]
    cold = activated(NUMBA_CACHE_DIR=tmp_path / "empty")
    with with_descendants(command, env=cold, stderr=subprocess.PIPE, text=True) as job:
        assert any(line.split()[1:] == ["compiling"] for line in job.stderr)


def test_a_later_run_does_not():
    for stages in [], []:
        distcal.calibrate(samples.softmax(60), samples.SHARES, progress=stages.append)
    assert stages
    assert "compiling" not in {progress.stage for progress in stages}


def compile_something():
    return numba.njit(lambda: 1)()


def test_a_worker_s_compiling_reaches_the_job(client):
    runner, heard = DaskRunner(client), []
    with runner.reporting_compiles(heard.append):
        assert runner.call(compile_something).get() == 1
        assert wait_until(lambda: heard, 20)[0].stage == "compiling"

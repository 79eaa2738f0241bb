import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from distributed import Client

from distcal.cli.main import commands
from distcal.errors import DistcalError
from tests import samples
from tests.processes import dask_cluster

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """The address of a `dask scheduler` with two `dask worker` processes."""
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.address


@pytest.fixture(scope="session")
def client(scheduler):
    with Client(scheduler, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real tables are not distributed with distcal, and are absent")
    return SHARED


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def invoke(line, *more):
        with pytest.raises((SystemExit, DistcalError)) as raised:
            commands([*line.split(), *map(str, more)], prog_name="distcal")
        if raised.type is SystemExit:
            return Outcome(raised.value.code, *capsys.readouterr())
        print(raised.value, file=sys.stderr)
        return Outcome(raised.value.exit_status, *capsys.readouterr())

    return invoke


@pytest.fixture
def table(cli, tmp_path):
    """A 60 × 4 table, saved as in.parquet and in.csv beside targets.csv."""
    table = samples.frame(samples.softmax(60)).assign(w=samples.weights(60))
    table.insert(0, "id", [f"{i:04}" for i in range(60)])
    table.to_parquet(tmp_path / "in.parquet")
    table.to_csv(tmp_path / "in.csv", index=False)
    samples.write_targets(tmp_path / "targets.csv")
    return table

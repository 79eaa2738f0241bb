import sys
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from distributed import Client

from distcal.cli.main import commands
from distcal.errors import DistcalError
from distcal.execution.cluster import Cluster
from distcal.execution.runner import InlineRunner
from tests import samples
from tests.processes import dask_cluster
from tests.selection import LONG, QUICK, quick_among
from tests.tools import CHECKOUT, TESTS

SHARED = CHECKOUT.parent / "shared"
ON_A_REAL_TABLE = ("table", "real")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run the subset in tests/selection.py.")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files of most tests.


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return collection_path not in [TESTS / name for name in QUICK] or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        kept = quick_among(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    places = {TESTS / name: place for place, name in enumerate(LONG)}
    items.sort(key=lambda item: places.get(item.path, len(places)))
    for item in items:
        if "shared" in item.fixturenames:
            item.user_properties.append(ON_A_REAL_TABLE)  # Reports carry it out of xdist's workers.


def pytest_terminal_summary(terminalreporter):
    def tests(*outcomes):
        reports = (r for outcome in outcomes for r in terminalreporter.stats.get(outcome, ()))
        return {r.nodeid for r in reports if ON_A_REAL_TABLE in getattr(r, "user_properties", ())}

    made, skipped = tests("passed", "failed", "error"), tests("skipped")
    terminalreporter.write_line(f"Tests on real tables: {len(made)} run, {len(skipped)} skipped.")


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
    """Unlike a tool or an oracle, the real tables may be absent in CI too."""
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


@pytest.fixture
def in_process(monkeypatch):
    """No cluster is started, however many partitions there are."""
    monkeypatch.setattr(Cluster, "runner", lambda *_: nullcontext(InlineRunner()))

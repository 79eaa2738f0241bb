"""The command as its own process, and as users install it."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from distcal.cli.main import commands
from distcal.execution.cluster import Cluster
from tests.processes import DISTCAL, distcal, started
from tests.tools import CHECKOUT


def test_bad_input_prints_no_traceback(table, tmp_path):
    done = distcal("run in.csv --targets targets.csv --output out --weight wt", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: in.csv has no column 'wt'")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", [name for name, own in commands.commands.items() if own.params])
def test_every_command_names_the_values_that_a_repeated_flag_displaces(cli, name):
    single = [p for p in commands.commands[name].params if p.param_type_name == "option"]
    flags = [p.opts[0] for p in single if not (p.is_flag or p.multiple)]
    errors = cli(name, *(word for flag in flags for word in (flag, "a", f"{flag}=b")), "--?").err
    assert flags
    for flag in flags:
        assert f"Warning: {flag} was repeated. Using 'b', and ignoring 'a'." in errors


def test_the_last_value_wins_and_an_ignored_one_keeps_its_secret(cli, table):
    ignored = "--targets memory://user:hunter2@x/a.csv"
    outcome = cli(f"run in.csv {ignored} --targets targets.csv --output out")
    assert outcome.status == 0
    assert "ignoring 'memory://user:***@x/a.csv'" in outcome.err


def test_a_repeat_that_loses_nothing_is_not_remarked_on(cli):
    assert "Warning" not in cli("run --seed 1 --seed 1 --reuse --reuse --weight --seed").err
    assert "Warning" not in cli("evaluate --group a --group b").err
    errors = cli("fit --parameter bins=5 --parameter l2=1 --parameter bins=9").err
    assert errors.count("Warning") == 1
    assert "--parameter bins was repeated. Using '9', and ignoring '5'." in errors


def test_a_label_without_a_report_is_noted(cli, table):
    table.assign(truth=["a", "b"] * 30).to_parquet("in.parquet")
    job = "run in.parquet --targets targets.csv --output out --reuse --label truth"
    for flag in "--dry-run", "", "":  # The last is reused.
        outcome = cli(f"{job} {flag}")
        assert (outcome.status, outcome.out.count("--label truth was not used")) == (0, 1)
    assert "not used" not in cli(f"{job} --report r.html").out


def test_a_terminal_gets_a_live_line(table, tmp_path):
    screen, terminal = pty.openpty()
    command = [*DISTCAL, "run", "in.csv", "--targets", "targets.csv", "--output", "out"]
    environment = {**os.environ, "TERM": "xterm"}
    with started(command, cwd=tmp_path, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux reports a terminal's end
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert process.wait() == 0
    os.close(screen)
    assert b"\x1b[2K" in shown
    assert b"writing" in shown


def test_a_started_cluster_listens_on_loopback_only_and_ends():
    me = psutil.Process()
    others = set(me.children(recursive=True))
    with Cluster(workers=1).runner(large=False) as runner:
        worker = psutil.Process(runner.call(os.getpid).get())
        sockets = [s for p in (me, worker) for s in p.net_connections() if s.status == "LISTEN"]
        nanny = runner.client.run(lambda dask_worker: dask_worker.nanny).popitem()[1]
    assert worker not in {me, *others}
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
    assert nanny in {f"tcp://127.0.0.1:{s.laddr.port}" for s in sockets}
    assert not worker.is_running()


def test_the_demo_runs_when_installed_from_git(tmp_path):
    """Builds the wheel from a git URL. Dependencies come from this environment, for speed."""
    repository, site = tmp_path / "repository", tmp_path / "site"
    shutil.copytree(CHECKOUT / "distcal", repository / "distcal")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(CHECKOUT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]:
        subprocess.run([*git, *step], check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
    ]
    subprocess.run([*install, f"git+{repository.as_uri()}"], check=True)
    shutil.rmtree(repository)

    environment = {**os.environ, "PYTHONPATH": str(site), "NUMBA_DISABLE_JIT": "1"}  # for speed
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    demo = [site / "bin" / "distcal", "demo", "--keep", "kept"]
    done = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "converged: 500 rows, 3 classes, newton on Dask" in done.stdout
    assert "Strict order was expected to be less accurate than the scores" in done.stdout
    assert re.search(r"from 0\.555 to 0\.546,\sand the log loss from 0\.984 to 0\.960", done.stdout)
    assert list(site.rglob("*.pyc")), "the installed copy, not the checkout, must have run"
    verify = "verify calibrated.csv --targets anes96.targets.csv"
    assert distcal(verify, tmp_path / "kept").returncode == 0

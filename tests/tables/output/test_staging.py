"""Work in progress is private, and what a killed run leaves is cleared by the next one."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import distcal
from distcal.storage.folders import temporary_folder
from distcal.storage.paths import written_whole
from distcal.tables.output import reach
from tests.processes import started, wait_until

RUN = "run in.csv.gz --targets targets.csv --scratch scratch --overwrite"
# The command, which sends itself a signal just before a rename to the path that it is given.
INTERRUPTED = """
import os, runpy, sys
number, target = int(sys.argv.pop(1)), os.path.realpath(sys.argv.pop(1))
def hook(event, arguments):
    if event == "os.rename" and os.fspath(arguments[1]) == target:
        os.kill(os.getpid(), number)
sys.addaudithook(hook)
runpy.run_module("distcal", run_name="__main__")
"""


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.fixture(autouse=True)
def job(table):
    table.to_csv("in.csv.gz", index=False)  # which is copied to scratch
    Path("scratch").mkdir()
    with umask(0o022):
        yield


def interrupted(number, target, line):
    return [sys.executable, "-c", INTERRUPTED, str(int(number)), target, *line.split()]


def kill_before(target, line):
    assert subprocess.run(interrupted(signal.SIGKILL, target, line)).returncode == -signal.SIGKILL


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def leftovers():
    return [*Path().glob("*.partial"), *Path("scratch").iterdir(), *Path().glob("saved/*.partial")]


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("out.csv", "--output out.csv"),
        ("out", "--output out --partition-by id"),
        ("r.html", "--output out --report r.html"),
        ("saved/checkpoint.json", "--output out --checkpoint saved"),
    ],
)
def test_a_killed_run_s_files_are_private_and_the_next_run_clears_them(cli, target, flags):
    kill_before(target, f"{RUN} {flags}")
    assert {mode(path) for path in leftovers()} == {0o700}
    assert any(file.stat().st_size for path in leftovers() for file in path.rglob("*.*"))
    assert cli(f"{RUN} {flags}").status == 0
    assert leftovers() == []


def test_an_output_that_a_killed_run_moved_aside_is_kept_and_put_back(cli):
    cli(f"{RUN} --output out")
    Path("out").chmod(0o700)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    kill_before("out", f"{RUN} --output out --weight w")
    assert not Path("out").exists()
    assert cli(f"{RUN} --output other").status == 0
    assert "out exists" in cli("run in.csv --targets targets.csv --output out").err
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    assert cli(f"{RUN} --output out --weight w").status == 0
    assert (mode("out"), leftovers()) == (0o700, [])


def test_a_live_run_s_files_are_left_alone(cli):
    with started(interrupted(signal.SIGSTOP, "out.csv", f"{RUN} --output out.csv")) as process:
        wait_until(lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED))
        before = sorted(file for path in leftovers() for file in path.rglob("*"))
        assert before
        assert cli(f"{RUN} --output other.csv").status == 0
        assert sorted(file for path in leftovers() for file in path.rglob("*")) == before
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert Path("out.csv").read_bytes() == Path("other.csv").read_bytes()


def test_nor_are_this_process_s_own_or_a_user_s_like_named_files_touched(tmp_path):
    (mine := tmp_path / "notes.0123456789ab.partial" / "a").mkdir(parents=True)
    with temporary_folder(tmp_path, "job") as first, temporary_folder(tmp_path, "job"):
        assert first.is_dir()
    assert mine.is_dir()


@pytest.mark.parametrize("mask", [0o002, 0o027])
@pytest.mark.parametrize("flags", ["--output new/out.csv", "--output new/out --partition-by id"])
def test_what_is_new_has_the_umask_s_modes(cli, mask, flags):
    more = "--report new/r.html --save-model new/m.json --checkpoint new/saved --method rake"
    with umask(mask):
        assert cli(f"{RUN} {flags} {more}").status == 0
    found = {(path.is_dir(), mode(path)) for path in Path("new").rglob("*")}
    assert found == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)}


def test_a_draft_is_private_until_it_is_whole(tmp_path):
    with written_whole(tmp_path / "file") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert mode("file") == 0o644


def never(folder):
    return False


@pytest.mark.parametrize("other_user", [False, True])
def test_only_another_user_s_workers_are_let_through(client, monkeypatch, other_user):
    if other_user:
        monkeypatch.setattr(reach, "_may_enter", never)
    seen = []
    distcal.run(
        "in.csv.gz",
        "targets.csv",
        "out",
        client=client,
        partition_rows=20,
        method="rake",
        progress=lambda _: seen.append([mode(path) for path in Path().glob(".out.*.partial")]),
    )
    assert [own for own in seen if own][-1] == [0o711 if other_user else 0o700]
    assert mode("out") == 0o755

"""What a second job may replace, and how an output and its summary stay a pair."""

import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import pytest

import distcal
from distcal.storage.single_file import SingleFile
from distcal.tables.output.destination import Destination
from tests.tools import TESTS

RUN = "run in.parquet --targets targets.csv"
RELEASED = TESTS / "formats" / "1" / "output"
OUTPUTS = [
    ("--output out.csv", "out.csv.summary.json", "out.csv.summary.failed.json"),
    ("--output out.parquet --summary s.json", "s.json", "s.failed.json"),
    ("--output out --summary s.json", "s.json", "s.failed.json"),
    ("--output out", "out/_summary.json", "out.summary.json"),
]


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refuses(cli, line, complaint):
    before, outcome = contents(), cli(line)
    assert (outcome.status, complaint in outcome.err) == (2, True), outcome.err
    assert contents() == before


@pytest.mark.parametrize("name", ["part-mine.parquet", "part-00007.parquet"])
@pytest.mark.parametrize("listed", [True, False])
def test_a_part_that_distcal_did_not_write_is_spared(cli, table, name, listed):
    if listed:
        cli(f"{RUN} --output out")
    else:
        shutil.copytree(RELEASED, "out")
    # A user's copy of a part carries the tag too, so only a list can tell it apart.
    shutil.copy("out/part-00000.parquet" if listed else "in.parquet", f"out/{name}")
    refuses(cli, f"{RUN} --output out --overwrite", name)
    Path("out", name).rename(name)
    assert cli(f"{RUN} --output out --overwrite").status == 0
    assert distcal.Summary.read("out/_summary.json").output_parts == ["part-00000.parquet"]


@pytest.mark.parametrize("text", ["", "{}", '{"format_version": 1}', "[" * 5000], ids=len)
def test_another_program_s_summary_does_not_make_a_folder_ours(cli, table, text):
    Path("out").mkdir()
    Path("out/_summary.json").write_text(text)
    refuses(cli, f"{RUN} --output out --overwrite", "will not delete")


@pytest.mark.parametrize(
    ("flags", "name"),
    [("--summary mine.txt", "mine.txt"), ("", "out.csv.summary.json")],
)
def test_a_summary_replaces_only_a_summary_or_an_empty_file(cli, table, flags, name):
    Path(name).write_text("mine")
    refuses(cli, line := f"{RUN} --output out.csv --overwrite {flags}", "not a distcal summary")
    Path(name).write_text("")
    assert cli(line).status == 0


@pytest.mark.parametrize(
    "line",
    [
        f"{RUN} --output out --summary job.json",
        "evaluate in.parquet --output job.json",
        "fit in.parquet --label id --method temperature --model job.json",
    ],
)
def test_no_result_replaces_the_job_file(cli, table, line):
    Path("job.json").write_text("seed = 1")
    refuses(cli, f"{line} --config job.json --overwrite", "is the job file")
    with pytest.raises(distcal.InputError, match="is the job file"):
        distcal.read_job("job.json", report="./job.json")


@pytest.mark.parametrize("flags", [flags for flags, _, _ in OUTPUTS])
def test_what_is_replaced_keeps_its_mode_and_group(cli, table, flags):
    def access():
        return {p: (stat.S_IMODE(p.stat().st_mode), p.stat().st_gid) for p in Path().rglob("*")}

    line = f"{RUN} {flags} --report r.html --overwrite"
    cli(line)
    group = 12345 if os.geteuid() == 0 else max(os.getgroups(), default=-1)
    for path in Path().rglob("*"):
        os.chown(path, -1, group)
        path.chmod(0o750 if path.is_dir() else 0o600)
    before = access()
    assert cli(f"{line} --weight w").status == 0
    assert access() == before


@pytest.mark.parametrize(
    "failure", ["--order strict --min-spread 1", "--solver dykstra --max-iter 1"]
)
@pytest.mark.parametrize(("flags", "kept", "attempt"), OUTPUTS)
def test_a_failed_rerun_leaves_the_pair_as_it_was(cli, table, flags, kept, attempt, failure):
    cli(f"{RUN} {flags}")
    before = contents()
    for _ in range(2):
        outcome = cli(f"{RUN} {flags} --overwrite {failure}")
        assert (outcome.status in (3, 4), attempt in outcome.out) == (True, True)
    assert before.items() < contents().items()
    assert distcal.Summary.read(kept).converged
    assert not distcal.Summary.read(attempt).converged
    assert "Reused" in cli(f"{RUN} {flags} --reuse").out
    assert contents() == before
    cli(f"{RUN} {flags} --overwrite {failure}")
    cli(f"{RUN} {flags} --overwrite")
    assert contents().keys() == before.keys()


def test_a_replaced_output_s_summary_goes_with_it(cli, table):
    cli(f"{RUN} --output out.csv")
    cli(f"{RUN} --output out.csv --weight w --summary s.json --overwrite")
    assert not Path("out.csv.summary.json").exists()


def overtaken(monkeypatch, path, first, second):
    """Start `second` as `first` is about to rename onto `path`, and return its error."""
    replace, rival = Path.replace, []

    def pause(source, target):
        if target == path and not rival:
            rival.append(None)
            rival.append(pool.submit(second))
            wait(rival[1:], timeout=0.3)  # It runs to its end, unless a lock holds it back.
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", pause)
    with ThreadPoolExecutor(1) as pool:
        first()
    return rival[1].exception()


@pytest.mark.parametrize(
    ("overwrite", "at"), [(False, "out.csv"), (True, "out.csv"), (True, "out.csv.summary.json")]
)
def test_two_jobs_publish_one_at_a_time(tmp_path, monkeypatch, overwrite, at):
    destination = Destination(tmp_path / "out.csv", None, overwrite)
    stored = json.loads((RELEASED / "_summary.json").read_text())

    def job(name):
        (tmp_path / name).write_text(name)
        destination.publish(tmp_path / name, stored | {"job_key": name})

    error = overtaken(monkeypatch, tmp_path / at, partial(job, "first"), partial(job, "second"))
    assert error is None if overwrite else isinstance(error, distcal.InputError)
    winner = "second" if overwrite else "first"
    assert destination.output.read_text() == destination.stored_summary()["job_key"] == winner
    assert not list(tmp_path.glob(".*"))


def test_of_two_jobs_that_write_one_model_or_report_one_is_refused(tmp_path, monkeypatch):
    file = SingleFile(tmp_path / "m.json", "--model", overwrite=False)
    error = overtaken(monkeypatch, file.path, partial(file.write, b"1"), partial(file.write, b"2"))
    assert isinstance(error, distcal.InputError)
    assert file.path.read_bytes() == b"1"


def test_the_lock_file_of_a_killed_job_is_no_obstacle(cli, table):
    Path(".out.lock").touch()
    assert cli(f"{RUN} --output out").status == 0
    assert not Path(".out.lock").exists()

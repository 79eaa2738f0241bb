"""`reuse`: the same job succeeds again without writing, and no other job does."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import distcal
from distcal.execution.cluster import Cluster
from distcal.job import files
from tests import samples


def run(output="out", input="in.parquet", **options):
    return distcal.run(input, "targets.csv", output, reuse=True, **options)


def everything():
    return {path: path.stat().st_mtime_ns for path in [Path(), *Path().rglob("*")]}


@pytest.mark.parametrize("output", ["out", "out.csv", "out.parquet"])
def test_the_same_job_writes_nothing_and_starts_no_cluster(table, monkeypatch, output):
    first = distcal.run("in.parquet", "targets.csv", output)
    shutil.copy("in.parquet", "same.parquet")
    before = everything()
    monkeypatch.setattr(Cluster, "runner", None)
    again = run(output, "same.parquet", overwrite=True, workers=2, checkpoint="saved")
    assert everything() == before
    assert again.warnings[0].startswith(f"Reused {output}")
    assert again.reused
    assert replace(again, warnings=again.warnings[1:], reused=False) == first


def other_ids(table):
    table.assign(id=table["id"].to_numpy()[::-1]).to_parquet("in.parquet")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (other_ids, {}),
        (lambda _: samples.write_targets(Path("targets.csv"), [25] * 4), {}),
        (lambda _: None, {"ties": "equal"}),
        (lambda _: Path("out/part-00000.parquet").unlink(), {}),
    ],
)
def test_another_job_or_a_damaged_output_is_not_reused(table, change, options):
    first, options = run(order="strict"), {"order": "strict"} | options
    change(table)
    with pytest.raises(distcal.InputError, match="--overwrite"):
        run(**options)
    second = run(overwrite=True, **options)
    assert (second.warnings, second.seconds == first.seconds) == ([], False)


def test_another_build_is_not_reused(table, monkeypatch):
    run()
    monkeypatch.setattr(files, "BUILD", "99")
    assert run(overwrite=True).warning_codes == ["order_relaxed"]


def test_a_large_input_that_keeps_its_size_and_date_is_still_seen_to_change(table, monkeypatch):
    monkeypatch.setattr(files, "_MOST_BYTES_READ", 0)
    run(input="in.csv")
    assert "Reused" in run(input="in.csv").warnings[0]
    path, status = Path("in.csv"), Path("in.csv").stat()
    path.write_text(path.read_text().replace("\n0030,", "\n9930,"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run(input="in.csv", overwrite=True).warning_codes == ["order_relaxed"]


def test_a_summary_vouches_for_no_file_that_another_job_has_replaced(table):
    run("out.csv", summary="first.json")
    run("out.csv", summary="second.json", weight="w", overwrite=True)
    with pytest.raises(distcal.InputError, match="--overwrite"):
        run("out.csv", summary="first.json")


def test_an_unconverged_output_is_reused_only_by_a_job_that_would_keep_it(table):
    run(order="strict", min_spread=1, keep_unconverged=True)
    again = run(order="strict", min_spread=1, keep_unconverged=True)
    assert (again.exit_status, again.warnings[0][:6]) == (4, "Reused")
    same = {"order": "strict", "min_spread": 1, "keep_unconverged": True, "reuse": True}
    assert "would be reused" in distcal.plan("in.parquet", "targets.csv", "out", **same).warnings[0]
    with pytest.raises(distcal.InputError, match="--overwrite"):
        run(order="strict", min_spread=1)


def test_a_missing_copy_of_the_summary_is_supplied(table):
    first = run()
    run(summary="logs/s.json")
    assert distcal.Summary.read("logs/s.json") == first


def test_a_plan_says_that_the_output_would_be_reused(table):
    run()
    plan = distcal.plan("in.parquet", "targets.csv", "out", reuse=True)
    assert "would be reused" in plan.warnings[0]


def test_another_runs_copy_of_the_summary_is_not_left_to_stand_for_the_output(table):
    run(summary="s.json", weight="w")
    second = run(overwrite=True)
    with pytest.raises(distcal.InputError, match=r"s\.json exists"):
        run(summary="s.json")
    with pytest.raises(distcal.InputError, match="would change the input"):
        run(summary="targets.csv", overwrite=True)
    assert "Reused" in run(summary="s.json", overwrite=True).warnings[0]
    assert distcal.Summary.read("s.json") == second


def test_the_record_of_a_failed_attempt_goes_when_the_output_is_reused(table):
    run()
    run(order="strict", min_spread=1, overwrite=True)
    assert distcal.Summary.read("out.summary.json").status == "flattened"
    run()
    assert not Path("out.summary.json").exists()


def test_a_report_is_kept_only_if_it_is_of_the_reused_output(table):
    table.assign(truth=["a", "b"] * 30).to_parquet("in.parquet")
    run(report="r.html")
    before, page = everything(), Path("r.html").read_text()
    run(report="r.html", overwrite=True)
    assert everything() == before

    run(report="r.html", label="truth", overwrite=True)
    assert Path("r.html").read_text().count("Brier") > page.count("Brier")
    run(report="r.html", order="strict", min_spread=1, overwrite=True)  # which writes no output
    failed = Path("r.html").read_text()
    with pytest.raises(distcal.InputError, match=r"r\.html exists"):
        run(report="r.html")
    assert "Reused" in run(report="r.html", overwrite=True).warnings[0]
    assert Path("r.html").read_text().count("flattened") < failed.count("flattened")


def test_an_output_whose_name_has_many_bytes_is_written_and_reused(table):
    assert run(name := "表" * 79).converged
    assert run(name).reused

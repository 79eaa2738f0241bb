"""`--dry-run`, memory limits and `distcal synth`."""

import re
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal.api import synth
from distcal.execution import cluster, placement
from distcal.execution.runner import InlineRunner, Resources
from distcal.execution.sizing import IDLE_WORKER, limits_for, require_tasks_fit
from distcal.probabilities import planning
from distcal.solvers import methods, sample
from distcal.tables.formats import parquet_source
from tests import samples

RUN = "run in.parquet --targets targets.csv --output deep/out"


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, table):
    before = sorted(Path().rglob("*"))
    outcome = cli(f"{RUN} --dry-run --checkpoint saved --scratch spill")
    assert outcome.status == 0
    for words in (
        "60 rows (about 60 distinct)",
        "merge identical rows",
        "one task",
        "memory",
        "disk",
    ):
        assert words in outcome.out
    assert sorted(Path().rglob("*")) == before


def test_a_dry_run_checks_the_rows(cli, table):
    table.assign(p_a=np.nan).to_parquet("in.parquet")
    assert cli(f"{RUN} --dry-run").status == 2


def test_partitions_follow_memory_and_width_but_not_the_number_of_workers():
    def rows(memory, row_bytes=40, slots=1, workers=2):
        resources = Resources(memory, slots, 1, workers)
        limits = limits_for(distcal.Options(), 4, row_bytes, resources)
        require_tasks_fit(limits, limits.partition_rows, resources)
        return limits.partition_rows

    assert rows(None) == rows(3 * 10**9) == rows(50 * 10**9, workers=40) == 2**20
    assert rows(6 * 10**8) < rows(10**9) <= 2**20
    assert rows(3 * 10**9, row_bytes=4000) < rows(3 * 10**9, slots=16) < 2**20


@pytest.fixture
def small_workers(monkeypatch):
    """Tasks run in this process, as if on a worker with 10 MB to spare."""

    def runner(self, large, scratch):
        inline = InlineRunner()
        inline.resources = Resources(IDLE_WORKER + 10**7, 1, 1, 1)
        return nullcontext(inline)

    monkeypatch.setattr(cluster.Cluster, "runner", runner)


@pytest.mark.usefixtures("small_workers")
def test_a_plan_that_cannot_fit_is_refused_with_both_figures(cli):
    cli("synth made --rows 100000")
    outcome = cli("run made/table --targets made/targets.csv --output out --partition-rows 100000")
    assert outcome.status == 2
    assert re.search(
        r"need about 38\d\.\d MB .* 360.0 MB.*--partition-rows.*--memory-limit", outcome.err
    )
    assert "reading" not in outcome.err


def test_a_disk_too_small_is_refused_with_both_figures(cli, table, monkeypatch):
    monkeypatch.setattr(planning, "free_bytes", lambda path: 1000)
    outcome = cli(RUN)
    assert outcome.status == 2
    assert "The output needs about" in outcome.err
    assert "1.0 kB free" in outcome.err
    assert not Path("deep").exists()


@pytest.mark.usefixtures("small_workers")
def test_a_table_streams_in_the_memory_planned_and_reads_other_columns_once(tmp_path, monkeypatch):
    monkeypatch.setattr(synth, "_PART_VALUES", 40_000)
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    monkeypatch.setattr(sample, "_FIRST_ROWS", 2000)
    table, targets = distcal.synth(tmp_path / "made", 1_000_000)
    ids_read, read = [], parquet_source.ParquetPiece.read

    def counting(piece, columns):
        ids_read.append(piece.rows * ("id" in columns))
        return read(piece, columns)

    monkeypatch.setattr(parquet_source.ParquetPiece, "read", counting)
    distcal.run(table, targets, tmp_path / "compiling", gap=0.3, order="strict")
    assert sum(ids_read) == 1_000_000
    tracemalloc.start()
    summary = distcal.run(table, targets, tmp_path / "out", gap=0.3, order="strict")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary.status, summary.solver) == ("converged", "sample")
    assert peak < 16e6  # The scores alone are 32 MB.


def test_synth_is_seeded_and_prints_a_command_that_works(cli):
    flags = "--rows 600 --classes 3 --distinct 20 --strata 4 --weights"
    suggestion = cli(f"synth a {flags}").out.splitlines()[-1]
    cli(f"synth b {flags}")
    cli(f"synth c {flags} --seed 1")
    first, same, other = (Path(name, "table/part-00000.parquet").read_bytes() for name in "abc")
    assert first == same != other
    table = pd.read_parquet("a/table")
    assert (len(table), table["p_c0"].nunique(), table["stratum"].nunique()) == (600, 20, 4)
    assert cli(suggestion.removeprefix("distcal")).status == 0
    assert cli("synth a --rows 5").status == cli("synth d --rows 0").status == 2


@pytest.mark.parametrize(
    ("p", "options"),
    [
        (samples.softmax(200), {"order": "strict"}),
        (samples.softmax(6000), {"distance": "euclidean", "bands": 20, "gap": 5e-4}),
        (samples.softmax(3000), {"order": "strict", "partition_rows": 1500, "gap": 0.01}),
        (samples.softmax(6000).round(2), {"order": "strict", "partition_rows": 3000, "gap": 0.01}),
    ],
)
def test_a_dry_run_names_the_solvers_that_run_tries(tmp_path, monkeypatch, p, options):
    monkeypatch.setattr(methods, "_CUTS_PAY_ROWS", 5000)
    monkeypatch.setattr(methods, "_NEWTON_CUTS", 0)
    monkeypatch.setattr(cluster.Cluster, "runner", lambda *_: nullcontext(InlineRunner()))
    samples.frame(p).to_parquet(tmp_path / "in.parquet")
    job = tmp_path / "in.parquet", samples.write_targets(tmp_path / "t.csv"), tmp_path / "out"
    steps = " ".join(distcal.plan(*job, **options).steps)
    tried = distcal.run(*job, max_iter=20, **options).path
    assert len(tried) > 2
    assert all(solver.words in steps for solver in methods.SOLVERS if solver.name in tried)
    assert ("cuts" in steps) == ("cuts" in tried)


def test_the_time_follows_the_work_and_the_plan_names_the_batches(cli):
    files = distcal.synth("in", 30_000, strata=600)
    raked, banded, strict = (
        distcal.plan(*files, "out", by="stratum", **options).seconds
        for options in (
            {"method": "rake"},
            {"bands": 10, "gap": 0.01},
            {"order": "strict", "gap": 0.01},
        )
    )
    assert 0 < raked < banded < strict
    outcome = cli(f"run {files[0]} --targets {files[1]} --by stratum --output out --dry-run")
    assert re.search(r"^time +roughly \d+ s$", outcome.out, re.MULTILINE)
    assert "rows together" in outcome.out


def test_the_plan_and_the_run_count_rows_of_different_strata_as_distinct(tmp_path):
    """Ten distinct rows in each of 600 strata are too many for the tightest default gap."""
    table = samples.frame(np.tile(samples.softmax(10), (600, 1)))
    table.assign(g=np.arange(6_000) // 10).to_parquet(tmp_path / "in.parquet")
    totals = {g: dict(zip(samples.CLASSES, samples.SHARES, strict=True)) for g in range(600)}
    steps = distcal.plan(tmp_path / "in.parquet", totals, tmp_path / "out", by="g").steps
    assert any("rows together" in step for step in steps)
    assert not any("qp" in step for step in steps)

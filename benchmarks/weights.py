"""Raking a survey to four margins. Run as: python -m benchmarks.weights COMMAND

It writes to the temporary folder: about 13 GB for 100 million rows.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import click
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from distributed import Client

import distcal
from benchmarks.cluster import Usage, peak_memory, workers, workspace
from benchmarks.common import timed
from distcal.kernels.hashing import hash_rows

LEVELS = {"age": 6, "sex": 2, "education": 5, "state": 51}
POPULATION, ROWS_A_FILE = 330e6, 1_000_000
MISSING = {"age": 0.02, "education": 0.08}
JOBS: dict[str, dict[str, Any]] = {"people": {}, "households": {"household": "household"}}

# Each script prints the processor time that its work takes, with the table already in memory.
READ = """
suppressMessages(library(survey))
sample <- read.csv("sample.csv", stringsAsFactors = TRUE)
known <- read.csv("margins.csv")
names <- unique(known$variable)
totals <- lapply(names, function(n) setNames(known[known$variable == n, -1], c(n, "Freq")))
"""
RAKE = """
cat(sum(system.time({
  design <- svydesign(ids = ~1, weights = ~w, data = sample)
  raked <- rake(design, lapply(names, reformulate), totals, list(maxit = 100, epsilon = 1e-9))
})[1:2]))
writeBin(as.numeric(weights(raked)), "results.bin")
"""
JACKKNIFE = """
cat(sum(system.time({
  design <- svydesign(ids = ~psu, strata = ~stratum, weights = ~w, data = sample)
  replicates <- as.svrepdesign(design, type = "JKn", mse = TRUE)
  raked <- rake(replicates, lapply(names, reformulate), totals, list(epsilon = 1e-5), FALSE)
  means <- svymean(~income + vote, raked)
})[1:2]))
writeBin(as.numeric(c(coef(means), SE(means))), "results.bin")
"""

main = click.Group(help=__doc__)


def sample(rows: int, seed: int) -> pa.Table:
    """Each column is tied to a trait that all share, and its levels are unevenly filled."""
    random = np.random.default_rng(seed)
    trait, columns = random.random(rows), {}
    for name, count in LEVELS.items():
        mixed = np.where(random.random(rows) < 0.3, trait, random.random(rows))
        codes = (count * mixed**1.3).astype(np.int32)
        columns[name] = pa.array(_labels(name)).take(codes)
    return pa.table(
        {"id": np.arange(rows) + seed * rows, **columns, "w": random.lognormal(0, 0.4, rows)}
    )


def margins() -> pd.DataFrame:
    lines = [
        (name, label, POPULATION / count)
        for name, count in LEVELS.items()
        for label in _labels(name)
    ]
    return pd.DataFrame(lines, columns=["variable", "level", "total"])


def _labels(name: str) -> list[str]:
    return [f"{name}_{k:02}" for k in range(LEVELS[name])]


def _as_collected(first: int, rows: int, of: int) -> pa.Table:
    """Some rows of a table, with answers missing and households of 1 to 4 strewn through it."""
    table, random = sample(rows, first // ROWS_A_FILE), np.random.default_rng([first, 1])
    place = (first + np.arange(rows)) * 982_451_653 % of  # a prime, so each place comes once
    household = place // 10 * 4 + np.array([0, 1, 1, 2, 2, 2, 3, 3, 3, 3])[place % 10]
    mixed = hash_rows(household[None].astype(np.float64))
    where, size = (mixed >> np.uint64(32)) / 2**32, (mixed & np.uint64(2**32 - 1)) / 2**32
    columns = dict(zip(table.column_names, table.columns, strict=True)) | {
        "state": pa.array(_labels("state")).take((LEVELS["state"] * where**1.3).astype(np.int32)),
        "w": np.exp(1.4 * size),
        "household": household,
    }
    for name, part in MISSING.items():
        columns[name] = pc.if_else(random.random(rows) < part, None, columns[name])
    return pa.table(columns)


def _saved(folder: Path, rows: int) -> Path:
    if not folder.exists():
        folder.mkdir(parents=True)
        for k, first in enumerate(range(0, rows, ROWS_A_FILE)):
            part = _as_collected(first, min(ROWS_A_FILE, rows - first), rows)
            pq.write_table(part, folder / f"part-{k:05}.parquet")
    return folder


def _seconds(job: str, table: Path, output: Path, client: Client) -> float:
    """A copy is Dask reading the table and writing it back with one float column more."""

    def work() -> None:
        if job == "copy":
            frame = dd.read_parquet(table)
            more = frame.assign(calibrated_weight=frame["w"] * 0.7)
            more.to_parquet(output, write_index=False, compute_kwargs={"scheduler": client})
            return
        summary = distcal.weights(table, margins(), output, weight="w", client=client, **JOBS[job])
        if not summary.converged:
            raise RuntimeError(f"the status is {summary.status}, so these figures do not stand")

    os.sync()  # Neither side should wait for the other's writes.
    seconds, _ = timed(work)
    shutil.rmtree(output)
    return seconds


@main.command()
@click.argument("sizes", nargs=-1, type=int)
@click.option("--job", "jobs", multiple=True, default=list(JOBS), type=click.Choice(list(JOBS)))
@click.option("--runs", default=3, show_default=True)
@click.option("--data", type=click.Path(path_type=Path), help="Keep the tables here, to reuse.")
def copies(sizes: tuple[int, ...], jobs: tuple[str, ...], runs: int, data: Path | None) -> None:
    """On two workers at each number of rows: the median in copies, and peak memory."""
    with workspace() as folder, workers() as client:
        output, warm = folder / "out", _saved((data or folder) / "warm", 2 * ROWS_A_FILE)
        for job in "copy", *jobs:
            _seconds(job, warm, output, client)
        for rows in sizes:
            table, medians = _saved((data or folder) / str(rows), rows), {}
            for part in table.iterdir():  # No job should wait for the disk.
                part.read_bytes()
            for job in *jobs, "copy":
                Usage(client)  # It forgets the peak so far.
                medians[job] = median(_seconds(job, table, output, client) for _ in range(runs))
                print(
                    f"{rows:,} rows, {job}: {medians[job]:.1f} s, {peak_memory(client)}", flush=True
                )
            for job in jobs:
                print(f"  {job}: {medians[job] / medians['copy']:.2f} copies", flush=True)


@main.command()
@click.option("--rows", default=1_000_000, show_default=True)
@click.option("--rscript", default="Rscript", show_default=True, help="One that has survey.")
def jackknife(rows: int, rscript: str) -> None:
    """A mean and three shares, from 200 PSUs in 50 strata. It is timed as `against-r` is."""
    table, known, random = sample(rows, 0).to_pandas(), margins(), np.random.default_rng(1)
    table["psu"] = random.integers(200, size=rows)
    table["stratum"] = table["psu"] // 4
    table["income"] = random.lognormal(10 + table["psu"] % 7 / 50, 0.6).round()
    table["vote"] = random.choice(["left", "none", "right"], rows)
    job: dict[str, Any] = {"make_replicates": "jackknife", "psu": "psu", "design_strata": "stratum"}
    job |= {"weight": "w", "estimate": ["income", "vote"]}
    distcal.weights(table[:20_000], known, **job)
    runs = [
        _in_process(lambda: distcal.weights(table, known, **job).attrs["distcal"]) for _ in range(3)
    ]
    ours, found = median(seconds for seconds, _ in runs), pd.DataFrame(runs[0][1]["estimates"])
    print(f"distcal: {ours:.2f} s", flush=True)
    theirs, expected = _in_r(JACKKNIFE, table, known, rscript)
    apart = np.abs(np.concatenate([found["mean"], found["mean_se"]]) / expected - 1).max()
    print(
        f"R: {theirs:.0f} s, so distcal is {theirs / ours:.0f} times as fast. The estimates and "
        f"their standard errors differ by at most {apart:.1e} of themselves."
    )


def _in_process(work: Callable[[], Any]) -> tuple[float, Any]:
    """Its processor time, over all threads, and its result."""
    began, result = time.process_time(), work()
    return time.process_time() - began, result


def _in_r(script: str, table: pd.DataFrame, known: pd.DataFrame, rscript: str) -> tuple[float, Any]:
    with workspace() as folder:
        table.to_csv(folder / "sample.csv", index=False)
        known.to_csv(folder / "margins.csv", index=False)
        (folder / "job.R").write_text(READ + script)
        seconds = float(subprocess.check_output([rscript, "job.R"], cwd=folder))
        return seconds, np.fromfile(folder / "results.bin")


@main.command("against-r")
@click.option("--rows", default=1_000_000, show_default=True)
@click.option("--rscript", default="Rscript", show_default=True, help="One that has survey.")
def against_r(rows: int, rscript: str) -> None:
    """In one process, on a table in memory. Neither side's start-up or reading is timed."""
    table, known = sample(rows, 0).to_pandas(), margins()
    distcal.weights(table[:10_000], known, weight="w")
    theirs, expected = _in_r(RAKE, table, known, rscript)
    print(f"R's svydesign and rake: {theirs:.1f} s")
    factors = table.astype(dict.fromkeys(LEVELS, "category"))
    for kind, frame in ("categories, as R has them", factors), ("text", table):
        ours, found = _in_process(lambda: distcal.weights(frame, known, weight="w"))  # noqa: B023
        apart = np.abs(found["calibrated_weight"] / expected - 1).max()
        print(
            f"distcal, from {kind}: {ours:.2f} s, so {theirs / ours:.0f} times as fast. The "
            f"weights differ by at most {apart:.1e} of themselves."
        )


if __name__ == "__main__":
    main()

"""Raking a survey to four margins. Run as: python -m benchmarks.weights COMMAND

It writes to the temporary folder: about 4 GB for 100 million rows.
"""

import os
import shutil
import subprocess
from pathlib import Path

import click
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

import distcal
from benchmarks.cluster import peak_memory, workers, workspace
from benchmarks.common import timed

LEVELS = {"age": 6, "sex": 2, "education": 5, "state": 51}
POPULATION, ROWS_A_FILE = 330e6, 1_000_000

# It prints the seconds that svydesign and rake take, with the table already in memory.
RAKE = """
suppressMessages(library(survey))
sample <- read.csv("sample.csv", stringsAsFactors = TRUE)
known <- read.csv("margins.csv")
names <- unique(known$variable)
totals <- lapply(names, function(n) setNames(known[known$variable == n, -1], c(n, "Freq")))
cat(system.time({
  design <- svydesign(ids = ~1, weights = ~w, data = sample)
  raked <- rake(design, lapply(names, reformulate), totals, list(maxit = 100, epsilon = 1e-9))
})[["elapsed"]])
writeBin(as.numeric(weights(raked)), "weights.bin")
"""

main = click.Group(help=__doc__)


def sample(rows: int, seed: int, as_text: bool = True) -> pa.Table:
    """Each column is tied to a trait that all share, and its levels are unevenly filled."""
    random = np.random.default_rng(seed)
    trait, columns = random.random(rows), {}
    for name, count in LEVELS.items():
        mixed = np.where(random.random(rows) < 0.3, trait, random.random(rows))
        codes = (count * mixed**1.3).astype(np.int32)
        columns[name] = pa.array(_labels(name)).take(codes) if as_text else codes
    return pa.table(
        {"id": np.arange(rows) + seed * rows, **columns, "w": random.lognormal(0, 0.4, rows)}
    )


def margins(as_text: bool = True) -> pd.DataFrame:
    lines = [
        (name, label if as_text else code, POPULATION / count)
        for name, count in LEVELS.items()
        for code, label in enumerate(_labels(name))
    ]
    return pd.DataFrame(lines, columns=["variable", "level", "total"])


def _labels(name: str) -> list[str]:
    return [f"{name}_{k:02}" for k in range(LEVELS[name])]


def _saved(folder: Path, rows: int, as_text: bool) -> Path:
    folder.mkdir()
    for k, first in enumerate(range(0, rows, ROWS_A_FILE)):
        part = sample(min(ROWS_A_FILE, rows - first), k, as_text)
        pq.write_table(part, folder / f"part-{k:05}.parquet")
    return folder


def _time_copy(table: Path, output: Path, client: Client) -> float:
    """Dask reading the table and writing it back with one float column more."""

    def copy() -> None:
        frame = dd.read_parquet(table)
        more = frame.assign(calibrated_weight=frame["w"] * 0.7)
        more.to_parquet(output, write_index=False, compute_kwargs={"scheduler": client})

    os.sync()  # Neither side should wait for the other's writes.
    seconds, _ = timed(copy)
    shutil.rmtree(output)
    return seconds


def _time_weights(table: Path, output: Path, client: Client, as_text: bool) -> float:
    os.sync()
    seconds, summary = timed(
        lambda: distcal.weights(table, margins(as_text), output, weight="w", client=client)
    )
    if not summary.converged:
        raise RuntimeError(f"the status is {summary.status}, so these figures do not stand")
    shutil.rmtree(output)
    return seconds


@main.command()
@click.argument("sizes", nargs=-1, type=int)
@click.option("--codes", is_flag=True, help="Store the levels as integers, and not as text.")
def copies(sizes: tuple[int, ...], codes: bool) -> None:
    """On two workers at each number of rows, in copies and peak memory."""
    for rows in sizes:
        with workspace() as folder, workers() as client:
            warm = _saved(folder / "warm", 2 * ROWS_A_FILE, not codes)
            _time_weights(warm, folder / "out", client, not codes)
            table = _saved(folder / "in", rows, not codes)
            ours = _time_weights(table, folder / "out", client, not codes)
            memory = peak_memory(client)
            _time_copy(warm, folder / "out", client)
            copy = _time_copy(table, folder / "out", client)
        print(
            f"{rows:,} rows: {ours:.1f} s, {memory}; a copy takes {copy:.1f} s, so "
            f"{ours / copy:.2f} copies"
        )


@main.command("against-r")
@click.option("--rows", default=1_000_000, show_default=True)
@click.option("--rscript", default="Rscript", show_default=True, help="One that has survey.")
def against_r(rows: int, rscript: str) -> None:
    """In one process, on a table in memory. Neither side's start-up or reading is timed."""
    table, known = sample(rows, 0).to_pandas(), margins()
    distcal.weights(table[:10_000], known, weight="w")
    with workspace() as folder:
        table.to_csv(folder / "sample.csv", index=False)
        known.to_csv(folder / "margins.csv", index=False)
        (folder / "rake.R").write_text(RAKE)
        theirs = float(subprocess.check_output([rscript, "rake.R"], cwd=folder))
        expected = np.fromfile(folder / "weights.bin")
    print(f"R's svydesign and rake: {theirs:.1f} s")
    factors = table.astype(dict.fromkeys(LEVELS, "category"))
    for kind, frame in ("categories, as R has them", factors), ("text", table):
        ours, found = timed(lambda: distcal.weights(frame, known, weight="w"))  # noqa: B023
        apart = np.abs(found["calibrated_weight"] / expected - 1).max()
        print(
            f"distcal, from {kind}: {ours:.2f} s, so {theirs / ours:.0f} times as fast. The "
            f"weights differ by at most {apart:.1e} of themselves."
        )


if __name__ == "__main__":
    main()

"""Sweeps across two workers, and strata beside Clarabel. Run as: python -m benchmarks.scale NAME"""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq

import distcal
from benchmarks.against_qp import time_clarabel
from benchmarks.cluster import peak_memory, time_copy, time_run, workers, workspace
from benchmarks.common import timed
from benchmarks.tables import TABLES
from distcal.execution.dask_runner import DaskRunner
from distcal.execution.disk_cache import DiskCache
from distcal.execution.grouping import ShuffledGrouping
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import Limits

main = click.Group(help=__doc__)


class _Enough(Exception):
    pass


def _watch_sweeps(
    files: tuple[Path, Path], sweeps: int, watch: Callable[[int], None], **options: Any
) -> None:
    """Call `watch` with the sweeps done, each time that the solver reports."""

    def note(progress: distcal.Progress) -> None:
        if progress.stage == f"solving with {options['solver']}" and progress.sweeps:
            watch(progress.sweeps)
            if progress.sweeps >= sweeps:
                raise _Enough

    with suppress(_Enough):
        distcal.run(*files, files[0].with_name("out"), gap=1e-8, progress=note, **options)


@main.command()
@click.option("--rows", default=10_000_000, show_default=True)
def sweeps(rows: int) -> None:
    """A sweep across the cluster, in copies, with its share of the bounds and the saves."""
    with workspace() as folder, workers(2, "1500MB") as client:
        files = distcal.synth(folder / "in", rows)
        copy = statistics.median(time_copy(files[0], folder, client) for _ in range(3))
        for solver in "admm", "dykstra":
            seen: dict[int, float] = {}
            watch = partial(_note_time, seen)
            _watch_sweeps(files, 40, watch, client=client, solver=solver)
            each = (seen[40] - seen[20]) / 20
            print(f"{solver}: {each:.2f} s, {each / copy:.2f} copies, {peak_memory(client)}")


def _note_time(seen: dict[int, float], sweeps: int) -> None:
    seen[sweeps] = time.perf_counter()


@main.command()
def waiting() -> None:
    """ADMM forced across three partitions of 2,000 rows, where nearly all the time is Dask's."""
    with workspace() as folder, workers() as client:
        files = distcal.synth(folder / "in", 6_000)
        time_run(*files, folder, client=client, solver="admm", partition_rows=2_000)


@main.command()
@click.option("--limit", default=3_000, show_default=True)
def scheduler(limit: int) -> None:
    """The scheduler's tasks and memory over many sweeps. It runs in this process."""
    with workspace() as folder, workers() as client:

        def report(sweeps: int) -> None:
            tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"sweep {sweeps}: {megabytes:.1f} MB, {tasks} tasks", flush=True)

        files = distcal.synth(folder / "in", 20_000)
        _watch_sweeps(files, limit, report, client=client, solver="admm", partition_rows=12_000)


@main.command()
def shuffle() -> None:
    """Bringing each of 300 strata's rows together, by our shuffle and by Dask's P2P."""
    with workspace() as folder, workers() as client:
        TABLES["counties"].write(folder, client)
        files, names = sorted((folder / "table").iterdir()), [f"p_c{j}" for j in range(4)]
        sizes = np.bincount(pd.read_parquet(files, columns=["stratum"]).stratum)

        def ours() -> None:
            parts, limits = (
                Partitions[Path](DaskRunner(client), files),
                Limits(1 << 20, 2_500_000, 0),
            )
            strata = parts.view(_read, ["stratum"], np.uint32).view(np.ravel)
            grouping = ShuffledGrouping(strata, sizes, limits, DiskCache(folder / "scratch"))
            grouping.gather(parts.view(_read, names, np.float64)).sum(np.size).get()

        def theirs() -> None:
            frame = dd.read_parquet(files, columns=["stratum", *names])
            bins = frame.shuffle("stratum", npartitions=32, shuffle_method="p2p")
            bins.map_partitions(lambda own: len(own.sort_values("stratum"))).compute(
                scheduler=client
            )

        for way in ours, theirs:
            print(f"{way.__name__}: {statistics.median(timed(way)[0] for _ in range(3)):.1f} s")


def _read(file: Path, names: list[str], kind: type) -> np.ndarray:
    return np.array([own.to_numpy() for own in pq.read_table(file, columns=names).columns], kind)


@main.command()
def strata() -> None:
    """1,000 strata of 1,000 rows, against a loop of Clarabel QPs timed on ten of them."""
    with workspace() as folder, workers() as client:
        table, targets = distcal.synth(folder / "in", 1_000_000, strata=1_000)
        for _ in range(2):  # The first run compiles the loop over small strata.
            ours = time_run(
                table, targets, folder, client=client, by=["stratum"], order="strict"
            ).seconds
        rows, totals = pd.read_parquet(table), pd.read_csv(targets)
    samples = [
        (
            np.array(rows[rows.stratum == s].filter(like="p_")),
            np.array(totals[totals.stratum == s].total),
        )
        for s in range(0, 1_000, 100)
    ]
    for label, gap in ("its defaults", None), ("the same gap", 1e-2):
        theirs = 1_000 * statistics.mean(time_clarabel(*sample, gap)[0] for sample in samples)
        print(f"Clarabel at {label}: {theirs:.0f} s for all, {theirs / ours:.0f} times as long")


if __name__ == "__main__":
    main()

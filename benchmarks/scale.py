"""Large tables on two workers. Run as: python -m benchmarks.scale COMMAND

They write to the temporary folder: about 12 GB for 100 million rows.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
from distributed import Client

import distcal
from benchmarks.against_qp import time_clarabel
from benchmarks.cluster import peak_memory, time_copy, time_run, two_workers, workspace

main = click.Group(help=__doc__)


@main.command()
@click.argument("sizes", nargs=-1, type=int)
@click.option("--distinct", type=int)
@click.option("--strata", type=int)
@click.option("--bands", type=int)
@click.option("--distance", default="euclidean")
@click.option("--gap", type=float)
def copies(
    sizes: tuple[int, ...], distinct: int | None, strata: int | None, **options: Any
) -> None:
    """Strict order, or bands, at each number of rows, in copies."""
    seconds = []
    for rows in sizes:
        with workspace() as folder:
            table, targets = distcal.synth(folder / "in", rows, distinct=distinct, strata=strata)
            with two_workers() as client:
                by = ["stratum"] if strata else None
                if options["bands"]:
                    _warm_up_bands(folder, client, options["distance"])
                summary = time_run(table, targets, folder, client=client, by=by, **options)
                seconds.append(summary.seconds)
                memory = peak_memory(client)
                copy = time_copy(table, folder, client)
        print(f"  {memory}; a copy takes {copy:.1f} s, so {seconds[-1] / copy:.2f} copies")
    print(f"last size over first: {seconds[-1] / seconds[0]:.1f} times the time")


def _warm_up_bands(folder: Path, client: Client, distance: Any) -> None:
    """So that their kernels are not compiled in the timed run."""
    table, targets = distcal.synth(folder / "warm", 40_000)
    settings: dict[str, Any] = {"bands": 10, "partition_rows": 20_000, "gap": 0.1}
    distcal.run(
        table, targets, folder / "warm" / "out", client=client, distance=distance, **settings
    )


class _Enough(Exception):
    pass


def _watch_sweeps(rows: int, sweeps: int, watch: Callable[[int], None], **options: Any) -> None:
    """Call `watch` with the sweeps done, after each epoch of forced distributed `admm`."""

    def note(progress: distcal.Progress) -> None:
        if progress.stage == "solving with admm" and progress.sweeps:
            watch(progress.sweeps)
            if progress.sweeps >= sweeps:
                raise _Enough

    with workspace() as folder, suppress(_Enough):
        table, targets = distcal.synth(folder / "in", rows)
        distcal.run(
            table, targets, folder / "out", solver="admm", gap=1e-8, progress=note, **options
        )


@main.command()
@click.option("--rows", default=10_000_000, show_default=True)
def distributed(rows: int) -> None:
    """A distributed sweep under 1,500 MB a worker, with its share of the bounds and the saves."""
    with two_workers("1500MB") as client:
        seen: dict[int, float] = {}
        _watch_sweeps(rows, 40, lambda n: seen.update({n: time.perf_counter()}), client=client)
        ours = (seen[40] - seen[20]) / 20
        print(f"distcal: {ours:.2f} s a sweep, {peak_memory(client)}", flush=True)


@main.command()
@click.option("--limit", default=3_000, show_default=True)
def scheduler(limit: int) -> None:
    """The scheduler's tasks and memory over many sweeps. It runs in this process."""
    with two_workers() as client:

        def report(sweeps: int) -> None:
            tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"sweep {sweeps}: {megabytes:.1f} MB, {tasks} tasks", flush=True)

        _watch_sweeps(20_000, limit, report, client=client, partition_rows=12_000)


@main.command()
def strata() -> None:
    """1,000 strata of 1,000 rows, against a loop of Clarabel QPs timed on ten of them."""
    with workspace() as folder, two_workers() as client:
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


@main.command()
@click.argument("rows", type=int)
@click.argument("count", type=int)
def classes(rows: int, count: int) -> None:
    """Strict order on ROWS × COUNT classes."""
    with workspace() as folder, two_workers() as client:
        table, targets = distcal.synth(folder / "in", rows, classes=count)
        before = sum(client.run(time.process_time).values())
        seconds = time_run(table, targets, folder, client=client, order="strict").seconds
        busy = sum(client.run(time.process_time).values()) - before
        print(f"  {busy / seconds:.2f} cores busy, {peak_memory(client)}")


if __name__ == "__main__":
    main()

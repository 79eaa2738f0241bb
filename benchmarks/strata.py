"""Many strata on two workers, in copies. Run as: python -m benchmarks.strata [JOB]...

Rows are shuffled, stratum sizes are lognormal (sigma 1), and each stratum's totals are its own sums
times exp(0.2 × normal) for each class. `huge` writes about 15 GB to the temporary folder.
"""

import statistics
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from distributed import Client

import distcal
from benchmarks.cluster import peak_memory, time_copy, time_run, two_workers, workspace
from benchmarks.common import softmax_table

CLASSES, PART_ROWS = ["a", "b", "c", "d"], 1_000_000
ORDERS: dict[str, dict[str, Any]] = {
    "rake": {"method": "rake"},
    "bands": {"distance": "euclidean", "bands": 10},
    "kl": {"distance": "kl", "bands": 10},
    "strict": {"order": "strict"},
}
TABLES = {
    "counties": (10_000_000, 300, list(ORDERS)),
    "precincts": (4_000_000, 80_000, list(ORDERS)),
    "huge": (100_000_000, 3_000, ["bands"]),
}


def write_table(folder: Path, rows: int, strata: int) -> tuple[Path, Path]:
    rng = np.random.default_rng(0)
    sizes, sums = rng.lognormal(0, 1, strata), np.zeros((strata, len(CLASSES)))
    (folder / "table").mkdir(parents=True)
    for part, start in enumerate(range(0, rows, PART_ROWS)):
        p = softmax_table(min(PART_ROWS, rows - start), seed=part)
        stratum = rng.choice(strata, len(p), p=sizes / sizes.sum())
        np.add.at(sums, stratum, p)
        table = pd.DataFrame(p, columns=[f"p_{name}" for name in CLASSES])
        table = table.assign(id=np.arange(start, start + len(p)), stratum=stratum)
        table.to_parquet(folder / "table" / f"part-{part:05}.parquet")
    present = np.flatnonzero(sums.any(axis=1))
    moved = (sums * rng.lognormal(0, 0.2, sums.shape))[present]
    totals = moved * (sums[present].sum(axis=1) / moved.sum(axis=1))[:, None]
    lines = {"stratum": present.repeat(len(CLASSES)), "class": CLASSES * len(present)}
    pd.DataFrame(lines | {"total": totals.ravel()}).to_csv(folder / "targets.csv", index=False)
    return folder / "table", folder / "targets.csv"


def _tasks_run(client: Client) -> int:
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1)
def main(jobs: tuple[str, ...]) -> None:
    for job in jobs or ("counties", "precincts"):
        name, *chosen = job.split(":")
        rows, strata, orders = TABLES[name]
        with workspace() as folder, two_workers() as client:
            files = write_table(folder / "in", rows, strata)
            warm = write_table(folder / "warm", 60_000, 900)
            copy = statistics.median(time_copy(files[0], folder, client) for _ in range(3))
            for order in chosen or orders:
                options = {"client": client, "by": ["stratum"], **ORDERS[order]}
                loosely = options if order == "rake" else options | {"gap": 0.01}
                distcal.run(warm[0], warm[1], folder / f"warm-{order}", **loosely)
                plan = distcal.plan(*files, folder / "output", **options)
                print(f"{name}, {order}, planned to take {plan.seconds:.0f} s")
                before = _tasks_run(client)
                seconds = time_run(*files, folder, **options).seconds
                print(f"  {_tasks_run(client) - before:,} tasks", end=";")
                print(f" {peak_memory(client)}; {seconds / copy:.1f} copies of {copy:.1f} s")


if __name__ == "__main__":
    main()

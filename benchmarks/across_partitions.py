"""Full solves on two worker processes and several partitions, too long for the tests.

Run as: python -m benchmarks.across_partitions [--data FOLDER]
"""

from pathlib import Path
from typing import Any

import click
import pandas as pd
from distributed import Client, LocalCluster

import distcal
from benchmarks.common import SHARES, softmax_table


def report(name: str, table: Any, totals: Any, weights: str | None = None, **options: Any) -> None:
    result = distcal.calibrate(table, totals, weights, **options)
    sweeps = result.iterations + result.feasibility_sweeps
    print(
        f"{name}, {result.solver}, {result.partitions} partitions: {result.status}, "
        f"{sweeps} sweeps, {result.seconds:.0f} s, gap {result.gap:.1e}, "
        f"row error {result.max_row_error:.1e}, {result.order_violations} out of order",
        flush=True,
    )


@click.command(help=__doc__)
@click.option("--data", type=Path, help="A folder with nhanes_health and gss_party.")
def main(data: Path | None) -> None:
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        options = {"client": client, "solver": "dykstra", "partition_rows": 150}
        report("softmax 400 × 4", softmax_table(400), SHARES, None, **options)
        real = [("gss_party", "dykstra", None, 12_000), ("nhanes_health", "admm", "weight", 2_000)]
        for name, solver, weight, rows in real if data else []:
            table, totals = pd.read_parquet(f"{data}/{name}.parquet"), f"{data}/{name}.targets.csv"
            report(name, table, totals, weight, client=client, solver=solver, partition_rows=rows)


if __name__ == "__main__":
    main()

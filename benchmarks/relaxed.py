"""Every order on every real table. Run as: python -m benchmarks.relaxed --data FOLDER"""

from pathlib import Path
from typing import Any

import click
import pandas as pd

import distcal

ORDERS: list[dict[str, Any]] = [{}, {"bands": 100}, {"bands": 10}, {"slack": 1e-4}, {"penalty": 1}]


@click.command(help=__doc__)
@click.option("--data", required=True, type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    """The folder holds NAME.parquet and NAME.targets.csv for each table."""
    for targets in sorted(data.glob("*.targets.csv")):
        name = targets.name.removesuffix(".targets.csv")
        table = pd.read_parquet(data / f"{name}.parquet")
        for order in ORDERS:
            found = distcal.calibrate(table, targets, table.get("weight"), **order)
            print(
                f"{name} {order or 'strict'}: {found.status} by {found.solver}, "
                f"{found.iterations} + {found.feasibility_sweeps} sweeps, gap {found.gap:.1e}, "
                f"spread {found.spread_kept:.1%}, {found.seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()

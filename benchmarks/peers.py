"""What distcal is timed beside: Arrow copying the files, and raking written by hand in Polars."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.compute as pc
import pyarrow.parquet as pq
from distributed import Client


def copy_with_arrow(folder: Path, output: Path, client: Client) -> None:
    """The least that any job can cost: each file read, and written with a result for each class."""
    output.mkdir()
    client.gather(client.map(_copy_file, sorted((folder / "table").iterdir()), output=output))


def _copy_file(path: Path, output: Path) -> None:
    table = pq.read_table(path, use_threads=False)
    for name in [name for name in table.column_names if name.startswith("p_")]:
        table = table.append_column(f"q{name[1:]}", pc.multiply(table[name], 0.5))
    pq.write_table(table, output / path.name, use_dictionary=False)


def rake_with_polars(folder: Path, output: Path, client: Client) -> None:
    """Scale each stratum's classes and then each row, in memory, until shares are within 1e-9."""
    table = pl.read_parquet(folder / "table")
    totals = pd.read_csv(folder / "totals.csv").pivot(index="stratum", columns="class")["total"]
    wanted = totals.reindex(range(totals.index.max() + 1), fill_value=1.0).to_numpy()
    factors, strata = np.ones(wanted.shape), totals.index.to_numpy()
    while True:
        scaled = [
            pl.col(f"p_{name}") * pl.lit(pl.Series(own)).gather(pl.col("stratum"))
            for name, own in zip(totals, factors.T, strict=True)
        ]
        q = [
            (own / pl.sum_horizontal(scaled)).alias(f"q_{name}")
            for name, own in zip(totals, scaled, strict=True)
        ]
        raked = table.lazy().with_columns(q)
        sums = raked.group_by("stratum").agg(pl.col("^q_.*$").sum()).sort("stratum").collect()
        found = sums.drop("stratum").to_numpy()
        if (np.abs(found - wanted[strata]).max(axis=1) <= 1e-9 * found.sum(axis=1)).all():
            output.mkdir()
            return raked.collect().write_parquet(output / "table.parquet", compression="snappy")
        factors[strata] *= wanted[strata] / found


PEERS = {"arrow": copy_with_arrow, "polars": rake_with_polars}

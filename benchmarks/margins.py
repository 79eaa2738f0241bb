"""Three margins on two workers, in copies. Run as: python -m benchmarks.margins [ROWS] [ORDER]...

The table is that of `benchmarks.strata`, with 300 counties, and with 6 age bands and 2 sexes drawn
at random. Each level's totals are those of a hidden table, in which every level moves every class
by exp(0.2 × normal) for counties, and half that for the others.
"""

import statistics
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import distcal
from benchmarks.cluster import peak_memory, time_copy, time_run, two_workers, workspace
from benchmarks.common import softmax_table
from benchmarks.strata import CLASSES, ORDERS, PART_ROWS

LEVELS = {"county": (300, 1.0, 0.2), "age": (6, 0.0, 0.1), "sex": (2, 0.0, 0.1)}
"""How many there are, the sigma of their sizes, and that of their moves."""


def write_table(folder: Path, rows: int) -> tuple[Path, Path]:
    rng = np.random.default_rng(0)
    sizes = {name: rng.lognormal(0, sigma, count) for name, (count, sigma, _) in LEVELS.items()}
    moves = {name: rng.normal(0, sigma, (count, 4)) for name, (count, _, sigma) in LEVELS.items()}
    sums = {name: np.zeros_like(own) for name, own in moves.items()}
    (folder / "table").mkdir(parents=True)
    for part, start in enumerate(range(0, rows, PART_ROWS)):
        p = softmax_table(min(PART_ROWS, rows - start), seed=part)
        levels = {name: rng.choice(len(s), len(p), p=s / s.sum()) for name, s in sizes.items()}
        hidden = p * np.exp(sum(moves[name][own] for name, own in levels.items()))
        for name, own in levels.items():
            np.add.at(sums[name], own, hidden / hidden.sum(axis=1, keepdims=True))
        table = pd.DataFrame(p, columns=[f"p_{name}" for name in CLASSES])
        table = table.assign(id=np.arange(start, start + len(p)), **levels)
        table.to_parquet(folder / "table" / f"part-{part:05}.parquet")
    wide = pd.concat({name: pd.DataFrame(own, columns=CLASSES) for name, own in sums.items()})
    wide.rename_axis(["variable", "level"]).to_csv(folder / "margins.csv")
    return folder / "table", folder / "margins.csv"


@click.command(help=__doc__)
@click.argument("rows", default=10_000_000)
@click.argument("orders", nargs=-1)
def main(rows: int, orders: tuple[str, ...]) -> None:
    with workspace() as folder, two_workers() as client:
        (table, margins), warm = write_table(folder / "in", rows), write_table(folder / "w", 60_000)
        copy = statistics.median(time_copy(table, folder, client) for _ in range(3))
        for order in orders or ("rake", "kl"):
            options: dict[str, Any] = {"client": client, **ORDERS[order]}
            loosely = options if order == "rake" else options | {"gap": 0.01}
            distcal.run(warm[0], None, folder / f"warm-{order}", margins=warm[1], **loosely)
            plan = distcal.plan(table, None, folder / "output", margins=margins, **options)
            print(f"{order}, planned to take {plan.seconds:.0f} s")
            no_targets: Any = None
            seconds = time_run(table, no_targets, folder, margins=margins, **options).seconds
            print(f"  {peak_memory(client)}; {seconds / copy:.1f} copies of {copy:.1f} s")


if __name__ == "__main__":
    main()

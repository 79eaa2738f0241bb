"""What `--assign` and `--each` cost, in copies. Run as: python -m benchmarks.voters COMMAND

Each figure is a median of runs on two workers. The jobs that are compared take turns.
"""

import shutil
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from distributed import Client

import distcal
from benchmarks.cluster import Usage, time_copy, workers, workspace
from benchmarks.common import softmax_table, timed
from benchmarks.tables import TABLES

_STATES, _AGES, _CELLS, _DRAWS_IN_A_FILE = 50, 4, 10_000, 100
_runs = click.option("--runs", default=3, show_default=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("tables", nargs=-1, required=True)
@click.option("--rows", type=int, help="In place of each table's own.")
@_runs
def assign(tables: tuple[str, ...], rows: int | None, runs: int) -> None:
    """Rake each of these `benchmarks.tables`, with and without assigning classes."""
    with workers(2) as client:
        for name in tables:
            table = replace(TABLES[name], rows=rows or TABLES[name].rows)
            with workspace() as folder:
                table.write(folder, client)
                job: dict[str, Any] = {"targets": folder / "totals.csv", "by": list(table.columns)}
                job = {"margins": folder / "totals.csv"} if len(table.columns) > 1 else job
                job |= {"method": "rake"}
                print(f"{name}, {table.rows:,} rows")
                _compare({"plain": job, "assign": job | {"assign": "drawn"}}, folder, client, runs)


@main.command()
@click.option("--draws", default=1_000, show_default=True)
@click.option("--classes", default=2, show_default=True, help="Two are one --score.")
@click.option("--margins", is_flag=True, help="Meet totals by age too.")
@click.option("--rake", is_flag=True, help="In place of the default order.")
@_runs
def each(draws: int, classes: int, margins: bool, rake: bool, runs: int) -> None:
    """Draws of a poststratification table: totals repeated by hand, and by `--each`."""
    with workers(2) as client, workspace() as folder:
        totals = _write_draws(folder, draws, classes)
        job: dict[str, Any] = {"weight": "n", "method": "rake" if rake else "project"}
        job |= {"score": "c0"} if classes == 2 else {}
        by_hand, repeated = [], []
        for column in ["state", "age"][: 1 + margins]:
            totals[column].to_csv(folder / f"{column}.csv")
            crossed = pd.concat(dict.fromkeys(range(draws), totals[column]), names=["draw"])
            crossed.to_csv(folder / f"draw-{column}.csv")
            by_hand.append(f"draw,{column}={folder}/draw-{column}.csv")
            repeated.append(f"{column}={folder}/{column}.csv")
        jobs = {"by hand": job | {"margin": by_hand}}
        jobs["each"] = job | {"margin": repeated, "each": "draw"}
        print(f"{draws:,} draws of {_CELLS:,} cells")
        _compare(jobs, folder, client, runs)


def _write_draws(folder: Path, draws: int, classes: int) -> dict[str, pd.Series]:
    """Each draw is the cells' probabilities with some noise. Returns totals by state and by age."""
    rng, cell = np.random.default_rng(0), np.arange(_CELLS)
    cells = pd.DataFrame({"state": cell % _STATES, "age": cell // _STATES % _AGES})
    cells["n"], p = rng.lognormal(5, 1, _CELLS), softmax_table(_CELLS, classes)
    names = [f"c{j}" for j in range(classes)][: 1 if classes == 2 else None]

    def moved(factors: Any, prefix: str = "") -> pd.DataFrame:
        q = p * factors / (p * factors).sum(axis=1, keepdims=True)
        return pd.DataFrame(q[:, : len(names)], columns=[prefix + name for name in names])

    (folder / "table").mkdir()
    for first in range(0, draws, _DRAWS_IN_A_FILE):
        parts = [
            cells.assign(draw=draw).join(moved(rng.lognormal(0, 0.2, p.shape), "p_"))
            for draw in range(first, min(first + _DRAWS_IN_A_FILE, draws))
        ]
        pd.concat(parts).to_parquet(folder / "table" / f"part-{first:06}.parquet", index=False)
    truth = moved(rng.lognormal(0, 0.2, (_STATES, classes))[cells.state]).mul(cells.n, axis=0)
    sums = {by: truth.groupby(cells[by]).sum().rename_axis(columns="class") for by in cells.columns}
    return {
        by: (own.c0 if classes == 2 else own.stack()).rename("total") for by, own in sums.items()
    }


def _compare(jobs: dict[str, dict[str, Any]], folder: Path, client: Client, runs: int) -> None:
    copies, results = [], dict[str, list[tuple[float, str]]]()
    for _ in range(runs):
        copies.append(time_copy(folder / "table", folder, client))
        for name, job in jobs.items():
            results.setdefault(name, []).append(_run(job, folder, client))
    copy = statistics.median(copies)
    print(f"  a copy takes {copy:.2f} s")
    for name, own in results.items():
        seconds, words = sorted(own)[runs // 2]
        print(f"  {name}: {seconds:.1f} s, {seconds / copy:.2f} copies; {words}", flush=True)


def _run(job: dict[str, Any], folder: Path, client: Client) -> tuple[float, str]:
    usage, output = Usage(client), folder / "output"
    seconds, summary = timed(
        lambda: distcal.run(folder / "table", output=output, client=client, **job)
    )
    shutil.rmtree(output, ignore_errors=True)
    margins = summary.assigned["margins"] if summary.assigned else []
    errors = [f"off by {own['max_error']:.3g} by {','.join(own['by'])}" for own in margins]
    return seconds, "; ".join([summary.status, *errors, str(usage)])


if __name__ == "__main__":
    main()

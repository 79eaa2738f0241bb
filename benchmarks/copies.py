"""Whole jobs, in copies. Run as: python -m benchmarks.copies TABLE:JOB,JOB...

The tables are in `benchmarks.tables`. A JOB is default, strict, bands or rake, or one of the peers
arrow and polars. Each line is the median of the runs, beside the median of as many copies.
"""

import shutil
import statistics
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
from distributed import Client

import distcal
from benchmarks.cluster import Usage, time_copy, workers, workspace
from benchmarks.common import timed
from benchmarks.peers import PEERS
from benchmarks.tables import TABLES, Table

JOBS: dict[str, dict[str, Any]] = {
    "default": {},
    "strict": {"order": "strict"},
    "bands": {"bands": 10},
    "rake": {"method": "rake"},
}


@click.command(help=__doc__)
@click.argument("lines", nargs=-1, required=True)
@click.option("--rows", type=int, help="In place of each table's own.")
@click.option("--runs", default=3, show_default=True)
@click.option("--workers", "count", default=2, show_default=True)
@click.option("--data", type=click.Path(path_type=Path), help="Keep the tables here, to reuse.")
@click.option("--kill-after", type=float, help="Kill a worker so many seconds in, and verify.")
def main(
    lines: tuple[str, ...],
    rows: int | None,
    runs: int,
    count: int,
    data: Path | None,
    kill_after: float | None,
) -> None:
    with workers(count, may_restart=kill_after is not None) as client:
        for name, _, jobs in (line.partition(":") for line in lines):
            table = replace(TABLES[name], rows=rows or TABLES[name].rows)
            with workspace() as scratch:
                folder = (data or scratch) / f"{name}-{table.rows}"
                if not folder.exists():
                    table.write(folder, client)
                copies = (time_copy(folder / "table", scratch, client) for _ in range(runs))
                copy = statistics.median(copies)
                print(f"{name}, {table.rows:,} rows: a copy takes {copy:.2f} s", flush=True)
                for job in jobs.split(","):
                    once = partial(_run, job, table, folder, scratch, client, kill_after)
                    seconds, words = sorted(once() for _ in range(runs))[runs // 2]
                    print(
                        f"  {job}: {seconds:.1f} s, {seconds / copy:.2f} copies{words}", flush=True
                    )


def _run(
    job: str, table: Table, folder: Path, scratch: Path, client: Client, kill_after: float | None
) -> tuple[float, str]:
    """Its seconds, and what else was measured."""
    output, stages, usage = scratch / "output", list[tuple[str, float]](), Usage(client)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, output, ignore_errors=True)
        if job in PEERS:
            return timed(partial(PEERS[job], folder, output, client))[0], ""
        totals: dict[str, Any] = {"targets": folder / "totals.csv", "by": list(table.columns)}
        totals = {"margins": folder / "totals.csv"} if len(table.columns) > 1 else totals
        options = {"client": client, **totals, **JOBS[job]}
        if kill_after is not None:
            threading.Timer(kill_after, usage.kill_a_worker).start()

        def note(progress: distcal.Progress) -> None:
            stages.append((progress.stage, time.perf_counter()))

        seconds, summary = timed(
            lambda: distcal.run(folder / "table", output=output, progress=note, **options)
        )
        spans = defaultdict[str, float](float)
        for (stage, start), (_, end) in pairwise([*stages, ("", time.perf_counter())]):
            spans[stage] += end - start
        promises = summary.order_shares or {}
        shares = ", ".join(f"{share:.0%} {name}" for name, share in promises.items())
        words = [
            f"{summary.status} by {' > '.join(summary.path)}, gap {summary.gap or 0:.2g}; {shares}",
            str(usage),
            ", ".join(f"{stage} {span:.1f}" for stage, span in spans.items()),
        ]
        if kill_after is not None:
            taken, found = timed(lambda: distcal.verify(output, scratch=scratch, **options))
            words.append(f"verify {'holds' if found.holds else 'FAILS'}, in {taken:.0f} s")
    return seconds, "".join(f"\n    {line}" for line in words)


if __name__ == "__main__":
    main()

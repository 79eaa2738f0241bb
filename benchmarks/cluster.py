"""Two worker processes, a scratch folder, and the copy that large runs are measured in."""

import os
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import dask.dataframe as dd
from distributed import Client

import distcal
from benchmarks.common import timed
from distcal.execution.cluster import Cluster
from distcal.execution.dask_runner import DaskRunner


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="distcal-benchmark-") as folder:
        yield Path(folder)


@contextmanager
def two_workers(memory_limit: str = "3GB") -> Iterator[Client]:
    """Warmed up, so that neither imports nor compilation are timed. Fails if a worker died."""
    cluster = Cluster(workers=2, memory_limit=memory_limit)  # as `--workers 2` starts it
    with workspace() as folder, cluster.runner(True, folder) as runner:
        client = cast(DaskRunner, runner).client
        table, targets = distcal.synth(folder / "warm", 16_000)
        loosely: dict[str, Any] = {"order": "strict", "partition_rows": 4_000, "gap": 0.3}
        distcal.run(table, targets, folder / "out", client=client, **loosely)
        time_copy(table, folder, client)
        processes = set(client.run(os.getpid).values())
        yield client
        if set(client.run(os.getpid).values()) != processes:
            raise RuntimeError("a worker was restarted, so these figures do not stand")


def peak_memory(client: Client) -> str:
    """The largest resident size that any worker has had."""
    kibibytes = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return f"peak {max(kibibytes.values()) * 1024 / 1e6:,.0f} MB a worker"


def time_copy(table: Path, folder: Path, client: Client) -> float:
    """Dask reading the table and writing it back with a float column more for each class."""

    def copy() -> None:
        frame = dd.read_parquet(table)
        more = {
            f"q{name[1:]}": frame[name] * 0.5 for name in frame.columns if name.startswith("p_")
        }
        frame.assign(**more).to_parquet(
            folder / "copy", write_index=False, compute_kwargs={"scheduler": client}
        )

    os.sync()  # Neither side should wait for the other's writes.
    seconds, _ = timed(copy)
    shutil.rmtree(folder / "copy")
    return seconds


def time_run(table: Path, targets: Path, folder: Path, **options: Any) -> distcal.Summary:
    stages: dict[str, float] = {}

    def note(progress: distcal.Progress) -> None:
        stages.setdefault(progress.stage, time.perf_counter())

    os.sync()
    summary = distcal.run(table, targets, folder / "output", progress=note, **options)
    moments = pairwise([*stages.values(), time.perf_counter()])
    spans = (
        f"{stage} {end - start:.1f}" for stage, (start, end) in zip(stages, moments, strict=True)
    )
    print(
        f"{summary.rows:,} × {len(summary.targets)}: {summary.status} in {summary.seconds:.1f} s, "
        f"by {' > '.join(summary.path)}, gap {summary.gap or 0:.2g}, "
        f"{summary.iterations} + {summary.feasibility_sweeps} sweeps\n"
        f"  seconds by stage: {', '.join(spans)}",
        flush=True,
    )
    shutil.rmtree(folder / "output", ignore_errors=True)
    return summary

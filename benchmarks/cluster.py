"""Worker processes, a scratch folder, and the copy that large runs are measured in."""

import os
import shutil
import signal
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
def workers(
    count: int = 2, memory_limit: str = "3GB", may_restart: bool = False
) -> Iterator[Client]:
    """Warmed up, so that imports are not timed. Fails if a worker died, unless one may."""
    cluster = Cluster(workers=count, memory_limit=memory_limit)  # as `--workers` starts it
    with workspace() as folder, cluster.runner(True, folder) as runner:
        client = cast(DaskRunner, runner).client
        table, targets = distcal.synth(folder / "warm", 16_000, strata=40)
        loosely: dict[str, Any] = {"by": "stratum", "partition_rows": 4_000, "gap": 0.01}
        distcal.run(table, targets, folder / "out", client=client, **loosely)
        time_copy(table, folder, client)
        processes = set(client.run(os.getpid).values())
        yield client
        if set(client.run(os.getpid).values()) != processes and not may_restart:
            raise RuntimeError("a worker was restarted, so these figures do not stand")


class Usage:
    """What the cluster has used since this was made. The scheduler runs in this process."""

    def __init__(self, client: Client) -> None:
        self._client, self._peak = client, 0
        client.run(_forget_peak)
        _forget_peak()
        os.sync()  # No job should wait for an earlier one's writes.
        self._tasks, self._sent = self._counts()
        self._seconds = time.process_time()

    def kill_a_worker(self) -> None:
        self._peak = max(self._client.run(_peak_bytes).values())
        address, process = min(self._client.run(os.getpid).items())
        tasks, sent = self._counts([address])  # Its successor counts from 0.
        self._tasks, self._sent = self._tasks - tasks, self._sent - sent
        os.kill(process, signal.SIGKILL)

    def __str__(self) -> str:
        tasks, sent = self._counts()
        return (
            f"{peak_memory(self._client, self._peak)}; {tasks - self._tasks:,} tasks, "
            f"{(sent - self._sent) / 1e6:,.0f} MB between workers; client and scheduler "
            f"{time.process_time() - self._seconds:.1f} s and {_peak_bytes() / 1e6:,.0f} MB"
        )

    def _counts(self, among: list[str] | None = None) -> tuple[int, int]:
        def own(dask_worker: Any) -> tuple[int, int]:
            return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total

        tasks, sent = zip(*self._client.run(own, workers=among).values(), strict=True)
        return sum(tasks), sum(sent)


def peak_memory(client: Client, least: int = 0) -> str:
    return f"peak {max(least, *client.run(_peak_bytes).values()) / 1e6:,.0f} MB a worker"


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
    return 1024 * int(status.split()[0])


def _forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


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

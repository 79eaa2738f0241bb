"""Starting a Dask cluster on this machine, or joining one."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Client, LocalCluster

from distcal.engines.dask_runner import DaskRunner
from distcal.engines.runner import InlineRunner, Runner
from distcal.errors import InputError, ResourceError

_LOOPBACK = "127.0.0.1"
_WORKER_WAIT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Where a job runs. With nothing set: in process if it is small, else on every core."""

    client: Client | None = None
    scheduler: str | None = None
    workers: int | None = None
    memory_limit: str | int | None = None
    """For each worker that distcal starts."""

    def __post_init__(self) -> None:
        if sum(choice is not None for choice in (self.client, self.scheduler, self.workers)) > 1:
            raise InputError(
                "Choose one cluster: --workers starts one, and --scheduler (or a client) joins one."
            )
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers must be at least 1, not {self.workers}.")
        if self.memory_limit is not None and (self.client or self.scheduler):
            raise InputError(
                "--memory-limit applies to workers that distcal starts. For a running cluster, "
                "give it to `dask worker` instead."
            )
        self._worker_bytes()

    @contextmanager
    def runner(self, partitions: int) -> Iterator[Runner]:
        """A runner for a table of so many partitions. Whatever it starts ends with it."""
        with ExitStack() as stack:
            if self.client is not None:
                yield DaskRunner(self.client)
            elif self.scheduler is not None:
                yield DaskRunner(_join(self.scheduler, stack))
            elif self.workers is not None or partitions > 1:
                workers = self.workers or min(CPU_COUNT, partitions)
                yield DaskRunner(_start(workers, self._worker_bytes(), stack))
            else:
                yield InlineRunner()

    def _worker_bytes(self) -> int | None:
        if self.memory_limit is None:
            return None
        try:
            limit = parse_bytes(self.memory_limit)
        except ValueError:
            limit = 0
        if limit < 400_000_000:  # An idle worker with its libraries loaded needs about this much.
            raise InputError(
                f"--memory-limit must be a size of at least 400MB, such as 3GB, "
                f"not {self.memory_limit!r}."
            )
        return limit


def _start(workers: int, memory: int | None, stack: ExitStack) -> Client:
    scratch = tempfile.TemporaryDirectory(
        prefix="distcal-", dir=dask.config.get("temporary-directory"), ignore_cleanup_errors=True
    )
    stack.enter_context(dask.config.set({"temporary-directory": stack.enter_context(scratch)}))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory or "auto",
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )
    stack.enter_context(cluster)
    client: Client = stack.enter_context(Client(cluster, set_as_default=False))
    return client


def _join(address: str, stack: ExitStack) -> Client:
    try:
        client: Client = stack.enter_context(Client(address, set_as_default=False))
    except ValueError as error:
        raise InputError(
            f"--scheduler {address} is not an address ({error}). Give it as tcp://HOST:PORT."
        ) from error
    except OSError as error:
        raise ResourceError(
            f"No Dask scheduler answered at {address}. Check the address, and that "
            "`dask scheduler` is running there."
        ) from error
    try:
        client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
    except TimeoutError as error:
        raise ResourceError(
            f"The scheduler at {address} had no workers after {_WORKER_WAIT_SECONDS} s. "
            f"Start some with `dask worker {address}`."
        ) from error
    return client

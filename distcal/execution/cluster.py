"""Starting a Dask cluster on this machine, or joining one.

Dask and the runners are slow to import, so they are imported where they are used: a small job needs
no cluster, and `--help` needs no Numba.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from distcal.defaults import TIMEOUT
from distcal.errors import InputError
from distcal.storage.paths import PathName

if TYPE_CHECKING:
    from distributed import Client

    from distcal.execution.runner import Runner

_LOOPBACK = "127.0.0.1"
# Ctrl-C reaches every process of a terminal. The client hears it, and stops its workers in order.
_IGNORE_INTERRUPT = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
# Dask's default has glibc hand every freed array back at once, and fault the next one in afresh.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": 1 << 24, "MALLOC_TRIM_THRESHOLD_": 1 << 26}
# A worker with room keeps even a partition's arrays in one heap, and so seldom faults at all.
_ROOMY_ALLOCATOR = {"MALLOC_MMAP_MAX_": 0, "MALLOC_ARENA_MAX": 1, "MALLOC_TRIM_THRESHOLD_": 1 << 27}
_ROOMY_BYTES = 2_000_000_000
# These only feed the dashboard, which is off, and they slow short tasks.
_UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Where a job runs. With nothing set: in process if it is small, else on every core."""

    client: "Client | None" = None
    scheduler: PathName | None = None
    """This is an address, or the path of a scheduler file."""
    scheduler_file: PathName | None = None
    tls_ca_file: PathName | None = None
    tls_cert: PathName | None = None
    tls_key: PathName | None = None
    workers: int | None = None
    memory_limit: str | int | None = None
    """The limit applies to each worker that distcal starts."""
    timeout: float = TIMEOUT
    """A job waits this many seconds for a scheduler or workers that are absent."""

    def __post_init__(self) -> None:
        choices = self.client, self.scheduler, self.scheduler_file, self.workers
        if sum(choice is not None for choice in choices) > 1:
            raise InputError(
                "Choose one cluster: --workers starts one, and --scheduler, --scheduler-file or a "
                "client joins one."
            )
        has_tls = self.tls_ca_file or self.tls_cert or self.tls_key
        if has_tls and self.scheduler is None and self.scheduler_file is None:
            raise InputError("The --tls flags apply only with --scheduler or --scheduler-file.")
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers must be at least 1, not {self.workers}.")
        if self.memory_limit is not None and self.is_joined:
            raise InputError(
                "--memory-limit applies to workers that distcal starts. For a running cluster, "
                "give it to `dask worker` instead."
            )
        if not self.timeout > 0:
            raise InputError(f"--timeout must be a positive number of seconds, not {self.timeout}.")
        self._worker_bytes()

    @property
    def is_joined(self) -> bool:
        return any(way is not None for way in (self.client, self.scheduler, self.scheduler_file))

    @contextmanager
    def runner(self, large: bool, scratch: Path | None = None) -> Iterator["Runner"]:
        """Provide a runner, and stop any cluster started for it. Its workers spill to `scratch`."""
        from dask.system import CPU_COUNT

        from distcal.execution.runner import InlineRunner

        if not (self.is_joined or self.workers or self.memory_limit or large):
            yield InlineRunner(CPU_COUNT)
            return
        from distcal.execution.dask_runner import DaskRunner
        from distcal.execution.workers import Workers

        with ExitStack() as stack:
            if self.is_joined:
                client = self.client or stack.enter_context(self._joined())
                stack.enter_context(Workers(client).at_least_one(self.timeout))
                Workers(client).require_same_versions()
            else:
                client = _start(self.workers or CPU_COUNT, self._worker_bytes(), scratch, stack)
            yield DaskRunner(client, self.timeout)

    def _joined(self) -> AbstractContextManager["Client"]:
        from distcal.execution import joining

        security = joining.security_for(self.tls_ca_file, self.tls_cert, self.tls_key)
        address = str(self.scheduler or self.scheduler_file or "")
        if self.scheduler_file is not None or joining.is_scheduler_file(address):
            address = joining.announced_address(address, self.timeout)
        return joining.joined(address, security, self.timeout)

    def _worker_bytes(self) -> int | None:
        if self.memory_limit is None:
            return None
        from dask.utils import parse_bytes

        try:
            limit = parse_bytes(self.memory_limit)
        except ValueError:
            limit = 0
        if limit < 600_000_000:  # Dask pauses a worker at 80%, and an idle one holds over half.
            raise InputError(
                f"--memory-limit must be a size of at least 600MB, such as 3GB, "
                f"not {self.memory_limit!r}."
            )
        return limit


def _start(workers: int, memory: int | None, scratch: Path | None, stack: ExitStack) -> "Client":
    import dask
    from distributed import Client, LocalCluster
    from distributed.system import MEMORY_LIMIT

    memory = memory or MEMORY_LIMIT // workers
    allocator = _ROOMY_ALLOCATOR if memory >= _ROOMY_BYTES else _ALLOCATOR
    environment = {**dask.config.get("distributed.nanny.pre-spawn-environ"), **allocator}
    settings = {"distributed.nanny.pre-spawn-environ": environment, **_UNWATCHED}
    if scratch is not None:
        settings["temporary-directory"] = str(scratch)
    stack.enter_context(dask.config.set(settings))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory,
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        preload=[_IGNORE_INTERRUPT],
        silence_logs=logging.CRITICAL,
    )
    stack.enter_context(cluster)
    client: Client = stack.enter_context(Client(cluster, set_as_default=False))
    return client

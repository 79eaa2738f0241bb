"""Tasks on a Dask cluster.

Only plain tasks are used. Scattered data and actors would lose their state with a worker, and a
task pinned to a worker would hang when that worker died.
"""

import asyncio
import itertools
import threading
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from dask.base import annotate
from dask.task_spec import Task, TaskRef
from dask.utils import funcname
from distributed import Client, Future, KilledWorker, get_worker
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError

from distcal import build
from distcal.defaults import TIMEOUT
from distcal.errors import InputError, ResourceError
from distcal.execution import compiling
from distcal.execution.partitions import packet
from distcal.execution.runner import Input, Recipe, Ref, Resources, Runner, evaluate
from distcal.progress import Observer, Progress, ignore

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 2
_WORKERS_PER_JOB = 2  # A large stratum has only a few partitions, and solves its sample on one.
_SUBMITTING = threading.Lock()  # The filters of warnings belong to the whole process.
_LOST = "The Dask cluster was lost. Run again. A job that has a checkpoint resumes from it."
_OUT_OF_MEMORY = (
    "workers have been paused for lack of memory. Raise --memory-limit, lower --partition-rows, "
    "or give --scratch a disk with more room."
)


class DaskRunner(Runner):
    """Collects calls until a value is wanted, then submits them as one graph.

    The cluster keeps the results whose handles are still alive at that point, and drops the others
    once they are used. So it behaves like one `submit` a call, at the cost of one message.
    """

    name = "dask"

    def __init__(self, client: Client, timeout: float = TIMEOUT) -> None:
        self.client = client
        self.resources = self._survey()
        self._timeout, self._stopped = timeout, threading.Event()
        self._on_compile: Observer = ignore
        self._token = uuid.uuid4().hex[:8]
        self._serial = itertools.count()
        self._graph: dict[Any, Task] = {}
        self._unsent: weakref.WeakValueDictionary[Any, DaskRef[Any]] = weakref.WeakValueDictionary()
        self._placeholders: dict[Any, Future[None] | None] = {}
        self._deferred: dict[Any, int] = {}
        self._inputs: list[Future[Any]] = []  # must outlive their handles until the graph is sent

    def call(self, function: Callable[..., T], *args: Any) -> "DaskRef[T]":
        group = f"{funcname(function).strip('_')}-{self._token}"
        if (group, -1) not in self._placeholders:
            # The scheduler keeps a record each time a group of tasks empties and begins again,
            # which would be on every sweep. One idle member keeps it open.
            self._graph[group, -1] = Task((group, -1), _nothing, None)
            self._placeholders[group, -1] = None
        key = (group, next(self._serial))
        inputs: dict[Any, int] = {}
        plan = self._planned(Recipe(function, *args), inputs, {})
        work = _Work(key, plan, build.BUILD, self._on_compile)
        self._graph[key] = Task(key, work, *map(TaskRef, inputs))
        ref = self._unsent[key] = DaskRef(self, key)
        return ref

    def each(self, jobs: Sequence[Callable[[Runner], T]]) -> Generator[T, None, None]:
        if (count := min(len(jobs), self.resources.workers // _WORKERS_PER_JOB)) < 2:
            yield from super().each(jobs)
            return
        self.submit()
        stopped = threading.Event()

        def run(job: Callable[[Runner], T]) -> T:
            own = DaskRunner(self.client, self._timeout)
            own.resources = self.resources._replace(workers=self.resources.workers // count)
            own._on_compile, own._stopped = self._on_compile, stopped
            result = job(own)
            own.submit()
            return result

        with ThreadPoolExecutor(count) as pool:
            try:
                yield from pool.map(run, jobs)
            finally:
                stopped.set()

    def defer(self, task: Ref[Any], size: int) -> None:
        assert isinstance(task, DaskRef)
        self._deferred[task.key] = size - 2**62

    def adopt(self, future: "Future[T]") -> "DaskRef[T]":
        return DaskRef(self, future.key, future)

    def submit(self) -> None:
        wanted = dict(self._unsent)
        graph, self._graph = self._graph, {}
        deferred, self._deferred = self._deferred, {}
        self._unsent.clear()
        if self.client.status != "running":
            raise ResourceError(_LOST)
        idle = [key for key, future in self._placeholders.items() if future is None]
        if wanted:
            with (
                _SUBMITTING,
                warnings.catch_warnings(),
                annotate(priority=partial(_priority, deferred)),
            ):
                # A table from memory travels in the graph on purpose, to survive a lost worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                sent = self.client.get(graph, [*wanted, *idle], sync=False)
            for ref, future in zip(wanted.values(), sent, strict=False):
                ref.submitted = future
            self._placeholders.update(zip(idle, sent[len(wanted) :], strict=True))
        self._inputs.clear()

    @contextmanager
    def relay(self, observe: Observer) -> Iterator[Observer]:
        topic = f"distcal-{uuid.uuid4().hex}"
        self.client.subscribe_topic(topic, lambda event: observe(Progress(*event[1])))
        try:
            yield partial(_publish, topic)
        finally:
            if self.client.status == "running":
                self.client.unsubscribe_topic(topic)

    @contextmanager
    def _listening(self, observe: Observer) -> Iterator[None]:
        with compiling.reported_to(observe), self.relay(observe) as self._on_compile:
            yield

    def finish(self, future: "Future[T]") -> T:
        """Wait for a result, but not for ever on a cluster that cannot work."""
        if self.client.status == "closed":
            raise ResourceError(_LOST)
        # A timeout in `future.result` would cancel a fetch under way, and break the next one.
        loop: Any = self.client.loop
        fetch = asyncio.run_coroutine_threadsafe(_fetched(future), loop.asyncio_loop)
        try:
            self._wait_for(fetch)
            return fetch.result()
        finally:
            fetch.cancel()

    def _wait_for(self, fetch: "futures.Future[Any]") -> None:
        idle_since = None
        while not self._stopped.is_set():
            if futures.wait([fetch], _SECONDS_BETWEEN_CHECKS).done or fetch.cancelled():
                return
            trouble = self._trouble()
            if self.heartbeat is not None:
                self.heartbeat()
            idle_since = None if trouble is None else idle_since or time.monotonic()
            if idle_since is not None and time.monotonic() - idle_since > self._timeout:
                raise ResourceError(f"For {self._timeout:g} s, {trouble}")
        raise CancelledError

    def _trouble(self) -> str | None:
        if self.client.status != "running":
            return "the Dask scheduler has not answered. Start it again, then run again."
        states = {worker["status"] for worker in self._workers()}
        if not states:
            return "the Dask cluster has had no workers. Start some, then run again."
        return _OUT_OF_MEMORY if states == {"paused"} else None

    def _workers(self) -> list[dict[str, Any]]:
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())

    def _survey(self) -> Resources:
        workers = self._workers()
        threads: Counter[str] = Counter()
        for worker in workers:
            threads[worker["host"]] += worker["nthreads"]
        return Resources(
            memory=min((w["memory_limit"] for w in workers if w["memory_limit"]), default=None),
            slots=max((worker["nthreads"] for worker in workers), default=1),
            threads=min(threads.values(), default=1),
            workers=len(workers),
        )

    def _planned(self, arg: Any, inputs: dict[Any, int], copies: dict[Any, Any]) -> Any:
        """Copy an argument, replacing each handle with its position among the task's inputs."""
        if isinstance(arg, DaskRef):
            if arg.submitted is not None:
                self._inputs.append(arg.submitted)
            return Input(inputs.setdefault(arg.key, len(inputs)))
        if isinstance(arg, Recipe):
            if arg not in copies:
                copies[arg] = Recipe(arg.function, *self._planned(list(arg.args), inputs, copies))
            return copies[arg]
        return [self._planned(item, inputs, copies) for item in arg] if type(arg) is list else arg


class DaskRef(Ref[T]):
    def __init__(self, runner: DaskRunner, key: Any, future: "Future[T] | None" = None) -> None:
        self._runner = runner
        self.key = key
        self.submitted = future

    def future(self) -> "Future[T]":
        if self.submitted is None:
            self._runner.submit()
        assert self.submitted is not None
        return self.submitted

    def get(self) -> T:
        with cluster_errors():
            return self._runner.finish(self.future())

    def is_done(self) -> bool:
        return self.submitted is not None and self.submitted.done()

    def wait(self) -> None:
        self._runner.call(_nothing, self).get()


@contextmanager
def cluster_errors() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise ResourceError(
            f"Workers kept dying while running {error.task}, most likely for lack of memory. "
            "Raise --memory-limit or lower --partition-rows, and run again."
        ) from error
    except (CancelledError, CommClosedError, ClosedClientError) as error:
        raise ResourceError(_LOST) from error


async def _fetched(future: "Future[T]") -> T:
    result: T = await future
    return result


@dataclass(frozen=True, eq=False, repr=False)
class _Work:
    """What a task does with its inputs."""

    key: Any
    plan: Recipe[Any]
    build: str
    on_compile: Observer

    def __call__(self, *inputs: Any) -> Any:
        # A worker may have joined, or restarted after an upgrade, since the cluster was checked.
        if self.build != build.BUILD:
            raise InputError(
                f"The worker {get_worker().address} has distcal build {build.BUILD}, but the job "
                f"has distcal build {self.build}. Install the same distcal on both, and restart "
                "them."
            )
        with compiling.reported_to(self.on_compile):
            return evaluate(self.plan, *inputs)

    def __dask_tokenize__(self) -> Any:
        """The key is unique. Dask would otherwise pickle the plan several times, to hash it."""
        return self.key


def _priority(deferred: dict[Any, int], key: Any) -> int:
    """Run packets first: a list of them that waited would be spilled, and read back for each."""
    return deferred.get(key) or int(str(key[0]).startswith(f"{packet.__name__}-"))


def _nothing(value: Any) -> None:
    pass


def _publish(topic: str, progress: Progress) -> None:
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is not None and task.state == "cancelled":
        raise CancelledError  # Dask cannot stop a running task, and this one may run for minutes.
    worker.log_event(topic, list(progress))

"""Tasks on a Dask cluster.

Only plain tasks are used. Scattered data and actors would lose their state with a worker, and a
task pinned to a worker would hang when that worker died.
"""

import itertools
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from dask.task_spec import List, Task, TaskRef
from dask.utils import funcname
from distributed import Client, Future, KilledWorker, get_worker
from distributed.comm.core import CommClosedError

from distcal.engines.runner import Recipe, Ref, Runner
from distcal.errors import ResourceError
from distcal.progress import Observer, Progress

T = TypeVar("T")


class DaskRunner(Runner):
    """Collects calls until a value is wanted, then submits them as one graph.

    The cluster keeps the results whose handles are still alive at that point, and drops the others
    once they are used. So it behaves like one `submit` a call, at the cost of one message.
    """

    name = "dask"

    def __init__(self, client: Client) -> None:
        self.client = client
        self._token = uuid.uuid4().hex[:8]
        self._serial = itertools.count()
        self._graph: dict[Any, Task] = {}
        self._unsent: weakref.WeakValueDictionary[Any, DaskRef[Any]] = weakref.WeakValueDictionary()
        self._inputs: list[Future[Any]] = []  # must outlive their handles until the graph is sent

    def call(self, function: Callable[..., T], *args: Any) -> "DaskRef[T]":
        key = (f"{funcname(function).strip('_')}-{self._token}", next(self._serial))
        self._graph[key] = Task(key, function, *map(self._argument, args))
        ref = self._unsent[key] = DaskRef(self, key)
        return ref

    def adopt(self, future: "Future[T]") -> "DaskRef[T]":
        return DaskRef(self, future.key, future)

    def submit(self) -> None:
        wanted = dict(self._unsent)
        graph, self._graph = self._graph, {}
        self._unsent.clear()
        if wanted:
            with warnings.catch_warnings():
                # A table from memory travels in the graph on purpose, to survive a lost worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                futures = self.client.get(graph, list(wanted), sync=False)
            for ref, future in zip(wanted.values(), futures, strict=True):
                ref.submitted = future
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

    def task_memory(self) -> int | None:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        return min((w["memory_limit"] for w in workers if w["memory_limit"]), default=None)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, DaskRef):
            if arg.submitted is not None:
                self._inputs.append(arg.submitted)
            return TaskRef(arg.key)
        if isinstance(arg, Recipe):
            return Task(None, arg.function, *map(self._argument, arg.args))
        if type(arg) is list:
            return List([self._argument(item) for item in arg])
        return arg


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
        try:
            return self.future().result()
        except KilledWorker as error:
            raise ResourceError(
                f"Workers kept dying while running {error.task}, most likely for lack of memory. "
                "Raise --memory-limit or lower --partition-rows, and run again."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise ResourceError(f"The Dask cluster was lost ({error}). Run again.") from error


def _publish(topic: str, progress: Progress) -> None:
    get_worker().log_event(topic, list(progress))

"""Running a function somewhere, on values that stay there."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from distcal.execution import compiling
from distcal.progress import Observer, Progress

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Ref(ABC, Generic[T_co]):
    """A task's result, kept for as long as this handle is."""

    @abstractmethod
    def get(self) -> T_co:
        """Wait for the result and bring it to this process."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the result, and leave it where it is."""

    def is_done(self) -> bool:
        return True


class Recipe(Generic[T_co]):
    """A call that is made inside each task that takes it as an argument, once in each."""

    def __init__(self, function: Callable[..., T_co], *args: Any) -> None:
        self.function = function
        self.args = args


class Input(NamedTuple):
    """Stands in a recipe for a value that arrives with the task."""

    position: int


class Resources(NamedTuple):
    """What the least of the workers has."""

    memory: int | None  # bytes, or None if there is no limit
    slots: int  # the tasks that share that memory
    threads: int  # that one task may use while it runs alone on its machine
    workers: int


class Runner(ABC):
    name: str
    """The summary's `engine`."""
    resources: Resources
    heartbeat: Callable[[], None] | None = None
    """It is called every few seconds while this process waits for a task."""

    compiled_at = 0.0
    """When a task last began to compile, on the monotonic clock."""

    def reporting_compiles(self, observe: Observer) -> AbstractContextManager[Any]:
        def note(progress: Progress) -> None:
            self.compiled_at = time.monotonic()
            observe(progress)

        return self._listening(note)

    def _listening(self, observe: Observer) -> AbstractContextManager[Any]:
        return compiling.reported_to(observe)

    def each(self, jobs: Sequence[Callable[["Runner"], T]]) -> Generator[T, None, None]:
        """The results of jobs that call tasks and wait for them, through the runner they are given.

        A large cluster runs several at once. Close the generator to stop those.
        """
        return (job(self) for job in jobs)

    def defer(self, task: Ref[Any], size: int) -> None:  # noqa: B027
        """Run a task just called for only when no other is ready, and the largest such first."""

    @abstractmethod
    def call(self, function: Callable[..., T], *args: Any) -> Ref[T]:
        """Run a task. A `Ref` or `Recipe` argument, alone or in a list, arrives as its value."""

    @abstractmethod
    def relay(self, observe: Observer) -> AbstractContextManager[Observer]:
        """An observer that a task can call, to reach one in this process."""


class InlineRunner(Runner):
    """Runs each task at once, in this process."""

    name = "local"

    def __init__(self, threads: int = 1) -> None:
        self.resources = Resources(memory=None, slots=1, threads=threads, workers=1)

    def call(self, function: Callable[..., T], *args: Any) -> Ref[T]:
        return _Value(evaluate(Recipe(function, *args)))

    @contextmanager
    def relay(self, observe: Observer) -> Iterator[Observer]:
        yield observe


class _Value(Ref[T_co]):
    def __init__(self, value: T_co) -> None:
        self._value = value

    def get(self) -> T_co:
        return self._value

    def wait(self) -> None:
        pass


def evaluate(recipe: Recipe[T], *inputs: Any) -> T:
    result: T = _resolve(recipe, inputs, {})
    return result


def _resolve(arg: Any, inputs: tuple[Any, ...], made: dict[Recipe[Any], Any]) -> Any:
    kind = type(arg)
    if kind is _Value:
        return arg.get()
    if kind is Recipe:
        if arg not in made:
            made[arg] = arg.function(*[_resolve(item, inputs, made) for item in arg.args])
        return made[arg]
    if kind is Input:
        return inputs[arg.position]
    return [_resolve(item, inputs, made) for item in arg] if kind is list else arg

"""Running a function somewhere, on values that stay there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from distcal.progress import Observer

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Ref(ABC, Generic[T_co]):
    """A task's result, kept for as long as this handle is."""

    @abstractmethod
    def get(self) -> T_co:
        """Wait for the result and bring it to this process."""


class Recipe(Generic[T_co]):
    """A call that is made inside each task that takes it as an argument."""

    def __init__(self, function: Callable[..., T_co], *args: Any) -> None:
        self.function = function
        self.args = args


class Runner(ABC):
    name: str
    """The summary's `engine`."""

    @abstractmethod
    def call(self, function: Callable[..., T], *args: Any) -> Ref[T]:
        """Run a task. A `Ref` or `Recipe` argument, alone or in a list, arrives as its value."""

    @abstractmethod
    def relay(self, observe: Observer) -> AbstractContextManager[Observer]:
        """An observer that a task can call, to reach one in this process."""

    @abstractmethod
    def task_memory(self) -> int | None:
        """The bytes that one task can count on, if there is a limit."""


class InlineRunner(Runner):
    """Runs each task at once, in this process."""

    name = "local"

    def call(self, function: Callable[..., T], *args: Any) -> Ref[T]:
        return _Value(function(*map(_resolve, args)))

    @contextmanager
    def relay(self, observe: Observer) -> Iterator[Observer]:
        yield observe

    def task_memory(self) -> None:
        return None


class _Value(Ref[T_co]):
    def __init__(self, value: T_co) -> None:
        self._value = value

    def get(self) -> T_co:
        return self._value


def _resolve(arg: Any) -> Any:
    kind = type(arg)
    if kind is _Value:
        return arg.get()
    if kind is Recipe:
        return arg.function(*map(_resolve, arg.args))
    return [_resolve(item) for item in arg] if kind is list else arg

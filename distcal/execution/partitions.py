"""A value in pieces, each where a runner keeps it."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from distcal.execution.runner import Recipe, Ref, Runner
from distcal.problem.chunks import Chunked

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_MOST_PACKETS, _FAN = 20_000, 32  # Relays move every byte twice, so only many packets take them.


class Partitions(Chunked[T_co]):
    """The solvers' `Chunked`, with what engines and tables need besides."""

    def __init__(self, runner: Runner, parts: Iterable[Any]) -> None:
        self.runner = runner
        self.parts = list(parts)
        """Anything that `Runner.call` takes as an argument."""

    def __len__(self) -> int:
        return len(self.parts)

    def map(self, function: Callable[..., T], *args: Any) -> "Partitions[T]":
        return self.like(self.runner.call(function, *row) for row in self._aligned(args))

    def view(self, function: Callable[..., T], *args: Any) -> "Partitions[T]":
        return self.like(Recipe(function, *row) for row in self._aligned(args))

    def sum(self, function: Callable[..., T], *args: Any, fan_in: int = 16) -> Ref[T]:
        return self._tree_sum(function, list(self._aligned(args)), fan_in)

    def total(self, beside: "Partitions[None] | None" = None) -> T_co:
        """The sum of these values. The work `beside` is done too, in the same tasks if it can."""
        if beside is not None and len(beside) != len(self):
            beside.collect(bool)
            beside = None
        return cast(T_co, self.sum(in_one_pass, beside).get())

    def numbers(self) -> "Partitions[int]":
        return self.like(range(len(self)))

    def kept(self) -> "Partitions[T_co]":
        return self if all(isinstance(part, Ref) for part in self.parts) else self.map(_keep)

    def shared(self, value: Any) -> Any:
        """An argument for many tasks, which is sent once and not with each."""
        return self.runner.call(_keep, value)

    def collect(self, function: Callable[..., T], *args: Any) -> list[T]:
        """Bring a result for each partition to this process."""
        return self.runner.call(list, self.map(function, *args).parts).get()

    def exchange(
        self, destinations: int, used: NDArray[np.bool_] | None = None
    ) -> "Partitions[list[Any]]":
        """All to all: each partition is a packet a destination, and each result a packet a source.

        A task picks out each packet where its source is, so that only the packet travels. `used`
        says, by source and destination, which hold anything. The others may arrive as None.
        """
        used = np.ones((len(self), destinations), np.bool_) if used is None else used
        if used.sum() > _MOST_PACKETS and min(used.shape) > _FAN:
            return self._relayed(destinations)
        return self.like(
            [
                self.runner.call(packet, source, destination) if sends else None
                for source, sends in zip(self.parts, senders, strict=True)
            ]
            for destination, senders in enumerate(used.T.tolist())
        )

    def _relayed(self, destinations: int) -> "Partitions[list[Any]]":
        """Packets travel in bundles by way of relays, so tasks grow as n·log(n) and not n²."""
        call, width, arrived = self.runner.call, -(-destinations // _FAN), []
        for first in range(0, destinations, width):
            bundles = [call(packet, part, slice(first, first + width)) for part in self.parts]
            relays = (
                call(_by_destination, bundles[k : k + _FAN]) for k in range(0, len(self), _FAN)
            )
            onward = self.like(relays).exchange(min(width, destinations - first))
            arrived += onward.view(_flattened).parts
        return self.like(arrived)

    def subset(self, indices: Iterable[int]) -> "Partitions[T_co]":
        return self.like(self.parts[i] for i in indices)

    def like(self, parts: Iterable[Any]) -> "Partitions[Any]":
        return Partitions(self.runner, parts)

    def _tree_sum(self, function: Callable[..., T], rows: list[Any], fan_in: int) -> Ref[T]:
        """Depth first, so few terms exist at once. The shape, and so the rounding, is fixed."""
        if len(rows) == 1:
            return self.runner.call(function, *rows[0])
        size = 1
        while size * fan_in < len(rows):
            size *= fan_in
        branches = (rows[start : start + size] for start in range(0, len(rows), size))
        return self.runner.call(_add, [self._tree_sum(function, b, fan_in) for b in branches])

    def _aligned(self, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        columns = [arg.parts if type(arg) is Partitions else [arg] * len(self) for arg in args]
        return zip(self.parts, *columns, strict=True)


def partition_count(rows: int, rows_per_task: int) -> int:
    """How many partitions a shuffle needs, allowing for their sizes to vary by chance."""
    return 1 if rows <= rows_per_task else -(-rows * 11 // (rows_per_task * 10))


def packet(packets: list[Any], destination: int | slice) -> Any:
    return packets[destination]


def _by_destination(bundles: list[list[T]]) -> list[list[T]]:
    return list(map(list, zip(*bundles, strict=True)))


def _flattened(bundles: list[list[T]]) -> list[T]:
    return [item for bundle in bundles for item in bundle]


def in_one_pass(value: T, beside: None) -> T:
    return value


def _keep(value: T) -> T:
    return value


def _add(terms: list[Any]) -> Any:
    return functools.reduce(operator.add, terms)

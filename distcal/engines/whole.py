"""The engine for a table that is one chunk, so that every column is at hand."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner, Ref, Runner
from distcal.kernels import threads
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.isotonic import fit_chain
from distcal.kernels.order import Chain, chain_of, count_violations
from distcal.options import Ties
from distcal.progress import Observer
from distcal.solvers.engine import Chunked, Projection, Scores

T = TypeVar("T")


class WholeEngine:
    def __init__(self, scores: Partitions[Scores], ties: Ties) -> None:
        if len(scores) != 1:
            raise ValueError(f"WholeEngine takes one chunk, not {len(scores)}")
        self.scores = scores
        self.ties = ties

    def keep(self, values: Chunked[T]) -> Chunked[T]:
        return cast(Partitions[T], values).kept()

    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        masses = mass.map(_ranked, self._chains)
        return lambda values: values.map(_fit, self._chains, masses)

    def order_violations(self, values: Chunked[Matrix]) -> int:
        return values.sum(_violations, self._chains).get()

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self.scores.runner, function, observe, *args)

    @cached_property
    def _chains(self) -> Chunked[list[Chain]]:
        return self.scores.map(_chains, self.ties)


def open_engine(scores: Scores, ties: Ties) -> WholeEngine:
    return WholeEngine(Partitions(InlineRunner(), [scores]), ties)


def run_alone(runner: Runner, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
    """Implements `Engine.alone`."""
    with runner.relay(observe) as relayed:
        result = runner.call(solve_alone, runner.resources.threads, function, relayed, *args)
        result.wait()
    return result


def solve_alone(count: int, function: Callable[..., T], observe: Observer, *args: Any) -> T:
    with threads.using(count):
        return function(open_engine, observe, *args)


def _chains(scores: Scores, ties: Ties) -> list[Chain]:
    return [chain_of(column, ties) for column in scores.keys]


def _ranked(mass: Vector, chains: list[Chain]) -> list[Vector]:
    return [mass.take(chain.order) for chain in chains]


def _fit(values: Matrix, chains: list[Chain], masses: list[Vector]) -> Matrix:
    fit = np.empty_like(values)

    def fit_classes(classes: slice) -> None:
        for j in range(classes.start, classes.stop):
            fit_chain(values[j], chains[j], masses[j], fit[j])

    threads.spread(fit_classes, len(fit), fit.size)
    return fit


def _violations(values: Matrix, chains: list[Chain]) -> int:
    return sum(map(count_violations, values, chains))

"""The engine for a table that is one chunk, so that every column is at hand."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from distcal.engines.base import BaseEngine
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner, Ref, Runner
from distcal.kernels import threads
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.disorder import Disorder, measure
from distcal.kernels.hinge import pull_taut
from distcal.kernels.isotonic import fit_chain, fit_ties
from distcal.kernels.order import Chain, Order, chain_of
from distcal.kernels.slack import Slant, unslant
from distcal.options import Ties
from distcal.progress import Observer
from distcal.solvers.engine import Chunked, Projection, Scores, Use

T = TypeVar("T")
_Fit = Callable[[Vector, Chain, Vector, Vector], object]


class WholeEngine(BaseEngine):
    def __init__(self, scores: Partitions[Scores], order: Order) -> None:
        if len(scores) != 1:
            raise ValueError(f"WholeEngine takes one chunk, not {len(scores)}")
        super().__init__(scores, order)

    def disorder(self, values: Chunked[Matrix]) -> Disorder:
        return values.sum(_disorder, self._chains, self._slack).get()

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self.scores.runner, function, observe, *args)

    def _along_columns(self, mass: Chunked[Vector], use: Use) -> Projection:
        fit: _Fit = fit_chain
        if self.order.penalty is not None:
            fit = partial(_fit_hinged, self.order.penalty)
        elif self._slack == math.inf:
            fit = fit_ties
        elif self._slack:
            fit = partial(_fit_slanted, self._slant(use))
        masses = mass.map(_ranked, self._chains)
        return lambda values: values.map(_fit, fit, self._chains, masses)

    @cached_property
    def _chains(self) -> Chunked[list[Chain]]:
        return self.scores.map(_chains, self.order.ties)


def open_engine(scores: Scores, order: Order) -> WholeEngine:
    return WholeEngine(Partitions(InlineRunner(), [scores]), order)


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


def _fit(values: Matrix, fit: _Fit, chains: list[Chain], masses: list[Vector]) -> Matrix:
    out = np.empty_like(values)

    def fit_classes(classes: slice) -> None:
        for j in range(classes.start, classes.stop):
            fit(values[j], chains[j], masses[j], out[j])

    threads.spread(fit_classes, len(out), out.size)
    return out


def _fit_slanted(slant: Slant, values: Vector, chain: Chain, mass: Vector, out: Vector) -> None:
    rise = slant.rise(chain)
    slant.fit(values, chain, mass, rise, out)
    unslant(out, chain, rise, None, out)


def _fit_hinged(penalty: float, values: Vector, chain: Chain, mass: Vector, out: Vector) -> None:
    out[chain.order] = pull_taut(mass * values[chain.order], mass, penalty).expanded()


def _disorder(values: Matrix, chains: list[Chain], slack: float) -> Disorder:
    pairs = zip(values, chains, strict=True)
    return sum((measure(column, chain, slack) for column, chain in pairs), Disorder())

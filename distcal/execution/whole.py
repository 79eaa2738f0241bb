"""The engine for a table that is one chunk, so that every column is at hand."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import numpy as np

from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Ref, Runner
from distcal.kernels import threads
from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.bands import Bands, KnownBands
from distcal.kernels.bins import stratum_bands
from distcal.kernels.chains import Chain, chain_of, chain_of_strata, sorted_in_strata
from distcal.kernels.disorder import Disorder, measure
from distcal.kernels.hinge import pull_taut
from distcal.kernels.isotonic import fit_chain, fit_strata, fit_ties
from distcal.kernels.reflecting import reflect
from distcal.kernels.slack import fit_raised, lower, running_fall
from distcal.kernels.strata import sizes_of
from distcal.options import Ties
from distcal.orders.bands import Banded
from distcal.problem.chunks import Chunked, Scores, Selection
from distcal.problem.engine import Engine, Order, Projection, Use
from distcal.progress import Observer

T = TypeVar("T")


class WholeEngine(Engine):
    def __init__(self, scores: Partitions[Scores], order: Order) -> None:
        if len(scores) != 1:
            raise ValueError(f"WholeEngine takes one chunk, not {len(scores)}")
        super().__init__(scores, order)
        self._runner = scores.runner

    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        return self._projection(mass, fit_chain)

    def within_ties(self, mass: Chunked[Vector]) -> Projection:
        return self._projection(mass, fit_ties)

    def with_slack(self, mass: Chunked[Vector], slack: float, floored: bool) -> Projection:
        rises = self._chains.map(_rises, slack)
        return self._projection(mass, partial(_fit_falling, floored), rises)

    def hinged(self, mass: Chunked[Vector], penalty: float) -> Projection:
        return self._projection(mass, partial(_fit_hinged, penalty))

    def falling_as(self, values: Chunked[Matrix], mass: Chunked[Vector]) -> Projection:
        rises = values.map(_running_falls, self._chains)
        return self._projection(mass, partial(_fit_falling, True), rises)

    def reflected(
        self, values: Chunked[Matrix], mass: Chunked[Vector], most: Integers
    ) -> tuple[Chunked[Matrix], Flags, Integers]:
        if self.order.ties == "equal" and self._chains.sum(_have_ties).get():
            return super().reflected(values, mass, most)
        keys = self.scores.view(attrgetter("keys"))
        found = values.map(reflect, keys, self._chains, mass, self.ends, most)
        ordered, sweeps = found.sum(itemgetter(1, 2)).get()
        return found.view(itemgetter(0)), ordered, sweeps

    def disorder(self, values: Chunked[Matrix], slack: float = 0.0) -> Disorder:
        return values.sum(_disorder, self._chains, slack).get()

    def alone(self, function: Callable[..., T], observe: Observer, *args: Any) -> Ref[T]:
        return run_alone(self._runner, function, observe, *args)

    def _projection(
        self, mass: Chunked[Vector], fit: Callable[..., object], *more: Chunked[list[Vector]]
    ) -> Projection:
        masses = mass.map(_ranked, self._chains)
        return lambda values: values.map(_fit, fit, self._chains, masses, *more)

    @cached_property
    def _chains(self) -> Chunked[list[Chain]]:
        return self.scores.map(_chains, self.order.ties)


class BatchEngine(WholeEngine):
    """Many strata in one chunk, in strict order or in bands with free ties.

    Their bands are small, so the column step sorts each as a tie, and needs no search for cuts.
    """

    def __init__(self, scores: Partitions[Scores], order: Order, ends: Integers) -> None:
        super().__init__(scores, order)
        self._ends, self.ends = ends, scores.like([ends])
        self._spans = np.column_stack([ends - sizes_of(ends), ends])
        self.banding = order.find_banding(scores) if order.bands else None

    @classmethod
    def of(cls, scores: Scores, order: Order, ends: Integers, bands: Bands | None) -> "BatchEngine":
        if isinstance(order, Banded) and bands is not None:
            order = replace(order, banding=KnownBands([], bands, order.bands))
        return cls(Partitions(InlineRunner(), [scores]), order, ends)

    def select(self, selection: Selection) -> "BatchEngine":
        bands = None if self.banding is None else selection.of(self.bands).sum(np.asarray).get()
        scores = selection.of(self.scores).sum(_itself).get()
        own = self.of(scores, self.order, selection.ends, bands)
        if "_chains" in vars(self):
            kept = np.repeat(selection.strata, sizes_of(self._ends))
            own._chains = self._chains.map(lambda chains: [c.of_rows(kept) for c in chains])
        return own

    def column_step(self, mass: Chunked[Vector], use: Use = Use.SIGNED) -> Projection:
        mass = mass.kept()
        return lambda values: values.map(self._fit, self._chains, mass)

    def _fit(self, values: Matrix, chains: list[Chain], mass: Vector) -> Matrix:
        out = np.empty(values.shape)
        for column, chain, fitted in zip(values, chains, out, strict=True):
            fit_strata(column, chain, mass, self._spans, fitted)
        return out

    @cached_property
    def _chains(self) -> Chunked[list[Chain]]:
        keys = self.scores.view(self.order.compared).view(attrgetter("keys"))
        return keys.map(lambda own: [chain_of_strata(k, self.order.ties, self._ends) for k in own])


def banded_strata(scores: Scores, ends: Integers, count: int) -> Bands:
    """Every value's band within its stratum, as `find_bands` would give it."""
    bands = np.empty(scores.keys.shape, np.uint16)
    for keys, own in zip(scores.keys, bands, strict=True):
        order, ranked = sorted_in_strata(keys, ends)
        own[order] = stratum_bands(ranked, scores.weight[order], ends, count)
    return bands


def _itself(value: T) -> T:
    return value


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


def _have_ties(chains: list[Chain]) -> bool:
    return any(len(chain.tie_groups) for chain in chains)


def _ranked(mass: Vector, chains: list[Chain]) -> list[Vector]:
    return [mass.take(chain.order) for chain in chains]


def _rises(chains: list[Chain], step: float) -> list[Vector]:
    return [step * chain.ranks() for chain in chains]


def _running_falls(values: Matrix, chains: list[Chain]) -> list[Vector]:
    return list(map(running_fall, values, chains))


def _fit(values: Matrix, fit: Callable[..., object], *by_class: list[Any]) -> Matrix:
    out = np.empty_like(values)

    def fit_classes(classes: slice) -> None:
        for j in range(classes.start, classes.stop):
            out[j] = values[j]  # The fit reads and writes at random, so it wants them in cache.
            fit(out[j], *(items[j] for items in by_class), out[j])

    threads.spread(fit_classes, len(out), out.size)
    return out


def _fit_falling(
    floored: bool, values: Vector, chain: Chain, mass: Vector, rise: Vector, out: Vector
) -> None:
    fit_raised(values, chain, mass, rise, floored, out)
    lower(out, chain, rise, None, out)


def _fit_hinged(penalty: float, values: Vector, chain: Chain, mass: Vector, out: Vector) -> None:
    out[chain.order] = pull_taut(mass * values[chain.order], mass, penalty).expanded()


def _disorder(values: Matrix, chains: list[Chain], slack: float) -> Disorder:
    pairs = zip(values, chains, strict=True)
    return sum((measure(column, chain, slack) for column, chain in pairs), Disorder())

"""The engine for a table that is one chunk, so that every column is at hand."""

from functools import cached_property

import numpy as np

from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.isotonic import fit_chain
from distcal.kernels.order import Chain, chain_of, count_violations
from distcal.options import Ties
from distcal.solvers.engine import Chunked, Projection, Scores


class WholeEngine:
    def __init__(self, scores: Partitions[Scores], ties: Ties) -> None:
        if len(scores) != 1:
            raise ValueError(f"WholeEngine takes one chunk, not {len(scores)}")
        self.scores = scores
        self.ties = ties

    def isotonic(self, mass: Chunked[Vector]) -> Projection:
        masses = mass.map(_ranked, self._chains)
        return lambda values: values.map(_fit, self._chains, masses)

    def order_violations(self, values: Chunked[Matrix]) -> int:
        return values.sum(_violations, self._chains).get()

    @cached_property
    def _chains(self) -> Chunked[list[Chain]]:
        return self.scores.map(_chains, self.ties)


def _chains(scores: Scores, ties: Ties) -> list[Chain]:
    return [chain_of(column, ties) for column in scores.keys]


def _ranked(mass: Vector, chains: list[Chain]) -> list[Vector]:
    return [mass.take(chain.order) for chain in chains]


def _fit(values: Matrix, chains: list[Chain], masses: list[Vector]) -> Matrix:
    fit = np.empty_like(values)
    for j, chain in enumerate(chains):
        fit_chain(values[j], chain, masses[j], fit[j])
    return fit


def _violations(values: Matrix, chains: list[Chain]) -> int:
    return sum(map(count_violations, values, chains))

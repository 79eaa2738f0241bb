"""Replicates made from a sample's design, and the standard errors that replicates give.

A design has *strata*, each with two or more primary sampling units (*PSUs*), which are numbered
stratum by stratum. A replicate multiplies the weights of each PSU by one number.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Vector

_MOST_VALUES = 4_000_000  # in the multipliers or the factors of the replicates at hand


class Scheme(ABC):
    @property
    @abstractmethod
    def scales(self) -> Vector:
        """What each replicate's squared difference from the full estimate counts for."""

    @abstractmethod
    def multipliers(self, replicate: int) -> Vector:
        """One for each PSU."""


@dataclass(frozen=True)
class Jackknife(Scheme):
    """Each replicate drops a group of PSUs, and scales up the others in its stratum."""

    group: Integers
    """Each PSU's, which is also the number of the replicate that drops it."""
    stratum: Integers
    """Each group's."""

    @classmethod
    def of(cls, strata: Integers) -> "Jackknife":
        return cls(np.arange(len(strata)), strata)

    @classmethod
    def grouped(cls, strata: Integers, count: int, seed: int) -> "Jackknife":
        """The delete-a-group jackknife: each stratum's PSUs are shuffled and dealt out in turn."""
        order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))
        return cls(np.argsort(order) % count, np.zeros(count, np.int64))

    @property
    def scales(self) -> Vector:
        return 1 - 1 / np.bincount(self.stratum)[self.stratum]

    def multipliers(self, replicate: int) -> Vector:
        beside = self.stratum == self.stratum[replicate]
        of_groups = np.where(beside, beside.sum() / (beside.sum() - 1), 1.0)
        of_groups[replicate] = 0.0
        return of_groups[self.group]


@dataclass(frozen=True)
class Bootstrap(Scheme):
    """Each replicate draws n − 1 of a stratum's n PSUs, with replacement (Rao and Wu, 1988)."""

    strata: Integers
    count: int
    seed: int

    @property
    def scales(self) -> Vector:
        return np.full(self.count, 1 / (self.count - 1))

    def multipliers(self, replicate: int) -> Vector:
        sizes, random = np.bincount(self.strata), np.random.default_rng([self.seed, replicate])
        firsts, draws = np.repeat([sizes.cumsum() - sizes, sizes], sizes - 1, axis=1)
        drawn = firsts + (random.random(len(draws)) * draws).astype(np.int64)
        return np.bincount(drawn, minlength=len(self.strata)) * (sizes / (sizes - 1))[self.strata]


class Draws(NamedTuple):
    """A scheme, and the PSU of each of some rows."""

    scheme: Scheme
    psu: Integers

    def blocks(self, cells: int) -> Iterator[tuple[slice, Matrix]]:
        """Some replicates at a time, and their multipliers as PSUs × replicates."""
        count, psus = len(self.scheme.scales), len(self.scheme.multipliers(0))
        step = max(1, _MOST_VALUES // max(psus, cells))
        for first in range(0, count, step):
            own = range(first, min(first + step, count))
            yield slice(own.start, own.stop), np.column_stack([*map(self.scheme.multipliers, own)])


def standard_errors(estimates: Matrix, scales: Vector) -> Vector:
    """From a row for the full sample, and then one for each replicate. NaN counts for nothing."""
    errors: Vector = np.sqrt(np.nansum(scales[:, None] * (estimates[1:] - estimates[0]) ** 2, 0))
    return errors

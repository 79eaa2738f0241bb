"""The units of a survey, each of which takes one factor: rows, cells of rows, or households.

There is a multiplier for each *total*: a margin's level, or a numeric column in a stratum. Rows
that share all their levels form a *cell*. Weights have the shape (columns, rows): the main weight,
and then each replicate. Only a replicate may have negative starting weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.sums import sums_by
from distcal.kernels.surveys import add_by_replicate, add_household_products, run_sums
from distcal.solvers.dual_newton import Sparse
from distcal.solvers.resampling import Draws

MOST_DENSE_TOTALS = 1_000

Terms = tuple[Integers, int, Vector]
"""Each row's key, the number of keys, and what each row adds to its key for a weight of 1."""


@dataclass(frozen=True)
class Units:
    """Rows, or groups of rows that are in one cell."""

    totals: int
    """How many there are in the whole problem."""
    levels: Integers
    """Margins × cells: the total that each cell counts toward. Margins with an x come last."""
    cell: Integers
    start: Matrix
    x: Matrix
    """What a row counts for, in each margin where that is not 1."""
    draws: Draws | None = None
    """Replicates that are made when they are wanted, and follow the columns of `start`."""
    main: tuple[Vector, Vector] | None = None
    """The least and greatest main starting weight in each, if that is not `start[0]`."""

    @cached_property
    def design(self) -> Sparse:
        """From the cells' sums of weight, and then of weight times each x, to the totals."""
        design: Sparse = self.transposed.T.tocsr()
        return design

    @cached_property
    def transposed(self) -> Sparse:
        margins, cells = self.levels.shape
        plain = margins - len(self.x)
        totals = np.concatenate([self.levels[:plain].T.ravel(), self.levels[plain:].ravel()])
        ends = np.append(np.arange(cells) * plain, np.arange(cells * plain, len(totals) + 1))
        shape = (1 + len(self.x)) * cells, self.totals
        return scipy.sparse.csr_array((np.ones(len(totals)), totals, ends), shape)

    @property
    def starts(self) -> Iterator[Vector]:
        """Every column of starting weights."""
        yield from self.start
        if self.draws is not None:
            scheme, psu = self.draws
            for replicate in range(len(scheme.scales)):
                yield self.start[0] * scheme.multipliers(replicate)[psu]

    def column(self, k: int) -> Self:
        """The same units, with only this column of weights."""
        if self.draws is None or not k:
            start = self.start[k]
        else:
            start = self.start[0] * self.draws.scheme.multipliers(k - 1)[self.draws.psu]
        return replace(self, start=start[None], draws=None, main=self.extent)

    @property
    def signed(self) -> bool:
        return bool((self.start < 0).any())

    @cached_property
    def extent(self) -> tuple[Vector, Vector]:
        """Each unit's least and greatest main starting weight, which are 0 if it has none."""
        return self.main or (self.start[0], self.start[0])

    def without(self, rows: Flags) -> Self:
        """With no weight in the units that have any of these rows."""
        return replace(self, start=self.start * ~rows)

    def in_rows(self, of_units: Vector) -> Vector:
        return of_units

    def by_cell(self, weights: Vector) -> Matrix:
        """Each cell's sum of these weights, and of their products with each x."""
        terms = weights, *(weights * x for x in self.x)
        return np.array([sums_by(self.cell, self.levels.shape[1], own) for own in terms])

    def sums(self, weights: Vector) -> Vector:
        """What these weights give for each total."""
        totals: Vector = self.transposed.T @ self.by_cell(weights).ravel()
        return totals

    def shares_in_totals(self, start: Vector) -> Sparse:
        """Units × totals: what each gives at a factor of 1."""
        kinds, rows = 1 + len(self.x), len(self.cell)
        places = self.cell[:, None] + self.levels.shape[1] * np.arange(kinds)
        values = np.column_stack([start, *(start * self.x)])
        entries = values.ravel(), places.ravel(), np.arange(rows + 1) * kinds
        return scipy.sparse.csr_array(entries, (rows, self.transposed.shape[0])) @ self.transposed

    def pushes(self, start: Vector, multipliers: Vector) -> Vector:
        """Each unit's x·λ."""
        of_levels, *slopes = (self.transposed @ multipliers).reshape(1 + len(self.x), -1)
        u: Vector = of_levels[self.cell]
        for slope, x in zip(slopes, self.x, strict=True):
            u += slope[self.cell] * x
        return u

    def slopes(self, start: Vector, rates: Vector) -> Sparse:
        """Of the totals in the multipliers, given those of the units' factors."""
        rates = start * rates
        moments = np.array([self.by_cell(own) for own in (rates, *(rates * x for x in self.x))])
        kinds, _, cells = moments.shape
        places = np.tile(np.arange(kinds * cells).reshape(kinds, cells).T.ravel(), kinds)
        entries = moments.transpose(0, 2, 1).ravel(), places, np.arange(kinds * cells + 1) * kinds
        return self.design @ scipy.sparse.csr_array(entries) @ self.transposed

    def drawn_sums(
        self, terms: Sequence[Terms], factors: Callable[[slice], Matrix] | None = None
    ) -> list[Matrix]:
        """Replicates × keys for each of the terms, with no column of weights ever formed.

        `factors` gives those of some replicates, as cells × replicates. By default they are 1.
        """
        assert self.draws is not None
        found = [np.empty((len(self.draws.scheme.scales), count)) for _, count, _ in terms]
        cell = self.cell if factors else np.zeros_like(self.cell)
        for own, multipliers in self.draws.blocks(self.levels.shape[1]):
            block = factors(own) if factors else np.ones((1, multipliers.shape[1]))
            for (key, count, values), out in zip(terms, found, strict=True):
                sums, weighted = np.zeros((count, multipliers.shape[1])), self.start[0] * values
                add_by_replicate(sums, key, weighted, multipliers, self.draws.psu, block, cell)
                out[own] = sums.T
        return found

    def side_by_side(self, columns: slice) -> "Units":
        """Cells with these columns of weights as one, each with totals of its own."""
        count, cells = self.start[columns].shape
        levels = self.levels[:, None] + self.totals * np.arange(count)[:, None]
        start, each = self.start[columns].reshape(1, -1), np.arange(count * cells)
        return Units(count * self.totals, levels.reshape(len(levels), -1), each, start, start[:0])


@dataclass(frozen=True, kw_only=True)
class Households(Units):
    """Rows in runs that share a factor. A run's x is its members' mean, by starting weight."""

    edges: Integers
    """Where each run begins, and where the last ends."""

    def in_rows(self, of_units: Vector) -> Vector:
        return np.repeat(of_units, np.diff(self.edges))

    def over_members(self, function: np.ufunc, values: Vector | Flags) -> Vector:
        found: Vector = function.reduceat(values, self.edges[:-1])
        return found

    @cached_property
    def extent(self) -> tuple[Vector, Vector]:
        if self.main:
            return self.main
        most = self.over_members(np.maximum, main := self.start[0])
        least = self.over_members(np.minimum, np.where(main > 0, main, np.inf))
        return np.minimum(least, most), most

    def without(self, rows: Flags) -> Self:
        return super().without(self.in_rows(self.over_members(np.add, self.start[0] * rows)) > 0)

    def shares_in_totals(self, start: Vector) -> Sparse:
        members = np.ones(len(start)), np.arange(len(start)), self.edges
        return scipy.sparse.csr_array(members) @ super().shares_in_totals(start)

    def pushes(self, start: Vector, multipliers: Vector) -> Vector:
        pushes = super().pushes(start, multipliers)
        return run_sums(start * pushes, self.edges) / self._weights(start)

    def slopes(self, start: Vector, rates: Vector) -> Sparse:
        rates = rates / self._weights(start)
        if self.totals > MOST_DENSE_TOTALS:
            shares = self.shares_in_totals(start)
            return shares.T.tocsr() @ (scipy.sparse.diags_array(rates) @ shares)
        half, levels = np.zeros((self.totals, self.totals)), np.ascontiguousarray(self.levels.T)
        add_household_products(half, levels, self.cell, start, self.x, self.edges, rates)
        return scipy.sparse.csr_array(half + half.T - np.diag(half.diagonal()))

    def _weights(self, start: Vector) -> Vector:
        """To divide by, so a household with no weight has an infinite one."""
        sums = run_sums(start, self.edges)
        return np.where(sums == 0, np.inf, sums)

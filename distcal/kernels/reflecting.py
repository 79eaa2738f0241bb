"""Putting a nearly ordered table in order, by Motzkin and Schoenberg's relaxation method.

Two neighbours that are out of order in a class trade nearly twice their difference there, and trade
it back in equal parts over the other classes. So each row keeps its sum. Where the constraints
leave some room, this ends after finitely many trades, and it visits only the rows that moved.
"""

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Flags, Integers, Matrix, Positions, Vector, compiled, shared
from distcal.kernels.chains import Chain
from distcal.kernels.isotonic import sort_groups
from distcal.kernels.strata import span

Links = NDArray[np.int32]
"""Rows × classes × (the row below, the row above). Past either end of a chain there is −1."""

_RELAXATION = 1.97
_LEAST_TRADE = 4e-16  # A smaller one could be lost in rounding.
# A stratum is given up once either of these is passed.
_MOST_WAITING = 1.5  # the sweeps so far, times the share of the rows that still wait
_MOST_TRADES, _SPARE_TRADES = 2, 1_000  # for each visit, and besides


def reflect(
    values: Matrix, keys: Matrix, chains: list[Chain], mass: Vector, ends: Integers, most: Integers
) -> tuple[Matrix, Flags, Integers]:
    """A table with the same row sums, where it is ordered and not negative, and the sweeps taken.

    Each stratum gets at most `most` sweeps, which are visits for each of its rows. A row with more
    mass moves less. Ties are `stable` or `free`.
    """
    table, links = values.T.copy(), np.empty((*values.T.shape, 2), np.int32)
    swaps = np.array([chain.ties == "free" and len(chain.tie_groups) > 0 for chain in chains])
    for j, (order, tie_groups, _) in enumerate(chains):
        if swaps[j]:
            sort_groups(values[j].take(order), mass.copy(), order := order.copy(), tie_groups)
        _link(order, ends, j, links)
    ordered, sweeps = _reflect(table, links, keys, swaps, mass, ends, most)
    return table.T.copy(), ordered, sweeps


@compiled
def _link(order: Positions, ends: Integers, j: int, links: Links) -> None:
    for s in range(len(ends)):
        first, last = span(ends, s)
        for k in range(first, last):
            links[order[k], j, 0] = np.int64(order[k - 1]) if k > first else -1
            links[order[k], j, 1] = np.int64(order[k + 1]) if k + 1 < last else -1


@compiled
def _reflect(
    table: Matrix,
    links: Links,
    keys: Matrix,
    swaps: Flags,
    mass: Vector,
    ends: Integers,
    most: Integers,
) -> tuple[Flags, Integers]:
    """`table` has a row to a line, so that a visit reads little memory."""
    classes, queue, waits = len(keys), np.empty(len(mass), np.int32), np.ones(len(mass), np.bool_)
    ordered, sweeps = np.empty(len(ends), np.bool_), np.empty(len(ends), np.int64)
    for s in range(len(ends)):
        first, last = span(ends, s)
        for row in range(first, last):
            queue[row] = row
        head, tail, visits, waiting, size = first, first, 0, last - first, last - first
        credit = _SPARE_TRADES
        while waiting and visits < most[s] * size:
            if credit < 0 or visits / size * waiting > _MOST_WAITING * size:
                break
            row, head = queue[head], head + 1 if head + 1 < last else first
            waits[row], waiting, visits = False, waiting - 1, visits + 1
            credit += _MOST_TRADES
            for j in range(classes):
                for side in range(2):
                    low, high = (row, links[row, j, 1]) if side else (links[row, j, 0], row)
                    if high < 0:
                        continue
                    fall = (table[low, j] if low >= 0 else 0.0) - table[high, j]
                    if not fall > 0:
                        continue
                    credit -= 1
                    if swaps[j] and low >= 0 and keys[j, low] == keys[j, high]:
                        _swap(links, j, low, high)
                    else:
                        trade = (_RELAXATION * fall + _LEAST_TRADE) / (classes - 1)
                        rise = trade if low < 0 else trade * mass[low] / (mass[low] + mass[high])
                        for k in range(classes):
                            table[high, k] += rise * (classes - 1) if k == j else -rise
                        for k in range(classes if low >= 0 else 0):
                            table[low, k] -= (trade - rise) * (classes - 1 if k == j else -1)
                    for moved in low, high:
                        if moved >= 0 and not waits[moved]:
                            waits[moved], queue[tail], waiting = True, moved, waiting + 1
                            tail = tail + 1 if tail + 1 < last else first
        ordered[s], sweeps[s] = waiting == 0, -(-visits // size)
    return ordered, sweeps


@shared
def _swap(links: Links, j: int, low: int, high: int) -> None:
    below, above = links[low, j, 0], links[high, j, 1]
    links[high, j, 0], links[high, j, 1] = below, low
    links[low, j, 0], links[low, j, 1] = high, above
    if below >= 0:
        links[below, j, 1] = high
    if above >= 0:
        links[above, j, 0] = low

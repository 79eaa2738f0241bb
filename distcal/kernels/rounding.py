"""Dependent rounding: one class for each row, drawn so that each stratum's totals are kept.

A row's weight is spread over its classes as *masses*, the edges of a graph of rows and classes.
Moving mass around a cycle changes no row's sum and no total. Each move goes one way or the other
until an edge is empty, with odds that keep every mass's expectation. That is the cube method's
*flight*. It ends with a forest, which has fewer undecided rows than there are classes.

The *landing* moves mass in the same way along paths between leaves. A class's total changes only
once it is a leaf, so it ends less than one row's weight from where it began.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Positions, Vector, compiled
from distcal.kernels.chains import counting_argsort

Labels = NDArray[np.int16]
"""The number of each row's class, or −1 if it has none."""
Nodes = Any
"""For each stratum, a node for each class, and then as many for undecided rows."""

_NODE = np.dtype(
    [
        ("mass", np.float64),  # of the edge to its parent
        ("parent", np.int32),  # −1 for a root
        ("row", np.int32),  # −1 for a class, or a node that is not in use
        ("degree", np.int32),
        ("neighbours", np.int32),  # their exclusive or, which names the last one left
    ]
)
_WEIGHTLESS = 1e-200


class Undecided(NamedTuple):
    """Rows, with their masses one row after another."""

    strata: Positions
    ends: Integers
    classes: Labels
    masses: Vector

    @classmethod
    def of(cls, q: Matrix, weight: Vector, strata: Positions, spare: int) -> "Undecided":
        """Rows that have no weight are rounded apart, in the `spare` stratum."""
        count, rows = q.shape
        weightless = weight < _WEIGHTLESS
        masses = np.multiply(q.T, np.where(weightless, 1.0, weight)[:, None], order="C")
        return cls(
            np.where(weightless, np.uint32(spare), strata),
            np.arange(count, count * rows + 1, count),
            np.tile(np.arange(count, dtype=np.int16), rows),
            masses.ravel(),
        )

    @classmethod
    def joined(cls, parts: "list[Undecided]") -> "Undecided":
        starts = np.cumsum([0, *(len(part.masses) for part in parts)])
        moved = (own._replace(ends=own.ends + at) for own, at in zip(parts, starts, strict=False))
        return cls(*map(np.concatenate, zip(*moved, strict=True)))


class Flight(NamedTuple):
    labels: Labels
    places: Integers
    """Those of the rows that are `left`."""
    left: Undecided

    def completed(self, labels: Labels) -> Labels:
        """Every row's class, given those of the rows that were left."""
        whole = self.labels.copy()
        whole[self.places] = labels
        return whole


def fly_table(
    q: Matrix, weight: Vector, strata: Positions, spare: int, random: np.random.Generator
) -> Flight:
    """`fly`, for rows in any order. Taking one stratum at a time keeps its forest in cache."""
    rows = Undecided.of(q, weight, strata, spare)
    order = counting_argsort(rows.strata)
    masses = rows.masses.reshape(-1, len(q)).take(order, axis=0).ravel()
    rows = rows._replace(strata=rows.strata.take(order), masses=masses)
    flight, labels = fly(rows, len(q), random), np.empty(len(order), np.int16)
    labels[order] = flight.labels
    return Flight(labels, order[flight.places].astype(np.int64), flight.left)


def fly(rows: Undecided, classes: int, random: np.random.Generator) -> Flight:
    """Decide all but a few rows of each stratum, and change no total."""
    nodes, labels = _flown(rows, classes, random.random(len(rows.masses)))
    used = np.flatnonzero(nodes["row"] >= 0)
    places, ends = nodes["row"][used].astype(np.int64), nodes["degree"][used].cumsum(dtype=np.int64)
    edges = int(ends.max(initial=0))
    left = Undecided(rows.strata[places], ends, np.empty(edges, np.int16), np.empty(edges))
    cursors = np.empty(len(nodes), np.int64)
    cursors[used] = ends
    _list_edges(nodes, classes, cursors, left.classes, left.masses)
    return Flight(labels, places, left)


def land(rows: Undecided, classes: int, slack: Vector, random: np.random.Generator) -> Labels:
    """Decide every row. A move within its stratum's `slack` is noise, and is not left to chance.

    So a total that is whole but for that noise is met exactly.
    """
    nodes, labels = _flown(rows, classes, random.random(len(rows.masses)))
    _land(nodes, classes, np.array(slack), random.random(len(rows.masses)), labels)
    return labels


def _flown(rows: Undecided, classes: int, chances: Vector) -> tuple[Nodes, Labels]:
    nodes = np.zeros(2 * classes * (int(rows.strata.max(initial=0)) + 1), _NODE)
    nodes["parent"] = nodes["row"] = -1
    labels = np.full(len(rows.strata), -1, np.int16)
    _fly(nodes, classes, *rows, chances, labels)
    return nodes, labels


@compiled
def _fly(
    nodes: Nodes,
    count: int,
    strata: Positions,
    ends: Integers,
    classes: Labels,
    masses: Vector,
    chances: Vector,
    labels: Labels,
) -> None:
    """Each row joins as a root, an edge at a time. An edge that closes a cycle is a move."""
    for i in range(len(strata)):
        first = 2 * count * strata[i]
        new = first + count
        while nodes[new].row >= 0:
            new += 1
        nodes[new].row = i
        for edge in range(ends[i - 1] if i else 0, ends[i]):
            start, mass = first + classes[edge], masses[edge]
            if not mass > 0:
                continue
            root, rise, top, fall, bottom = _room(nodes, start, mass)
            if root == new:
                rises = chances[edge] * (rise + fall) < fall
                amount, emptied = (rise, top) if rises else (-fall, bottom)
                _shift(nodes, start, amount)
                if emptied < 0:
                    continue
                mass += amount
                row = _cut(nodes, emptied)
                if row != new:
                    _settle(nodes, row, first, labels)
            _hang(nodes, start, new, mass)
            _tie(nodes, start, new, 1)
        _settle(nodes, new, first, labels)


@compiled
def _land(nodes: Nodes, count: int, slack: Vector, chances: Vector, labels: Labels) -> None:
    moves = 0
    for stratum in range(len(nodes) // (2 * count)):
        first = 2 * count * stratum
        leaf = first
        while leaf < first + count:
            if nodes[leaf].degree != 1:
                leaf += 1
                continue
            _hang(nodes, leaf, -1, 0.0)
            for start in range(leaf + 1, first + count):
                if nodes[start].degree != 1:
                    continue
                root, rise, top, fall, bottom = _room(nodes, start, np.inf)
                if root == leaf:
                    rises = chances[moves] * (rise + fall) < fall
                    if min(rise, fall) < min(slack[stratum], (rise + fall) / 4):
                        rises = rise < fall
                    _shift(nodes, start, rise if rises else -fall)
                    _settle(nodes, _cut(nodes, top if rises else bottom), first, labels)
                    break
            moves, leaf = moves + 1, first


@compiled
def _list_edges(
    nodes: Nodes, count: int, cursors: Integers, classes: Labels, masses: Vector
) -> None:
    """Each row's edges fill the places before its node's cursor."""
    for node in range(len(nodes)):
        if nodes[node].parent >= 0:
            row = max(node, nodes[node].parent)
            cursors[row] -= 1
            classes[cursors[row]] = min(node, nodes[node].parent) % (2 * count)
            masses[cursors[row]] = nodes[node].mass


@compiled
def _room(nodes: Nodes, start: int, mass: float) -> tuple[int, float, int, float, int]:
    """A class's root, and how far a further edge of this mass to the class could rise and fall.

    With each limit comes the node whose edge would be emptied, or −1 for that further edge.
    """
    rise, top, fall, bottom, node = np.inf, -1, mass, -1, start
    while nodes[node].parent >= 0:
        row = nodes[node].parent
        if nodes[node].mass < rise:
            rise, top = nodes[node].mass, node
        if nodes[row].parent < 0:
            return row, rise, top, fall, bottom
        if nodes[row].mass < fall:
            fall, bottom = nodes[row].mass, row
        node = nodes[row].parent
    return node, rise, top, fall, bottom


@compiled
def _shift(nodes: Nodes, start: int, amount: float) -> None:
    """On the path from a class to its root, edges lose and gain this amount in turn."""
    node = start
    while nodes[node].parent >= 0:
        nodes[node].mass -= amount
        node, amount = nodes[node].parent, -amount


@compiled
def _hang(nodes: Nodes, node: int, parent: int, mass: float) -> None:
    """Turn a tree so that this node is its top, and give it a parent."""
    while node >= 0:
        above, own = nodes[node].parent, nodes[node].mass
        nodes[node].parent, nodes[node].mass = parent, mass
        node, parent, mass = above, node, own


@compiled
def _tie(nodes: Nodes, one: int, other: int, change: int) -> None:
    """Count an edge that has come or gone."""
    nodes[one].degree += change
    nodes[other].degree += change
    nodes[one].neighbours ^= other
    nodes[other].neighbours ^= one


@compiled
def _cut(nodes: Nodes, child: int) -> int:
    """Remove the edge to a node's parent. Returns the end that is a row."""
    parent = int(nodes[child].parent)
    nodes[child].parent = -1
    _tie(nodes, child, parent, -1)
    return max(child, parent)


@compiled
def _settle(nodes: Nodes, row: int, first: int, labels: Labels) -> None:
    """A row that has one class left takes it, and leaves the forest."""
    if nodes[row].degree == 1:
        chosen = nodes[row].neighbours
        labels[nodes[row].row] = chosen - first
        _cut(nodes, row if nodes[row].parent >= 0 else chosen)
    if nodes[row].degree == 0:
        nodes[row].row = -1

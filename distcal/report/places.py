"""A run's places, for its first screen: the strata, or the levels of its finest margin."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector
from distcal.report.comparison import MOST_STRATA
from distcal.tables.formats.names import folded

Fields = Mapping[str, Any]


class Place(NamedTuple):
    """With the class whose share of it changed most."""

    name: str
    weight: float
    label: str
    before: float
    after: float


@dataclass(frozen=True)
class Places:
    """The draws of --each are averaged. Tables are shares, as places × classes."""

    by: list[str]
    names: list[str]
    classes: list[str]
    weights: Vector
    before: Matrix
    after: Matrix
    targets: Matrix
    """Where a margin gives none, these are what the other totals imply."""

    @classmethod
    def of(cls, summary: Fields) -> "Places":
        classes, repeated = list(summary["totals_before"]), len(summary["options"]["each"] or ())
        records = summary["strata"] or [{**summary, "stratum": {}}]
        by = list(records[0]["stratum"])[repeated:]
        if margins := summary["margins"]:
            finest = set(map(folded, max(margins, key=lambda own: own["levels"])["by"]))
            by = [column for column in by if folded(column) in finest]
        before, after, given = (
            np.array([[own[field][c] for c in classes] for own in records])
            for field in ("totals_before", "totals_after", "targets")
        )
        targets = given * (before.sum(axis=1) / given.sum(axis=1).clip(1e-300))[:, None]

        numbers: dict[tuple[str, ...], int] = {}
        keys = (tuple(own["stratum"][column] for column in by) for own in records)
        place = np.array([numbers.setdefault(own, len(numbers)) for own in keys])
        weights = np.bincount(place, before.sum(axis=1))
        kept = np.flatnonzero(weights)
        shares = (
            np.array([np.bincount(place, own)[kept] / weights[kept] for own in totals.T]).T
            for totals in (before, after, targets)
        )
        names = [", ".join(own) or "(empty)" for own in numbers]
        repeats = len({tuple(own["stratum"].values())[:repeated] for own in records})
        sizes = weights[kept] / repeats
        return cls(by, [names[s] for s in kept], classes, sizes, *shares)

    def most_moved(self) -> list[Place]:
        """A table that is one place has a line for each class instead."""
        moves = np.abs(self.after - self.before).round(9)
        if self.by:
            order = np.argsort(-moves.max(axis=1), kind="stable")[:MOST_STRATA]
            pairs = [(s, moves[s].argmax()) for s in order]
        else:
            pairs = [(0, j) for j in np.argsort(-moves[0], kind="stable")[:MOST_STRATA]]
        return [
            Place(self.names[s], self.weights[s], self.classes[j], *self._shares(s, j))
            for s, j in pairs
        ]

    def _shares(self, s: int, j: int) -> tuple[float, float]:
        return float(self.before[s, j]), float(self.after[s, j])

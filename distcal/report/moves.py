"""The margins' levels whose shares moved most, before and after."""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

from distcal.report.comparison import MOST_STRATA

Fields = Mapping[str, Any]


class Move(NamedTuple):
    """The class whose share of a level changed most."""

    record: Fields
    name: str
    before: float
    after: float

    @classmethod
    def of(cls, record: Fields) -> "Move":
        before, after = record["totals_before"], record["totals_after"]
        name = max(before, key=lambda c: round(abs(after[c] - before[c]), 9))
        weight = sum(before.values()) or 1.0
        return cls(record, name, before[name] / weight, after[name] / weight)

    @property
    def size(self) -> float:
        return abs(self.after - self.before)

    def limit(self, end: str) -> float | None:
        """A level's `low` or `high`, as a share."""
        total: float | None = self.record[end][self.name]
        return total and total / sum(self.record["totals_before"].values())


def _largest_moves(records: list[Fields]) -> list[Move]:
    return heapq.nlargest(MOST_STRATA, map(Move.of, records), key=lambda move: move.size)


def moves_by_margin(summary: Fields) -> list[list[Move]]:
    return [
        _largest_moves([level for level in summary["levels"] if level["margin"] == k])
        for k in range(len(summary["margins"]))
    ]

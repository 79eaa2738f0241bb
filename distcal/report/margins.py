"""What a page shows of a run's margins: each one's levels, before and after."""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

MOST_LEVELS = 8


class Move(NamedTuple):
    """The class whose share of a level changed most. Figures are shares of that level."""

    level: str
    weight: float
    name: str
    before: float
    after: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, level: Mapping[str, Any]) -> "Move":
        before, after = level["totals_before"], level["totals_after"]
        weight, name = sum(before.values()), max(before, key=lambda c: abs(after[c] - before[c]))
        low, high = (level[end][name] and level[end][name] / weight for end in ("low", "high"))
        shares = before[name] / weight, after[name] / weight
        return cls(", ".join(level["level"].values()), weight, name, *shares, low, high)

    @property
    def size(self) -> float:
        return abs(self.after - self.before)


def largest_moves(summary: Mapping[str, Any]) -> list[list[Move]]:
    """For each margin, the levels that moved most."""
    moves: list[list[Move]] = [[] for _ in summary["margins"]]
    for level in summary["levels"]:
        moves[level["margin"]].append(Move.of(level))
    return [heapq.nlargest(MOST_LEVELS, own, key=lambda move: move.size) for own in moves]

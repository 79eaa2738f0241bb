"""How far values break an order: along a sorted chain, or with no sort if scores are few."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Matrix, Mergeable, Positions, Vector, compiled
from distcal.kernels.chains import Chain
from distcal.kernels.hashing import group_few
from distcal.options import Ties


@dataclass(frozen=True)
class Disorder(Mergeable):
    """What is out of order. It merges over classes, and over stretches of one."""

    violations: int = 0
    """Values that lie below one that they should not, by more than the slack."""
    largest_reversal: Annotated[float, max] = 0.0
    """The most by which a value lies below any that the chain puts before it."""
    total_fall: float = 0.0
    """Summed over neighbours in the chain."""
    broken_ties: int = 0
    """Values that break the tie rule. They are among the violations too."""


class Ends(NamedTuple):
    """What a stretch of a chain shows to those after it. All are −inf if it is empty."""

    peak: float
    last_peak: float  # among the rows of its highest score
    last: float


class Before(NamedTuple):
    """What a stretch must know of the rest of its chain."""

    peak: float = -np.inf  # among lower scores
    last_peak: float = -np.inf  # among the rows of the next lower score
    tied_peak: float = -np.inf  # among other rows of its own first score, which the tie rule binds
    last: float = -np.inf


def ends_of(values: Vector, chain: Chain) -> Ends:
    ranked, groups = values[chain.order], chain.tie_groups
    start = groups[-1, 0] if len(groups) and groups[-1, 1] == len(ranked) else -1
    return Ends(*(part.max(initial=-np.inf) for part in (ranked, ranked[start:], ranked[-1:])))


def measure(values: Vector, chain: Chain, slack: float, before: Before | None = None) -> Disorder:
    rule = chain.ties == "equal", chain.ties == "stable"
    found = measure_ranked(
        values[chain.order], chain.tie_groups, *rule, slack, *(before or Before())
    )
    return Disorder(*found)


@compiled
def measure_ranked(
    ranked: Vector,
    tie_groups: Integers,
    equal: bool,
    stable: bool,
    slack: float,
    peak: float,
    last_peak: float,
    tied_peak: float,
    last: float,
) -> tuple[int, float, float, int]:
    violations = broken_ties = start = group = 0
    reversal = fall = 0.0
    while start < len(ranked):
        stop = start + 1
        if group < len(tie_groups) and tie_groups[group, 0] == start:
            stop = tie_groups[group, 1]
            group += 1
        top = -np.inf
        for k in range(start, stop):
            top = max(top, ranked[k])
        if equal:
            tied_peak = max(tied_peak, top)
        for k in range(start, stop):
            value = ranked[k]
            too_low = last_peak - value > slack if slack else value < peak
            violations += too_low or value < tied_peak
            broken_ties += value < tied_peak
            reversal = max(reversal, max(peak, tied_peak) - value)
            fall += max(last - value, 0.0)
            last = value
            if stable:
                tied_peak = max(tied_peak, value)
        peak, last_peak, tied_peak, start = max(peak, top), top, -np.inf, stop
    return int(violations), reversal, fall, int(broken_ties)


_MOST_VALUES = 1 << 19  # levels × classes in one summary


class _Spans(NamedTuple):
    """The range of the values at each distinct key."""

    keys: Vector
    low: Vector
    high: Vector


@dataclass(frozen=True)
class KeyRanges:
    """Each class's distinct keys, or None once a class has over `most`. Two of these add."""

    classes: list[_Spans] | None
    most: int = 0

    @classmethod
    def of(cls, keys: Matrix, values: Matrix, most: int = 0) -> "KeyRanges":
        spans = [_Spans(k, v, v) for k, v in zip(keys, values, strict=True)]
        here = most or min(_MOST_VALUES // len(keys), keys.shape[1] // 4)
        return cls(_condensed(spans, here), most or _MOST_VALUES // len(keys))

    def __add__(self, other: "KeyRanges") -> "KeyRanges":
        if self.classes is None or other.classes is None:
            return KeyRanges(None)
        pairs = zip(self.classes, other.classes, strict=True)
        joined = [_Spans(*np.concatenate([mine, theirs], axis=1)) for mine, theirs in pairs]
        return KeyRanges(_condensed(joined, self.most), self.most)

    def prove_order(self, ties: Ties) -> bool:
        """False means only that they do not prove it."""
        if self.classes is None:
            return False
        for keys, low, high in self.classes:
            order = np.argsort(keys)
            if (high[order[:-1]] > low[order[1:]]).any() or (ties != "free" and (low < high).any()):
                return False
        return True


@compiled
def _ranges(group: Positions, low: Vector, high: Vector, count: int) -> tuple[Vector, Vector]:
    lowest, highest = np.full(count, np.inf), np.full(count, -np.inf)
    for i in range(len(group)):
        lowest[group[i]] = min(lowest[group[i]], low[i])
        highest[group[i]] = max(highest[group[i]], high[i])
    return lowest, highest


def _condensed(classes: list[_Spans], most: int) -> list[_Spans] | None:
    condensed = []
    for keys, low, high in classes:
        if (found := group_few(keys, most)) is None:
            return None
        firsts, group = found
        condensed.append(_Spans(keys[firsts], *_ranges(group, low, high, len(firsts))))
    return condensed

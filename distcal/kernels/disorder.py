"""How far values break the order of a chain."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Integers, Vector, compiled
from distcal.kernels.order import Chain


@dataclass(frozen=True)
class Disorder:
    """Mergeable, over classes and over stretches of one."""

    violations: int = 0
    """Values that lie below one that they should not, by more than the slack."""
    largest_reversal: float = 0.0
    """The most by which a value lies below any that the chain puts before it."""
    total_fall: float = 0.0
    """Summed over neighbours in the chain."""

    def __add__(self, other: "Disorder") -> "Disorder":
        return Disorder(
            self.violations + other.violations,
            max(self.largest_reversal, other.largest_reversal),
            self.total_fall + other.total_fall,
        )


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
    found = _measure(values[chain.order], chain.tie_groups, *rule, slack, *(before or Before()))
    return Disorder(*found)


@compiled
def _measure(
    ranked: Vector,
    tie_groups: Integers,
    equal: bool,
    stable: bool,
    slack: float,
    peak: float,
    last_peak: float,
    tied_peak: float,
    last: float,
) -> tuple[int, float, float]:
    violations = start = group = 0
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
            reversal = max(reversal, max(peak, tied_peak) - value)
            fall += max(last - value, 0.0)
            last = value
            if stable:
                tied_peak = max(tied_peak, value)
        peak, last_peak, tied_peak, start = max(peak, top), top, -np.inf, stop
    return int(violations), reversal, fall

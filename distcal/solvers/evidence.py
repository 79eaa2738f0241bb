"""What solving a stratum established, as a record of plain numbers."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from distcal.solvers.methods import (
    SOLVERS,
)

STEPS = ("compiled", "merge", "affine", *(solver.name for solver in SOLVERS))
"""Summaries store these. "compiled" means that small strata were solved together."""


def as_bits(path: Iterable[str]) -> int:
    return sum(1 << STEPS.index(step) for step in path)


def as_path(bits: int) -> list[str]:
    return [step for k, step in enumerate(STEPS) if bits >> k & 1]


class Evidence(NamedTuple):
    """What solving one stratum established, in plain numbers, so that many make an array.

    Costs are in the caller's weights. NaN or −1 stands for a figure that does not apply.
    """

    path: int
    """Every step tried, as `as_bits` gives them."""
    iterations: int = 0
    gap_goal: float = math.nan
    bound: float = 0.0
    row_sensitivity: float = 0.0
    share_sensitivity: float = 0.0
    lent_weight: float = 0.0
    feasibility_sweeps: int = 0
    sample_rows: int = 0
    resumed_at: int = -1
    limiting_class: int = -1
    raked_scatter: float = math.nan
    """The raked table's summed squares, if the result's spread is judged against those."""
    distinct_rows: int = -1
    partitions: int = 1
    certified: bool = False
    cut_short: bool = False
    """Whether a brief solve left a solver untried."""
    form: int = 0
    knots: int = 0
    """The `Form` of its map, and that map's size."""
    rung: int = 0
    harms: tuple[int, int] = (0, 0)
    """The `Harm` that each stronger rung would have done."""


EVIDENCE = np.dtype(list((Evidence.__annotations__ | {"harms": "2i1"}).items()))

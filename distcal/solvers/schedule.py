"""The rules by which ADMM is steered. The chunked solver and the compiled loop both follow them."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, shared
from distcal.kernels.sums import dot
from distcal.problem.chunks import Iterate, Rows
from distcal.problem.problem import row_shortfall
from distcal.solvers.certificate import relative_gap

FEASIBILITY_PENALTY = 1e9  # so large that the objective plays no part
_RHO_STEP = 1.5
_RHO_RANGE = (1e-3, 1e9)  # Above it, cancellation in the multipliers spoils the bound.
_PROGRESS = 0.3
_LOOSE_GAP = 3e-3


class Pace(NamedTuple):
    sweeps: int
    """The fewest between two measurements."""
    rho_steps: tuple[float, float]
    """The most by which an epoch raises the penalties, if infeasibility grew and if it fell."""
    patience: int
    """The measurements in which the last phase's error must fall to 0.3 of what it was."""


STEADY, BRISK = Pace(20, (_RHO_STEP, _RHO_STEP), 5), Pace(10, (1.0, 3.0), 2)


def pace_for(gap: float, chunks: int) -> Pace:
    """A brisk pace halves the sweeps to a loose gap. Across chunks, measuring costs too much."""
    return BRISK if gap >= _LOOSE_GAP and chunks == 1 else STEADY


class EpochEnd(NamedTuple):
    """What was measured when an epoch ended. All but the row error are in units of cost."""

    cost: float
    row_error: float
    bound: float
    correction: float  # what x would pay, to first order, to meet its row sums
    infeasibility: float  # the same with no cancellation between rows


@shared
def epoch_end(start: int, max_iter: int, pace: Pace) -> int:
    """Epochs lengthen, because penalties that change at a fixed pace stall on real tables."""
    return min(start + max(pace.sweeps, int(0.15 * start)), max_iter)


@shared
def smoothed(u: Vector, state: Iterate, sweeps: int) -> Vector:
    """Multipliers oscillate, and their running mean gives a much better bound than the last."""
    return 0.4 * u + 0.6 * state.u_sum / sweeps


@shared
def residual_costs(rows: Rows, x: Matrix, u: Vector, state: Iterate) -> Vector:
    """An epoch's correction and its infeasibility."""
    shortfall = row_shortfall(rows, x)
    return np.array([dot(u, shortfall), dot(np.abs(state.u), np.abs(shortfall))])


@shared
def rebalanced(rho: float, epoch: EpochEnd, last_infeasibility: float, pace: Pace) -> float:
    """Raise the penalties while x is infeasible, and lower them while u fails to prove it.

    While infeasibility still grows, the multipliers are building up, and haste would overshoot.
    """
    suboptimality = max(epoch.cost + epoch.correction - epoch.bound, 0.0)
    if epoch.infeasibility > suboptimality:
        imbalance = max(epoch.infeasibility / max(suboptimality, 1e-300), _RHO_STEP)
        most = pace.rho_steps[int(epoch.infeasibility < last_infeasibility)]
        return min(rho * min(imbalance, most), _RHO_RANGE[1])
    return max(rho / _RHO_STEP, _RHO_RANGE[0]) if epoch.infeasibility < suboptimality / 10 else rho


@shared
def likely_cost(epoch: EpochEnd) -> float:
    return epoch.cost + max(epoch.correction, 0.0)


@shared
def is_within(gap: float, epoch: EpochEnd, bound: float, weight: float) -> bool:
    """Whether a feasible table near x would probably have this gap."""
    nearly_feasible = epoch.infeasibility <= 3 * gap * epoch.cost
    return nearly_feasible and relative_gap(likely_cost(epoch), bound, weight) <= gap


@shared
def first_step_inside(slope: float, rise: float, budget: float) -> float:
    """How far toward the interior table the last phase steps, given what the whole way costs."""
    full_cost = max(abs(slope), rise)
    return max(budget / full_cost, 1e-12) if full_cost > budget else 1.0


@shared
def stalled(errors: list[float], failures: int, pace: Pace) -> bool:
    """A step inside can cost too much, so after `failures` the last phase waits longer for one."""
    patience = pace.patience * 3 ** min(failures, 2)
    if len(errors) <= patience:
        return False
    return not min(errors[-patience:]) <= _PROGRESS * min(errors[:-patience])

"""The rules by which ADMM is steered. The chunked solver and the compiled loop both follow them."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Matrix, Vector, shared
from distcal.kernels.sums import dot, weighted_sums
from distcal.problem.chunks import Iterate, Rows
from distcal.problem.distance import RELAXATION
from distcal.problem.problem import row_shortfall
from distcal.solvers.certificate import relative_gap

FIRST_RHO = 3.0
FEASIBILITY_PENALTY = 1e9  # so large that the objective plays no part
_RHO_STEP = 1.5
_RHO_RANGE = (1e-3, 1e9)  # Above it, cancellation in the multipliers spoils the bound.
_PROGRESS = 0.3
_LOOSE_GAP = 3e-3
_HELD_SWEEPS, _DAMPED_SWEEPS = 200, 1_000  # After both, the iteration is plain ADMM.
_DAMPING, _MOST_IMBALANCE = 0.8, 0.3
_MOST_DAMPED_CLASSES = 20  # With more, damping takes more sweeps than it saves.


class Pace(NamedTuple):
    sweeps: int
    """The fewest between two measurements."""
    rho_steps: tuple[float, float]
    """The most by which an epoch raises the penalties, if infeasibility grew and if it fell."""
    patience: int
    """The measurements in which the last phase's error must fall to 0.3 of what it was."""
    near_affine: bool = False
    """Whether sweeps are steered for strict order in squared distance.

    The optimum is then the affine table at a slightly steeper slope, and finding that slope is
    what takes the sweeps.
    """


STEADY, BRISK = Pace(20, (_RHO_STEP, _RHO_STEP), 5), Pace(10, (1.0, 3.0), 2)
DAMPED = Pace(10, (1.0, 1.25), 5, near_affine=True)


def pace_for(gap: float, chunks: int, classes: int, near_affine: bool) -> Pace:
    """The quick paces suit a loose gap. Across chunks, their measuring costs too much."""
    if gap < _LOOSE_GAP or chunks > 1 or (near_affine and classes > _MOST_DAMPED_CLASSES):
        return STEADY
    return DAMPED if near_affine else BRISK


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
def first_rho(rows: int, slope: float, pace: Pace) -> float:
    """The cost pulls on the slope in proportion to 1 − slope, and it can give about rows^−0.8."""
    return max(1.5 * (1 - slope) * float(rows**0.8), FIRST_RHO) if pace.near_affine else FIRST_RHO


@shared
def slope_forces(rows: Rows, x: Matrix, z: Matrix, m: Vector, means: Vector) -> Vector:
    """The net force on the slope in the sweep that made x and z, and the cost's part in it."""
    centred = rows.p - means.reshape(-1, 1)
    net = weighted_sums((z - x) * centred, m).sum() / (RELAXATION - 1)
    return np.array([net, weighted_sums((rows.p - z) * centred, rows.w).sum()])


@shared
def damping(forces: Vector, sweeps: int) -> float:
    """The factor for u that nearly balances the `slope_forces`.

    Left alone, the slope and the size of u swing about their limits for hundreds of sweeps.
    """
    if sweeps > _DAMPED_SWEEPS or not forces[1] > 0:
        return 1.0
    return 1 + _DAMPING * min(max(float(forces[0] / forces[1]), -_MOST_IMBALANCE), _MOST_IMBALANCE)


@shared
def first_aim(gap: float, pace: Pace) -> float:
    """The gap, by estimate, at which to try for a feasible table."""
    return gap / (3 if pace.near_affine else 2)


@shared
def budget_inside(gap: float, epoch: EpochEnd, bound: float, pace: Pace) -> float:
    """What the last phase's first step may cost. The further it goes, the fewer sweeps follow."""
    spare = bound * (1 + 0.9 * gap) - epoch.cost if pace.near_affine else 0.0
    return max(gap * epoch.cost / 8, spare)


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
def rebalanced(
    rho: float, epoch: EpochEnd, last_infeasibility: float, sweeps: int, pace: Pace
) -> float:
    """Raise the penalties while x is infeasible, and lower them while u fails to prove it.

    While infeasibility still grows, the multipliers are building up, and haste would overshoot.
    """
    suboptimality = max(epoch.cost + epoch.correction - epoch.bound, 0.0)
    if pace.near_affine and sweeps < _HELD_SWEEPS:  # A change would set the slope swinging again.
        return rho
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

"""The rules by which ADMM is steered. Each takes and gives a figure for every stratum."""

from typing import NamedTuple

import numpy as np

from distcal.kernels.arrays import Flags, Integers, Matrix, Vector
from distcal.kernels.sums import dots
from distcal.problem.chunks import Iterate, Rows
from distcal.problem.problem import Problem, row_shortfall
from distcal.solvers.certificate import relative_gap

FIRST_RHO = 3.0
FEASIBILITY_PENALTY = 1e9  # so large that the objective plays no part
_RHO_STEP = 1.5
_RHO_RANGE = (1e-3, 1e9)  # Above it, cancellation in the multipliers spoils the bound.
_PROGRESS = 0.3
_ROUGH_GAP, _LOOSE_GAP, _SWEPT_GAP = 0.02, 3e-3, 1e-3
_FAR = 2  # An optimum is far from the affine table if that costs so many times as much.
_LARGE_ROWS = 5_000
_WILD_SWEEPS, _HELD_SWEEPS, _STRETCHED_SWEEPS = 30, 60, 1_000  # Then the iteration is plain ADMM.
_LEAST_STRETCHED_ROWS = 100  # With fewer, the slope settles as soon as the rest.


class Pace(NamedTuple):
    sweeps: int
    """The fewest between two measurements."""
    rho_steps: tuple[float, float]
    """The most by which an epoch raises the penalties, if infeasibility grew and if it fell."""
    patience: int
    """The measurements in which the last phase's error must fall to 0.3 of what it was."""
    near_affine: bool = False
    """Whether sweeps are steered for strict order in squared distance.

    The optimum is then the affine table at a steeper slope, and sweeps are stretched to it.
    """
    reflects: bool = False
    """Whether the last phase may end by reflections, which need the table in one chunk."""


STEADY, BRISK = Pace(20, (_RHO_STEP, _RHO_STEP), 5), Pace(10, (1.0, 3.0), 2)
STRETCHED = Pace(10, (1.0, 1.25), 5, near_affine=True, reflects=True)


def pace_for(gap: float, chunks: int, near_affine: bool) -> Pace:
    """Tight gaps need a steady pace. Across chunks, the brisk one's measuring costs too much."""
    if near_affine and gap >= _SWEPT_GAP:
        return STRETCHED
    return STEADY if gap < _LOOSE_GAP or chunks > 1 else BRISK


class EpochEnd(NamedTuple):
    """What was measured when an epoch ended. All but the row error are in units of cost."""

    cost: Vector
    row_error: Vector
    bound: Vector
    correction: Vector  # what x would pay, to first order, to meet its row sums
    infeasibility: Vector  # the same with no cancellation between rows

    @property
    def likely_cost(self) -> Vector:
        return self.cost + np.maximum(self.correction, 0.0)


def epoch_length(start: int, pace: Pace) -> int:
    """Epochs lengthen, because penalties that change at a fixed pace stall on real tables."""
    return max(pace.sweeps, int(0.15 * start))


def first_rho(rows: Integers, slopes: Vector, pace: Pace) -> Vector:
    """The cost pulls on the slope in proportion to 1 − slope, and it can give about rows^−0.8.

    Stretched sweeps bear heavier penalties, up to where the bound begins to lag.
    """
    heavy = np.minimum(3.5 * rows**0.85, 5e4)
    scale = np.where(is_stretched(rows, 0, pace), heavy, pace.near_affine * rows**0.8)
    rho: Vector = np.maximum((1 - slopes) * scale, FIRST_RHO)
    return rho


def most_rho(problem: Problem, cost: Vector, sweeps: int, pace: Pace) -> Vector | float:
    """The first penalties suit an optimum near the affine table. A far lower cost belies that."""
    if not pace.near_affine or sweeps >= _HELD_SWEEPS:
        return np.inf
    affine = problem.distance.affine_cost(problem.rows, problem.affine, problem.moments)
    part = np.divide(_FAR * cost, affine, out=np.ones(len(cost)), where=affine > 0)
    first = first_rho(problem.row_count, problem.affine.slopes, pace)
    return np.maximum(part * first, FIRST_RHO)


def is_stretched(rows: Integers, sweeps: int, pace: Pace) -> Flags:
    return (rows >= _LEAST_STRETCHED_ROWS) & (pace.near_affine and sweeps < _STRETCHED_SWEEPS)


def is_too_early(rows: Integers, sweeps: int, gap: float, pace: Pace) -> Flags:
    """Where the bound is not yet worth its time. A large stratum's first ones are far too low."""
    return (rows >= _LARGE_ROWS) & (
        pace.near_affine and sweeps <= _WILD_SWEEPS and gap < _ROUGH_GAP
    )


def budget_inside(gap: Vector, epoch: EpochEnd, bound: Vector, pace: Pace) -> Vector:
    """What the last phase's first step may cost. The further it goes, the fewer sweeps follow."""
    spare = bound * (1 + 0.95 * gap) - epoch.cost if pace.near_affine else 0.0
    budget: Vector = np.maximum(gap * epoch.cost / 8, spare)
    return budget


def memory(start: int, pace: Pace) -> float:
    """The weight of earlier epochs. Under heavy penalties, the first ones' multipliers are wild."""
    return 0.0 if pace.near_affine and start < _WILD_SWEEPS else 0.4


def smoothed(u: Vector, state: Iterate, sweeps: int, memory: float) -> Vector:
    """Multipliers oscillate, and their running mean gives a much better bound than the last."""
    return memory * u + (1 - memory) * state.u_sum / sweeps


def residual_costs(rows: Rows, x: Matrix, u: Vector, state: Iterate) -> Matrix:
    """An epoch's correction and its infeasibility."""
    shortfall, ends = row_shortfall(rows, x), rows.ends
    return np.array([dots(u, shortfall, ends), dots(np.abs(state.u), np.abs(shortfall), ends)])


def rebalanced(
    rho: Vector, epoch: EpochEnd, last_infeasibility: Vector, sweeps: int, pace: Pace
) -> Vector:
    """Raise the penalties while x is infeasible, and lower them while u fails to prove it.

    While infeasibility still grows, the multipliers are building up, and haste would overshoot.
    """
    if pace.near_affine and sweeps < _HELD_SWEEPS:  # A change would disturb the multipliers.
        return rho
    infeasibility = epoch.infeasibility
    suboptimality = np.maximum(epoch.cost + epoch.correction - epoch.bound, 0.0)
    imbalance = np.maximum(infeasibility / np.maximum(suboptimality, 1e-200), _RHO_STEP)
    most = np.take(pace.rho_steps, infeasibility < last_infeasibility)
    raised: Vector = np.minimum(rho * np.minimum(imbalance, most), _RHO_RANGE[1])
    lowered = np.maximum(rho / _RHO_STEP, _RHO_RANGE[0])
    cases = [infeasibility > suboptimality, infeasibility < suboptimality / 10]
    chosen: Vector = np.select(cases, [raised, lowered], rho)
    return chosen


def is_within(gap: Vector | float, epoch: EpochEnd, bound: Vector, weight: Vector) -> Flags:
    """Whether a feasible table near x would probably have this gap."""
    nearly_feasible = epoch.infeasibility <= 3 * gap * epoch.cost
    return nearly_feasible & (relative_gap(epoch.likely_cost, bound, weight) <= gap)


def first_step_inside(slope: Vector, rise: Vector, budget: Vector) -> Vector:
    """How far toward the interior table the last phase steps, given what the whole way costs."""
    full_cost = np.maximum(np.abs(slope), rise)
    step = np.divide(budget, full_cost, out=np.ones(len(rise)), where=full_cost > budget)
    return np.maximum(step, 1e-12)


def stalled(errors: Matrix, failures: Integers, pace: Pace) -> Flags:
    """Given each stratum's errors so far, which are infinite before it last stepped inside.

    A step inside can cost too much, so after `failures` the last phase waits longer for one.
    """
    patience = pace.patience * 3 ** np.minimum(failures, 2)
    recent = np.arange(errors.shape[1])[::-1] < patience[:, None]
    latest, earlier = (errors.min(axis=1, where=own, initial=np.inf) for own in (recent, ~recent))
    stuck: Flags = ~(latest <= _PROGRESS * earlier)
    return stuck

"""Newton's method on the multipliers of many linear constraints, each a total or a range.

The problem has *variables*, whose totals rise with their own logarithmic factors. Each constraint
adds up some variables, and its multiplier is added to their factors. A range has a multiplier of 0
unless it binds. Margins repeat one another, so the Hessian is singular: the step is damped by the
error (Levenberg and Marquardt), and found by conjugate gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Vector

Sparse = Any
"""A SciPy sparse array."""
Respond = Callable[[Vector], tuple[Vector, Sparse]]
"""From the variables' factors to their totals, and the symmetric slopes of those."""

_DAMPING = 1e-2  # times the error, so that convergence stays quadratic
_LARGEST_STEP = 5.0
_PATIENCE, _PROGRESS = 20, 0.99  # Lifting a score of 0 takes seven steps that show no gain.
_MOST_PASSES, _MOST_ACTIVE_SETS, _MOST_DIRECTIONS = 200, 100, 2_000


class Constraints(NamedTuple):
    design: Sparse  # constraints × variables
    low: Vector
    high: Vector
    scale: Vector
    """What each one's error is measured against."""

    def missing(self, totals: Vector, multipliers: Vector) -> Vector:
        """How far each total is below where it should be. A range that binds is met at its end."""
        inside = np.clip(totals, self.low, self.high)
        ends = np.where(multipliers > 0, self.low, self.high)
        return np.where(multipliers == 0, inside, ends) - totals


class DualPoint(NamedTuple):
    multipliers: Vector
    variables: Vector
    """Their totals."""
    errors: Vector
    """Signed, and as parts of the scale. If none can be 0, they are near their least squares."""
    passes: int


def meet_constraints(
    respond: Respond, constraints: Constraints, tol: float, start: Vector | None = None
) -> DualPoint:
    """Stops when every error is within `tol`, or when they no longer fall."""
    design, low, high, scale = constraints
    multipliers = np.zeros(len(low)) if start is None else start
    step, best, sizes = np.zeros(len(low)), None, []
    for passes in range(1, _MOST_PASSES + 1):
        trial = multipliers + step
        variables, slopes = respond(design.T @ trial)
        totals = design @ variables
        errors = constraints.missing(totals, trial) / scale
        error, size = np.abs(errors).max(initial=0.0), _dot(errors, errors * scale)
        # The dual is convex, so it has fallen if it is still falling on arrival.
        ends = np.where((trial > 0) | ((trial == 0) & (step < 0)), low, high)
        falling = _dot(step, np.where(step == 0, 0.0, ends - totals)) >= 0
        if best is None or size < min(sizes) or error <= tol:
            best = DualPoint(trial, variables, errors, passes)
        sizes.append(size)
        if error <= tol or min(sizes) > _PROGRESS * min(sizes[:-_PATIENCE], default=np.inf):
            break
        if falling or size <= min(sizes):
            multipliers = trial
            step = _newton_step(constraints, multipliers, totals, slopes, error, tol)
            step *= _LARGEST_STEP / max(np.abs(design.T @ step).max(), _LARGEST_STEP)
        else:
            step /= 2
    assert best is not None
    return best._replace(passes=passes)


def _newton_step(
    constraints: Constraints,
    start: Vector,
    totals: Vector,
    slopes: Sparse,
    error: float,
    tol: float,
) -> Vector:
    """To the least of the dual's quadratic model. An active set finds which ranges bind there."""
    design, low, high, scale = constraints
    pulls, spread, damping = design @ slopes, design.T.tocsr(), _DAMPING * error * scale
    diagonal = np.asarray(pulls.multiply(design).sum(axis=1)).ravel() + damping
    goal = max(min(error, 0.1) * error, tol) / 100 * scale

    def hessian(vector: Vector) -> Vector:
        product: Vector = pulls @ (spread @ vector) + damping * vector
        return product

    at, ranged = start, low < high
    for _ in range(_MOST_ACTIVE_SETS if ranged.any() else 1):
        missing = constraints.missing(totals, at)
        if (np.abs(missing) <= goal).all():
            break
        side = ranged * np.sign(np.where(at == 0, missing, at))  # of 0, on which each must stay
        active = ~ranged | (side != 0)
        while True:
            way = _conjugate_gradients(hessian, missing, diagonal, active, goal)
            if not (wrong := (at == 0) & (way * side < 0)).any():
                break
            active &= ~wrong
        shrinking = way * side < 0
        reach = np.divide(-at, way, out=np.full(len(at), np.inf), where=shrinking)
        length = 1.0
        while True:  # Back off until the model falls, but always as far as the first to reach 0.
            move = np.where(reach <= length, -at, length * way)
            change = hessian(move)
            if length <= reach.min() or _dot(move, change / 2 - missing) < 0:
                break
            length = max(length / 2, reach.min())
        at, totals = at + move, totals + change
    return at - start


def _conjugate_gradients(
    hessian: Callable[[Vector], Vector],
    missing: Vector,
    diagonal: Vector,
    active: NDArray[np.bool_],
    goal: Vector,
) -> Vector:
    """SciPy's calls BLAS, whose bits depend on its threads."""
    solution, residual = np.zeros(len(missing)), missing * active
    direction, last = np.zeros(len(missing)), np.inf
    for _ in range(_MOST_DIRECTIONS):
        if (np.abs(residual) <= goal).all():
            break
        scaled = residual / diagonal
        size = _dot(residual, scaled)
        direction, last = scaled + size / last * direction, size
        change = hessian(direction) * active
        if not (curvature := _dot(direction, change)) > 0:
            break
        solution += size / curvature * direction
        residual = residual - size / curvature * change
    return solution


def _dot(left: Vector, right: Vector) -> float:
    return float((left * right).sum())

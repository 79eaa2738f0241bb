"""Multipliers that meet totals when some starting weights are negative.

The dual is then not convex, and the solution may be a saddle point of it. So this lowers the sum
of squared errors instead, by Levenberg and Marquardt's method.
"""

import numpy as np
import scipy

from distcal.kernels.arrays import Vector
from distcal.solvers.dual_newton import Constraints, DualPoint, Respond, Sparse

_MOST_PASSES, _PATIENCE, _PROGRESS = 100, 10, 0.99
_FIRST_DAMPING, _LARGEST_STEP = 1e-2, 2.0


def find_root(respond: Respond, constraints: Constraints, tol: float, start: Vector) -> DualPoint:
    """As `meet_constraints`. It finds the solution near `start`, where there are several."""
    design, low, high, scale = constraints
    unit, diagonal = scale**-0.5, scipy.sparse.diags_array

    def tried(multipliers: Vector) -> tuple[DualPoint, Sparse]:
        variables, slopes = respond(design.T @ multipliers)
        totals = design @ variables
        # A total with a range must lie at the end that it is pushed to, or have no multiplier.
        goal = (totals - scale * multipliers).clip(low, high)
        inside = (low < goal) & (goal < high)
        rates = diagonal(1.0 * ~inside) @ design @ slopes @ design.T + diagonal(inside * scale)
        found = DualPoint(multipliers, variables, (goal - totals) / scale, 0)
        return found, diagonal(unit) @ rates @ diagonal(unit)

    def size(found: DualPoint) -> float:
        return float((found.errors**2 * scale).sum())

    (best, rates), damping = tried(start), _FIRST_DAMPING
    sizes = [size(best)]
    while len(sizes) < _MOST_PASSES and (error := np.abs(best.errors).max(initial=0.0)) > tol:
        if sizes[-1] > _PROGRESS * min(sizes[:-_PATIENCE], default=np.inf):
            break
        limits = {"atol": 1e-12, "btol": 1e-12, "maxiter": 2_000}
        step = scipy.sparse.linalg.lsmr(rates, best.errors / unit, damping * error**0.5, **limits)[
            0
        ]
        step *= unit
        step *= _LARGEST_STEP / max(np.abs(step).max(), _LARGEST_STEP)
        trial = tried(best.multipliers + step)
        if size(trial[0]) < sizes[-1]:
            (best, rates), damping = trial, damping / 3
        else:
            damping *= 8
        sizes.append(size(best))
    return best._replace(passes=len(sizes))

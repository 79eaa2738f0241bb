"""Newton's method over x ≥ 0, for convex losses of few variables that are costly to measure.

SciPy's bounded optimisers take hundreds of passes over the rows where this takes about ten.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from distcal.calibrators.optimise import FitError
from distcal.calibrators.rows import Mask
from distcal.kernels.arrays import Matrix, Vector

Measured = tuple[float, Vector, Matrix]
"""A loss, which is infinite outside its domain, with its gradient and Hessian."""

_MOST_PASSES = 200
_TOLERANCE = 1e-10


def minimise(measure: Callable[[Vector], Measured], x: Vector, at_start: Measured) -> Vector:
    (loss, gradient, hessian), length = at_start, 1.0
    for _ in range(_MOST_PASSES):
        if np.abs(np.minimum(gradient, x)).max(initial=0) <= _TOLERANCE:
            return x
        trial = (1 - length) * x + length * _goal(x, gradient, hessian)
        measured = measure(trial)
        if measured[0] <= loss + 0.01 * gradient @ (trial - x) + 1e-13 * (1 + abs(loss)):
            x, (loss, gradient, hessian), length = trial, measured, 1.0
        else:
            length /= 2
    raise FitError(f"The fit did not converge in {_MOST_PASSES} passes. Use another method.")


def is_singular(hessian: Matrix) -> bool:
    """Test only the variables that have any curvature. The others are taken to be best at 0."""
    return bool(np.linalg.eigvalsh(_correlations(hessian)[2])[0] < 1e-10)


def _correlations(hessian: Matrix) -> tuple[Mask, Vector, Matrix]:
    live = np.diag(hessian) > 1e-24
    scale = np.sqrt(np.diag(hessian)[live])
    return live, scale, hessian[np.ix_(live, live)] / np.outer(scale, scale)


def _goal(x: Vector, gradient: Vector, hessian: Matrix) -> Vector:
    """Return the minimum of the quadratic model over x ≥ 0."""
    live, scale, unit = _correlations(hessian)
    root = cholesky(unit + 1e-12 * np.eye(len(unit)))
    wanted = root @ (x[live] * scale) - solve_triangular(root, gradient[live] / scale, trans="T")
    goal = np.zeros(len(x))
    goal[live] = nnls(root, wanted)[0] / scale
    return goal

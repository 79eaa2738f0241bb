"""Two classes under Kullback-Leibler divergence. Raking then keeps the order, and so is exact."""

import math
from operator import attrgetter

from distcal.kernels.factors import FLOOR
from distcal.problem.maps import LogitShift
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import bound_without_order
from distcal.solvers.incumbent import Incumbent


def solve(best: Incumbent, observe: Observer) -> None:
    """Offer `best` the shifted table. Noise in the row sums can spoil it, and sweeps follow."""
    observe(Progress("shifting the logits"))
    problem, raking = best.problem, best.raking
    best.offer_bound(bound_without_order(problem, raking.u))
    for floor in 0.0, FLOOR:  # Zeros rise only if the totals need them to.
        shift = LogitShift(math.exp(raking.c[0] - raking.c[1]), floor)
        table = problem.engine.scores.view(attrgetter("p")).view(shift.apply)
        if problem.error(problem.residuals(table)) <= best.goal.working_tol:
            best.impose_table(table, "logit_shift")
            best.map = shift
            return

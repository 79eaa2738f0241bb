"""What is asked: a table, its totals, a distance and an order."""

from distcal.problem.distance import Distance
from distcal.problem.euclidean import Euclidean
from distcal.problem.kl import KullbackLeibler

DISTANCES: dict[str | None, Distance] = {"euclidean": Euclidean(), "kl": KullbackLeibler()}
"""By the name that `Options` has for each."""

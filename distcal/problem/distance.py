"""What a solver needs of a distance.

Each is a Bregman divergence, whose gradient in q is link(q) − link(p). So the nearest ordered
column is always the isotonic regression of the link's values, and one column step serves them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from distcal.kernels.arrays import Matrix, Vector
from distcal.kernels.sums import Moments
from distcal.problem.chunks import Chunked, Iterate, Rows
from distcal.problem.maps import AffineMap

RowStep = Callable[[Chunked[Iterate], Chunked[Matrix]], Chunked[Iterate]]
"""From ADMM's state and a column step's result to the next state."""

RELAXATION = 1.8
"""ADMM's row step starts from 1.8·x − 0.8·z."""


class Distance(ABC):
    by_factors: ClassVar[bool] = False
    """Whether a multiplier scales a value, as in raking, rather than adding to it."""
    dearest_row: ClassVar[float] = 1.0
    """The most that a row of weight 1 can cost."""

    @abstractmethod
    def cost(self, p: Matrix, q: Matrix, weight: Vector) -> float: ...

    @abstractmethod
    def link(self, q: Matrix) -> Matrix: ...

    @abstractmethod
    def inverse_link(self, y: Matrix) -> Matrix:
        """The nearest values that are not negative."""

    def as_values(self, z: Matrix) -> Matrix:
        """The inverse of `link`, with no floor."""
        return z

    @abstractmethod
    def cost_of_totals(self, moments: Moments, shares: Vector) -> float:
        """What moving the class means alone costs. No table that meets the totals costs less."""

    @abstractmethod
    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> float: ...

    @abstractmethod
    def shifts_to_meet(self, totals: Vector, rows: Chunked[Rows], y: Chunked[Matrix]) -> Vector:
        """The number for each class at which inverse_link(y + number) has the class's total."""

    @abstractmethod
    def row_step(self, totals: Vector, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        """ADMM's projection onto the row sums and totals, under the penalties m.

        It adds one number to each row, and w/m times one number to each class. The same two
        numbers update the multipliers u and c.
        """

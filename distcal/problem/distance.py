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

RowStep = Callable[
    [Chunked[Iterate], Chunked[Matrix], float], tuple[Chunked[Iterate], Chunked[Matrix]]
]
"""From ADMM's state, a column step's result and the relaxation to the next state and x."""


class Distance(ABC):
    by_factors: ClassVar[bool] = False
    """Whether a multiplier scales a value, as in raking, rather than adding to it."""
    is_quadratic: ClassVar[bool] = False
    """Whether the problem is a quadratic programme, which `qp` solves to any gap."""
    sweep_seconds: ClassVar[float] = 1.0
    """The time that its sweeps take, as a multiple of squared distance's."""
    dearest_row: ClassVar[float] = 1.0
    """The most that a row of weight 1 can cost."""
    largest_step: ClassVar[float] = 0.05
    """In the class multipliers of rows between cuts."""
    longest_part: ClassVar[float] = 0.99
    """Of the way to a limit, for one step of the cuts. At the limit, the cost has a kink."""

    @abstractmethod
    def cost(self, rows: Rows, q: Matrix) -> Vector:
        """In each stratum, as are the figures below."""

    @abstractmethod
    def link(self, q: Matrix) -> Matrix: ...

    @abstractmethod
    def inverse_link(self, y: Matrix) -> Matrix:
        """The nearest values that are not negative."""

    def as_values(self, z: Matrix) -> Matrix:
        """The inverse of `link`, with no floor."""
        return z

    def settled(self, rows: Rows, q: Matrix, shares: Matrix, negligible: float) -> Matrix:
        """A solver's values as they are written."""
        return q

    @abstractmethod
    def cost_of_totals(self, moments: Moments, shares: Matrix) -> Vector:
        """What moving the class means alone costs. No table that meets the totals costs less."""

    @abstractmethod
    def affine_cost(self, rows: Chunked[Rows], affine: AffineMap, moments: Moments) -> Vector: ...

    @abstractmethod
    def shifts_to_meet(self, totals: Matrix, rows: Chunked[Rows], y: Chunked[Matrix]) -> Matrix:
        """The number for each class at which inverse_link(y + number) has the class's total."""

    @abstractmethod
    def row_step(self, totals: Matrix, rows: Chunked[Rows], m: Chunked[Vector]) -> RowStep:
        """ADMM's projection onto the row sums and totals, under the penalties m.

        It starts from x, or with a relaxation over 1, from beyond x as seen from z. It adds one
        number to each row, and w/m times one number to each class. The same two numbers update the
        multipliers u and c.
        """

"""The paper's three kinds of order, which run along each class's sorted column; and none."""

from dataclasses import dataclass
from typing import ClassVar

from distcal.kernels.arrays import Vector
from distcal.kernels.bands import Banding
from distcal.kernels.slack import exact_step
from distcal.options import Ties
from distcal.orders.banding import find_grid
from distcal.orders.bands import BandProjection
from distcal.problem.chunks import Chunked, Scores
from distcal.problem.engine import Engine, Order, Projection, Use


class Strict(Order):
    """No row overtakes another (the paper's section 3)."""

    promise = "strict"

    def column_step(self, engine: Engine, mass: Chunked[Vector], use: Use) -> Projection:
        return (
            engine.isotonic(mass) if engine.banding is None else BandProjection(engine, mass, use)
        )

    def find_banding(self, scores: Chunked[Scores]) -> Banding | None:
        """With few scores and free ties, each score is a band, which spares sorting the ties."""
        return find_grid(scores) if self.ties == "free" else None


class Slack(Order):
    """A value may fall by `slack` from one score to the next (section 5)."""

    promise = "slack"

    def column_step(self, engine: Engine, mass: Chunked[Vector], use: Use) -> Projection:
        slack = exact_step(self.slack, engine.row_count, outer=use is Use.BOUND)
        return engine.with_slack(mass, slack, floored=use is not Use.SIGNED)

    def caveats(self, rows: int, largest_reversal: float) -> list[str]:
        if rows * self.slack < 1:
            return []
        return [
            f"Falls add up: over {rows:,} rows, --slack {self.slack:g} allows any reversal unless "
            "most scores are tied, and that makes the order meaningless. The largest here is "
            f"{largest_reversal:.3g}. Use a slack well under {1 / rows:.1g}, or --bands, which "
            "means the same at any size."
        ]


@dataclass(frozen=True)
class Unordered(Order):
    """Raking's order, which is none. It is measured as strict order would be."""

    asked_ties: Ties = "free"

    promise = "none"
    flag: ClassVar[str] = "Raking"

    def column_step(self, engine: Engine, mass: Chunked[Vector], use: Use) -> Projection:
        return lambda values: values

    def caveats(self, rows: int, largest_reversal: float) -> list[str]:
        note = f"{self.flag} promises no order, so tied scores do not stay equal."
        return [note] * (self.asked_ties == "equal")


class Penalised(Unordered):
    """No order is promised, but each unit of fall costs `penalty` (section 5)."""

    is_soft = True
    flag = "--penalty"

    def column_step(self, engine: Engine, mass: Chunked[Vector], use: Use) -> Projection:
        return engine.hinged(mass, self.penalty)

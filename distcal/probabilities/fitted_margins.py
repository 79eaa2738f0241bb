"""A job's margins once they are matched to its table, and how far given totals are from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.solvers.margins import MarginLimits
from distcal.totals.margin import Margin


@dataclass(frozen=True)
class FittedMargin:
    """A margin as the job meets it. Arrays have a row for each level that it lists."""

    targets: Margin
    levels: Integers
    """Each cell's. Those that the margin does not list are numbered after its own."""
    weights: Vector
    low: Matrix
    high: Matrix
    logs: Matrix
    """Of the raking factors. They are 0 in a job that only measures."""
    moved: float
    """The most by which a share was moved, to agree with the earlier margins."""
    restated: float
    """Likewise, to go from the units that it shares with finer margins to the table's weights."""

    @property
    def limits(self) -> MarginLimits:
        return MarginLimits(self.levels, self.weights, self.low, self.high)


@dataclass(frozen=True)
class FittedMargins:
    margins: list[FittedMargin]
    notes: list[str]

    @property
    def free_cells(self) -> NDArray[np.bool_]:
        """Those that are under no total or range at all."""
        free = np.ones(len(self.margins[0].levels), np.bool_)
        for margin in self.margins:
            bound = np.flatnonzero(((margin.low > 0) | (margin.high < np.inf)).any(axis=1))
            free &= ~np.isin(margin.levels, bound)
        return free

    def measured(self, before: Matrix, after: Matrix) -> list[dict[str, Any]]:
        """A record for each margin, given the cells' totals."""
        return [
            {
                "source": margin.targets.name,
                "by": list(margin.targets.by),
                "levels": len(margin.weights),
                "share_error_before": float(margin.limits.misses(before).max()),
                "max_share_error": float(margin.limits.misses(after).max()),
                "moved": margin.moved,
                "restated": margin.restated,
            }
            for margin in self.margins
        ]

    def levels(self, classes: list[str], before: Matrix, after: Matrix) -> list[dict[str, Any]]:
        """A record for each level that has weight. None stands for no limit."""
        records = []
        for k, margin in enumerate(self.margins):
            low, high, targets = margin.low, margin.high, margin.targets
            tables = {
                "low": np.where((low == 0) & (high > 0), np.array(None), low).tolist(),
                "high": np.where(high == np.inf, np.array(None), high).tolist(),
                "totals_before": margin.limits.sums(before).tolist(),
                "totals_after": margin.limits.sums(after).tolist(),
            }
            records += [
                {"margin": k, "level": dict(zip(targets.by, targets.keys[s], strict=True))}
                | {name: dict(zip(classes, t[s], strict=True)) for name, t in tables.items()}
                for s in np.flatnonzero(margin.weights).tolist()
            ]
        return records

    def missed(self, totals: Matrix, allowed: float) -> list[str]:
        """In words, each level that these totals of the cells miss."""
        findings = []
        for margin in self.margins:
            misses, targets = margin.limits.misses(totals).max(axis=1), margin.targets
            for s in np.flatnonzero(~(misses <= allowed)).tolist():
                finding = f"shares miss {targets.name} by up to {misses[s]:.2g}"
                findings.append(targets.about(s, f"{finding}, more than the {allowed:.2g} allowed"))
        return findings

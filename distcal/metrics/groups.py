"""The partitioned calibration error: how far predictions miss on average, within any groups."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.sums import sums_by
from distcal.metrics.outcomes import Predictions

MOST_GROUPS = 100_000


class Partition(NamedTuple):
    """One way to group a chunk's rows."""

    names: NDArray[Any]
    """The groups' names can be sorted, and a group has the same name in every chunk."""
    places: Integers
    """This is each row's index into `names`."""


@dataclass(frozen=True)
class GroupGaps:
    names: NDArray[Any]
    gaps: Matrix
    """Σ weight·(prediction − outcome), as events × groups. The top label's event comes first."""

    @classmethod
    def of(
        cls, classes: Predictions, top: Predictions, weight: Vector, partition: Partition
    ) -> "GroupGaps":
        names, index = partition
        _require_few(len(names))
        gaps = [
            sums_by(index, len(names), weight * (column - (happened == j)))
            for values, happened in (top, classes)
            for j, column in enumerate(values)
        ]
        return cls._merged(names, np.array(gaps))

    def __add__(self, other: "GroupGaps") -> "GroupGaps":
        names = np.concatenate([self.names, other.names])
        return self._merged(names, np.hstack([self.gaps, other.gaps]))

    def errors(self, weight: float) -> tuple[float, float]:
        """Return the error of the top label, and the mean error of the classes."""
        errors = np.abs(self.gaps).sum(axis=1) / weight
        return float(errors[0]), float(errors[1:].mean())

    @classmethod
    def _merged(cls, names: NDArray[Any], gaps: Matrix) -> "GroupGaps":
        distinct, index = np.unique(names, return_inverse=True)
        _require_few(len(distinct))
        return cls(distinct, np.array([sums_by(index, len(distinct), event) for event in gaps]))


def _require_few(groups: int) -> None:
    if groups > MOST_GROUPS:
        raise InputError(
            f"A --group has over {MOST_GROUPS:,} different values. Give it columns of categories, "
            "not identifiers or measurements."
        )

"""The known class totals: reading them, and reconciling their sum with the table's weight."""

import csv
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.kernels.arrays import Vector

_FORMAT = "Write a UTF-8 CSV file with the header class,total and then one line for each class."


@dataclass(frozen=True)
class Targets:
    name: str
    """What messages call them."""
    totals: dict[str, float]

    @classmethod
    def from_pairs(cls, name: str, pairs: Iterable[tuple[Any, Any]]) -> "Targets":
        totals: dict[str, float] = {}
        for key, value in pairs:
            label = str(key).strip()
            if label in totals:
                raise InputError(f"{name} gives class {label!r} twice. Keep one total for it.")
            totals[label] = _total(name, label, value)
        if len(totals) < 2:
            raise InputError(f"{name} must give at least two classes, not {len(totals)}.")
        if not 0 < sum(totals.values()) < math.inf:
            raise InputError(f"The totals in {name} must have a positive, finite sum.")
        return cls(name, totals)

    @property
    def sum(self) -> float:
        return math.fsum(self.totals.values())

    def shares(self, classes: Iterable[str]) -> Vector:
        return np.array([self.totals[label] for label in classes], dtype=np.float64) / self.sum

    def unit(self, weight: float) -> tuple[str, float] | None:
        """What the totals are and what they should sum to, or None if no reading fits."""
        readings = [
            ("counts", weight, max(1e-4 * weight, len(self.totals))),
            ("shares", 1.0, 0.01),
            ("percentages", 100.0, 1.0),
        ]
        fitting = [
            (abs(self.sum - whole) / whole, unit, whole)
            for unit, whole, slack in readings
            if abs(self.sum - whole) <= slack * (1 + 1e-9)
        ]
        return min(fitting)[1:] if fitting else None


def read_targets(path: Path) -> Targets:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = [line for line in csv.reader(file) if "".join(line).strip()]
    except OSError as error:
        raise InputError(f"The targets file {path} cannot be read: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 text. {_FORMAT}") from error
    header = [name.strip().lower() for name in lines[0]] if lines else []
    if sorted(header) != ["class", "total"]:
        found = f"the header {','.join(lines[0])[:80]!r}" if lines else "no header"
        raise InputError(f"{path} has {found}. {_FORMAT}")
    for line in lines[1:]:
        if len(line) != 2:
            raise InputError(
                f"{path} has a line of {len(line)} fields, {','.join(line)[:80]!r}. Give a class "
                "and a total, with no separator between thousands."
            )
    label, total = header.index("class"), header.index("total")
    return Targets.from_pairs(str(path), ((line[label], line[total]) for line in lines[1:]))


def _total(name: str, label: str, value: Any) -> float:
    try:
        total = float(value)
    except (TypeError, ValueError):
        total = math.nan
    if not 0 <= total < math.inf:
        raise InputError(
            f"{name} gives class {label!r} the total {str(value)!r}. Give a number that is not "
            "negative, such as 1250 or 0.25."
        )
    return total

"""The known totals, for each class in each stratum."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.tables import caps
from distcal.tables.names import listed

Key = tuple[str, ...]
"""A stratum's value in each `by` column. A table without strata is the one stratum ()."""


class Doubt(NamedTuple):
    """A file that does not show whether 1,234 is above a thousand. The table may yet settle it."""

    other_totals: Matrix
    complaint: str


@dataclass(frozen=True)
class Targets:
    name: str
    """What messages call them."""
    by: tuple[str, ...]
    strata: list[Key]
    classes: list[str]
    totals: Matrix  # strata × classes
    notes: Sequence[str] = ()
    """What was assumed in reading them."""
    doubt: Doubt | None = None

    @classmethod
    def from_lines(cls, name: str, by: Sequence[str], lines: Iterable[Sequence[Any]]) -> "Targets":
        """Each line is a stratum's values, a class and its total."""
        found: dict[Key, dict[str, float]] = {}
        for *values, label, total in lines:
            key, label = tuple(map(_as_text, values)), str(label).strip()
            cell = f"class {label!r}{_in_stratum(by, key)}"
            if label in found.setdefault(key, {}):
                raise InputError(f"{name} gives {cell} twice. Keep one total for it.")
            found[key][label] = _total(name, cell, total)
            caps.require_few_strata(name, len(found))
        classes = list(dict.fromkeys(label for totals in found.values() for label in totals))
        caps.require_few_classes(name, len(classes))
        if len(classes) < 2:
            raise InputError(f"{name} must give at least two classes, not {len(classes)}.")
        for key, totals in found.items():
            if len(totals) < len(classes):
                label = next(label for label in classes if label not in totals)
                raise InputError(
                    f"{name} has no total for class {label!r}{_in_stratum(by, key)}. Add that "
                    "row, with 0 if the class is absent there, and spell each name alike "
                    f"throughout. The classes are {listed(classes)}."
                )
        if not 0 < sum(sum(totals.values()) for totals in found.values()) < math.inf:
            raise InputError(f"The totals in {name} must have a positive, finite sum.")
        strata = sorted(found)
        table = np.array([[found[key][label] for label in classes] for key in strata])
        return cls(name, tuple(by), strata, classes, table)

    def in_order_of(self, classes: Sequence[str]) -> Matrix:
        places = {label: j for j, label in enumerate(self.classes)}
        return self.totals.take([places[label] for label in classes], axis=1)

    def describe(self, stratum: int) -> str:
        return describe(self.by, self.strata[stratum])


def describe(by: Sequence[str], key: Key) -> str:
    return ", ".join(f"{column}={value[:60]!r}" for column, value in zip(by, key, strict=True))


def _as_text(value: Any) -> str:
    return "" if pd.isna(value) else str(value).strip()


def _in_stratum(by: Sequence[str], key: Key) -> str:
    return f" in stratum {describe(by, key)}" if by else ""


def _total(name: str, cell: str, value: Any) -> float:
    try:
        total = float(value)
    except (TypeError, ValueError):
        total = math.nan
    if not 0 <= total < math.inf:
        raise InputError(
            f"{name} gives {cell} the total {str(value)!r}. Give a number that is not negative, "
            "such as 1250 or 0.25."
        )
    return total

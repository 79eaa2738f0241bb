"""The known totals, for each class in each stratum."""

import csv
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.storage import PathName

Key = tuple[str, ...]
"""A stratum's value in each `by` column. A table without strata is the one stratum ()."""


@dataclass(frozen=True)
class Targets:
    name: str
    """What messages call them."""
    by: tuple[str, ...]
    strata: list[Key]
    classes: list[str]
    totals: Matrix  # strata × classes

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
        classes = list(dict.fromkeys(label for totals in found.values() for label in totals))
        if len(classes) < 2:
            raise InputError(f"{name} must give at least two classes, not {len(classes)}.")
        for key, totals in found.items():
            if len(totals) < len(classes):
                label = next(label for label in classes if label not in totals)
                raise InputError(
                    f"{name} has no total for class {label!r}{_in_stratum(by, key)}. Add that "
                    "row, with 0 if the class is absent there."
                )
        if not 0 < sum(sum(totals.values()) for totals in found.values()) < math.inf:
            raise InputError(f"The totals in {name} must have a positive, finite sum.")
        strata = sorted(found)
        table = np.array([[found[key][label] for label in classes] for key in strata])
        return cls(name, tuple(by), strata, classes, table)

    def in_order_of(self, classes: Sequence[str]) -> Matrix:
        return self.totals.take([self.classes.index(label) for label in classes], axis=1)

    def describe(self, stratum: int) -> str:
        return describe(self.by, self.strata[stratum])


def describe(by: Sequence[str], key: Key) -> str:
    return ", ".join(f"{column}={value[:60]!r}" for column, value in zip(by, key, strict=True))


def read_targets(given: PathName, options: Options) -> Targets:
    path, by = Path(given), options.by or ()
    wanted = [*by, "class", "total"]
    remedy = f"Write a UTF-8 CSV file with the header {','.join(wanted)} and a line for each class."
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = [line for line in csv.reader(file) if "".join(line).strip()]
    except OSError as error:
        raise InputError(f"The targets file {path} cannot be read: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 text. {remedy}") from error
    header = [name.strip().lower() for name in lines[0]] if lines else []
    if sorted(header) != sorted(name.lower() for name in wanted):
        found = f"the header {','.join(lines[0])[:80]!r}" if lines else "no header"
        if {"class", "total"} < set(header):
            remedy += " If other columns name strata, give them to --by."
        raise InputError(f"{path} has {found}. {remedy}")
    for line in lines[1:]:
        if len(line) != len(header):
            raise InputError(
                f"{path} has a line of {len(line)} fields, {','.join(line)[:80]!r}. Give it the "
                f"header's {len(header)}, with no separator between thousands."
            )
    fields = [header.index(name.lower()) for name in wanted]
    return Targets.from_lines(str(path), by, ([line[k] for k in fields] for line in lines[1:]))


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

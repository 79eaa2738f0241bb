"""Class totals, in each form that a caller may hold them."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.tables.targets import Targets, read_targets

_NAME = "`totals`"


def as_targets(totals: Any, classes: Sequence[str] | None = None) -> Targets:
    """`classes` name the items of a plain sequence. Without them, totals must carry names."""
    if isinstance(totals, str | PathLike):
        return read_targets(Path(totals))
    if hasattr(totals, "to_pandas"):
        totals = totals.to_pandas()
    if hasattr(totals, "columns"):
        if sorted(map(str, totals.columns)) != ["class", "total"]:
            raise InputError(f"A table of {_NAME} must have just the columns class and total.")
        return Targets.from_pairs(_NAME, zip(totals["class"], totals["total"], strict=True))
    if hasattr(totals, "items"):
        return Targets.from_pairs(_NAME, totals.items())
    if classes is None:
        raise InputError(
            f"{_NAME} are matched to a table's columns by name. Give a mapping such as "
            "{'yes': 600, 'no': 400}, or name their columns in order with `columns`."
        )
    values = np.asarray(totals, dtype=object)
    if values.shape != (len(classes),):
        raise InputError(
            f"{_NAME} has shape {values.shape}, but there are {len(classes)} classes. Give one "
            "total for each."
        )
    return Targets.from_pairs(_NAME, zip(classes, values, strict=True))

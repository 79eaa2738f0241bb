"""Class totals, in each form that a caller may hold them."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.targets import Targets, read_targets

_NAME = "`totals`"


def as_targets(totals: Any, options: Options, classes: Sequence[str] | None = None) -> Targets:
    """`classes` name the items of a plain sequence. Without them, totals must carry names."""
    if isinstance(totals, str | PathLike):
        return read_targets(totals, options)
    by = options.by or ()
    if hasattr(totals, "to_pandas"):
        totals = totals.to_pandas()
    if hasattr(totals, "columns"):
        wanted = [*by, "class", "total"]
        if sorted(map(str, totals.columns)) != sorted(wanted):
            raise InputError(f"A table of {_NAME} must have just the columns {', '.join(wanted)}.")
        return Targets.from_lines(_NAME, by, zip(*(totals[name] for name in wanted), strict=True))
    if hasattr(totals, "items"):
        return Targets.from_lines(_NAME, by, _lines(totals, len(by) + 2))
    if classes is None or by:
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
    return Targets.from_lines(_NAME, by, zip(classes, values, strict=True))


def _lines(mapping: Any, fields: int, above: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Flatten mappings of mappings, whose keys may be tuples."""
    for key, value in mapping.items():
        keys = (*above, *(key if isinstance(key, tuple) else [key]))
        if hasattr(value, "items"):
            yield from _lines(value, fields, keys)
        elif len(keys) + 1 == fields:
            yield (*keys, value)
        else:
            raise InputError(
                f"{_NAME} has a total under {keys}. Give each one under a value for every `by` "
                "column, and then its class."
            )

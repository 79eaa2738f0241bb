"""The one check that a setting is a number in its range."""

import math
from numbers import Integral, Real
from typing import Any, TypeVar

from distcal.errors import InputError

Number = TypeVar("Number", int, float)


def require_number(
    name: str, value: Any, kind: type[Number], low: float, high: float = math.inf
) -> Number:
    """Returns it as a plain `kind`, since NumPy scalars do not serialise as JSON."""
    is_number = isinstance(value, Integral if kind is int else Real)
    if is_number and low <= value <= high:
        return kind(value)
    noun = "a whole number" if kind is int else "a number"
    span = f"of at least {low:,g}" if high == math.inf else f"from {low:,g} to {high:,g}"
    raise InputError(f"{name} must be {noun} {span}, not {value!r}.")

"""The settings that are particular to `weights`. `--help` imports this, so it stays light."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from distcal.errors import InputError

WeightingMethod = Literal["raking", "linear", "logit"]
PREFIX = "calibrated_"


@dataclass(frozen=True)
class WeightingOptions:
    method: str
    bounds: tuple[float, float] | None
    replicates: list[str]
    """Patterns, or the names of columns."""

    @classmethod
    def of(
        cls, method: str | None, bounds: Any, replicates: str | Sequence[str] | None
    ) -> "WeightingOptions":
        method = method or ("raking" if bounds is None else "logit")
        if method not in get_args(WeightingMethod):
            choices = ", ".join(get_args(WeightingMethod))
            raise InputError(f"--method must be one of {choices}, not {method!r}.")
        if method == "logit" and bounds is None:
            raise InputError("--method logit needs --bounds LOW,HIGH, such as 0.5,2.")
        patterns = [replicates] if isinstance(replicates, str) else replicates
        names = [] if patterns is None else list(map(str, patterns))
        return cls(method, None if bounds is None else _as_bounds(bounds), names)


def _as_bounds(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low < high < math.inf:
        raise InputError(
            "--bounds must be two finite numbers LOW,HIGH with 0 ≤ LOW < HIGH, such as 0.5,2, and "
            f"not {given!r}. They limit the ratio of each weight to its starting weight, or "
            "without --weight to the mean weight."
        )
    return low, high

"""The settings that are particular to `weights`. `--help` imports this, so it stays light."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, get_args

from distcal.errors import InputError
from distcal.options import require_number

WeightingMethod = Literal["raking", "linear", "logit"]
OnMissing = Literal["rake", "refuse"]
ReplicateScheme = Literal["jackknife", "bootstrap"]
ReplicateKind = Literal["weights", "multipliers"]
PREFIX = "calibrated_"
USUAL_REPLICATES, MOST_REPLICATES = 200, 2_000

_CHOICES = {
    "method": WeightingMethod,
    "on_missing": OnMissing,
    "make_replicates": ReplicateScheme,
    "replicate_kind": ReplicateKind,
}
_NEEDS = {
    **dict.fromkeys(("psu", "design_strata", "replicate_count"), "make_replicates"),
    **dict.fromkeys(("replicate_kind", "replicate_scale"), "replicates"),
    "estimate_by": "estimate",
}
_BOUNDS = {
    "bounds": "0.5,2, and not {!r}. They limit the ratio of each weight to its starting weight, or "
    "without --weight to the mean weight.",
    "weight_bounds": "50,900, and not {!r}. They limit each weight itself.",
}


@dataclass(frozen=True)
class WeightingOptions:
    """Each is a keyword of `distcal.weights`."""

    method: str
    bounds: list[float] | None
    weight_bounds: list[float] | None
    on_missing: OnMissing
    household: str | None
    replicates: list[str]
    """Patterns, or the names of columns."""
    replicate_kind: ReplicateKind | None
    replicate_scale: float | None
    make_replicates: ReplicateScheme | None
    psu: str | None
    design_strata: str | None
    replicate_count: int | None
    estimate: list[str]
    estimate_by: list[str]

    @classmethod
    def of(cls, skips_bad_rows: bool, **given: Any) -> "WeightingOptions":
        """Every field is given, with None for its default."""
        for name, kind in _CHOICES.items():
            if given[name] not in (None, *get_args(kind)):
                choices = ", ".join(get_args(kind))
                raise InputError(f"{_flag(name)} must be one of {choices}, not {given[name]!r}.")
        for name in "replicates", "estimate", "estimate_by":
            given[name] = as_names(given[name])
        for name in _BOUNDS:
            given[name] = None if given[name] is None else _as_bounds(name, given[name])
        for name, needed in _NEEDS.items():
            if given[name] not in (None, []) and not given[needed]:
                raise InputError(f"{_flag(name)} needs {_flag(needed)}. Add that, or leave it out.")
        if (count := given["replicate_count"]) is not None:
            count = require_number("--replicate-count", count, int, 2, MOST_REPLICATES)
        scale = given["replicate_scale"]
        settled = {
            "method": given["method"] or ("raking" if given["bounds"] is None else "logit"),
            "on_missing": given["on_missing"] or ("refuse" if skips_bad_rows else "rake"),
            "replicate_count": count,
            "replicate_scale": None if scale is None else as_scale(scale),
        }
        return cls(**given | settled)

    def __post_init__(self) -> None:
        if self.method == "logit" and self.bounds is None:
            raise InputError("--method logit needs --bounds LOW,HIGH, such as 0.5,2.")
        if self.replicates and self.make_replicates:
            raise InputError("--replicates and --make-replicates both give replicates. Choose one.")
        if self.replicates and self.estimate and self.replicate_scale is None:
            raise InputError(
                "Standard errors from --replicates need --replicate-scale, which the survey's "
                "documentation gives. For R replicates it is 4/R for successive differences (4/80 "
                "in the American Community Survey), (R − 1)/R for a jackknife with no strata, 1 "
                "for a paired one, 1/R for a bootstrap or BRR, and 4/R for Fay's at 0.5."
            )


def as_names(given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else [] if given is None else given
    return list(dict.fromkeys(map(str, names)))


def as_scale(given: Any) -> float:
    try:
        scale = float(Fraction(given) if isinstance(given, str) else given)
    except (TypeError, ValueError, ArithmeticError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise InputError(
            f"--replicate-scale must be a positive number or fraction, such as 4/80, not {given!r}."
        )
    return scale


def _as_bounds(name: str, given: Any) -> list[float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low < high < math.inf:
        raise InputError(
            f"{_flag(name)} must be two finite numbers LOW,HIGH with 0 ≤ LOW < HIGH, such as "
            + _BOUNDS[name].format(given)
        )
    return [low, high]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

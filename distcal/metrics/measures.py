"""The figures for one set of probabilities, and the settings that shape them."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from distcal.errors import InputError
from distcal.options import require_number


@dataclass(frozen=True, kw_only=True)
class Measures:
    """docs/evaluation.md defines each figure. One is None if it is undefined or lacks its input.

    Lists run in the order of the classes.
    """

    totals: list[float]
    max_row_error: float

    # Against targets
    max_total_error: float | None = None
    max_share_error: float | None = None

    # Against the reference
    distance: float | None = None
    spread_kept: float | None = None
    spread_kept_by_class: list[float] | None = None
    pairs_kept: float | None = None
    pairs_kept_by_class: list[float | None] | None = None
    pairs_tied: float | None = None
    top_overlap: float | None = None
    top_overlap_by_class: list[float | None] | None = None

    # Against labels
    brier: float | None = None
    nll: float | None = None
    accuracy: float | None = None
    ece: float | None = None
    classwise_ece: float | None = None
    mce: float | None = None
    pce: float | None = None
    classwise_pce: float | None = None
    auc: float | None = None
    auc_by_class: list[float | None] | None = None

    margins: dict[str, Any] = field(default_factory=dict)
    """Each figure that came from a sample has here half the width of its 95% interval."""


def require_bins(bins: Any) -> int:
    return require_number("--bins", bins, int, 1, 1000)


def require_top(top: Any) -> float:
    if not isinstance(top, Real) or not 0 < float(top) < 1:
        raise InputError(f"--top must be a share between 0 and 1, such as 0.1, not {top!r}.")
    return float(top)

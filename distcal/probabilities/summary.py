"""The record of a run: its status, and the measurements behind it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distcal.job.record import Record
from distcal.options import Promise

Status = Literal["converged", "iteration_limit", "flattened"]


@dataclass(frozen=True, kw_only=True)
class Summary(Record):
    """docs/reference.md describes each field."""

    status: Status
    solver: str
    path: list[str]
    partitions: int
    distinct_rows: int | None
    sample_rows: int
    iterations: int
    feasibility_sweeps: int
    gap: float | None
    gap_goal: float | None
    cost: float
    lower_bound: float | None
    max_row_error: float
    max_share_error: float
    allowed_error: float
    order_violations: int
    order_check: str
    order_source: str
    spread_kept: float
    targets: dict[str, float]
    strata: list[dict[str, Any]]
    options: dict[str, Any]
    order_promise: Promise = "strict"
    order_shares: dict[str, float] | None = None
    order_reasons: dict[str, dict[str, float]] = field(default_factory=dict)
    order_violations_by_promise: dict[str, int] | None = None
    largest_reversal: float | None = None
    distance: str = "euclidean"
    zeros_raised: int | None = None
    margins: list[dict[str, Any]] = field(default_factory=list)
    levels: list[dict[str, Any]] = field(default_factory=list)
    pairs_kept_overall: float | None = None
    saved_map: dict[str, Any] | None = None
    target_totals: dict[str, float] | None = None
    targets_source: list[str] | None = None
    unmatched: list[dict[str, Any]] = field(default_factory=list)
    assigned: dict[str, Any] | None = None

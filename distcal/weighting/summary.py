"""The record of `weights`: its status, and the measurements behind it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distcal.job.record import Record

WeightsStatus = Literal["converged", "iteration_limit", "negative_weights"]


@dataclass(frozen=True, kw_only=True)
class WeightsSummary(Record):
    """docs/weights.md describes each field."""

    status: WeightsStatus
    method: str
    partitions: int
    cells: int
    iterations: int
    numeric_passes: int
    max_error: float
    allowed_error: float
    design_effect: float
    effective_rows: float
    design_effect_before: float
    effective_rows_before: float
    weight_range: list[float]
    factor_range: list[float]
    factor_histogram: dict[str, list[Any]]
    rows_at_bounds: dict[str, int] | None
    negative_weights: int
    replicates: list[str]
    margins: list[dict[str, Any]]
    drivers: list[dict[str, Any]]
    levels: list[dict[str, Any]]
    strata: list[dict[str, Any]]
    options: dict[str, Any]
    targets_source: list[str]
    rows_at_weight_bounds: dict[str, int] | None = None
    missing_answers: dict[str, int] = field(default_factory=dict)
    households: int | None = None
    replication: dict[str, Any] | None = None
    estimates: list[dict[str, Any]] = field(default_factory=list)

    kind = "summary of weights"

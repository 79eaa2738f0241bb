"""The record of `weights`: its status, and the measurements behind it."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast

from distcal.notes import Code, code_of
from distcal.pipeline.summary import Summary, as_json
from distcal.storage.paths import PathName
from distcal.storage.single_file import read_record

FORMAT_VERSION = 1

WeightsStatus = Literal["converged", "iteration_limit", "negative_weights"]
_EXIT_STATUS = {"converged": 0, "iteration_limit": 3, "negative_weights": 4}


@dataclass(frozen=True, kw_only=True)
class WeightsSummary:
    """docs/weights.md describes each field."""

    status: WeightsStatus
    method: str
    engine: str
    partitions: int
    rows: int
    skipped_rows: int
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
    totals_before: dict[str, float]
    totals_after: dict[str, float]
    margins: list[dict[str, Any]]
    drivers: list[dict[str, Any]]
    levels: list[dict[str, Any]]
    strata: list[dict[str, Any]]
    seconds: float
    warnings: list[str]
    options: dict[str, Any]
    input_fingerprint: str
    targets_source: list[str]
    finished_at: str
    version: str
    output: str | None = None
    output_parts: list[str] | None = None
    job_key: str | None = None
    reused: bool = False
    warning_codes: list[Code] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        Summary.__post_init__(cast(Summary, self))  # It keeps the codes in step with the warnings.

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.status]

    def to_dict(self) -> dict[str, Any]:
        notes = self.warnings
        return vars(self) | {
            "warnings": [*map(str, notes)],
            "warning_codes": [*map(code_of, notes)],
        }

    def to_json(self) -> str:
        return as_json(self.to_dict())

    @staticmethod
    def read(path: PathName) -> "WeightsSummary":
        """Open a summary that this or any earlier release wrote."""
        return read_record(path, "summary of weights", FORMAT_VERSION, WeightsSummary)

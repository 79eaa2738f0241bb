"""The record of a run: its status, and the measurements behind it."""

import json
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal

from distcal.notes import Code, Note, code_of
from distcal.options import Promise
from distcal.storage.paths import PathName
from distcal.storage.single_file import read_record

FORMAT_VERSION = 1

Status = Literal["converged", "iteration_limit", "flattened"]
_EXIT_STATUS = {"converged": 0, "iteration_limit": 3, "flattened": 4}


@dataclass(frozen=True, kw_only=True)
class Summary:
    """docs/reference.md describes each field."""

    status: Status
    solver: str
    path: list[str]
    engine: str
    partitions: int
    rows: int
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
    totals_before: dict[str, float]
    totals_after: dict[str, float]
    strata: list[dict[str, Any]]
    seconds: float
    warnings: list[str]
    options: dict[str, Any]
    input_fingerprint: str
    version: str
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
    output: str | None = None
    output_parts: list[str] | None = None
    skipped_rows: int = 0
    job_key: str | None = None
    saved_map: dict[str, Any] | None = None
    target_totals: dict[str, float] | None = None
    targets_source: list[str] | None = None
    finished_at: str | None = None
    reused: bool = False
    warning_codes: list[Code] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        """Each warning carries its code, so that the lists stay in step as more are added."""
        is_stored = not any(isinstance(warning, Note) for warning in self.warnings)
        if is_stored and len(self.warning_codes) == len(self.warnings):
            object.__setattr__(self, "warnings", list(map(Note, self.warning_codes, self.warnings)))
        object.__setattr__(self, "warning_codes", list(map(code_of, self.warnings)))

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.status]

    def to_dict(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(Summary)} | {
            "warnings": list(map(str, self.warnings)),
            "warning_codes": list(map(code_of, self.warnings)),
        }

    def to_json(self) -> str:
        return as_json(self.to_dict())

    @staticmethod
    def read(path: PathName) -> "Summary":
        """Open a summary that this or any earlier release wrote."""
        return read_record(path, "summary", FORMAT_VERSION, Summary)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def as_json(record: dict[str, Any]) -> str:
    """A stratum or a level takes one line, since indenting many is far slower."""
    lists = {name: record[name] for name in ("strata", "levels") if record.get(name)}
    text = json.dumps(record | dict.fromkeys(lists, ()), indent=2, allow_nan=False)
    for name, items in lists.items():
        lines = ",\n    ".join(map(json.JSONEncoder(allow_nan=False).encode, items))
        text = text.replace(f'\n  "{name}": []', f'\n  "{name}": [\n    {lines}\n  ]')
    return text + "\n"

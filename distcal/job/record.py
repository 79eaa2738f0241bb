"""What every job records. Each command extends this with its own measurements."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, ClassVar, Self

from distcal.notes import Code, Note, code_of
from distcal.storage.paths import PathName
from distcal.storage.records import as_json, read_record
from distcal.version import __version__

FORMAT_VERSION = 2
_EXIT_STATUS = {"converged": 0, "iteration_limit": 3, "flattened": 4, "negative_weights": 4}


@dataclass(frozen=True, kw_only=True)
class Record:
    """docs/reference.md describes each field."""

    status: str
    engine: str
    rows: int
    skipped_rows: int = 0
    totals_before: dict[str, float]
    totals_after: dict[str, float]
    warnings: list[str]
    warning_codes: list[Code] = field(default_factory=list)
    input_fingerprint: str
    output: str | None = None
    output_parts: list[str] | None = None
    job_key: str | None = None
    reused: bool = False
    seconds: float = 0.0
    finished_at: str | None = None
    version: str = __version__
    format_version: int = FORMAT_VERSION

    kind: ClassVar[str] = "summary"
    """What messages call it."""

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
        """Without any tables that a result in memory holds, which have no repr either."""
        return {own.name: getattr(self, own.name) for own in fields(self) if own.repr} | {
            "warnings": list(map(str, self.warnings)),
            "warning_codes": list(map(code_of, self.warnings)),
        }

    def to_json(self) -> str:
        return as_json(self.to_dict())

    @classmethod
    def read(cls, path: PathName) -> Self:
        """Open one that this or any earlier release wrote."""
        return read_record(path, cls.kind, FORMAT_VERSION, cls)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")

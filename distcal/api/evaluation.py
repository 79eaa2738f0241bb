"""The record of `evaluate`."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from distcal.api.records import read_record
from distcal.metrics import Measures
from distcal.storage import PathName

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """docs/evaluation.md describes each field."""

    rows: int
    labelled_rows: int
    skipped_rows: int
    sample_rows: int | None
    classes: list[str]
    targets: list[float] | None
    sets: dict[str, Measures]
    """The scores come first, and the others are measured against them."""
    options: dict[str, Any]
    warnings: list[str]
    version: str
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False) + "\n"

    @staticmethod
    def read(path: PathName) -> "Evaluation":
        """Open an evaluation that this or any earlier release wrote."""
        return read_record(path, "evaluation", FORMAT_VERSION, _rebuilt)


def _rebuilt(sets: dict[str, Any], **fields: Any) -> Evaluation:
    return Evaluation(**fields, sets={name: Measures(**found) for name, found in sets.items()})

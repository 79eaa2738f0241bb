"""The record of `evaluate`."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from distcal.errors import InputError
from distcal.metrics import Measures
from distcal.storage import PathName, locate, shown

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
        try:
            stored = json.loads(locate(path).read_text(encoding="utf-8"))
            version = stored["format_version"]
            if version <= FORMAT_VERSION:
                sets = {name: Measures(**found) for name, found in stored.pop("sets").items()}
                return Evaluation(**stored, sets=sets)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{shown(path)} is not a distcal evaluation ({error}).") from error
        raise InputError(
            f"{shown(path)} has format {version}, from a later release. Upgrade distcal."
        )

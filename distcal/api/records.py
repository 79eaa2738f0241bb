"""Opening the JSON records that commands store."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from distcal.errors import InputError
from distcal.storage import PathName, locate, shown

T = TypeVar("T")


def read_record(path: PathName, kind: str, latest: int, build: Callable[..., T]) -> T:
    """`build` takes the record's fields as keywords, if its format is `latest` or earlier."""
    try:
        stored: dict[str, Any] = json.loads(locate(path).read_text(encoding="utf-8"))
        version = stored["format_version"]
        if version <= latest:
            return build(**stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{shown(path)} is not a distcal {kind} ({error}).") from error
    raise InputError(f"{shown(path)} has format {version}, from a later release. Upgrade distcal.")

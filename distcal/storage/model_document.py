"""The JSON that holds any model, with its checksum. Reading one runs none of its content."""

import hashlib
import json
from typing import Any

from distcal.errors import InputError
from distcal.storage.paths import Location, PathName, locate, shown, storage_errors
from distcal.storage.single_file import SingleFile
from distcal.version import __version__

FORMAT = "distcal model"
FORMAT_VERSION = 4
"""Formats 1 and 2 hold calibrators, 3 holds saved maps, and 4 holds either."""
WRITERS = "`distcal fit` or `distcal run --save-model`"
_REMEDY = f"Restore it, or write it again with {WRITERS}."


def checksum(content: dict[str, Any]) -> str:
    """Hash the values and not the text, so that line endings and indentation may change."""
    text = json.dumps({"format": FORMAT} | content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def write(content: dict[str, Any], path: PathName | Location, flag: str, overwrite: bool) -> None:
    document = {"format": FORMAT, **content, "version": __version__, "checksum": checksum(content)}
    SingleFile(locate(path), flag, overwrite).write(f"{_laid_out(document)}\n".encode())


def read(path: PathName) -> dict[str, Any]:
    """The content of an undamaged file, of this format or an earlier one."""
    name, location = shown(path), locate(path)
    with storage_errors():
        if not location.is_file():
            raise InputError(f"There is no model file at {name}. {WRITERS} writes one.")
        try:
            content = json.loads(location.read_bytes())
        except PermissionError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name} is not a model, or is damaged ({error}). {_REMEDY}"
            ) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{name} is not a model. Give the file that {WRITERS} wrote.")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{name} has format {version}, from a later release. Upgrade distcal.")
    content.pop("version", None)
    if content.pop("checksum", None) != checksum(content):
        raise InputError(f"{name} was edited or damaged: its checksum is wrong. {_REMEDY}")
    return content


def _laid_out(value: Any, indent: str = "") -> str:
    """Write JSON with each innermost list on one line, so that a matrix looks like one."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        lines = [_laid_out(item, inner) for item in value]
        return f"[\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)

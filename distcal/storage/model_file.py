"""A fitted calibrator, and the JSON file that holds one. Reading a file runs none of its content.

The calibrators are imported where they are used, because scikit-learn is slow to import.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from distcal.errors import InputError
from distcal.storage.paths import PathName, locate, shown, storage_errors
from distcal.storage.single_file import SingleFile
from distcal.version import __version__

if TYPE_CHECKING:
    from distcal.calibrators import Calibrator

FORMAT = "distcal model"
FORMAT_VERSION = 2
"""Only a fit on log-odds needs this format. Others are written as 1, which every release opens."""
_REMEDY = "Restore it, or write it again with `distcal fit`."

PriorMethod = Literal["em", "bbse"]


@dataclass(frozen=True)
class Model:
    """A fitted calibrator, with the names that match it to a table's columns."""

    calibrator: "Calibrator"
    features: Sequence[str] = ()
    """Group calibration needs these feature columns, in the order in which they were fitted."""

    def __post_init__(self) -> None:
        from distcal.calibrators import METHODS

        is_fitted = hasattr(self.calibrator, "classes_")
        if type(self.calibrator) not in METHODS.values() or not is_fitted:
            raise InputError("A model needs one of distcal.calibrators, already fitted.")
        wanted = np.shape(getattr(self.calibrator, "gates_", ()))[-1]
        if len(self.features) != wanted:
            raise InputError(f"`features` must name the {wanted} feature columns that were fitted.")

    @property
    def method(self) -> str:
        from distcal.calibrators import METHODS

        return next(name for name, kind in METHODS.items() if kind is type(self.calibrator))

    @property
    def classes(self) -> list[str]:
        return [str(name) for name in self.calibrator.classes_.tolist()]

    @property
    def notes(self) -> list[str]:
        """These are the warnings that the fit gave."""
        return self.calibrator.notes_

    @property
    def checksum(self) -> str:
        return _checksum(self._content())

    def write(self, path: PathName, *, overwrite: bool = False) -> None:
        content = self._content()
        document = content | {"version": __version__, "checksum": _checksum(content)}
        SingleFile(locate(path), "--model", overwrite).write(f"{_laid_out(document)}\n".encode())

    @staticmethod
    def read(path: PathName) -> "Model":
        """Open a model that this or any earlier release wrote."""
        name, content = shown(path), _document(path)
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{name} has format {version}, from a later release. Upgrade distcal.")
        content.pop("version", None)
        if content.pop("checksum", None) != _checksum(content):
            raise InputError(f"{name} was edited or damaged: its checksum is wrong. {_REMEDY}")
        try:
            return _restored(content)
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{name} is not a model that this release can use ({error!r}). Upgrade distcal, "
                "or write it again with `distcal fit`."
            ) from error

    def _content(self) -> dict[str, Any]:
        from distcal.calibrators.base import method_state

        parameters = self.calibrator.get_params()
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION if self.calibrator.on_log_odds_ else 1,
            "method": self.method,
            "classes": self.classes,
            "features": list(self.features),
            "parameters": {name: np.asarray(value).item() for name, value in parameters.items()},
            "notes": self.notes,
            "fitted": method_state(self.calibrator),
        }


def _document(path: PathName) -> dict[str, Any]:
    name, location = shown(path), locate(path)
    with storage_errors():
        if not location.is_file():
            raise InputError(f"There is no model file at {name}. `distcal fit` writes one.")
        try:
            document = json.loads(location.read_bytes())
        except PermissionError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name} is not a model, or is damaged ({error}). {_REMEDY}"
            ) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{name} is not a model. Give the file that `distcal fit` wrote.")
    return document


def _restored(content: dict[str, Any]) -> Model:
    from distcal.calibrators import METHODS
    from distcal.calibrators.base import restore

    calibrator = METHODS[content["method"]](**content["parameters"])
    calibrator.on_log_odds_ = content["format_version"] > 1
    restore(calibrator, content["classes"], content["fitted"], content["notes"])
    return Model(calibrator, tuple(content["features"]))


def _checksum(content: dict[str, Any]) -> str:
    """Hash the values and not the text, so that line endings and indentation may change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _laid_out(value: Any, indent: str = "") -> str:
    """Write JSON with each innermost list on one line, so that a matrix looks like one."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list):
        lines = [_laid_out(item, inner) for item in value]
        return f"[\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)

"""A fitted calibrator, and what its file holds.

The calibrators are imported where they are used, because scikit-learn is slow to import.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from distcal.errors import InputError
from distcal.storage import model_document
from distcal.storage.map_file import TotalsModel
from distcal.storage.paths import PathName, shown

if TYPE_CHECKING:
    from distcal.calibrators.base import Calibrator


@dataclass(frozen=True)
class Model:
    """A fitted calibrator, with the names that match it to a table's columns."""

    calibrator: "Calibrator"
    features: Sequence[str] = ()
    """Group calibration needs these feature columns, in the order in which they were fitted.

    If they were fitted from a data frame, its names are the default, and may come in any order.
    """

    def __post_init__(self) -> None:
        from distcal.calibrators.methods import METHODS

        is_fitted = hasattr(self.calibrator, "classes_")
        if type(self.calibrator) not in METHODS.values() or not is_fitted:
            raise InputError("A model needs one of distcal.calibrators, already fitted.")
        known = getattr(self.calibrator, "gate_features_", None)
        if known is not None and sorted(self.features) in ([], sorted(known)):
            object.__setattr__(self, "features", tuple(known))
        wanted = np.shape(getattr(self.calibrator, "gates_", ()))[-1]
        if len(self.features) != wanted:
            raise InputError(f"`features` must name the {wanted} feature columns that were fitted.")
        if wanted:
            named = copy.copy(self.calibrator)
            named.gate_features_ = np.array(self.features, object)
            object.__setattr__(self, "calibrator", named)

    @property
    def method(self) -> str:
        from distcal.calibrators.methods import METHODS

        return next(name for name, kind in METHODS.items() if kind is type(self.calibrator))

    @property
    def classes(self) -> list[str]:
        """In the order of the fitted columns."""
        return [str(name) for name in self.calibrator.column_classes_.tolist()]

    def column_calibrator(self) -> "Calibrator":
        """A copy of the calibrator whose results follow `classes`, as its input does."""
        from distcal.calibrators.base import reordered

        return reordered(self.calibrator, range(len(self.classes)))

    @property
    def notes(self) -> list[str]:
        """These are the warnings that the fit gave."""
        return self.calibrator.notes_

    @cached_property
    def checksum(self) -> str:
        return model_document.checksum(self._content())

    def write(self, path: PathName, *, overwrite: bool = False) -> None:
        model_document.write(self._content(), path, "--model", overwrite)

    @staticmethod
    def read(path: PathName) -> "Model | TotalsModel":
        """Open a model that this or any earlier release wrote, with `fit` or `--save-model`."""
        content = model_document.read(path)
        try:
            is_map = content["method"] == TotalsModel.method
            model = TotalsModel.restored(content) if is_map else _restored(content)
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{shown(path)} is not a model that this release can use ({error!r}). Upgrade "
                f"distcal, or write it again with {model_document.WRITERS}."
            ) from error
        # An older format, laid out anew, would have another checksum than its file.
        object.__setattr__(model, "checksum", model_document.checksum(content))
        return model

    def _content(self) -> dict[str, Any]:
        from distcal.calibrators.base import label_order, method_state

        parameters = self.calibrator.get_params()
        columns = getattr(self.calibrator, "feature_names_in_", None)
        order = self.calibrator.order_.tolist()
        return {
            "format_version": model_document.FORMAT_VERSION,
            "method": self.method,
            "classes": self.classes,
            **({} if columns is None else {"columns": columns.tolist()}),
            **({} if order == label_order(self.classes) else {"order": order}),
            "features": list(self.features),
            "parameters": {name: np.asarray(value).item() for name, value in parameters.items()},
            "on_log_odds": bool(self.calibrator.on_log_odds_),
            "notes": self.notes,
            "fitted": method_state(self.calibrator),
        }


def _restored(content: dict[str, Any]) -> Model:
    from distcal.calibrators.base import label_order, reordered, restore
    from distcal.calibrators.methods import METHODS

    calibrator = METHODS[content["method"]](**content["parameters"])
    calibrator.on_log_odds_ = content.get("on_log_odds", content["format_version"] == 2)
    restore(calibrator, content["classes"], content["fitted"], content["notes"])
    if "columns" in content:
        calibrator.feature_names_in_ = np.array(content["columns"], object)
    order = content.get("order") or label_order(content["classes"])
    return Model(reordered(calibrator, order), tuple(content["features"]))

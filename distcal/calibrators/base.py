"""What every calibrator offers. A method supplies `_learn` and `_map`, and names its state."""

import copy
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from distcal.calibrators.names import fitted_order
from distcal.calibrators.optimise import FitError
from distcal.calibrators.rows import CalibratorInput, Labelled
from distcal.errors import CalibrationWarning, InputError
from distcal.kernels.arrays import Integers, Matrix
from distcal.options import require_number

_BLOCK_VALUES = 1 << 16  # A block's temporaries stay in the cache.


@dataclass(kw_only=True, eq=False, repr=False)
class Calibrator(ClassifierMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """A map from scores to probabilities. Fitting sets `notes_` and the method's own state.

    The state follows `column_classes_`, the classes of X's columns. Results follow `classes_`, the
    same classes sorted, because scikit-learn's scorers assume so. `order_` sorts the one to the
    other.
    """

    input_kind: Literal["probabilities", "logits"] = "probabilities"

    _state: ClassVar[tuple[str, ...]]
    """A model file stores these attributes. Each is an array, or a list with one for each class."""
    _state_is_ragged: ClassVar[bool] = False
    _needs_every_class: ClassVar[bool] = True

    on_log_odds_ = False
    """This is true if the fitted scores saturated. Knots and edges are then log-odds, not p."""

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        classes: ArrayLike | None = None,
    ) -> Self:
        """`y` holds column numbers of `X`, or names, if `classes` gives the columns' in order.

        Raises `FitError` if these rows cannot support the method, and leaves it unfitted.
        """
        scores = CalibratorInput.of(X, self.input_kind)
        return self._fit(Labelled.label(scores, y, sample_weight, classes))

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return probabilities as rows × `classes_`, with each row summing to 1.

        A data frame's columns are matched by name, and an array's must be in the fitted order.
        """
        return self._predict(self._rows(X), self.order_)

    def predict(self, X: ArrayLike, **more: Any) -> NDArray[Any]:
        likeliest = self.predict_proba(X, **more).argmax(axis=1)
        result: NDArray[Any] = self.classes_[likeliest]
        return result

    @abstractmethod
    def _learn(self, rows: Labelled) -> None:
        """Set the state, from rows whose weights are all positive."""

    @abstractmethod
    def _map(self, rows: CalibratorInput) -> Matrix: ...

    def _fit(self, rows: Labelled) -> Self:
        self._forget()
        order = _sorting(rows.classes)
        rows = rows.take(rows.weight > 0)
        absent = np.bincount(rows.y, minlength=len(rows.classes)) == 0
        if self._needs_every_class and absent.any():
            raise FitError(
                f"No row of positive weight is labelled with {rows.named(absent)}, and this "
                "method learns about each class separately. Add such rows, or use a method that "
                "shares one map: temperature, ets, irm or na-isotonic."
            )
        self.notes_: list[str] = []
        self.on_log_odds_ = rows.saturate
        try:
            self._learn(rows)
        except BaseException:
            self._forget()
            raise
        self._name(rows.classes, order)
        if rows.score_names is not None:
            self.feature_names_in_ = rows.score_names
        for note in self.notes_:
            warnings.warn(note, CalibrationWarning, stacklevel=3)
        return self

    def _name(self, classes: NDArray[Any], order: Integers) -> None:
        self.column_classes_, self.order_, self.classes_ = classes, order, classes[order]
        self.n_features_in_ = len(classes)

    def _scale(self, rows: CalibratorInput) -> Matrix:
        return rows.log_odds if self.on_log_odds_ else rows.p

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _rows(self, X: ArrayLike, features: ArrayLike | None = None) -> CalibratorInput:
        check_is_fitted(self)
        rows = CalibratorInput.of(X, self.input_kind, features)
        if len(rows.values) != len(self.classes_):
            raise InputError(
                f"X has {len(rows.values)} columns, but {len(self.classes_)} classes were fitted."
            )
        fitted = getattr(self, "feature_names_in_", None)
        order = fitted_order("X", rows.score_names, fitted, self.column_classes_)
        return replace(rows, values=rows.values[order])

    def _predict(self, rows: CalibratorInput, order: Integers | slice) -> NDArray[np.float64]:
        q = np.empty(rows.values.shape)
        step = max(256, _BLOCK_VALUES // len(q))
        with np.errstate(over="ignore", invalid="ignore"):  # reported below
            for start in range(0, len(rows), step):
                block = slice(start, start + step)
                q[:, block] = self._map(rows.take(block))[order]
        if np.isnan(q.sum()):
            raise InputError("Some scores are too large for this model to map. Check their scale.")
        return q.T

    def _require(self, name: str, kind: Any, least: float, most: float = 1e12) -> None:
        require_number(name, getattr(self, name), kind, least, most)


def method_state(fitted: Calibrator) -> dict[str, Any]:
    """Return what a calibrator learned, as numbers and lists of them."""
    check_is_fitted(fitted)
    ragged, state = fitted._state_is_ragged, {}
    for name in fitted._state:
        value = getattr(fitted, f"{name}_")
        state[name] = [v.tolist() for v in value] if ragged else np.asarray(value).tolist()
    return state


def restore(blank: Calibrator, classes: list[str], state: dict[str, Any], notes: list[str]) -> None:
    """Give an unfitted calibrator the state that `method_state` returned."""
    for name in blank._state:
        if blank._state_is_ragged:
            value: Any = [np.array(part, np.float64) for part in state[name]]
        else:
            value = np.array(state[name], np.float64)[()]
        setattr(blank, f"{name}_", value)
    blank.notes_ = notes
    blank._name(np.array(classes), np.arange(len(classes)))


def reordered(fitted: Calibrator, order: ArrayLike) -> Calibrator:
    """A copy whose results take X's columns in this order."""
    other = copy.copy(fitted)
    other._name(fitted.column_classes_, np.asarray(order, np.int64))
    return other


def label_order(classes: list[str]) -> list[int]:
    """Sort classes that were read as text as their labels would be: numbers by their values."""
    keys = np.array(classes)
    with suppress(ValueError):
        keys = keys.astype(np.float64)
    return [int(place) for place in _sorting(keys)]


def _sorting(classes: NDArray[Any]) -> Integers:
    try:
        return np.argsort(classes, kind="stable")
    except TypeError:
        raise InputError("classes must be all text or all numbers, so that they sort.") from None

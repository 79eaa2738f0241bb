"""The arrays that a calibrator is given, checked and laid out as (classes, rows)."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distcal.calibrators.names import Names, names_of, require_in_order
from distcal.errors import InputError
from distcal.kernels.arrays import Integers, Matrix, Vector
from distcal.kernels.normalise import log_odds, softmax

Mask = NDArray[np.bool_]

SATURATED = 1e-14  # Below this, 1 − p has under two digits of p left.
_LOG_OF_ZERO = math.log(1e-12)
_MOST_ROUNDING = 0.1  # in a row's sum
_SAME_FOR_EVERY_ROW = "are_logits", "classes", "score_names", "feature_names"


def normalised(frequencies: ArrayLike) -> Matrix:
    """Scale one estimate for each class to sum to 1. All may be 0, so each is raised a little."""
    result: Matrix = np.add(frequencies, 1e-10)
    result /= result.sum(axis=0)
    return result


@dataclass(frozen=True)
class CalibratorInput:
    values: Matrix
    are_logits: bool
    features: Matrix  # features × rows; most methods have none
    score_names: Names | None  # the columns' names, if they came in a data frame
    feature_names: Names | None

    @classmethod
    def of(
        cls, X: ArrayLike, input_kind: str, features: ArrayLike | None = None
    ) -> "CalibratorInput":
        if input_kind not in ("probabilities", "logits"):
            raise InputError(f"input_kind must be probabilities or logits, not {input_kind!r}.")
        values = _numbers("X", X, "rows × classes", 2).T
        if len(values) < 2:
            raise InputError("X must have a column for each of at least two classes.")
        count, are_logits = values.shape[1], input_kind == "logits"
        if are_logits:
            _refuse(~np.isfinite(values.max(axis=0)), "X", "logits, the largest of them finite")
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                valid = (values.min(axis=0) >= 0) & (abs(values.sum(axis=0) - 1) <= _MOST_ROUNDING)
            _refuse(~valid, "X", "probabilities that sum to 1, unless input_kind is 'logits'")
        if features is None:
            return cls(values, are_logits, np.empty((0, count)), names_of(X), None)
        columns = _numbers("features", features, "rows × features", 2, count).T
        _refuse(np.logical_or.reduce(~np.isfinite(columns)), "features", "finite numbers")
        return cls(values, are_logits, columns, names_of(X), names_of(features))

    def __len__(self) -> int:
        return int(self.values.shape[1])

    def take(self, chosen: Mask | slice) -> Self:
        by_row = (f.name for f in fields(self) if f.name not in _SAME_FOR_EVERY_ROW)
        taken: dict[str, Any] = {
            name: np.ascontiguousarray(getattr(self, name)[..., chosen]) for name in by_row
        }
        return replace(self, **taken)

    @cached_property
    def p(self) -> Matrix:
        return softmax(self.values) if self.are_logits else self.values

    @cached_property
    def logs(self) -> Matrix:
        """These are the logits as given, or else log p."""
        with np.errstate(divide="ignore"):
            return self.values if self.are_logits else np.log(self.values)

    @cached_property
    def log_odds(self) -> Matrix:
        return log_odds(self.logs)

    @property
    def saturate(self) -> bool:
        """Say whether some p is so near 0 or 1, but not at it, that a fit to p would lose ranks."""
        return bool(((self.p < SATURATED) & (self.logs > -np.inf)).any())

    @cached_property
    def z(self) -> Matrix:
        """These are `logs` made finite, so that a 0 can be corrected too.

        A 0 stands for 1e-12 of its row's largest value, or for less than its smallest if need be.
        """
        z = self.logs
        if z.min() > -np.inf:
            return z
        zero = z == -np.inf
        smallest = np.where(zero, np.inf, z).min(axis=0)
        return np.where(zero, np.minimum(z.max(axis=0) + _LOG_OF_ZERO, smallest - 1), z)

    @cached_property
    def shifted(self) -> Matrix:
        """Each row's largest logit is subtracted, so no positive multiple can overflow `exp`."""
        result: Matrix = self.z - self.z.max(axis=0)
        return result


@dataclass(frozen=True)
class Labelled(CalibratorInput):
    y: Integers
    weight: Vector
    classes: NDArray[Any]

    @classmethod
    def label(
        cls,
        rows: CalibratorInput,
        y: ArrayLike,
        weight: ArrayLike | None,
        classes: ArrayLike | None,
    ) -> "Labelled":
        count = len(rows.values)
        names = np.arange(count) if classes is None else np.asarray(classes)
        if names.shape != (count,) or len(set(names.tolist())) < count:
            raise InputError(f"classes must give a different name to each of X's {count} columns.")
        require_in_order(rows.score_names, names)
        labels = np.asarray(y)
        if labels.shape != (len(rows),):
            raise InputError(f"y must hold one label for each of X's {len(rows):,} rows.")
        number_of = {name: j for j, name in enumerate(names.tolist())}
        numbers = np.array([number_of.get(label, -1) for label in labels.tolist()], np.int64)
        wanted = f"a column number below {count}, or a name that is given in classes"
        _refuse(numbers < 0, "y", wanted)
        weights = row_weights(weight, len(rows))
        return cls(**vars(rows), y=numbers, weight=weights, classes=names)

    @cached_property
    def share(self) -> Vector:
        """These are the weights, scaled to sum to 1."""
        result: Vector = self.weight / self.weight.sum()
        return result

    @cached_property
    def outcomes(self) -> Matrix:
        """These are the labels in one-hot form."""
        result: Matrix = (np.arange(len(self.values))[:, None] == self.y).astype(np.float64)
        return result

    def at_label(self, values: Matrix) -> Vector:
        return values[self.y, np.arange(len(self))]

    def named(self, chosen: Mask) -> str:
        return named(self.classes, chosen)


def named(classes: NDArray[Any], chosen: Mask) -> str:
    names = [repr(name) for name in classes[chosen].tolist()]
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"class{'es' * (len(names) > 1)} {', '.join(names[:5])}{more}"


def row_weights(given: ArrayLike | None, rows: int) -> Vector:
    weight = np.ones(rows) if given is None else _numbers("sample_weight", given, "rows", 1, rows)
    _refuse(~(weight >= 0), "sample_weight", "a number that is not negative")
    if not 0 < weight.sum() < np.inf:
        raise InputError("There must be some rows, and their weights a positive, finite sum.")
    return weight


def _numbers(name: str, given: ArrayLike, shape: str, axes: int, rows: int | None = None) -> Matrix:
    try:
        values = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error}).") from error
    if values.ndim != axes or rows not in (None, len(values)):
        length = "" if rows is None else f", with X's {rows:,} rows"
        raise InputError(f"{name} must be an array of {shape}{length}, not {values.shape}.")
    return values


def _refuse(bad: Mask, name: str, wanted: str) -> None:
    if bad.any():
        raise InputError(
            f"Each row of {name} must hold {wanted}. Rows that do not: {bad.sum():,}, the first "
            f"at index {bad.argmax()}."
        )

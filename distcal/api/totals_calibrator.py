"""`calibrate` and `predict` as a scikit-learn classifier. `distcal.calibrators` exports it."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from distcal.api.calibrate import calibrate
from distcal.api.predict import predict
from distcal.errors import CalibrationWarning, InputError
from distcal.options import DistanceName, Method, OnFlatten, Options, OrderName, Ties
from distcal.probabilities.saving import require_mappable
from distcal.probabilities.summary import Summary


@dataclass(eq=False, repr=False)
class TotalsCalibrator(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose probabilities meet known totals on the rows that it was fitted to.

    `totals` are counts, shares or percentages: a mapping by label, a sequence in the order of
    the classifier's `classes_`, or a table or file as `calibrate` takes them. None stands for the
    labels' own totals. The other parameters are those of `Options`.

    Fitting sets `estimator_`, `classes_`, `model_`, which is the saved map, and `summary_`.

    >>> from sklearn.linear_model import LogisticRegression
    >>> X, y = [[0], [1], [2], [3]], ["no", "yes", "no", "yes"]
    >>> fitted = TotalsCalibrator(LogisticRegression(), {"no": 0.6, "yes": 0.4}).fit(X, y)
    >>> fitted.predict_proba(X).mean(axis=0).round(6).tolist()
    [0.6, 0.4]
    """

    estimator: Any
    totals: Any = None
    _: KW_ONLY
    order: OrderName | None = Options.order
    distance: DistanceName | None = Options.distance
    bands: int | None = Options.bands
    method: Method = Options.method
    ties: Ties = Options.ties
    on_flatten: OnFlatten | None = Options.on_flatten
    min_spread: float = Options.min_spread
    rescale_targets: bool = Options.rescale_targets
    gap: float | None = Options.gap
    tol: float = Options.tol
    max_iter: int = Options.max_iter

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a clone of the classifier, and then move its probabilities for `X` to the totals.

        Without `y`, a classifier that is already fitted is used as it is, so `X` can be the
        unlabelled population. Rows of weight 0 are left out.
        """
        options = self.get_params(deep=False)
        del options["estimator"], options["totals"]
        require_mappable(Options(**options))
        if not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                f"{type(self.estimator).__name__} has no predict_proba. Give a classifier that "
                "has, or wrap this one in CalibratedClassifierCV."
            )
        y = None if y is None else column_or_1d(y, warn=True)
        estimator = self._fitted(X, y, sample_weight)
        classes, P = np.asarray(estimator.classes_), np.asarray(estimator.predict_proba(X))
        if len(classes) < 2:
            raise InputError("The classifier knows only one class. Give it labels of at least two.")
        weights = np.ones(len(P)) if sample_weight is None else np.asarray(sample_weight, float)
        if weights.shape != (len(P),):
            raise InputError(f"sample_weight has shape {weights.shape}, for {len(P):,} rows.")
        totals, columns = self._totals(classes, y, weights), [f"p_{c}" for c in classes.tolist()]
        used = weights != 0
        solved = calibrate(
            P[used], totals, weights[used], columns=columns, keep_model=True, **options
        )
        assert solved.model is not None
        self.estimator_, self.classes_, self.model_ = estimator, np.sort(classes), solved.model
        self.summary_ = Summary(**solved.to_dict())
        self.n_iter_ = solved.iterations + 1  # The affine table is the first try.
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        P = np.asarray(self.estimator_.predict_proba(X))
        q: NDArray[np.float64] = predict(P, self.model_).q
        return q[:, np.argsort(self.estimator_.classes_)]  # Scorers assume sorted classes.

    def predict(self, X: Any) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(axis=1)
        labels: NDArray[Any] = self.classes_[likeliest]
        return labels

    @property
    def n_features_in_(self) -> Any:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _fitted(self, X: Any, y: Any, sample_weight: ArrayLike | None) -> Any:
        if y is None:
            try:
                check_is_fitted(self.estimator)
            except NotFittedError:
                raise InputError(
                    "TotalsCalibrator requires y to be passed, but the target y is None. Give "
                    "labels, or a classifier that is already fitted."
                ) from None
            return self.estimator
        if isinstance(self.estimator, FrozenEstimator):
            return self.estimator
        weighs = sample_weight is not None and has_fit_parameter(self.estimator, "sample_weight")
        if sample_weight is not None and not weighs:
            note = f"{type(self.estimator).__name__} takes no weights, so only the totals use them."
            warnings.warn(note, CalibrationWarning, stacklevel=3)
        return clone(self.estimator).fit(X, y, **{"sample_weight": sample_weight} if weighs else {})

    def _totals(self, classes: NDArray[Any], y: Any, weights: NDArray[np.float64]) -> Any:
        labels = classes.tolist()
        if self.totals is None:
            if y is None:
                raise InputError("Give `totals`, or labels `y` to count them from.")
            return [weights[y == label].sum() for label in labels]
        if hasattr(self.totals, "items") and not hasattr(self.totals, "columns"):
            spelled = {label: str(label) for label in labels}  # so that 1 names the label 1.0
            return {spelled.get(label, label): total for label, total in self.totals.items()}
        return self.totals

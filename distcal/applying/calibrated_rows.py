"""An unlabelled table, matched to a model. `apply` and `estimate_targets` both start here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from distcal.defaults import PriorMethod
from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.job.request import Request
from distcal.kernels.arrays import Matrix
from distcal.kernels.sums import weighted_sums
from distcal.probabilities.assigned import Levelling
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress
from distcal.storage.map_file import TotalsModel
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName
from distcal.tables.formats.names import listed
from distcal.tables.formats.source import Table
from distcal.tables.levels import Levels
from distcal.tables.validation.check import Checked, check
from distcal.tables.validation.columns import Columns
from distcal.tables.validation.labels import scored_columns
from distcal.tables.validation.model_inputs import calibrator_kind, read_features, read_scores

if TYPE_CHECKING:
    from distcal.calibrators.base import Calibrator


class CalibratedRows(NamedTuple):
    checked: Checked
    q: Partitions[Matrix]
    classes: list[str]
    notes: list[str]

    @property
    def margins(self) -> list[Levelling]:
        return [Levelling(Levels("the model", (), [()]), np.zeros(1, np.int64))]

    def measured(self, beside: Partitions[None] | None) -> dict[str, Any]:
        totals = self.checked.scores.view(_totals, self.q).total(beside).tolist()
        before, after = (dict(zip(self.classes, own, strict=True)) for own in totals)
        return {"totals_before": before, "totals_after": after, "warnings": self.notes}


@dataclass(frozen=True)
class Population:
    checked: Checked
    calibrator: "Calibrator"
    """Ready for this table's kind of scores and, if it corrects priors, for its shares."""
    notes: list[str]


@dataclass(frozen=True)
class ModelRequest(Request):
    model: Model
    columns: Columns  # in the model's order

    @classmethod
    def with_model(
        cls, table: PathName, model: Model | TotalsModel | PathName, keywords: dict[str, Any]
    ) -> "ModelRequest":
        request = Request.of(table, keywords)
        if request.options.by or request.options.score:
            raise InputError(
                "A calibrator has no strata and no single score. Leave `by` and `score` out."
            )
        model = model if isinstance(model, Model | TotalsModel) else Model.read(model)
        if isinstance(model, TotalsModel):
            raise InputError("The model is a run's saved map. Give one that `distcal fit` wrote.")
        fitted_kind = model.calibrator.input_kind
        if model.method in ("vector", "matrix") and fitted_kind != calibrator_kind(request.options):
            raise InputError(
                f"The model was fitted on {fitted_kind}, and {model.method} scaling treats logits "
                f"and probabilities differently. Give it the same, with --input-kind {fitted_kind}."
            )
        return cls(**vars(request), model=model, columns=_matched(request, model))

    def population(self, observe: Observer, table: Table) -> Population:
        calibrator = self.model.column_calibrator()
        calibrator.set_params(input_kind=calibrator_kind(self.options))
        observe(Progress("checking"))
        checked = check(table, self.columns, self.options)
        notes = list(checked.notes)
        if self.model.method in get_args(PriorMethod):
            observe(Progress("estimating the class shares"))
            notes += _adapt(calibrator, checked)
        return Population(checked, calibrator, notes)

    def calibrated(self, observe: Observer, table: Table) -> CalibratedRows:
        population = self.population(observe, table)
        checked, names = population.checked, self.model.features
        features = read_features(checked, names) if names else None
        q = read_scores(checked, self.options).view(_mapped, features, population.calibrator)
        return CalibratedRows(checked, q, self.columns.classes, population.notes)


def _matched(request: Request, model: Model) -> Columns:
    name, names = request.source.name, request.source.schema.names
    found = scored_columns(name, names, request.options)
    prefix, wanted = request.options.input_prefix, model.classes
    if missing := [label for label in wanted if label not in found.classes]:
        raise InputError(
            f"The model has the class {missing[0]!r}, but {name} has no score column "
            f"{prefix + missing[0]!r} for it, only {listed(found.scores)}. Make the names agree, "
            "or set --input-prefix."
        )
    if extra := [label for label in found.classes if label not in wanted]:
        raise InputError(
            f"{name} scores the class {extra[0]!r}, but the model has only {listed(wanted)}. Fit "
            "it again, or leave the column out with --columns."
        )
    return replace(in_order_of(wanted, found), assigned=request.options.assign)


def in_order_of(wanted: list[str], found: Columns) -> Columns:
    order = [found.classes.index(label) for label in wanted]
    scores, results = [found.scores[j] for j in order], [found.results[j] for j in order]
    return replace(found, classes=wanted, scores=scores, results=results)


def _mapped(scores: Matrix, features: Matrix | None, calibrator: "Calibrator") -> Matrix:
    more = {} if features is None else {"features": features.T}
    return calibrator.predict_proba(scores.T, **more).T


def _totals(scores: Scores, q: Matrix) -> Matrix:
    return np.array([weighted_sums(values, scores.weight) for values in (scores.p, q)])


def _adapt(correction: Any, checked: Checked) -> list[str]:
    from distcal.calibrators.prior import adapt_by

    def mean(function: Callable[..., Any], *args: Any) -> Any:
        return checked.scores.sum(_share_of, checked.scan.weight, function, *args).get()

    return adapt_by(correction, mean)


def _share_of(scores: Scores, weight: float, function: Callable[..., Any], *args: Any) -> Any:
    return function(scores.p, scores.weight / weight, *args)

"""`fit`: a calibrator from a table's labelled rows, which must fit this machine."""

import warnings
from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from distributed.system import MEMORY_LIMIT
from numpy.typing import NDArray

from distcal.defaults import CalibratorName, GroupMethod
from distcal.errors import CalibrationWarning, InputError
from distcal.execution.partitions import Partitions
from distcal.execution.sizing import in_units
from distcal.job.request import Request
from distcal.kernels.arrays import Integers
from distcal.options import Options
from distcal.problem.chunks import Scores
from distcal.progress import Observer, Progress, ignore
from distcal.storage.model_file import Model
from distcal.storage.paths import PathName, locate, storage_errors
from distcal.storage.single_file import SingleFile
from distcal.tables.formats.names import find_column, listed
from distcal.tables.formats.source import Table
from distcal.tables.validation import model_inputs
from distcal.tables.validation.check import check
from distcal.tables.validation.labels import (
    MISSING,
    read_labels,
    require_categories,
    scored_columns,
)

if TYPE_CHECKING:
    from distcal.calibrators.base import Calibrator

# What the hungriest method holds at its peak, with the gathered rows themselves.
_BYTES_PER_SCORE, _BYTES_PER_FEATURE, _BYTES_PER_ROW = 140, 40, 150


@storage_errors()
def fit(
    input: PathName,
    label: str,
    method: CalibratorName,
    model: PathName | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    features_prefix: str | None = None,
    holdout: str | None = None,
    overwrite: bool = False,
    progress: Observer = ignore,
    **options: Any,
) -> Model:
    """Fit a calibrator to the rows that have a `label`, as `distcal fit` does.

    `model` is the file to write, if any. `parameters` are those of the method's class in
    `distcal.calibrators`. Group calibration takes its features from the columns that begin with
    `features_prefix`, and its holdout rows from `holdout`, such as "split=test", or else at random.
    `options` are as for `run`.
    """
    from distcal.calibrators.base import label_order, reordered

    request = Request.of(input, options)
    source, settings = request.source, request.options
    if settings.by or settings.score:
        raise InputError(
            "A calibrator has no strata and no single score. Leave `by` and `score` out."
        )
    calibrator = _unfitted(method, parameters or {}, settings)
    label = find_column(source.name, source.schema.names, label, "--label")
    features, split = _group_columns(request, method, label, features_prefix, holdout)
    columns = scored_columns(source.name, source.schema.names, settings, [label, *split[:1]])
    if model is not None:
        SingleFile(locate(model), "--model", overwrite).require_free([input])

    with request.opened(len(columns.classes), progress) as (table, _):
        progress(Progress("checking"))
        checked = check(table, columns, settings)
        labels = read_labels(checked, label, columns.classes)
        used = labels.view(_is_usable, checked.scores)
        count = int(used.sum(np.count_nonzero).get())
        _require_space(table, label, count, len(columns.classes), len(features))
        wanted: dict[str, Partitions[Any]] = {
            "X": model_inputs.read_scores(checked, settings),
            "y": labels,
            "sample_weight": checked.scores.view(attrgetter("weight")),
        }
        if features:
            wanted["features"] = model_inputs.read_features(checked, features, used)
        if split:
            wanted["holdout"] = checked.read(split[:1]).view(model_inputs.has_value, *split)
        arrays = dict(zip(wanted, _gathered(used, list(wanted.values())), strict=True))
        unused = checked.scan.rows - count

    if split and not arrays["holdout"].any():
        raise InputError(f"No labelled row has {split[1]!r} in {split[0]!r}. Check --holdout.")
    progress(Progress("fitting"))
    classes = np.array(columns.classes, dtype=object)
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # kept as notes
        calibrator.fit(**arrays | {"y": classes[arrays["y"]]}, classes=classes)
    left_out = f"Fitted on {count:,} rows, and not the {unused:,} with no label or no weight."
    calibrator.notes_[:0] = checked.notes + [left_out] * bool(unused)
    fitted = Model(reordered(calibrator, label_order(columns.classes)), features)
    if model is not None:
        fitted.write(model, overwrite=overwrite)
    return fitted


def _unfitted(method: str, parameters: Mapping[str, Any], options: Options) -> "Calibrator":
    from distcal.calibrators.methods import METHODS

    if method not in METHODS:
        raise InputError(f"--method must be one of {', '.join(METHODS)}, not {method!r}.")
    calibrator = METHODS[method]()
    own = {"input_kind": model_inputs.calibrator_kind(options), "random_state": options.seed}
    known = calibrator.get_params()
    offered = [name for name in known if name not in own]
    for name in parameters:
        if name not in offered:
            raise InputError(
                f"{method} has no parameter {name!r}. It has {listed(offered) or 'none'}."
            )
    calibrator.set_params(**{name: own[name] for name in own if name in known}, **parameters)
    return calibrator


def _group_columns(
    request: Request, method: str, label: str, prefix: str | None, holdout: str | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the feature columns, and the holdout rows' column and value if they were named."""
    name, schema = request.source.name, request.source.schema
    if method not in get_args(GroupMethod):
        if prefix is not None or holdout is not None:
            raise InputError(
                f"--features-prefix and --holdout are for gc-ts and gc-ets, but {method} uses "
                "only the scores, of every labelled row. Leave them out."
            )
        return (), ()
    split: tuple[str, ...] = ()
    if holdout is not None:
        column, equals, value = holdout.partition("=")
        if not equals:
            raise InputError(f"--holdout must be COL=VALUE, such as split=test, not {holdout!r}.")
        split = require_categories(name, schema, column, "--holdout"), value.strip()
    weight = request.options.weight
    taken = {label, weight and find_column(name, schema.names, weight, "--weight"), *split[:1]}
    features = tuple(n for n in schema.names if prefix and n.startswith(prefix) and n not in taken)
    if not features:
        raise InputError(
            f"{method} groups rows by their features. Give --features-prefix the beginning of "
            f"those columns' names. {name} has {listed(schema.names)}."
        )
    return features, split


def _require_space(table: Table, label: str, rows: int, classes: int, features: int) -> None:
    if not rows:
        raise InputError(f"{table.name} has no row of positive weight with a label in {label!r}.")
    per_row = _BYTES_PER_ROW + classes * _BYTES_PER_SCORE + features * _BYTES_PER_FEATURE
    if rows * per_row > MEMORY_LIMIT:
        raise InputError(
            f"Fitting {rows:,} labelled rows needs about {in_units(rows * per_row)}, but this "
            f"machine has {in_units(MEMORY_LIMIT)}. Fit on a random sample of at most "
            f"{MEMORY_LIMIT // per_row:,}; `apply` takes any size."
        )


def _is_usable(labels: Integers, scores: Scores) -> NDArray[np.bool_]:
    used: NDArray[np.bool_] = (labels != MISSING) & (scores.weight > 0)
    return used


def _gathered(used: Partitions[Any], arrays: list[Partitions[Any]]) -> list[Any]:
    """Fetch the used rows of each array, rows first. No worker holds more than its own pieces."""
    pieces = [part.get() for part in used.map(_chosen, *arrays).parts]
    return [np.concatenate(parts, axis=-1).T for parts in zip(*pieces, strict=True)]


def _chosen(used: Any, *arrays: Any) -> tuple[Any, ...]:
    return tuple(array[..., used] for array in arrays)

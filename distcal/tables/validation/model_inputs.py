"""What a calibrator reads from a table: scores or logits, features, and which rows are held out."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.tables.formats.text import safe_cell
from distcal.tables.levels import as_labels
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import require_numeric
from distcal.tables.validation.faults import Cause, Faults, RowNumbers
from distcal.tables.validation.labels import meaning_of
from distcal.tables.validation.scan import as_matrix

_BAD_FEATURE = Cause(
    "a feature that is missing, infinite or not a number", "Fill those cells, or remove the rows."
)


def calibrator_kind(options: Options) -> str:
    """Percentages and unnormalised scores reach a calibrator as probabilities."""
    return "logits" if options.input_kind == "logits" else "probabilities"


def read_scores(checked: Checked, options: Options) -> Partitions[Matrix]:
    if options.input_kind == "logits":
        return checked.raw.view(attrgetter("values"))
    return checked.scores.view(attrgetter("p"))


def read_features(
    checked: Checked, names: Sequence[str], used: Partitions[NDArray[np.bool_]] | None = None
) -> Partitions[Matrix]:
    """Features × rows, after a pass that refuses bad cells in the `used` rows, or in any."""
    table = checked.table
    names = [safe_cell(n) if safe_cell(n) in table.schema.names else n for n in names]
    if missing := [name for name in names if name not in table.schema.names]:
        raise InputError(
            f"The model needs the feature {missing[0]!r}, but {table.name} has no such column."
        )
    require_numeric(table.name, table.schema, names)
    features = checked.read(names).view(as_matrix, tuple(names))
    if not table.cheap_to_reread:
        features = features.kept()
    features.sum(_faults, tuple(names), used, table.row_numbers).get().refuse(table.name)
    return features


def has_value(table: pa.Table, column: str, value: str) -> NDArray[np.bool_]:
    """However it is spelled, as for a label: 1, 1.0 and True are one value."""
    texts, places = as_labels(table[column])
    matches = [meaning_of(text) == meaning_of(value) for text in texts]
    found: NDArray[np.bool_] = np.array(matches, np.bool_)[places]
    return found


def _faults(
    features: Matrix, names: Sequence[str], used: NDArray[np.bool_] | None, numbers: RowNumbers
) -> Faults:
    bad = ~np.isfinite(features) & (True if used is None else used)
    rows = np.logical_or.reduce(bad)
    return Faults.where(rows, _BAD_FEATURE, numbers, lambda row: names[int(bad[:, row].argmax())])

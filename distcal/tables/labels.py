"""For commands that take no targets: which columns are the classes, and each row's true class."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np
import pyarrow as pa

from distcal.engines.partitions import Partitions
from distcal.errors import InputError
from distcal.kernels.arrays import Integers
from distcal.options import Options
from distcal.tables.check import Checked
from distcal.tables.columns import Columns, _chosen, listed
from distcal.tables.faults import Cause, Faults
from distcal.tables.stratum_index import _encoded
from distcal.tables.text import is_printable

MISSING = -1
"""The class number of a row whose label is empty, null or NaN. Such a row is not an error."""
_UNKNOWN = -2


def scored_columns(
    table: str, names: Sequence[str], options: Options, others: Sequence[str] = ()
) -> Columns:
    """The classes are the --columns, or else all that have the prefix, in the table's order.

    `others` are columns with another use, such as the label. The result has no strata.
    """
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{table} has more than one column named {repeated[0]!r}. Rename one.")
    if options.weight is not None:
        require_column(table, names, options.weight, "--weight")
    prefix, taken = options.input_prefix, {options.weight, *others, *(options.by or ())}
    offered = [name for name in names if name not in taken]
    if options.columns is None:
        scores = [name for name in offered if name.startswith(prefix) and name != prefix]
    else:
        chosen = {_chosen(table, offered, prefix, wanted) for wanted in options.columns}
        scores = [name for name in offered if name in chosen]
    if len(scores) < 2:
        found = "--columns names" if options.columns else f"the prefix {prefix!r} begins"
        raise InputError(
            f"{table} needs a score column for each of at least two classes, but {found} "
            f"{len(scores)} of {listed(names)}. Set --input-prefix, or list them in --columns."
        )
    classes = [name.removeprefix(prefix) for name in scores]
    if twice := [label for label, count in Counter(classes).items() if count > 1]:
        raise InputError(f"--columns gives class {twice[0]!r} two columns. Keep one of them.")
    results = [options.output_prefix + label for label in classes]
    return Columns(classes, scores, results, options.weight, ())


def require_column(table: str, names: Sequence[str], name: str, flag: str) -> None:
    if name not in names:
        raise InputError(f"{table} has no column {name!r} for {flag}. It has {listed(names)}.")


def require_categories(table: str, schema: pa.Schema, name: str, flag: str) -> None:
    require_column(table, schema.names, name, flag)
    if not is_printable(kind := schema.field(name).type):
        raise InputError(
            f"Column {name!r} of {table} is of type {kind}. Give {flag} text or numbers."
        )


class LabelIndex:
    """Labels match classes by name, never by position. 1, 1.0 and True all name class 1."""

    def __init__(self, table: str, schema: pa.Schema, column: str, classes: Sequence[str]) -> None:
        require_categories(table, schema, column, "--label")
        self.column, self._classes = column, list(classes)
        self._by_name = {"": MISSING, "nan": MISSING} | {c: j for j, c in enumerate(classes)}
        values = [_value(label) for label in classes]
        once = {value for value, count in Counter(values).items() if count == 1} - {None}
        self._by_value = {value: j for j, value in enumerate(values) if value in once}

    def numbers(self, table: pa.Table) -> Integers:
        """Each row's place in `classes`, or MISSING. Valid only if `faults` finds none."""
        labels, indices = _encoded(table[self.column])
        known = [self._number(label) for label in labels]
        return np.array(known, np.int64)[indices]

    def faults(self, table: pa.Table, numbers: Integers, first_row: int) -> Faults:
        cause = Cause(
            "a label that is not one of the classes",
            f"The classes are {listed(self._classes)}. Make the names agree, and leave the cell "
            "empty where the class is not known.",
        )

        def describe(row: int) -> str:
            return f"{self.column} is {table[self.column][row].as_py()!r:.60}"

        return Faults.where(numbers == _UNKNOWN, cause, first_row, describe)

    def _number(self, label: str) -> int:
        if label in self._by_name:
            return self._by_name[label]
        return self._by_value.get(_value(label), _UNKNOWN)


def read_labels(checked: Checked, column: str, classes: Sequence[str]) -> Partitions[Integers]:
    """Class numbers row for row with the scores, after a pass that refuses unknown labels."""
    table = checked.table
    index = LabelIndex(table.name, table.schema, column, classes)
    cells = checked.read([column])
    if not table.cheap_to_reread:
        cells = cells.kept()
    numbers = cells.view(index.numbers)
    cells.sum(index.faults, numbers, table.first_rows).get().refuse(table.name)
    return numbers


def _value(label: str) -> Decimal | None:
    try:
        number = Decimal({"true": "1", "false": "0"}.get(label.lower(), label))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None

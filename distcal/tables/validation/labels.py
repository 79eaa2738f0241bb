"""For commands that take no targets: which columns are the classes, and each row's true class."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers
from distcal.options import Options
from distcal.tables.formats.names import Names, find_column, folded, listed, without_prefix
from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_printable
from distcal.tables.targets.stratum_index import as_labels
from distcal.tables.targets.targets import is_single
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns, chosen_columns, single_score
from distcal.tables.validation.faults import Cause, Faults, RowNumbers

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
    weight, prefix = options.weight, options.input_prefix
    weight = None if weight is None else find_column(table, names, weight, "--weight")
    taken = {weight, *map(Names(table, names).find, [*others, *(options.by or ())])}
    offered = [name for name in names if name not in taken]
    if options.score is not None:
        return single_score(table, names, offered, weight, (), options)
    if options.columns is None:
        scores = [name for name in offered if without_prefix(name, prefix)]
    else:
        chosen = chosen_columns(table, offered, prefix, options.columns)
        scores = [name for name in offered if name in chosen]
    if len(scores) < 2:
        found = "--columns names" if options.columns else f"the prefix {prefix!r} begins"
        raise InputError(
            f"{table} needs a score column for each of at least two classes, but {found} "
            f"{len(scores)} of {listed(names)}. Set --input-prefix, or list them in --columns."
        )
    classes = [without_prefix(name, prefix) or name for name in scores]
    if twice := [label for label, count in Counter(classes).items() if count > 1]:
        raise InputError(f"--columns gives class {twice[0]!r} two columns. Keep one of them.")
    results = [options.output_prefix + label for label in classes]
    return Columns(classes, scores, results, weight, ())


def require_categories(table: str, schema: pa.Schema, wanted: str, flag: str) -> str:
    """The table's own name for a column whose values name classes or groups."""
    name = find_column(table, schema.names, wanted, flag)
    if not is_printable(kind := schema.field(name).type):
        raise InputError(
            f"Column {name!r} of {table} is of type {kind}. Give {flag} text or numbers."
        )
    return name


class LabelIndex:
    """Labels match classes by name, never by position. 1, 1.0 and True all name class 1.

    A code of Stata or SPSS also matches by its value label.
    """

    def __init__(self, table: str, schema: pa.Schema, column: str, classes: Sequence[str]) -> None:
        self.column = require_categories(table, schema, column, "--label")
        self._classes, field = list(classes), schema.field(self.column)
        self._by_name = {"": MISSING} | {label: j for j, label in enumerate(classes)}
        meanings = [meaning_of(label) for label in classes]
        once = {meaning for meaning, count in Counter(meanings).items() if count == 1}
        own = {meaning: j for j, meaning in enumerate(meanings) if meaning in once}
        self._by_meaning: dict[Decimal | str, int] = {"nan": MISSING, **own}
        if is_single(classes):
            self._by_meaning |= {Decimal(1): 0, "yes": 0, Decimal(0): 1, "no": 1}
        self._missing = tag(field, "missing", [])
        for code, text in tag(field, "value_labels", []):
            j = own.get(meaning_of(text))
            if j is not None and self._by_meaning.setdefault(meaning_of(str(code)), j) != j:
                raise InputError(
                    f"In {self.column} of {table}, the code {code} and its value label {text!r} "
                    "name different classes. Drop that column's value labels."
                )

    def numbers(self, table: pa.Table) -> Integers:
        """Each row's place in `classes`, or MISSING. Valid only if `faults` finds none."""
        labels, indices = as_labels(table[self.column])
        known = [self._number(label) for label in labels]
        return np.array(known, np.int64)[indices]

    def faults(self, table: pa.Table, numbers: Integers, rows: RowNumbers) -> Faults:
        cause = Cause(
            "a label that is not one of the classes",
            f"The classes are {listed(self._classes)}. Make the names agree, or set "
            "--input-prefix, and leave the cell empty where the class is not known.",
        )

        def describe(row: int) -> str:
            return f"{self.column} is {table[self.column][row].as_py()!r:.60}"

        return Faults.where(numbers == _UNKNOWN, cause, rows, describe)

    def _number(self, label: str) -> int:
        if label in self._by_name:
            return self._by_name[label]
        code = meaning_of(label)
        if isinstance(code, Decimal) and any(low <= code <= high for low, high in self._missing):
            return MISSING
        return self._by_meaning.get(code, _UNKNOWN)


def read_labels(checked: Checked, column: str, classes: Sequence[str]) -> Partitions[Integers]:
    """Class numbers row for row with the scores, after a pass that refuses unknown labels."""
    table = checked.table
    index = LabelIndex(table.name, table.schema, column, classes)
    cells = checked.read([index.column])
    if not table.cheap_to_reread:
        cells = cells.kept()
    numbers = cells.view(index.numbers)
    cells.sum(index.faults, numbers, table.row_numbers).get().refuse(table.name)
    return numbers


def meaning_of(label: str) -> Decimal | str:
    """What every spelling of a label has in common."""
    plain = folded(label)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(plain, label))
    except InvalidOperation:
        return plain
    return number if number.is_finite() and "_" not in label else plain

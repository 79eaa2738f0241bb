"""For commands that take no targets: which columns are the classes, and each row's true class."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import MAX_PREC, Context, Decimal, InvalidOperation

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Integers
from distcal.options import Options
from distcal.tables.formats.level_text import is_missing_code
from distcal.tables.formats.names import (
    Names,
    find_column,
    folded,
    if_unsplit,
    listed,
    without_prefix,
)
from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_printable, plain_cell
from distcal.tables.levels import as_labels
from distcal.tables.validation.check import Checked
from distcal.tables.validation.columns import Columns, chosen_columns, is_single, single_score
from distcal.tables.validation.faults import MOST_VALUES, Cause, Faults, RowNumbers

MISSING = -1
"""The class number of a row whose label is empty, null, NA or NaN. Such a row is not an error."""
_UNKNOWN = -2
_YES = {"1", "yes", "y", "positive", "pos"}
_NO = {"0", "no", "n", "negative", "neg"}
_EXACT = Context(MAX_PREC, traps=[])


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
            + if_unsplit(names)
        )
    classes = [without_prefix(name, prefix) or plain_cell(name) for name in scores]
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


@dataclass(frozen=True)
class _TwoOutcomes:
    """The labels that go with --score: one for its event, and one for the rest."""

    name: str
    """The meaning of the score's own name, such as `spam` for p_spam."""

    @property
    def events(self) -> set[str]:
        """Beside p_no, a label of yes is the rest."""
        return {self.name} if self.name in {*_NO, "-1"} else {self.name, *_YES}

    def __call__(self, seen: Collection[str]) -> Cause | None:
        others = set(seen) - self.events - {meaning_of(f"not {self.name}")}
        if self.name in seen:
            has_one_event = self.name in _YES or self.events & set(seen) == {self.name}
            is_clear = has_one_event and (len(others) < 2 or others <= _NO)
        else:  # Beside 0 and 1, a label of −1 more likely means that the outcome is not known.
            is_clear = not others or (self.events >= _YES and (others <= _NO or others == {"-1"}))
        remedy = (
            f"With --score, give 1 and 0, 1 and -1, yes and no, or {self.name!r} and one other "
            if self.events >= _YES
            else f"Label the score's event {self.name!r}, and give the rest one other "
        ) + "label. Leave the cell empty where the outcome is not known."
        return None if is_clear else Cause("labels that do not show the score's event", remedy)


class LabelIndex:
    """Labels match classes by name, never by position. 1, 1.0 and True all name class 1.

    A code of Stata or SPSS also matches by its value label.
    """

    def __init__(self, table: str, schema: pa.Schema, column: str, classes: Sequence[str]) -> None:
        self.column = require_categories(table, schema, column, "--label")
        self._classes, self._field = list(classes), schema.field(self.column)
        self._by_name = {"": MISSING} | {label: j for j, label in enumerate(classes)}
        meanings = [meaning_of(label) for label in classes]
        once = {meaning for meaning, count in Counter(meanings).items() if count == 1}
        own = {meaning: j for j, meaning in enumerate(meanings) if meaning in once}
        self._by_meaning = {"nan": MISSING, "na": MISSING, **own}
        self._outcomes = _TwoOutcomes(meanings[0]) if is_single(classes) else None
        if self._outcomes:
            self._by_meaning |= dict.fromkeys(self._outcomes.events, 0)
        known = own.keys() | (_YES | _NO if self._outcomes else set())
        self._value_labels: dict[str, str] = {}
        for code, text in tag(self._field, "value_labels", []):
            if (meaning := meaning_of(text)) in known:
                self._value_labels[stored := meaning_of(str(code))] = meaning
                if stored in own and meaning in own and stored != meaning:
                    raise InputError(
                        f"In {self.column} of {table}, the code {code} and its value label "
                        f"{text!r} name different classes. Drop that column's value labels."
                    )

    def numbers(self, table: pa.Table) -> Integers:
        """Each row's place in `classes`, or MISSING. Valid only if `faults` finds none."""
        labels, indices = as_labels(table[self.column])
        known = [self._number(label) for label in labels]
        return np.array(known, np.int64)[indices]

    def faults(self, table: pa.Table, numbers: Integers, rows: RowNumbers) -> Faults:
        def describe(row: int) -> str:
            return f"{self.column} is {table[self.column][row].as_py()!r:.60}"

        if self._outcomes:
            labels, indices = as_labels(table[self.column])
            firsts = np.sort(np.unique(indices, return_index=True)[1])
            seen: dict[str, str] = {}
            for row in firsts[numbers[firsts] != MISSING].tolist():
                number = rows[row] if isinstance(rows, np.ndarray) else rows + row
                example = f"row {number + 1:,}: {describe(row)}"
                seen.setdefault(self._meaning(labels[indices[row]]), example)
                if len(seen) == MOST_VALUES:
                    break
            return Faults(seen={self._outcomes: seen})
        cause = Cause(
            "a label that is not one of the classes",
            f"The classes are {listed(self._classes)}. Make the names agree, or set "
            "--input-prefix, and leave the cell empty where the class is not known.",
        )
        return Faults.where(numbers == _UNKNOWN, cause, rows, describe)

    def _meaning(self, label: str) -> str:
        return self._value_labels.get(code := meaning_of(label), code)

    def _number(self, label: str) -> int:
        if label in self._by_name:
            return self._by_name[label]
        if is_missing_code(self._field, label):
            return MISSING
        return self._by_meaning.get(self._meaning(label), 1 if self._outcomes else _UNKNOWN)


def read_labels(checked: Checked, column: str, classes: Sequence[str]) -> Partitions[Integers]:
    """Class numbers row for row with the scores, after a pass that refuses unknown labels."""
    table = checked.table
    index = LabelIndex(table.name, table.schema, column, classes)
    read = checked.read([index.column])
    if not table.cheap_to_reread:
        read = read.kept()
    numbers = read.view(index.numbers)
    read.sum(index.faults, numbers, table.row_numbers).get().refuse(table.name)
    return numbers


def meaning_of(label: str) -> str:
    """What every spelling of a label has in common."""
    plain = folded(label)
    try:
        number = Decimal({"true": "1", "false": "0"}.get(plain, label.replace("−", "-")))
    except InvalidOperation:
        return plain
    if not number.is_finite() or "_" in label:
        return plain
    return str(number.normalize(_EXACT)) if number else "0"

"""Which columns hold each class's scores and results, matched by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.formats.names import (
    Names,
    find_column,
    folded,
    if_unsplit,
    its_columns,
    listed,
    without_prefix,
)
from distcal.tables.formats.text import is_text, safe_cell

TO_WEIGHT_ROWS = (
    "To weight a survey's rows to the totals of a column's levels, use `distcal weights`."
)


@dataclass(frozen=True)
class Columns:
    """The lists run in step, in the order of the table's own columns.

    With --score, the second class is the rest, and has no column of scores or of results.
    """

    classes: list[str]
    scores: list[str]
    results: list[str]
    weight: str | None
    by: tuple[str, ...]
    assigned: str | None = None
    """The column for each row's class. Results then have its number as their last row."""

    @property
    def added(self) -> list[str]:
        return self.results if self.assigned is None else [*self.results, self.assigned]

    @property
    def numbers(self) -> list[str]:
        return self.scores if self.weight is None else [*self.scores, self.weight]

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([*self.numbers, *self.by]))


class ClassesOfTotals(Protocol):
    """Totals, as far as matching columns needs to know them."""

    @property
    def name(self) -> str: ...

    @property
    def by(self) -> tuple[str, ...]: ...

    @property
    def classes(self) -> list[str]: ...


def score_classes(options: Options) -> list[str]:
    """The class that --score gives the probability of, and the rest."""
    name = without_prefix(str(options.score), options.input_prefix) or str(options.score)
    return [name, f"not {name}"]


def is_single(classes: Sequence[str]) -> bool:
    """Whether these are the classes of --score."""
    return list(classes[1:]) == [f"not {classes[0]}"]


def match_columns(
    table: str, names: Sequence[str], targets: ClassesOfTotals, options: Options
) -> Columns:
    require_distinct(table, names)
    weight = options.weight
    weight = None if weight is None else find_column(table, names, weight, "--weight")
    by = tuple(find_column(table, names, name, "--by") for name in targets.by)
    prefix = options.input_prefix
    offered = [name for name in names if name not in (weight, *by)]
    if options.score is not None:
        return single_score(table, names, offered, weight, by, options)
    if options.columns is not None:
        chosen = chosen_columns(table, offered, prefix, options.columns)
        offered = [name for name in offered if name in chosen]

    # A result is never taken for a score that is there, or `verify` would compare it to itself.
    written = {options.output_prefix + label for label in targets.classes}
    others, every = Names(table, (n for n in offered if n not in written)), Names(table, offered)
    class_of: dict[str, str] = {}
    for label in targets.classes:
        column = _column_for(label, others, prefix) or _column_for(label, every, prefix)
        if column is None:
            place = table if options.columns is None else "--columns"
            raise InputError(
                f"{targets.name} has a total for class {label!r}, but {place} has no column "
                f"{prefix + label!r} or {label!r} for it, only {listed(offered)}. Make the names "
                "agree, or set --input-prefix."
                + if_unsplit(names)
                + f" {TO_WEIGHT_ROWS}" * (not class_of)
            )
        if class_of.setdefault(column, label) != label:
            raise InputError(
                f"{targets.name} has totals for both {class_of[column]!r} and {label!r}, but "
                f"{table} has only the column {column!r} for them. Keep one, or add a column."
            )
    scores, present = [name for name in offered if name in class_of], set(names)
    results = [_result_for(name, class_of[name], present, options) for name in scores]
    accounted_for = {*scores, *results, options.assign}
    for name in offered:
        bare = without_prefix(name, prefix) if prefix else None
        looks_like_scores = options.columns is not None or bare is not None
        if looks_like_scores and name not in accounted_for:
            raise InputError(
                f"{targets.name} has no total for class {bare or name!r} (column {name!r}). Add "
                "that row, or leave the column out with --columns."
            )
    classes = [class_of[name] for name in scores]
    return Columns(classes, scores, results, weight, by, options.assign)


def single_score(
    table: str,
    names: Sequence[str],
    offered: Sequence[str],
    weight: str | None,
    by: tuple[str, ...],
    options: Options,
) -> Columns:
    classes = score_classes(options)
    if (column := _column_for(classes[0], Names(table, offered), options.input_prefix)) is None:
        raise InputError(
            f"{table} has no column {options.score!r} for --score. {its_columns(names)}"
        )
    result = _result_for(column, classes[0], set(names), options)
    return Columns(classes, [column], [result], weight, by, options.assign)


def chosen_columns(
    table: str, names: Sequence[str], prefix: str, wanted: Iterable[str]
) -> set[str]:
    """The table's own names for the --columns, which may leave out the prefix."""
    lookup, exact, chosen = Names(table, names), set(names), set()
    for name in wanted:
        column = name if name in exact else _column_for(name, lookup, prefix)
        if column is None:
            raise InputError(f"{table} has no column {name!r} for --columns. {its_columns(names)}")
        chosen.add(column)
    return chosen


def require_distinct(table: str, names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{table} has more than one column named {repeated[0]!r}. Rename one.")


def require_results_absent(table: str, names: Sequence[str], columns: Columns) -> None:
    present = set(names)
    if taken := [name for name in columns.results if name in present]:
        raise InputError(
            f"{table} already has {listed(taken)}, and an input column is never overwritten. "
            "Choose another --output-prefix."
        )
    if columns.assigned in (*names, *columns.results):
        raise InputError(
            f"The output would have two columns named {columns.assigned!r}. Give --assign a new "
            "name."
        )


def require_numeric(table: str, schema: pa.Schema, names: Iterable[str]) -> None:
    for name in names:
        if schema.get_field_index(name) < 0:
            raise InputError(
                f"{table} has no column {name!r}. Give a table that `distcal run` wrote, with "
                "the same --output-prefix."
            )
        kind = schema.field(name).type
        if not (is_numeric(kind) or is_text(kind) or pa.types.is_null(kind)):
            raise InputError(f"Column {name!r} of {table} is of type {kind}. It must hold numbers.")


def is_numeric(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_numeric(kind.value_type)
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


def _result_for(score: str, label: str, present: set[str], options: Options) -> str:
    """Beside p_yes stands q_yes, even if the targets say YES."""
    prefix, rest = options.input_prefix, score.removeprefix(options.input_prefix).strip()
    as_in_table = prefix and score.startswith(prefix) and folded(rest) == folded(label)
    name = options.output_prefix + (rest if as_in_table else label)
    # In a CSV file that distcal wrote, a name that looks like a formula has an apostrophe.
    return safe_cell(name) if safe_cell(name) in present else name


def _column_for(label: str, names: Names, prefix: str) -> str | None:
    return names.find(prefix + label) or names.find(label)

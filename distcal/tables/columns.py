"""Which columns hold each class's scores and results, matched by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from distcal.errors import InputError
from distcal.options import Options
from distcal.tables.names import listed as listed
from distcal.tables.targets import Targets
from distcal.tables.text import is_text


@dataclass(frozen=True)
class Columns:
    """The lists run in step, in the order of the table's own columns."""

    classes: list[str]
    scores: list[str]
    results: list[str]
    weight: str | None
    by: tuple[str, ...]

    @property
    def numbers(self) -> list[str]:
        return self.scores if self.weight is None else [*self.scores, self.weight]

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([*self.numbers, *self.by]))


def match_columns(table: str, names: Sequence[str], targets: Targets, options: Options) -> Columns:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{table} has more than one column named {repeated[0]!r}. Rename one.")
    named = {options.weight: "--weight"} | dict.fromkeys(targets.by, "--by")
    for name, flag in named.items():
        if name is not None and name not in names:
            raise InputError(f"{table} has no column {name!r} for {flag}. It has {listed(names)}.")
    prefix = options.input_prefix
    offered = [name for name in names if name not in named]
    if options.columns is not None:
        chosen = [_chosen(table, offered, prefix, wanted) for wanted in options.columns]
        offered = [name for name in offered if name in chosen]

    class_of = {}
    for label in targets.classes:
        # A result is never taken for a score that is there, or `verify` would compare it to itself.
        others = [name for name in offered if name != options.output_prefix + label]
        column = _column_for(label, others, prefix) or _column_for(label, offered, prefix)
        if column is None or column in class_of:
            place = table if options.columns is None else "--columns"
            raise InputError(
                f"{targets.name} has a total for class {label!r}, but {place} has no column "
                f"{prefix + label!r} or {label!r} for it, only {listed(offered)}. Make the names "
                "agree, or set --input-prefix."
            )
        class_of[column] = label
    for name in offered:
        looks_like_scores = options.columns is not None or (prefix and name.startswith(prefix))
        is_result = name in (options.output_prefix + label for label in targets.classes)
        if looks_like_scores and name not in class_of and not is_result:
            raise InputError(
                f"{targets.name} has no total for class {name.removeprefix(prefix)!r} (column "
                f"{name!r}). Add that row, or leave the column out with --columns."
            )

    scores = [name for name in offered if name in class_of]
    classes = [class_of[name] for name in scores]
    results = [options.output_prefix + label for label in classes]
    return Columns(classes, scores, results, options.weight, targets.by)


def require_results_absent(table: str, names: Sequence[str], columns: Columns) -> None:
    if taken := [name for name in columns.results if name in names]:
        raise InputError(
            f"{table} already has {listed(taken)}, and an input column is never overwritten. "
            "Choose another --output-prefix."
        )


def require_numeric(table: str, schema: pa.Schema, names: Iterable[str]) -> None:
    for name in names:
        if name not in schema.names:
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


def _column_for(label: str, names: Sequence[str], prefix: str) -> str | None:
    return next((name for name in (prefix + label, label) if name in names), None)


def _chosen(table: str, names: Sequence[str], prefix: str, wanted: str) -> str:
    column = wanted if wanted in names else _column_for(wanted, names, prefix)
    if column is None:
        raise InputError(f"{table} has no column {wanted!r} for --columns. It has {listed(names)}.")
    return column

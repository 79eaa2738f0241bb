"""Means, shares and totals under the calibrated weights, with standard errors from replicates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix, Mergeable, Vector, add_each
from distcal.kernels.sums import sums_by
from distcal.notes import Note, some
from distcal.solvers.resampling import standard_errors
from distcal.solvers.units import Terms, Units
from distcal.tables.formats.numerals import parse_numbers
from distcal.tables.formats.source import Table
from distcal.tables.formats.tags import tag
from distcal.tables.formats.text import is_text
from distcal.tables.levels import Key, describe
from distcal.tables.validation.columns import is_numeric
from distcal.tables.validation.scan import DOUBTFUL_MARK, are_numerals, as_matrix
from distcal.weighting.answers import Seen, answers_in, in_order, numbered
from distcal.weighting.columns import SurveyColumns
from distcal.weighting.solving import Calibration

MOST_LEVELS, MOST_ESTIMATES, _MOST_SUMS = 1_000, 100_000, 25_000_000
_MANY_NUMBERS = 20


class _Variable(NamedTuple):
    name: str
    levels: dict[Key, int] | None
    """None if it has a mean."""
    labels: dict[str, str]
    """What Stata or SPSS calls its codes."""


@dataclass(frozen=True)
class _Look(Mergeable):
    """What a column holds."""

    levels: Seen
    word: Annotated[str, lambda a, b: a or b]
    """The first value that is not a number."""


@dataclass(frozen=True)
class _Sums(Mergeable):
    totals: Matrix
    """Columns of weights × the margins' totals."""
    sums: Annotated[tuple[Matrix, ...], add_each]
    """Columns of weights × keys, for each of the terms."""
    rows: Annotated[tuple[Vector, ...], add_each]


class Estimates(NamedTuple):
    records: list[dict[str, Any]]
    totals: Matrix
    """What every column of weights gave for the margins' totals, in the same pass."""
    notes: list[str]


@dataclass(frozen=True)
class Questions:
    variables: list[_Variable]
    by: list[_Variable]
    groups: dict[Key, int]
    notes: list[str]

    @classmethod
    def of(cls, table: Table, inputs: Partitions[pa.Table], columns: SurveyColumns) -> "Questions":
        """One pass finds the groups and the levels, unless the columns' types say all."""
        fields = [(table.schema.field(name), shares) for name, shares in columns.estimated]
        unsure = [field.name for field, shares in fields if shares or not _has_mean(field)]
        seen: Any = [Seen({(): 1.0}, 1)]
        if unsure or columns.groups:
            seen = inputs.sum(_looked, unsure, columns.groups).get().each
        looks, variables = dict(zip(unsure, seen[1:], strict=True)), []
        notes: list[str] = []
        for field, shares in fields:
            look, labels = looks.get(field.name), _value_labels(field)
            if look is None or not (shares or _has_levels(field, look, labels)):
                variables.append(_Variable(field.name, None, {}))
                continue
            levels = _levels(table.name, field.name, look)
            variables.append(_Variable(field.name, levels, labels))
            if (
                look.word
                and not shares
                and sum(key[0].isdecimal() for key in levels) > _MANY_NUMBERS
            ):
                words = f"{field.name!r} has shares and no mean, since it holds {look.word!r}."
                notes.append(Note("estimates", words))
        width = sum(len(own.levels or "2") for own in variables)
        count = MOST_ESTIMATES + 1 if seen[0].sums is None else len(seen[0].sums) * width
        if count > (most := min(MOST_ESTIMATES, _MOST_SUMS // (1 + len(columns.replicates)))):
            raise InputError(
                f"That makes over {most:,} estimates, the limit for this job. Give --estimate-by "
                "columns with fewer values, or --estimate fewer columns at once."
            )
        by = [_Variable(n, None, _value_labels(table.schema.field(n))) for n in columns.groups]
        return cls(variables, by, {key: g for g, key in enumerate(in_order(seen[0].sums))}, notes)

    def answers(self, table: pa.Table) -> Matrix:
        """Each row's group, and for each variable its number or its level, or else NaN."""
        found = np.zeros((1 + len(self.variables), len(table)))
        if self.by:
            found[0] = numbered(
                [answers_in(table, v.name) for v in self.by], len(table), self.groups
            )
        for (name, levels, _), out in zip(self.variables, found[1:], strict=True):
            if levels is None:
                out[:] = as_matrix(table, [name])[0]
                if np.isinf(out).any():
                    raise InputError(
                        f"{name!r} has an infinite value, so it has no mean. Correct it."
                    )
            else:
                labels, places = answers_in(table, name)
                out[:] = np.array([levels.get((label,), np.nan) for label in labels])[places]
        return found

    def estimate(
        self,
        units: Partitions[Units],
        answers: Partitions[Matrix],
        solved: Calibration,
        scales: Vector | None,
    ) -> Estimates:
        found = units.sum(self._summed, answers, solved).get()
        sums, rows, lost = iter(found.sums), iter(found.rows), set()
        records: list[dict[str, Any]] = []
        for variable in self.variables:
            shape = -1, len(self.groups), len(variable.levels or "1")
            totals, counts = next(sums).reshape(shape), next(rows).reshape(shape)
            wholes = totals.sum(axis=2, keepdims=True)
            if variable.levels is None:
                wholes, counts = next(sums).reshape(shape), next(rows).reshape(shape)
            totals, wholes, counts = map(self._with_overall, (totals, wholes, counts))
            means = totals / np.where(wholes == 0, np.nan, wholes)
            records += self._records(variable, counts[0], means, totals, scales)
            lost |= set(np.flatnonzero((wholes[0] != 0) & (wholes == 0).any(axis=0)).tolist())
        return Estimates(records, found.totals, self.notes + self._notes(sorted(lost), scales))

    def _terms(self, answers: Matrix) -> Iterator[Terms]:
        group, count = answers[0].astype(np.int64), len(self.groups)
        for variable, values in zip(self.variables, answers[1:], strict=True):
            answered = ~np.isnan(values)
            values = np.where(answered, values, 0.0)
            if variable.levels is None:
                yield group, count, values
                yield group, count, answered.astype(np.float64)
            else:
                key = group * len(variable.levels) + values.astype(np.int64)
                yield key, count * len(variable.levels), answered.astype(np.float64)

    def _summed(self, units: Units, answers: Matrix, solved: Calibration) -> _Sums:
        terms, totals, sums = list(self._terms(answers)), [], []
        by_cell = units.draws is not None and solved.link.goes_by_cell(units)
        for weights in solved.columns(units):
            totals.append(units.sums(weights))
            sums.append([sums_by(key, count, weights * own) for key, count, own in terms])
            if by_cell:
                break
        found = [np.array(own) for own in zip(*sums, strict=True)]
        if by_cell:  # The replicates then need no weights of their own.

            def factors(own: slice) -> Matrix:
                return solved.link(units.transposed @ solved.multipliers[1:][own].T)[0]

            of_cells = units.cell, units.levels.shape[1], np.ones(1)
            cells, *drawn = solved.basis.units(units).drawn_sums([of_cells, *terms], factors)
            totals += list(cells @ units.transposed)
            found = [np.vstack(both) for both in zip(found, drawn, strict=True)]
        rows = tuple(sums_by(key, count, own * (units.start[0] > 0)) for key, count, own in terms)
        return _Sums(np.array(totals), tuple(found), rows)

    def _with_overall(self, by_group: Matrix) -> Matrix:
        return np.hstack([by_group.sum(axis=1, keepdims=True), by_group]) if self.by else by_group

    def _group(self, key: Key) -> dict[str, str]:
        return {own.name: own.labels.get(k, k) for own, k in zip(self.by, key, strict=True)}

    def _records(
        self,
        variable: _Variable,
        rows: Matrix,
        means: Matrix,
        totals: Matrix,
        scales: Vector | None,
    ) -> Iterator[dict[str, Any]]:
        figures: dict[str, Vector] = {}
        for name, own in ("mean", means), ("total", totals):
            own = own.reshape(len(own), -1)
            errors = own[0] * np.nan if scales is None else standard_errors(own, scales)
            figures |= {name: own[0], f"{name}_se": np.where(np.isnan(own[0]), np.nan, errors)}
        groups = [None, *map(self._group, self.groups)] if self.by else [None]
        levels = [variable.labels.get(key[0], key[0]) for key in variable.levels or ()]
        for k, (g, j) in enumerate(np.ndindex(rows.shape)):
            yield {
                "variable": variable.name,
                "level": levels[j] if levels else None,
                "group": groups[g],
                **{n: None if np.isnan(own[k]) else float(own[k]) for n, own in figures.items()},
                "rows": int(rows[g, j]),
            }

    def _notes(self, lost: list[int], scales: Vector | None) -> list[str]:
        if scales is None:
            words = "The estimates have no standard errors. Add --make-replicates or --replicates."
            return [Note("estimates", words)]
        names = ["the whole table"] + [describe([v.name for v in self.by], k) for k in self.groups]
        words = (
            f"Some replicates have no one who answered in {some([names[g] for g in lost])}. The "
            "standard errors of those means leave such replicates out, and may be far too small."
        )
        return [Note("estimates", words)] if lost else []


@dataclass(frozen=True)
class _Looks(Mergeable):
    each: Annotated[tuple[Any, ...], add_each]
    """The groups that were seen, and then a look at each column."""


def _looked(table: pa.Table, names: list[str], by: list[str]) -> _Looks:
    looks = []
    for name in names:
        labels, places = coded = answers_in(table, name)
        mark = tag(table.schema.field(name), "decimal")
        numbers = parse_numbers(pa.chunked_array([[label or "0" for label in labels]]), mark)
        words = np.flatnonzero(np.isnan(numbers.to_numpy())[places])
        word = labels[places[words[0]]] if len(words) else ""
        looks.append(_Look(Seen.of([coded], len(table), MOST_LEVELS), word))
    groups = Seen.of([answers_in(table, name) for name in by], len(table), MOST_ESTIMATES)
    return _Looks((groups, *looks))


def _has_mean(field: pa.Field) -> bool:
    """Whether its type alone shows that."""
    is_coded = pa.types.is_dictionary(field.type) or pa.types.is_boolean(field.type)
    return is_numeric(field.type) and not is_coded and not tag(field, "value_labels")


def _has_levels(field: pa.Field, look: _Look, labels: dict[str, str]) -> bool:
    if labels and not look.word:
        return look.levels.sums is not None and all(k in labels for (k,) in look.levels.sums if k)
    return bool(look.word) or not is_text(field.type)


def _levels(table: str, name: str, look: _Look) -> dict[Key, int]:
    if look.word and are_numerals(pa.chunked_array([[look.word]]))[0]:
        raise InputError(
            f"{name!r} in {table} has {DOUBTFUL_MARK.problem}: {look.word!r}. "
            + DOUBTFUL_MARK.remedy
        )
    if look.levels.sums is None:
        remedy = f"For its mean, make {look.word!r} and any other text blank." * bool(look.word)
        raise InputError(
            f"{name!r} has over {MOST_LEVELS:,} levels, too many to estimate their shares. "
            + (remedy or "For its mean, store it as numbers and give only its name to --estimate.")
        )
    if not (keys := in_order(key for key in look.levels.sums if key[0])):
        raise InputError(f"No row of {table} has a value of {name!r}. Leave it out of --estimate.")
    return {key: j for j, key in enumerate(keys)}


def _value_labels(field: pa.Field) -> dict[str, str]:
    pairs = tag(field, "value_labels", [])
    return {code if isinstance(code, str) else f"{code:.15g}": label for code, label in pairs}

"""The known totals, for each class in each stratum."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix, Vector
from distcal.notes import Note
from distcal.options import Options
from distcal.tables.formats import caps
from distcal.tables.formats.level_text import level_text
from distcal.tables.formats.names import folded, listed, without_prefix

Key = tuple[str, ...]
"""A stratum's value in each `by` column. A table without strata is the one stratum ()."""
TO_WEIGHT_ROWS = (
    "To weight a survey's rows to the totals of a column's levels, use `distcal weights`."
)


class OtherReading(NamedTuple):
    """A file that does not show whether 1,234 is above a thousand. The table may yet settle it."""

    other_totals: Matrix
    complaint: str


class Partial(NamedTuple):
    """What is known where some totals are not. Each array has a row for each stratum."""

    low: Matrix  # 0 where there is no lower limit
    high: Matrix  # infinite where there is no upper one
    are_shares: NDArray[np.bool_]
    """With no sum to show the unit, the source has to."""


@dataclass(frozen=True)
class Targets:
    name: str
    """What messages call them."""
    by: tuple[str, ...]
    strata: list[Key]
    classes: list[str]
    totals: Matrix  # strata × classes, with NaN for a blank or a range
    notes: Sequence[str] = ()
    """What was assumed in reading them."""
    other_reading: OtherReading | None = None
    decimals: Mapping[Key, int] = field(default_factory=dict)
    """The most that each stratum's totals were written with. Their values lose trailing zeros."""
    rest_unknown: bool = False
    """Whether these are counts for --score. The rest then follows from each stratum's weight."""
    partial: Partial | None = None
    """None if every total is given."""
    first_lines: Sequence[int] = ()
    """They rise in the order in which the source lists the strata."""

    @classmethod
    def from_lines(cls, name: str, by: Sequence[str], lines: Iterable[Sequence[Any]]) -> "Targets":
        """Each line is a stratum's values, a class and its total, which may be missing."""
        found: dict[Key, dict[str, float]] = {}
        for *values, label, total in lines:
            key, label = tuple(map(level_text, values)), str(label).strip()
            cell = f"class {label!r}{_in_stratum(by, key)}"
            if label in found.setdefault(key, {}):
                raise InputError(f"{name} gives {cell} twice. Keep one total for it.")
            found[key][label] = _total(name, cell, total)
            caps.require_few_strata(name, len(found))
        classes = list(dict.fromkeys(label for totals in found.values() for label in totals))
        caps.require_few_classes(name, len(classes))
        if len(classes) < 2:
            raise InputError(
                f"{name} must give at least two classes, not {len(classes)}. List every class, "
                "with a blank total where it is not known."
            )
        for key, totals in found.items():
            if len(totals) < len(classes):
                label = next(label for label in classes if label not in totals)
                raise InputError(
                    f"{name} has no total for class {label!r}{_in_stratum(by, key)}. Add that "
                    "row, with 0 if the class is absent there or a blank if its total is not "
                    f"known, and spell each name alike throughout. The classes are "
                    f"{listed(classes)}."
                )
        whole = sum(sum(totals.values()) for totals in found.values())
        if whole in (0, math.inf):
            raise InputError(f"The totals in {name} must have a positive, finite sum.")
        keys = list(found)
        order = sorted(range(len(keys)), key=keys.__getitem__)
        table = np.array([[found[keys[s]][label] for label in classes] for s in order])
        blank, partial = np.isnan(table), None
        if blank.any():
            limits = np.where(blank, 0.0, table), np.where(blank, np.inf, table)
            partial = Partial(*limits, np.zeros(len(table), np.bool_))
        strata = [keys[s] for s in order]
        return cls(name, tuple(by), strata, classes, table, partial=partial, first_lines=order)

    @property
    def facts(self) -> list[Any]:
        """All that they say, for JSON."""
        figures = b"".join(array.tobytes() for array in (self.totals, *(self.partial or ())))
        return [self.by, self.strata, self.classes, hashlib.sha256(figures).hexdigest()]

    def subset(self, strata: Sequence[int], keys: list[Key] | None = None) -> "Targets":
        """Only these strata, perhaps under other `keys`."""
        old, other = [self.strata[s] for s in strata], self.other_reading
        own = np.array(strata, np.int64)
        partial = self.partial and Partial(*(array[own] for array in self.partial))  # type: ignore[arg-type]
        return replace(
            self,
            strata=keys or old,
            totals=self.totals[own],
            other_reading=other and other._replace(other_totals=other.other_totals[own]),
            decimals={k: self.decimals.get(o, 0) for k, o in zip(keys or old, old, strict=True)},
            partial=partial if np.isnan(self.totals[own]).any() else None,
            first_lines=(),
        )

    def of_classes(self, kept: list[int]) -> "Targets":
        other, partial = self.other_reading, self.partial
        return replace(
            self,
            classes=[self.classes[j] for j in kept],
            totals=self.totals[:, kept],
            other_reading=other and other._replace(other_totals=other.other_totals[:, kept]),
            partial=partial
            and partial._replace(low=partial.low[:, kept], high=partial.high[:, kept]),
        )

    def chosen_by(self, options: Options, columns: Sequence[str]) -> "Targets":
        """Less the classes that the table has `columns` for, but --columns leaves out."""
        if options.columns is None:
            return self
        prefix = options.input_prefix
        omitted = _named(self.classes, columns, prefix)
        omitted -= _named(self.classes, options.columns, prefix)
        kept = [j for j, label in enumerate(self.classes) if label not in omitted]
        if not omitted or len(kept) < 2:
            return self
        note = f"In {self.name}, {listed(sorted(omitted))} went unused, as --columns asks."
        return replace(self.of_classes(kept), notes=[*self.notes, Note("targets_unused", note)])

    def with_rest(self, weights: Vector) -> "Targets":
        """With totals for the rest, given each stratum's weight."""
        if not self.rest_unknown:
            return self
        counts = self.totals[:, 0]
        if counts.max(initial=0) <= 1 and (counts % 1).any() and weights.max() > 2:
            raise InputError(
                f"The totals in {self.name} are counts, but none is above 1. If they are shares, "
                "name their column share."
            )
        other, rest = self.other_reading, np.maximum(weights - counts, 0.0)
        for s in (
            np.flatnonzero(counts > weights * (1 + 1e-4) + 0.5).tolist() if other is None else ()
        ):
            too_many = f"the total is {counts[s]:,.10g}, for a weight of {weights[s]:,.10g}"
            raise InputError(
                f"The totals in {self.name} do not fit the table: {self.about(s, too_many)}. Check "
                "--weight, or give each stratum's share in a column named share."
            )
        if other is not None:
            doubted = other.other_totals[:, 0]
            other = other._replace(
                other_totals=np.column_stack([doubted, np.maximum(weights - doubted, 0.0)])
            )
        return replace(
            self, totals=np.column_stack([counts, rest]), other_reading=other, rest_unknown=False
        )

    def in_order_of(self, classes: Sequence[str]) -> Matrix:
        places = {label: j for j, label in enumerate(self.classes)}
        return self.totals.take([places[label] for label in classes], axis=1)

    def about(self, stratum: int, finding: str) -> str:
        """A finding, after the stratum's name if it has one."""
        return f"in stratum {self.describe(stratum)}, {finding}" if self.by else finding

    def describe(self, stratum: int) -> str:
        return describe(self.by, self.strata[stratum])


def score_classes(options: Options) -> list[str]:
    """The class that --score gives the probability of, and the rest."""
    name = without_prefix(str(options.score), options.input_prefix) or str(options.score)
    return [name, f"not {name}"]


def is_single(classes: Sequence[str]) -> bool:
    """Whether these are the classes of --score."""
    return list(classes[1:]) == [f"not {classes[0]}"]


def scored(labels: Collection[str], columns: Sequence[str], options: Options) -> set[str]:
    """The labels that the table has scores for. Beside p_dem and p_rep, `year` is no class."""
    prefix = options.input_prefix
    taken = {folded(name) for name in (options.weight, *(options.by or ())) if name}
    offered = [name for name in columns if folded(name) not in taken]
    prefixed = [name for name in offered if prefix and without_prefix(name, prefix)]
    found = _named(labels, [*prefixed, *(options.columns or ())], prefix)
    return found if len(found) > 1 else _named(labels, offered, prefix)


def _named(labels: Iterable[str], columns: Iterable[str], prefix: str) -> set[str]:
    names = {folded(without_prefix(name, prefix) or name) for name in columns}
    return {label for label in labels if folded(without_prefix(label, prefix) or label) in names}


def describe(by: Sequence[str], key: Key) -> str:
    return ", ".join(f"{column}={value[:60]!r}" for column, value in zip(by, key, strict=True))


def _in_stratum(by: Sequence[str], key: Key) -> str:
    return f" in stratum {describe(by, key)}" if by else ""


def _total(name: str, cell: str, value: Any) -> float:
    if pd.isna(value) is True:
        return math.nan
    try:
        total = float(value)
    except (TypeError, ValueError):
        total = math.nan
    if not 0 <= total < math.inf:
        raise InputError(
            f"{name} gives {cell} the total {str(value)!r}. Give a number that is not negative, "
            "such as 1250 or 0.25."
        )
    return total

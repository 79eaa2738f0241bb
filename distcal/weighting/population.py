"""Margins that are counted from a population's own rows: a census, or a reference sample."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.kernels.arrays import Flags, Mergeable, add_each
from distcal.options import Options
from distcal.tables.formats import caps
from distcal.tables.formats.names import Names, find_column, folded
from distcal.tables.formats.parquet_source import with_codes
from distcal.tables.formats.source import Table, read_piece
from distcal.tables.levels import Key
from distcal.tables.validation.columns import Columns, require_numeric
from distcal.tables.validation.faults import Cause, Faults
from distcal.tables.validation.scan import BAD_WEIGHT, as_matrix, bad_weights, quoted
from distcal.totals.margin import Margin, Unit
from distcal.weighting.answers import Seen, answers_in, unanswered
from distcal.weighting.columns import marked

_NOT_A_NUMBER = Cause(
    "a value that is infinite or not a number", "Correct them, or make them blank."
)


class _Match(NamedTuple):
    by: tuple[str, ...]
    """The strata's columns, and then its own."""
    numeric: str | None


@dataclass(frozen=True)
class _Count(Mergeable):
    sums: Annotated[tuple[Seen, ...], add_each]
    """For each match, the weight of each level. A numeric one has three: all, answered, total."""
    faults: Faults


@dataclass(frozen=True)
class Population:
    name: str
    weight: str | None
    matches: list[_Match]
    strata: tuple[str, ...]
    """The columns of --by and --each, within which missing answers are made up for."""

    @classmethod
    def match(
        cls,
        table: str,
        names: Sequence[str],
        weight: str | None,
        wanted: list[str],
        options: Options,
    ) -> "Population":
        strata = tuple(find_column(table, names, name, "--by") for name in options.by or ())
        matches = []
        for text in wanted:
            parts = [text] if Names(table, names).find(text) else map(str.strip, text.split(","))
            own = [marked(table, names, name, ":total", "--match") for name in parts]
            if not any(is_total for _, is_total in own):
                matches.append(_Match(tuple(dict.fromkeys([*strata, *dict(own)])), None))
            elif len(own) == 1:
                matches.append(_Match(strata, own[0][0]))
            else:
                raise InputError(f"--match {text} crosses a total with levels. Match it alone.")
        if weight is not None:
            weight = find_column(table, names, weight, "--population-weight")
        waves = [name for name in names if folded(name) in map(folded, options.each or ())]
        return cls(table, weight, matches, (*strata, *waves))

    @property
    def columns(self) -> Columns:
        numbers = list(dict.fromkeys(own.numeric for own in self.matches if own.numeric))
        levels = tuple(name for own in self.matches for name in own.by)
        return Columns([], numbers, [], self.weight, levels)

    def margins(self, table: Table) -> list[Margin]:
        """One pass over the columns gives them all."""
        columns = self.columns
        if not table.sizes:
            raise InputError(f"{self.name} has no rows. Check --population.")
        require_numeric(self.name, table.schema, columns.numbers)
        coded = [name for name in columns.by if name not in columns.numbers]
        inputs = table.pieces.view(with_codes, coded).view(read_piece, columns.inputs)
        found = inputs.sum(self._count, table.first_rows).get()
        found.faults.refuse(self.name)
        margins, sums = [], iter(found.sums)
        for own in self.matches:
            name = f"{self.name} ({own.numeric or ','.join(own.by)})"
            every, *rest = (
                self._within_limits(name, next(sums)) for _ in range(3 if own.numeric else 1)
            )
            if rest:
                totals = {k: rest[1][k] * every[k] / part for k, part in rest[0].items() if part}
            else:
                totals = self._among_answers(own.by, every)
            totals = {key: total for key, total in totals.items() if all(key)}
            if not totals:
                raise InputError(f"No row with any weight has an answer in {name}. Check --match.")
            keys = sorted(totals)
            figures, none = np.array([[totals[key]] for key in keys]), np.zeros(len(keys), np.int64)
            margins.append(
                Margin(
                    name,
                    own.by,
                    keys,
                    [""],
                    figures,
                    figures,
                    none + Unit.COUNT,
                    none,
                    numeric=own.numeric,
                )
            )
        return margins

    def _count(self, table: pa.Table, first_row: int) -> _Count:
        faults, sums = Faults(), []

        def checked(name: str, bad: Flags, cause: Cause) -> Flags:
            nonlocal faults
            cause = replace(cause, skippable=False)
            faults += Faults.where(bad, cause, first_row, lambda row: quoted(table, name, row))
            return bad

        weights = np.ones(len(table))
        if self.weight is not None:
            (weights,) = as_matrix(table, [self.weight])
            weights[checked(self.weight, bad_weights(weights), BAD_WEIGHT)] = 0.0
        coded = {name: answers_in(table, name) for name in self.columns.by}
        for by, numeric in self.matches:
            terms = [weights]
            if numeric is not None:
                (values,) = as_matrix(table, [numeric])
                known = np.isfinite(values)
                checked(numeric, ~known & ~unanswered(table, numeric, ~known), _NOT_A_NUMBER)
                terms += [weights * known, weights * np.where(known, values, 0.0)]
            sums += [Seen.of([coded[n] for n in by], len(table), caps.STRATA, own) for own in terms]
        return _Count(tuple(sums), faults)

    def _among_answers(self, by: tuple[str, ...], sums: dict[Key, float]) -> dict[Key, float]:
        """The weight of rows with a missing answer is shared out among their stratum's levels."""
        places = [k for k, name in enumerate(by) if name in self.strata]
        wholes: dict[Key, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for key, weight in sums.items():
            wholes[tuple(key[k] for k in places)][all(key)] += weight
        found = {}
        for key, weight in sums.items():
            missing, answered = wholes[tuple(key[k] for k in places)]
            found[key] = weight * (1 + missing / answered) if answered else 0.0
        return found

    @staticmethod
    def _within_limits(name: str, seen: Seen) -> dict[Key, float]:
        if seen.sums is None:
            raise InputError(
                f"{name} has over {seen.most:,} levels. For its total, give --match COL:total."
            )
        return seen.sums

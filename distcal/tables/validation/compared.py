"""Which sets of columns `evaluate` compares with the scores, and reading them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.tables.formats.names import Names, listed
from distcal.tables.formats.source import Source
from distcal.tables.validation.columns import Columns, require_numeric
from distcal.tables.validation.faults import Cause, Faults, RowNumbers
from distcal.tables.validation.scan import Raw, as_matrix

# A method's rows may miss a sum of 1, and that is measured. Beyond this they are something else.
_LOWEST, _HIGHEST = -0.5, 1.5
_SAME_SCORE = 1e-6  # float32, once it has been through text

_NO_PROBABILITY = Cause(
    "a compared value that is missing or not a probability",
    "--input-kind applies only to the scores. Convert the other columns, or leave them out.",
)
_OTHER_ROW = Cause(
    "other scores in a table that it is compared with",
    "Tables are compared row for row, so give ones made from the same input, in its order. If "
    "those are another model's scores, add their prefix to --compare.",
)


@dataclass(frozen=True)
class Compared:
    """Columns of later tables go by names that say which table they are in."""

    sets: dict[str, list[str]] = field(default_factory=dict)
    twins: list[list[str]] = field(default_factory=list)
    """Copies of the scores in later tables, which show whether the rows are the same."""
    borrowed: list[dict[str, str]] = field(default_factory=list)
    """For each later table, its own name for each column."""

    @classmethod
    def find(
        cls,
        sources: Sequence[Source],
        columns: Columns,
        options: Options,
        prefixes: Sequence[str] | None,
    ) -> "Compared":
        found, sought = cls(), list(prefixes or [options.output_prefix])
        unused, classes = set(prefixes or ()), columns.classes[: len(columns.scores)]
        for k, source in enumerate(sources):
            table, names = source.name, source.schema.names
            sets = {p: own for p in sought if (own := _set(table, names, p, classes))}
            unused -= set(sets)
            if k == 0:
                sets = {prefix: own for prefix, own in sets.items() if own != columns.scores}
            elif not sets:
                raise InputError(
                    f"{table} has no columns to compare, such as "
                    f"{sought[0] + columns.classes[0]!r}. Give their prefix to --compare."
                )
            for own in sets.values():
                require_numeric(table, source.schema, own)
            if k == 0:
                place = f"{table}:" if sources[1:] else ""
                found.sets.update({place + prefix: own for prefix, own in sets.items()})
            else:
                has_twin = set(columns.scores) <= set(names) and columns.scores not in sets.values()
                found._borrow(table, sets, columns.scores if has_twin else [])
        if missing := sorted(unused):
            raise InputError(
                f"--compare names {listed(missing)}, but no table has columns such as "
                f"{missing[0] + columns.classes[0]!r}. Give the part before the class's name."
            )
        return found

    @property
    def columns(self) -> list[str]:
        return [name for names in (*self.sets.values(), *self.twins) for name in names]

    def values(self, read: pa.Table) -> tuple[Matrix, ...]:
        """With --score a set is one column, and the second class is the rest."""
        sets = (as_matrix(read, names) for names in self.sets.values())
        return tuple(np.vstack([q, 1 - q]) if len(q) == 1 else q for q in sets)

    def faults(
        self, read: pa.Table, sets: tuple[Matrix, ...], raw: Raw, rows: RowNumbers
    ) -> Faults:
        def where(good: NDArray[np.bool_], names: list[str], cause: Cause) -> Faults:
            def describe(row: int) -> str:
                name = names[int(good[:, row].argmin())]
                cell = read[name][row].as_py()
                return f"{name} is {'empty' if cell in (None, '') else repr(cell)[:60]}"

            return Faults.where(~np.logical_and.reduce(good), cause, rows, describe)

        found = Faults()
        for names in self.twins:
            scores = raw.values[: len(names)]
            same = np.isclose(as_matrix(read, names), scores, _SAME_SCORE, _SAME_SCORE)
            found += where(same, names, _OTHER_ROW)
        for names, values in zip(self.sets.values(), sets, strict=True):
            if not _LOWEST <= values.min(initial=0) <= values.max(initial=0) <= _HIGHEST:
                found += where((values >= _LOWEST) & (values <= _HIGHEST), names, _NO_PROBABILITY)
        return found

    def _borrow(self, table: str, sets: dict[str, list[str]], twin: list[str]) -> None:
        self.borrowed.append(
            {f"{table}:{name}": name for own in (*sets.values(), twin) for name in own}
        )
        for prefix, own in sets.items():
            if f"{table}:{prefix}" in self.sets:
                raise InputError(f"{table} is given twice. Give each table once.")
            self.sets[f"{table}:{prefix}"] = [f"{table}:{name}" for name in own]
        if twin:
            self.twins.append([f"{table}:{name}" for name in twin])


def _set(table: str, names: Sequence[str], prefix: str, classes: list[str]) -> list[str]:
    """A column for every class, or none."""
    lookup = Names(table, names)
    wanted = {prefix + label: lookup.find(prefix + label) for label in classes}
    missing = [name for name, found in wanted.items() if found is None]
    if 0 < len(missing) < len(wanted):
        raise InputError(
            f"{table} has columns with the prefix {prefix!r}, but not {listed(missing)}. A "
            "compared set needs a column for every class."
        )
    return [found for found in wanted.values() if found is not None]

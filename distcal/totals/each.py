"""`--each`: the same totals again for each value of some columns, such as a draw or a wave.

Those columns become the first of every margin's, so that each value is a stratum, or a set of
strata, and no later step knows of the repetition. Only the rows show their values, so a job calls
this twice:

    each = Each.named(table_name, column_names, wanted)  # when it is made, reading no row
    columns = match_columns(table_name, column_names, each.declared(totals), options)
    ...
    totals = each.class_totals(totals, table)  # in `check`, before it matches the table

A survey calls `each.margins(margins, table)` there instead. With no columns, nothing changes and
no row is read. A job's `facts` may be those of the totals as given, with the columns' names.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distcal.errors import InputError
from distcal.tables.formats import caps
from distcal.tables.formats.names import find_column, folded, listed
from distcal.tables.formats.parquet_source import with_codes
from distcal.tables.formats.source import Table
from distcal.tables.levels import Key
from distcal.totals.arguments import ClassTotals
from distcal.totals.cells import distinct_cells
from distcal.totals.margin import Margin


@dataclass(frozen=True)
class Each:
    columns: tuple[str, ...] = ()
    """As the table spells them."""

    @classmethod
    def named(cls, table: str, names: Sequence[str], wanted: str | Sequence[str] | None) -> "Each":
        wanted = [wanted] if isinstance(wanted, str) else wanted or ()
        found = (find_column(table, names, str(name), "--each") for name in wanted)
        return cls(tuple(dict.fromkeys(found)))

    def declared(self, totals: ClassTotals) -> ClassTotals:
        """The totals as given, but with the `by` that they will have."""
        return replace(totals, by=self.before(totals.by))

    def class_totals(self, totals: ClassTotals, table: Table) -> ClassTotals:
        """The totals may have been `declared` or not."""
        return replace(self.declared(totals), margins=self.margins(totals.margins, table))

    def margins(self, margins: Sequence[Margin], table: Table) -> list[Margin]:
        """One pass over the columns finds their values. A blank is a value like any other."""
        if not self.columns or not table.sizes:
            return list(margins)
        coded = replace(table, pieces=table.pieces.view(with_codes, list(self.columns)))
        values, _ = distinct_cells(coded, self.columns)
        return [self._repeated(margin, values) for margin in margins]

    def before(self, by: Sequence[str]) -> tuple[str, ...]:
        """These columns, and then the others of `by`."""
        own = set(map(folded, self.columns))
        return (*self.columns, *(name for name in by if folded(name) not in own))

    def _repeated(self, margin: Margin, values: list[Key]) -> Margin:
        """A margin that names some of the columns is repeated only for the rest."""
        places = {folded(name): k for k, name in enumerate(margin.by)}
        named = [places.get(folded(name)) for name in self.columns]
        others = [k for k in range(len(margin.by)) if k not in named]
        beside: dict[Key, list[Key]] = defaultdict(list)
        for value in values:
            given = tuple(v for v, k in zip(value, named, strict=True) if k is not None)
            beside[given].append(value)
        lines: dict[Key, int] = {}
        for level, key in enumerate(margin.keys):
            rest = tuple(key[k] for k in others)
            for value in beside.get(tuple(key[k] for k in named if k is not None), values):
                own = (v if k is None else key[k] for v, k in zip(value, named, strict=True))
                lines[(*own, *rest)] = level
            if len(lines) > caps.STRATA:
                raise InputError(
                    f"The totals in {margin.name}, repeated for {len(values):,} values of "
                    f"{listed(self.columns)}, are over the limit of {caps.STRATA:,} strata. "
                    "Calibrate the table in parts."
                )
        keys = sorted(lines)
        repeated = margin.select([lines[key] for key in keys])
        return replace(repeated, by=self.before(margin.by), keys=keys)

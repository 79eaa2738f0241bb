"""A table and its class totals, for the commands that measure and do not solve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distcal.errors import InputError
from distcal.execution.partitions import Partitions
from distcal.job.request import Request
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.probabilities.matched import MatchedTable, match_table
from distcal.progress import Observer
from distcal.storage.paths import PathName
from distcal.tables.validation.columns import Columns, match_columns, require_numeric
from distcal.tables.validation.scan import as_matrix
from distcal.totals.arguments import ClassTotals, TotalsArguments
from distcal.totals.each import Each


def class_totals(
    given: TotalsArguments,
    table: str,
    names: Sequence[str],
    options: Options,
    classes: Sequence[str] | None = None,
) -> ClassTotals:
    """The totals for a table with these columns. Their strata begin with those of --each."""
    each = Each.named(table, names, options.each)
    return each.declared(given.for_classes(table, names, options, classes))


@dataclass(frozen=True)
class TotalsRequest(Request):
    """A request with totals, and the columns that they match."""

    columns: Columns
    totals: ClassTotals

    @classmethod
    def with_targets(
        cls, table: PathName, given: TotalsArguments, keywords: dict[str, Any]
    ) -> "TotalsRequest":
        request = Request.of(table, keywords)
        source, options = request.source, request.options
        totals = class_totals(given, source.name, source.schema.names, options)
        columns = match_columns(source.name, source.schema.names, totals, options)
        return cls(**vars(request), columns=columns, totals=totals)

    @contextmanager
    def matched(self, observe: Observer) -> Iterator[MatchedTable]:
        with self.opened(len(self.columns.classes), observe) as (table, _):
            yield match_table(table, self.columns, self.totals, self.options, observe)


@contextmanager
def written_table(
    request: Request, totals: ClassTotals, observe: Observer
) -> Iterator[tuple[MatchedTable, Partitions[Matrix]]]:
    """An output, as the table that was calibrated and its results."""
    source, options = request.source, request.options
    columns = match_columns(source.name, source.schema.names, totals, options)
    if set(columns.results) & set(columns.scores):
        raise InputError(
            f"The scores and the results in {source.name} would be the same columns. Give the "
            "run's --input-prefix and --output-prefix."
        )
    require_numeric(source.name, source.schema, columns.results)
    with request.opened(len(columns.classes), observe) as (table, _):
        matched = match_table(table, columns, totals, options, observe, measuring=True)
        yield matched, matched.read(columns.results).view(_results, columns.results)


def _results(values: pa.Table, names: list[str]) -> Matrix:
    q = as_matrix(values, names)
    return np.vstack([q, 1 - q]) if len(names) == 1 else q

"""A request with targets, and the checked job that it opens. `run` and `verify` share this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distcal.api.opening import Request
from distcal.api.pipeline import Job
from distcal.api.totals import as_targets
from distcal.progress import Observer
from distcal.storage import Location, PathName
from distcal.tables.columns import Columns, match_columns
from distcal.tables.totals.targets import Targets


@dataclass(frozen=True)
class JobRequest(Request):
    columns: Columns
    targets: Targets

    @classmethod
    def with_targets(cls, table: PathName, targets: Any, keywords: dict[str, Any]) -> "JobRequest":
        request = Request.of(table, keywords)
        source, options = request.source, request.options
        totals = as_targets(targets, options, columns=source.schema.names)
        columns = match_columns(source.name, source.schema.names, totals, options)
        return cls(**vars(request), columns=columns, targets=totals)

    @contextmanager
    def job(
        self, observe: Observer, checkpoint: Location | None = None
    ) -> Iterator[tuple[Job, Location]]:
        with self.opened(len(self.columns.classes), observe, checkpoint) as (table, scratch):
            yield Job(table, self.columns, self.targets, self.options, observe), scratch

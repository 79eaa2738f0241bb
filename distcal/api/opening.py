"""From paths and keywords to a checked job on a cluster. `run`, `plan` and `verify` share this."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import dask

from distcal.api.pipeline import Job
from distcal.api.totals import as_targets
from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner
from distcal.engines.sizing import limits_for, require_tasks_fit
from distcal.errors import InputError
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.tables.columns import Columns, match_columns
from distcal.tables.files import open_table
from distcal.tables.folders import require_writable, temporary_folder
from distcal.tables.source import Source, Table
from distcal.tables.targets import Targets

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """Everything that can be checked without reading a row."""

    source: Source
    columns: Columns
    targets: Targets
    options: Options
    cluster: Cluster
    scratch: Path | None

    @classmethod
    def of(cls, table: PathName, targets: Any, keywords: dict[str, Any]) -> "Request":
        keywords = dict(keywords)
        chosen = {f.name: keywords.pop(f.name) for f in fields(Cluster) if f.name in keywords}
        scratch = absolute_if_given(keywords.pop("scratch", None))
        options, cluster = Options.from_keywords(keywords), Cluster(**chosen)
        if scratch is not None:
            require_writable(scratch / "spill")
        totals = as_targets(targets, options.by or ())
        source = open_table(Path(table))
        columns = match_columns(source.name, source.schema.names, totals, options)
        return cls(source, columns, totals, options, cluster, scratch)

    @property
    def local_scratch(self) -> Path:
        return self.scratch or Path(dask.config.get("temporary-directory") or tempfile.gettempdir())

    @contextmanager
    def opened(self, observe: Observer, job: Path | None = None) -> Iterator[tuple[Job, Path]]:
        """The checked job, and a scratch folder that lasts as long as its cluster."""
        observe(Progress("starting"))
        source, shape = (
            self.source,
            (self.options, len(self.columns.classes), self.source.row_bytes),
        )
        usual = limits_for(*shape, InlineRunner().resources)
        pieces = source.split(usual.partition_rows)
        with (
            temporary_folder(self.local_scratch, "distcal", job) as scratch,
            self.cluster.runner(len(pieces) > 1, scratch) as runner,
        ):
            limits = limits_for(*shape, runner.resources)
            if limits.partition_rows != usual.partition_rows:
                pieces = source.split(limits.partition_rows)
            sizes = [piece.rows for piece in pieces]
            require_tasks_fit(limits, max(sizes, default=0), runner.resources)
            reread = source.cheap_to_reread(limits.partition_rows)
            table = Table(
                source.name, source.schema, Partitions(runner, pieces), sizes, limits, reread
            )
            yield Job(table, self.columns, self.targets, self.options, observe), scratch


def absolute(path: PathName) -> Path:
    """Workers have working directories of their own."""
    if "://" in os.fspath(path):
        raise InputError(f"{path} is a URL. Give a path on a disk that every worker can reach.")
    return Path(path).resolve()


def absolute_if_given(path: PathName | None) -> Path | None:
    return None if path is None else absolute(path)

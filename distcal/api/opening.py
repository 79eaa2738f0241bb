"""From a path and keywords to a table in pieces on a cluster. Every command shares this."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import dask

from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner
from distcal.engines.sizing import limits_for, require_tasks_fit
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.storage import Location, PathName, locate_if_given, on_disk
from distcal.tables.files import open_table
from distcal.tables.folders import require_writable, temporary_folder
from distcal.tables.source import Piece, Source, Table


@dataclass(frozen=True)
class Request:
    """What can be checked without reading a row or starting a worker."""

    source: Source
    options: Options
    cluster: Cluster
    scratch: Path | None

    @classmethod
    def of(cls, table: PathName, keywords: dict[str, Any]) -> "Request":
        """`keywords` are the fields of `Options` and of `Cluster`, and `scratch`."""
        keywords = dict(keywords)
        chosen = {f.name: keywords.pop(f.name) for f in fields(Cluster) if f.name in keywords}
        given = locate_if_given(keywords.pop("scratch", None))
        scratch = on_disk(given) if given else None
        options, cluster = Options.from_keywords(keywords), Cluster(**chosen)
        if scratch is not None:
            require_writable(scratch / "spill")
        return cls(open_table(table, options), options, cluster, scratch)

    @property
    def local_scratch(self) -> Path:
        return self.scratch or Path(dask.config.get("temporary-directory") or tempfile.gettempdir())

    @contextmanager
    def opened(
        self, classes: int, observe: Observer, job: Location | None = None
    ) -> Iterator[tuple[Table, Location]]:
        """The table, and a scratch folder that lasts as long as its cluster."""
        observe(Progress("starting"))
        source, shape = self.source, (self.options, classes, self.source.row_bytes)
        usual = limits_for(*shape, InlineRunner().resources)
        with temporary_folder(
            self.local_scratch, "distcal", on_disk(job) if job else None
        ) as scratch:
            pieces = source.split(usual.partition_rows, lambda: scratch)
            with self.cluster.runner(len(pieces) > 1, scratch) as runner:
                limits = limits_for(*shape, runner.resources)
                if limits.partition_rows != usual.partition_rows:
                    pieces = source.split(limits.partition_rows, lambda: scratch)
                sizes = [piece.rows for piece in pieces]
                require_tasks_fit(limits, max(sizes, default=0), runner.resources)
                reread = source.cheap_to_reread(limits.partition_rows)
                parts: Partitions[Piece] = Partitions(runner, pieces)
                yield Table(source.name, source.schema, parts, sizes, limits, reread), scratch

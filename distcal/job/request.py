"""From a path and keywords to a table in pieces on a cluster. Every command shares this."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import dask

from distcal.errors import InputError
from distcal.execution.cluster import Cluster
from distcal.execution.disk_cache import DiskCache
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner, Runner
from distcal.execution.sizing import Batching, limits_for, require_tasks_fit
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.storage.checkpoint import format_of
from distcal.storage.folders import require_writable, temporary_folder
from distcal.storage.paths import Location, PathName, locate, locate_if_given
from distcal.tables.formats.opening import open_table
from distcal.tables.formats.source import ArrowPiece, Piece, Source, Table
from distcal.tables.output.reach import SharedFolder, require_same_table, require_shared


@dataclass(frozen=True)
class Request:
    """What can be checked without reading a row or starting a worker."""

    source: Source
    options: Options
    cluster: Cluster
    scratch: Location | None
    path: Location

    @classmethod
    def of(cls, table: PathName, keywords: dict[str, Any]) -> "Request":
        """`keywords` are the fields of `Options` and of `Cluster`, and `scratch`."""
        keywords = dict(keywords)
        chosen = {f.name: keywords.pop(f.name) for f in fields(Cluster) if f.name in keywords}
        scratch = locate_if_given(keywords.pop("scratch", None))
        options, cluster = Options.from_keywords(keywords), Cluster(**chosen)
        return cls(open_table(table, options), options, cluster, scratch, locate(table))

    def for_table(self, path: Location) -> "Request":
        """The same options and cluster, for another table."""
        return Request(
            open_table(path, self.options), self.options, self.cluster, self.scratch, path
        )

    @property
    def local_scratch(self) -> Path:
        """Where the workers that distcal starts spill."""
        if isinstance(self.scratch, Path):
            return self.scratch
        return Path(dask.config.get("temporary-directory") or tempfile.gettempdir())

    @contextmanager
    def opened(
        self,
        classes: int,
        observe: Observer,
        staging: SharedFolder | None = None,
        checkpoint: Location | None = None,
        resuming: bool = True,
    ) -> Iterator[tuple[Table, Location]]:
        """The table, and a scratch folder that lasts as long as its cluster.

        Workers that were joined reach the scratch folder if there is a --scratch or a `staging`.
        If `resuming`, the scratch of a killed attempt with this checkpoint is removed.
        """
        if self.scratch is not None:
            require_writable(self.scratch / "spill")
        observe(Progress("starting"))
        source, shape = self.source, (self.options, classes, self.source.row_bytes)
        usual = limits_for(*shape, InlineRunner().resources)
        joined, job = self.cluster.is_joined, checkpoint if resuming else None
        with ExitStack() as stack:
            spill = stack.enter_context(temporary_folder(self.local_scratch, "distcal", job))
            scratch = self._shared_scratch(spill, staging, job, stack)
            spool = _Spool(scratch, source.name)
            pieces = [] if joined else source.split(usual.partition_rows, spool)
            runner = stack.enter_context(self.cluster.runner(len(pieces) > 1, spill))
            stack.enter_context(runner.reporting_compiles(observe))
            if joined and staging:
                require_shared(runner, staging)
            if joined and checkpoint:
                require_shared(runner, SharedFolder(checkpoint, f"the checkpoint {checkpoint}"))
            if joined and scratch and self.scratch:
                require_shared(runner, SharedFolder(scratch, f"in --scratch {self.scratch}"))

            limits = limits_for(*shape, runner.resources)
            if checkpoint and format_of(checkpoint) < 3:
                limits = replace(limits, batching=Batching(least_rows=0, least_strata=500))
            if joined or limits.partition_rows != usual.partition_rows:
                pieces = source.split(limits.partition_rows, spool)
            if joined:
                spool.require_reach(runner, pieces, self.path)
            sizes = [piece.rows for piece in pieces]
            require_tasks_fit(limits, max(sizes, default=0), runner.resources)
            reread = source.cheap_to_reread(limits.partition_rows)
            parts: Partitions[Piece] = Partitions(runner, pieces)
            cache = DiskCache(scratch / "rows" if scratch and len(pieces) > 1 else None)
            table = Table(source.name, source.schema, parts, sizes, limits, reread, cache=cache)
            yield table, scratch or spill

    def pieces_beside(
        self, first: Table, scratch: Location, source: Source, path: Location
    ) -> Sequence[Piece]:
        """Of a further table, once the first is open."""
        joined = self.cluster.is_joined
        spool = _Spool(None if joined and self.scratch is None else scratch, source.name)
        pieces = source.split(first.limits.partition_rows, spool)
        if joined:
            spool.require_reach(first.pieces.runner, pieces, path)
        return pieces

    def _shared_scratch(
        self, spill: Path, staging: SharedFolder | None, job: Location | None, stack: ExitStack
    ) -> Location | None:
        """A folder that every worker reaches, if there is one."""
        if self.scratch is None and self.cluster.is_joined:
            return staging and stack.enter_context(temporary_folder(staging.folder, "scratch"))
        if self.scratch is None or isinstance(self.scratch, Path):
            return spill
        return stack.enter_context(temporary_folder(self.scratch, "distcal", job))


@dataclass
class _Spool:
    """Gives a source the folder for a copy of its file. Workers then have no need of the file."""

    folder: Location | None
    table: str
    is_used: bool = False

    def __call__(self) -> Location:
        if self.folder is None:
            raise InputError(
                f"{self.table} must be copied before workers can read it in pieces. Give "
                "--scratch a folder or a URL that every worker reaches."
            )
        self.is_used = True
        return self.folder

    def require_reach(self, runner: Runner, pieces: Sequence[Piece], path: Location) -> None:
        """Of the table itself, if workers will read it."""
        if not self.is_used and not all(isinstance(piece, ArrowPiece) for piece in pieces):
            require_same_table(runner, path)

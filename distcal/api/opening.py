"""From a path and keywords to a table in pieces on a cluster. Every command shares this."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import dask

from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.engines.runner import InlineRunner, Runner
from distcal.engines.sizing import limits_for, require_tasks_fit
from distcal.errors import InputError
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.storage import Location, PathName, locate, locate_if_given
from distcal.tables.formats.opening import open_table
from distcal.tables.output import reach
from distcal.tables.output.folders import require_writable, temporary_folder
from distcal.tables.source import ArrowPiece, Piece, Source, Table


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

    @property
    def local_scratch(self) -> Path:
        """Where the workers that distcal starts spill."""
        if isinstance(self.scratch, Path):
            return self.scratch
        return Path(dask.config.get("temporary-directory") or tempfile.gettempdir())

    @contextmanager
    def opened(
        self, classes: int, observe: Observer, job: Location | None = None
    ) -> Iterator[tuple[Table, Location]]:
        """The table, and a scratch folder that lasts as long as its cluster.

        `job` is the checkpoint. Workers that were joined reach the scratch folder if there is a
        --scratch, or if this is called within a `Destination.staging`.
        """
        if self.scratch is not None:
            require_writable(self.scratch / "spill")
        observe(Progress("starting"))
        source, shape = self.source, (self.options, classes, self.source.row_bytes)
        usual = limits_for(*shape, InlineRunner().resources)
        joined = self.cluster.is_joined
        with ExitStack() as stack:
            spill = stack.enter_context(temporary_folder(self.local_scratch, "distcal", job))
            spool = _Spool(self._shared_folder(spill, job, stack), source.name)
            pieces = [] if joined else source.split(usual.partition_rows, spool)
            runner = stack.enter_context(self.cluster.runner(len(pieces) > 1, spill))
            if joined:
                if job is not None:
                    stack.enter_context(reach.needing(reach.CHECKPOINT, job))
                stack.enter_context(reach.checking(runner))

            limits = limits_for(*shape, runner.resources)
            if joined or limits.partition_rows != usual.partition_rows:
                pieces = source.split(limits.partition_rows, spool)
            if joined:
                spool.require_reach(runner, pieces, self.path)
            sizes = [piece.rows for piece in pieces]
            require_tasks_fit(limits, max(sizes, default=0), runner.resources)
            reread = source.cheap_to_reread(limits.partition_rows)
            parts: Partitions[Piece] = Partitions(runner, pieces)
            table = Table(source.name, source.schema, parts, sizes, limits, reread)
            yield table, spool.folder or spill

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

    def _shared_folder(
        self, spill: Path, job: Location | None, stack: ExitStack
    ) -> Location | None:
        """One that every worker reaches."""
        if self.scratch is None and not self.cluster.is_joined:
            return spill
        if self.scratch is None:
            staging = reach.needed(reach.OUTPUT)
            return stack.enter_context(temporary_folder(staging, "scratch")) if staging else None
        folder: Location = spill
        if not isinstance(self.scratch, Path):
            folder = stack.enter_context(temporary_folder(self.scratch, "distcal", job))
        stack.enter_context(reach.needing("in --scratch", folder, shown=self.scratch))
        return folder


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
            reach.require_same_table(runner, path)

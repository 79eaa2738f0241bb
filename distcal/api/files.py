"""Jobs from file to file: `run` and `verify`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import Client

from distcal.api.pipeline import calibrate_table
from distcal.api.summary import Summary
from distcal.api.totals import as_targets
from distcal.engines.cluster import Cluster
from distcal.engines.partitions import Partitions
from distcal.engines.placement import rows_per_partition
from distcal.errors import InputError
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.progress import Observer, Progress, ignore
from distcal.tables import write
from distcal.tables.audit import audit
from distcal.tables.columns import Columns, match_columns, require_numeric, require_results_absent
from distcal.tables.csv_source import CsvSource
from distcal.tables.destination import Destination
from distcal.tables.files import open_table, storage_errors
from distcal.tables.prepare import Table, prepare
from distcal.tables.scan import as_matrix
from distcal.tables.source import Piece, Source
from distcal.tables.text import require_csv_can_hold

PathName = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Verification:
    """A written table's guarantees, measured afresh."""

    broken: list[str]
    """Each guarantee that does not hold, in words."""
    rows: int
    max_row_error: float
    max_share_error: float
    allowed_error: float
    order_violations: int
    out_of_range: int
    spread_kept: float
    warnings: list[str]

    @property
    def holds(self) -> bool:
        return not self.broken


def run(
    input: PathName,
    targets: Any,
    output: PathName,
    *,
    summary: PathName | None = None,
    overwrite: bool = False,
    keep_unconverged: bool = False,
    client: Client | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Summary:
    """Calibrate a Parquet or CSV table, as `distcal run` does. See `Options` for the keywords.

    `targets` is a file or a mapping from class to total. Unless the status is `converged`, or
    `keep_unconverged` is set, only the summary is written.
    """
    began = time.perf_counter()
    settings = Options.from_keywords(options)
    cluster = Cluster(
        client=client, scheduler=scheduler, workers=workers, memory_limit=memory_limit
    )
    totals = as_targets(targets)
    source = open_table(Path(input))
    columns = match_columns(source.name, source.schema.names, totals, settings)
    require_results_absent(source.name, source.schema.names, columns)
    destination = Destination(_absolute(output), _absolute(summary) if summary else None, overwrite)
    destination.require_free(
        [Path(p) for p in (input, targets) if isinstance(p, str | os.PathLike)]
    )
    if destination.kind == "csv":
        require_csv_can_hold(source.schema)

    with storage_errors(), _opened(source, columns, settings, cluster, progress) as table:
        q, result = calibrate_table(table, columns, totals, settings, progress)
        if not result.converged and not keep_unconverged:
            result = replace(result, seconds=time.perf_counter() - began)
            destination.write_summary(result.to_json())
            return result
        progress(Progress("writing"))
        with destination.staging() as folder:
            staged = _stage(table, q, columns, isinstance(source, CsvSource), destination, folder)
            result = replace(result, output=os.fspath(output), seconds=time.perf_counter() - began)
            destination.publish(staged, result.to_json())
        return result


def verify(
    output: PathName,
    targets: Any,
    *,
    client: Client | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    progress: Observer = ignore,
    **options: Any,
) -> Verification:
    """Measure a written table against its targets. Give the run's table and order options."""
    settings = Options.from_keywords(options)
    cluster = Cluster(
        client=client, scheduler=scheduler, workers=workers, memory_limit=memory_limit
    )
    totals = as_targets(targets)
    source = open_table(Path(output))
    if int((source.schema.metadata or {}).get(write.FORMAT_KEY, 0)) > write.FORMAT_VERSION:
        raise InputError(f"{source.name} was written by a later release. Upgrade distcal.")
    columns = match_columns(source.name, source.schema.names, totals, settings)
    require_numeric(source.name, source.schema, columns.results)

    with storage_errors(), _opened(source, columns, settings, cluster, progress) as table:
        progress(Progress("reading and checking"))
        prepared = prepare(table, columns, totals, settings)
        progress(Progress("measuring the result"))
        measured = audit(prepared, table.pieces.map(_read_results, columns), settings)
    return Verification(
        broken=measured.broken,
        rows=measured.rows,
        max_row_error=measured.max_row_error,
        max_share_error=measured.max_share_error,
        allowed_error=measured.allowed_error,
        order_violations=measured.order_violations,
        out_of_range=measured.out_of_range,
        spread_kept=measured.spread_kept,
        warnings=prepared.notes,
    )


@contextmanager
def _opened(
    source: Source, columns: Columns, options: Options, cluster: Cluster, observe: Observer
) -> Iterator[Table]:
    observe(Progress("starting"))
    pieces = source.split(rows_per_partition(options, len(columns.classes)))
    with cluster.runner(len(pieces)) as runner:
        sizes = [piece.rows for piece in pieces]
        yield Table(source.name, source.schema, Partitions(runner, pieces), sizes)


def _stage(
    table: Table,
    q: Partitions[Matrix],
    columns: Columns,
    from_text: bool,
    destination: Destination,
    folder: Path,
) -> Path:
    if destination.kind == "csv":
        parts = write.write_csv_parts(table, q, columns, folder / "parts")
    else:
        parts = write.write_parquet_parts(table, q, columns, from_text, folder / "parts")
    if destination.kind == "folder":
        return folder / "parts"
    if len(parts) == 1:
        return parts[0]
    q.runner.call(write.join_parts, parts, folder / "joined").get()
    return folder / "joined"


def _read_results(piece: Piece, columns: Columns) -> Matrix:
    return as_matrix(piece.read(columns.results), columns.results)


def _absolute(path: PathName) -> Path:
    """Workers have working directories of their own."""
    return Path(path).resolve()

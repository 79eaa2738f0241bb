"""The stages of a calibration, in order, wherever the table came from."""

import time
from collections.abc import Callable

from distcal.execution import strata
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.pipeline.audit import Measurement
from distcal.pipeline.job import Job, prepare
from distcal.pipeline.promises import Promises
from distcal.pipeline.reporting import pairs_kept_overall
from distcal.pipeline.summarising import summarise
from distcal.pipeline.summary import Summary
from distcal.progress import Observer, Progress
from distcal.storage.journals import Store
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.tables.validation.columns import Columns
from distcal.totals.arguments import ClassTotals


def run_stages(
    table: Table,
    columns: Columns,
    totals: ClassTotals,
    options: Options,
    observe: Observer,
    admit: Callable[[Job], Store] = lambda job: Store(),
    writer: Writer | None = None,
    settle: Callable[[Job, Partitions[Matrix], Promises], Partitions[Matrix]] | None = None,
) -> tuple[Job, Partitions[Matrix], Summary]:
    """`admit` may refuse the job before it is solved, and says where solvers save their state.

    `settle` sees the result, and each stratum's promise, and may refine it before it is measured.
    """
    began = time.perf_counter()

    # 1. Read and check the rows, and 2. give each stratum its totals.
    job = prepare(table, columns, totals, options, observe)

    # 3. Solve each stratum.
    q, evidence, maps = strata.solve(job.strata, job.ladder, admit(job), observe)
    promises = Promises(job.rungs, evidence["rung"])
    q = job.with_free_rows_unmoved(settle(job, q, promises) if settle else q)

    # 4. Measure the guarantees, and 5. write. Neither runs until the pass that they share.
    observe(Progress("measuring and writing" if writer else "measuring"))
    measurement = Measurement(job, q, maps, promises)
    whole_map = maps.get(0) if len(evidence) == 1 else None
    writes = writer.parts(job, q, whole_map, promises.record(job)) if writer else None
    audits = measurement.audits(measurement.by_chunk.total(beside=writes))

    pairs_kept = (
        pairs_kept_overall(job, q, options.seed) if job.margins and job.columns.by else None
    )

    return job, q, summarise(job, evidence, audits, pairs_kept, time.perf_counter() - began)

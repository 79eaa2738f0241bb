"""The stages of a calibration, in order, wherever the table came from."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distcal.execution import strata
from distcal.execution.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.pipeline.audit import Measurement
from distcal.pipeline.job import Job, with_totals
from distcal.pipeline.reporting import pairs_kept_overall
from distcal.pipeline.summarising import summarise
from distcal.pipeline.summary import Summary
from distcal.progress import Observer, Progress
from distcal.storage.journals import Store
from distcal.tables.formats.source import Table
from distcal.tables.output.write import Writer
from distcal.tables.targets.cells import find_cells
from distcal.tables.targets.targets import Targets
from distcal.tables.validation.check import check
from distcal.tables.validation.columns import Columns


def run_stages(
    table: Table,
    columns: Columns,
    targets: Targets,
    options: Options,
    observe: Observer,
    admit: Callable[[Job], Store] = lambda job: Store(),
    writer: Writer | None = None,
    settle: Callable[[Job, Partitions[Matrix], NDArray[np.bool_]], Partitions[Matrix]]
    | None = None,
) -> tuple[Job, Partitions[Matrix], Summary]:
    """`admit` may refuse the job before it is solved, and says where solvers save their state.

    `settle` sees the result, and which strata were raked, and may refine it before it is measured.
    """
    began = time.perf_counter()

    # 1. Read and check the rows.
    observe(Progress("reading and checking"))
    targets = find_cells(table, targets, options)
    checked = check(table, columns, options, targets)

    # 2. Give each stratum its totals. With margins, strata are cells, and raking gives those.
    job = with_totals(checked, columns, targets, options, observe)

    # 3. Solve each stratum.
    q, evidence, maps = strata.solve(job.strata, job.setting, admit(job), observe)
    raked = np.isnan(evidence["gap_goal"])
    q = job.with_free_rows_unmoved(settle(job, q, raked) if settle else q)

    # 4. Measure the guarantees, and 5. write. Neither runs until the pass that they share.
    observe(Progress("measuring and writing" if writer else "measuring"))
    measurement = Measurement(job, q, maps, raked)
    whole_map = maps.get(0) if len(evidence) == 1 else None
    writes = writer.parts(job, q, whole_map) if writer else None
    audits = measurement.audits(measurement.by_chunk.total(beside=writes))

    pairs_kept = (
        pairs_kept_overall(job, q, options.seed) if job.margins and job.columns.by else None
    )

    return job, q, summarise(job, evidence, audits, pairs_kept, time.perf_counter() - began)

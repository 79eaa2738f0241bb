"""Check, solve, measure: the job itself, wherever the table came from."""

import time
from dataclasses import asdict

from distcal.api.summary import Summary
from distcal.api.verdict import judge
from distcal.engines import placement
from distcal.engines.partitions import Partitions
from distcal.kernels.arrays import Matrix
from distcal.options import Options
from distcal.progress import Observer, Progress
from distcal.solvers.certificate import relative_gap, require_consistent
from distcal.tables.audit import audit
from distcal.tables.columns import Columns
from distcal.tables.prepare import Table, prepare
from distcal.tables.targets import Targets
from distcal.version import __version__


def calibrate_table(
    table: Table, columns: Columns, targets: Targets, options: Options, observe: Observer
) -> tuple[Partitions[Matrix], Summary]:
    began = time.perf_counter()
    observe(Progress("reading and checking"))
    prepared = prepare(table, columns, targets, options)
    scores, rows = prepared.probabilities.scores, prepared.scan.rows
    solved = placement.solve(scores, rows, prepared.shares, options, observe)
    evidence = solved.evidence

    observe(Progress("measuring the result"))
    measured = audit(prepared, solved.q, options)
    weight = measured.total_weight
    require_consistent(measured.cost, evidence.lower_bound, evidence.allowance, weight)
    gap = relative_gap(measured.cost, evidence.lower_bound, weight)
    status, warnings = judge(measured, gap, evidence, columns.classes, options)

    return solved.q, Summary(
        status=status,
        solver=evidence.solver,
        path=evidence.path,
        engine=scores.runner.name,
        partitions=solved.partitions,
        rows=rows,
        distinct_rows=solved.distinct_rows,
        iterations=evidence.sweeps,
        feasibility_sweeps=evidence.feasibility_sweeps,
        gap=gap,
        gap_goal=evidence.gap_goal,
        cost=measured.cost * rows / weight,
        lower_bound=evidence.lower_bound * rows / weight,
        max_row_error=measured.max_row_error,
        max_share_error=measured.max_share_error,
        allowed_error=measured.allowed_error,
        order_violations=measured.order_violations,
        order_source=prepared.probabilities.order_source,
        spread_kept=measured.spread_kept,
        targets={label: targets.totals[label] for label in columns.classes},
        totals_before=dict(zip(columns.classes, measured.totals_before.tolist(), strict=True)),
        totals_after=dict(zip(columns.classes, measured.totals_after.tolist(), strict=True)),
        seconds=time.perf_counter() - began,
        warnings=prepared.notes + warnings,
        options=asdict(options),
        input_fingerprint=f"{prepared.scan.fingerprint:016x}",
        version=__version__,
    )

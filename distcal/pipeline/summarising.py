"""A job's summary, pooled from its strata's measurements."""

from dataclasses import asdict
from typing import Any

import numpy as np

from distcal.execution.placement import Outcome
from distcal.kernels.arrays import Matrix, Vector
from distcal.pipeline.audit import Audit, spread_kept
from distcal.pipeline.job import Job
from distcal.pipeline.summary import Summary
from distcal.pipeline.verdict import Verdict, conclude, judge, order_notes
from distcal.solvers.methods import SOLVERS
from distcal.version import __version__

_STEPS = ["merge", "affine", *(solver.name for solver in SOLVERS)]


def summarise(
    job: Job, outcomes: dict[int, Outcome], audits: dict[int, Audit], seconds: float
) -> Summary:
    targets, options = job.targets, job.options
    verdicts = {s: judge(job, s, found, outcomes[s].evidence) for s, found in audits.items()}
    measured, counted = (guarantees(job, audits), weighted(job, audits))
    status, warnings = conclude(list(verdicts.values()), measured["spread_kept"], options)
    evidence = [outcome.evidence for outcome in outcomes.values()]
    if resumed := [e.resumed_at for e in evidence if e.resumed_at is not None]:
        warnings.insert(0, f"Resumed from a checkpoint that had {sum(resumed):,} sweeps done.")
    path = sorted({step for e in evidence for step in e.path}, key=_STEPS.index)
    distinct = [outcome.distinct_rows for outcome in outcomes.values()]
    unit = job.scan.rows / job.scan.weight
    bound = sum(outcomes[s].evidence.bound.value for s in counted)
    return Summary(
        status=status,
        solver=path[-1],
        path=path,
        engine=job.scores.runner.name,
        partitions=max(outcome.partitions for outcome in outcomes.values()),
        distinct_rows=None if None in distinct else sum(filter(None, distinct)),
        sample_rows=max(e.sample_rows for e in evidence),
        iterations=max(e.sweeps for e in evidence),
        feasibility_sweeps=max(e.feasibility_sweeps for e in evidence),
        gap=max((v.gap for v in verdicts.values() if v.gap is not None), default=None),
        gap_goal=evidence[0].gap_goal,
        cost=unit * sum(found.cost for found in counted.values()),
        lower_bound=None if evidence[0].gap_goal is None else unit * bound,
        **measured,
        skipped_rows=job.skipped_rows,
        order_source=job.order_source,
        targets=_by_class(job, targets.in_order_of(job.columns.classes)),
        totals_before=_by_class(job, [a.before.mean * a.before.weight for a in counted.values()]),
        totals_after=_by_class(job, [a.after.mean * a.after.weight for a in counted.values()]),
        strata=_strata(job, outcomes, audits, verdicts) if targets.by else [],
        seconds=seconds,
        warnings=job.notes + order_notes(audits.values(), options) + warnings,
        options=asdict(options),
        input_fingerprint=f"{job.scan.fingerprint:016x}",
        version=__version__,
    )


def _strata(
    job: Job, outcomes: dict[int, Outcome], audits: dict[int, Audit], verdicts: dict[int, Verdict]
) -> list[dict[str, Any]]:
    totals = job.targets.in_order_of(job.columns.classes)
    weights = job.scan.stratum_weights
    return [
        {
            "stratum": dict(zip(job.targets.by, job.targets.strata[s], strict=True)),
            "status": verdicts[s].status,
            "solver": outcomes[s].evidence.solver,
            "partitions": outcomes[s].partitions,
            "rows": found.before.rows,
            "iterations": outcomes[s].evidence.sweeps,
            "gap": verdicts[s].gap,
            "max_row_error": found.max_row_error,
            "max_share_error": found.max_share_error,
            "order_violations": found.order_violations,
            "spread_kept": verdicts[s].spread_kept,
            "targets": _by_class(job, [totals[s]]),
            "totals_before": _by_class(job, [found.before.mean * weights[s]]),
            "totals_after": _by_class(job, [found.after.mean * weights[s]]),
        }
        for s, found in audits.items()
    ]


def _by_class(job: Job, by_stratum: Matrix | list[Vector]) -> dict[str, float]:
    return dict(zip(job.columns.classes, np.sum(by_stratum, axis=0).tolist(), strict=True))


def weighted(job: Job, audits: dict[int, Audit]) -> dict[int, Audit]:
    """The audits, less the strata whose rows all weigh 0."""
    return {s: audit for s, audit in audits.items() if job.scan.stratum_weights[s]}


def guarantees(job: Job, audits: dict[int, Audit]) -> dict[str, Any]:
    """The fields that a summary and a verification share."""
    found = audits.values()
    reversals = [audit.largest_reversal for audit in found if audit.largest_reversal is not None]
    return {
        "rows": job.scan.rows,
        "max_row_error": max(audit.max_row_error for audit in found),
        "max_share_error": max(audit.max_share_error for audit in found),
        "allowed_error": max(audit.allowed_error for audit in found),
        "order_promise": next(iter(found)).promise,
        "largest_reversal": max(reversals, default=None),
        "order_violations": sum(audit.order_violations for audit in found),
        "order_check": ", ".join(sorted({audit.order_check for audit in found})),
        "spread_kept": spread_kept(weighted(job, audits).values()),
    }

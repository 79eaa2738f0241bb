"""A job's summary, pooled from its strata's measurements."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, get_args

import numpy as np

from distcal.kernels.arrays import Matrix, PerStratum, Vector
from distcal.kernels.sums import spread_ratio
from distcal.notes import Note, coded
from distcal.options import Promise
from distcal.pipeline.job import Job
from distcal.pipeline.promises import Promises
from distcal.pipeline.summary import Summary, now
from distcal.pipeline.verdict import Verdict, cell_totals, counts, order_notes
from distcal.report.wording import percent
from distcal.solvers.harm import Harm
from distcal.solvers.methods import as_path
from distcal.version import __version__


def summarise(
    job: Job, evidence: PerStratum, audits: PerStratum, pairs_kept: float | None, seconds: float
) -> Summary:
    promises, evidence = Promises(job.rungs, evidence["rung"]), evidence[audits["stratum"]]
    distance, *others = {job.rungs[k].distance for k in np.unique(evidence["rung"])}
    verdict, counted = Verdict(job, audits, evidence), counts(job, audits)
    warnings = verdict.warnings()
    if len(resumed := evidence["resumed_at"][evidence["resumed_at"] >= 0]):
        words = f"Resumed from a checkpoint that had {resumed.sum():,} sweeps done."
        warnings.insert(0, Note("resumed", words))
    path, distinct = as_path(np.bitwise_or.reduce(evidence["path"])), evidence["distinct_rows"]
    unit, classes = job.scan.rows / job.scan.weight, job.columns.classes
    totals = audits["means"] * job.scan.stratum_weights[audits["stratum"], None, None]
    targets = job.targets
    wanted = (job.strata.shares * job.scan.stratum_weights[:, None]).sum(axis=0)
    by_class = [
        dict(zip(classes, t.sum(0).tolist(), strict=True))
        for t in (targets, *totals.swapaxes(0, 1))
    ]
    return Summary(
        status=verdict.status,
        solver=path[-1],
        path=path,
        distance="mixed" if others else str(distance),
        engine=job.scores.runner.name,
        partitions=int(evidence["partitions"].max()),
        distinct_rows=int(distinct.sum()) if distinct.min() >= 0 else None,
        sample_rows=int(evidence["sample_rows"].max()),
        iterations=int(evidence["sweeps"].max()),
        feasibility_sweeps=int(evidence["feasibility_sweeps"].max()),
        gap=_largest(verdict.gap),
        gap_goal=_largest(evidence["gap_goal"]),
        cost=unit * float(audits["cost"][counted].sum()),
        lower_bound=None if verdict.raked.all() else unit * float(evidence["bound"][counted].sum()),
        **guarantees(job, audits),
        order_reasons=verdict.order_reasons(),
        zeros_raised=int(audits["zeros_raised"].sum()),
        skipped_rows=job.skipped_rows,
        order_source=job.order_source,
        targets=by_class[0],
        totals_before=by_class[1],
        totals_after=by_class[2],
        strata=_strata(job, evidence, audits, verdict, targets, totals) if job.cells.by else [],
        levels=job.margins.levels(classes, *cell_totals(job, audits)) if job.margins else [],
        pairs_kept_overall=pairs_kept,
        target_totals=dict(zip(classes, wanted.tolist(), strict=True)),
        targets_source=job.sources,
        finished_at=now(),
        seconds=seconds,
        warnings=job.notes
        + coded("order_between_cells", _between_cells(job, pairs_kept))
        + order_notes(audits, promises)
        + warnings,
        options=asdict(job.options),
        input_fingerprint=f"{job.scan.fingerprint:016x}",
        version=__version__,
    )


def guarantees(job: Job, audits: PerStratum) -> dict[str, Any]:
    """The fields that a summary and a verification share."""
    counted = audits[counts(job, audits)]
    alike = {name: audits[audits["order_promise"] == name] for name in get_args(Promise)}
    shares = {name: float(own["rows"].sum() / audits["rows"].sum()) for name, own in alike.items()}
    used = [name for name, own in alike.items() if len(own)]
    before, after = counted["scatters"].sum(axis=0)
    errors = {
        n: float(audits[n].max()) for n in ("max_row_error", "max_share_error", "allowed_error")
    }
    margins = job.margins.measured(*cell_totals(job, audits)) if job.margins else []
    errors["max_share_error"] = max(own["max_share_error"] for own in [errors, *margins])
    return errors | {
        "margins": margins,
        "rows": job.scan.rows,
        "order_promise": used[-1],
        "order_shares": {name: share for name, share in shares.items() if share or name != "slack"},
        "order_violations_by_promise": {n: int(alike[n]["order_violations"].sum()) for n in used},
        "largest_reversal": _largest(audits["largest_reversal"]),
        "order_violations": int(audits["order_violations"].sum()),
        "order_check": ", ".join(sorted(set(audits["order_check"].tolist()))),
        "spread_kept": float(spread_ratio(after, before, counted["weight"].sum())),
    }


def _between_cells(job: Job, pairs_kept: float | None) -> list[str]:
    if pairs_kept is None or job.options.promise == "none":
        return []
    return [
        f"Order is promised within each cell of {', '.join(job.columns.by)}, and not between "
        f"cells. Of the pairs of rows in the whole table, about {percent(pairs_kept)} keep theirs."
    ]


def _strata(
    job: Job,
    evidence: PerStratum,
    audits: PerStratum,
    verdict: Verdict,
    targets: Matrix,
    totals: Matrix,
) -> list[dict[str, Any]]:
    def named(names: Sequence[str], rows: Iterable[Any]) -> list[dict[str, Any]]:
        return [dict(zip(names, row, strict=True)) for row in rows]

    classes, paths = job.columns.classes, evidence["path"].tolist()
    solvers = {bits: as_path(bits)[-1] for bits in set(paths)}
    orders = [rung.promise for rung in job.rungs]
    reasons = {
        harms: {
            order: harm.name.lower() for order, harm in zip(orders, harms, strict=False) if harm
        }
        for harms in product(Harm, repeat=2)
    }
    measured = "max_row_error", "max_share_error", "order_promise", "order_violations"
    columns = {
        "stratum": named(job.cells.by, (job.cells.keys[s] for s in audits["stratum"].tolist())),
        "status": verdict.statuses.tolist(),
        "solver": [solvers[bits] for bits in paths],
        "partitions": evidence["partitions"].tolist(),
        "rows": audits["rows"].tolist(),
        "iterations": evidence["sweeps"].tolist(),
        "gap": [None if math.isnan(gap) else gap for gap in verdict.gap.tolist()],
        **{name: audits[name].tolist() for name in measured},
        "order_reasons": [reasons[own] for own in map(tuple, evidence["harms"].tolist())],
        "distance": [job.rungs[k].distance for k in evidence["rung"].tolist()],
        "spread_kept": verdict.spread_kept.tolist(),
        "targets": named(classes, targets[audits["stratum"]].tolist()),
        "totals_before": named(classes, totals[:, 0].tolist()),
        "totals_after": named(classes, totals[:, 1].tolist()),
    }
    return named(list(columns), zip(*columns.values(), strict=True))


def _largest(figures: Vector) -> float | None:
    return None if np.isnan(figures).all() else float(np.nanmax(figures))

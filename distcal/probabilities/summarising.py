"""A job's summary, pooled from its strata's measurements."""

import math
from dataclasses import asdict
from itertools import product
from typing import Any, get_args

import numpy as np

from distcal.garbage import collection_paused
from distcal.kernels.arrays import Matrix, PerStratum, Vector
from distcal.kernels.sums import spread_ratio
from distcal.notes import Note, coded
from distcal.options import Promise
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.promises import Promises
from distcal.probabilities.summary import Summary
from distcal.probabilities.verdict import Verdict, cell_totals, counts, order_notes
from distcal.report.wording import percent
from distcal.solvers.evidence import as_path
from distcal.solvers.harm import Harm
from distcal.storage.records import Listed


@collection_paused()
def summarise(
    matched: MatchedTable, evidence: PerStratum, audits: PerStratum, pairs_kept: float | None
) -> Summary:
    promises, evidence = Promises(matched.rungs, evidence["rung"]), evidence[audits["stratum"]]
    distance, *others = {matched.rungs[k].distance for k in np.unique(evidence["rung"])}
    verdict, counted = Verdict(matched, audits, evidence), counts(matched, audits)
    warnings = verdict.warnings()
    if len(resumed := evidence["resumed_at"][evidence["resumed_at"] >= 0]):
        words = f"Resumed from a checkpoint that had {resumed.sum():,} sweeps done."
        warnings.insert(0, Note("resumed", words))
    path, distinct = as_path(np.bitwise_or.reduce(evidence["path"])), evidence["distinct_rows"]
    unit, classes = matched.scan.rows / matched.scan.weight, matched.columns.classes
    totals = audits["means"] * matched.scan.stratum_weights[audits["stratum"], None, None]
    targets = matched.targets
    wanted = (matched.strata.shares * matched.scan.stratum_weights[:, None]).sum(axis=0)
    by_class = [
        dict(zip(classes, t.sum(0).tolist(), strict=True))
        for t in (targets, *totals.swapaxes(0, 1))
    ]
    return Summary(
        status=verdict.status,
        solver=path[-1],
        path=path,
        distance="mixed" if others else str(distance),
        engine=matched.scores.runner.name,
        partitions=int(evidence["partitions"].max()),
        distinct_rows=int(distinct.sum()) if distinct.min() >= 0 else None,
        sample_rows=int(evidence["sample_rows"].max()),
        iterations=int(evidence["iterations"].max()),
        feasibility_sweeps=int(evidence["feasibility_sweeps"].max()),
        gap=_largest(verdict.gap),
        gap_goal=_largest(evidence["gap_goal"]),
        cost=unit * float(audits["cost"][counted].sum()),
        lower_bound=None if verdict.raked.all() else unit * float(evidence["bound"][counted].sum()),
        **guarantees(matched, audits),
        order_reasons=verdict.order_reasons(),
        zeros_raised=int(audits["zeros_raised"].sum()),
        skipped_rows=matched.skipped_rows,
        order_source=matched.order_source,
        targets=by_class[0],
        totals_before=by_class[1],
        totals_after=by_class[2],
        strata=_strata(matched, evidence, audits, verdict, targets, totals)
        if matched.cells.by
        else [],
        levels=matched.margins.levels(classes, *cell_totals(matched, audits))
        if matched.margins
        else [],
        pairs_kept_overall=pairs_kept,
        target_totals=dict(zip(classes, wanted.tolist(), strict=True)),
        targets_source=matched.sources,
        unmatched=matched.unmatched,
        warnings=matched.notes
        + coded("order_between_cells", _between_cells(matched, pairs_kept))
        + order_notes(audits, promises)
        + warnings,
        options=asdict(matched.options),
        input_fingerprint=f"{matched.scan.fingerprint:016x}",
    )


def guarantees(matched: MatchedTable, audits: PerStratum) -> dict[str, Any]:
    """The fields that a summary and a verification share."""
    counted = counts(matched, audits)
    rows, violations = audits["rows"], audits["order_violations"]
    alike = {name: audits["order_promise"] == name for name in get_args(Promise)}
    shares = {name: float(rows[own].sum() / rows.sum()) for name, own in alike.items()}
    used = [name for name, own in alike.items() if own.any()]
    before, after = audits["scatters"][counted].sum(axis=0)
    errors = {
        n: float(audits[n].max()) for n in ("max_row_error", "max_share_error", "allowed_error")
    }
    margins = matched.margins.measured(*cell_totals(matched, audits)) if matched.margins else []
    errors["max_share_error"] = max(own["max_share_error"] for own in [errors, *margins])
    return errors | {
        "margins": margins,
        "rows": matched.scan.rows,
        "order_promise": used[-1],
        "order_shares": {name: share for name, share in shares.items() if share or name != "slack"},
        "order_violations_by_promise": {n: int(violations[alike[n]].sum()) for n in used},
        "largest_reversal": _largest(audits["largest_reversal"]),
        "order_violations": int(violations.sum()),
        "order_check": ", ".join(sorted(set(audits["order_check"].tolist()))),
        "spread_kept": float(spread_ratio(after, before, audits["weight"][counted].sum())),
    }


def _between_cells(matched: MatchedTable, pairs_kept: float | None) -> list[str]:
    if pairs_kept is None or matched.options.promise == "none":
        return []
    return [
        f"Order is promised within each cell of {', '.join(matched.columns.by)}, and not between "
        f"cells. Of the pairs of rows in the whole table, about {percent(pairs_kept)} keep theirs."
    ]


def _strata(
    matched: MatchedTable,
    evidence: PerStratum,
    audits: PerStratum,
    verdict: Verdict,
    targets: Matrix,
    totals: Matrix,
) -> list[dict[str, Any]]:
    def by_class(table: Matrix) -> dict[str, list[float]]:
        return dict(zip(matched.columns.classes, table.T.tolist(), strict=True))

    keys = [matched.cells.keys[s] for s in audits["stratum"].tolist()]
    paths = evidence["path"].tolist()
    solvers = {bits: as_path(bits)[-1] for bits in set(paths)}
    orders = [rung.promise for rung in matched.rungs]
    reasons = {
        harms: {
            order: harm.name.lower() for order, harm in zip(orders, harms, strict=False) if harm
        }
        for harms in product(Harm, repeat=2)
    }
    measured = "max_row_error", "max_share_error", "order_promise", "order_violations"
    columns = {
        "stratum": {name: [key[k] for key in keys] for k, name in enumerate(matched.cells.by)},
        "status": verdict.statuses.tolist(),
        "solver": [solvers[bits] for bits in paths],
        "partitions": evidence["partitions"].tolist(),
        "rows": audits["rows"].tolist(),
        "iterations": evidence["iterations"].tolist(),
        "gap": [None if math.isnan(gap) else gap for gap in verdict.gap.tolist()],
        **{name: audits[name].tolist() for name in measured},
        "order_reasons": [reasons[own] for own in zip(*evidence["harms"].T.tolist(), strict=True)],
        "distance": [matched.rungs[k].distance for k in evidence["rung"].tolist()],
        "spread_kept": verdict.spread_kept.tolist(),
        "targets": by_class(targets[audits["stratum"]]),
        "totals_before": by_class(totals[:, 0]),
        "totals_after": by_class(totals[:, 1]),
    }
    return Listed.of(columns)


def _largest(figures: Vector) -> float | None:
    return None if np.isnan(figures).all() else float(np.nanmax(figures))

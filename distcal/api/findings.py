"""A whole table's measurements, pooled from its strata's."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from distcal.metrics.spread import CONSTANT_VARIANCE
from distcal.tables.audit import Audit
from distcal.tables.prepare import Prepared


def spread_kept(audits: Iterable[Audit]) -> float:
    """Within strata, and 1 for a constant input."""
    terms = [(a.before.weight, a.before.scatter.sum(), a.after.scatter.sum()) for a in audits]
    weight, before, after = np.sum(terms, axis=0)
    return math.sqrt(after / before) if before > CONSTANT_VARIANCE * weight else 1.0


def weighted(prepared: Prepared, audits: dict[int, Audit]) -> dict[int, Audit]:
    """Less the strata whose rows all weigh 0, which count toward nothing."""
    return {s: audit for s, audit in audits.items() if prepared.scan.stratum_weights[s]}


def guarantees(prepared: Prepared, audits: dict[int, Audit]) -> dict[str, Any]:
    """The fields that a summary and a verification share."""
    found = audits.values()
    reversals = [audit.largest_reversal for audit in found if audit.largest_reversal is not None]
    return {
        "rows": prepared.scan.rows,
        "max_row_error": max(audit.max_row_error for audit in found),
        "max_share_error": max(audit.max_share_error for audit in found),
        "allowed_error": max(audit.allowed_error for audit in found),
        "order_promise": next(iter(found)).promise,
        "largest_reversal": max(reversals, default=None),
        "order_violations": sum(audit.order_violations for audit in found),
        "order_check": ", ".join(sorted({audit.order_check for audit in found})),
        "spread_kept": spread_kept(weighted(prepared, audits).values()),
    }

"""A run's status and warnings, decided from measurements alone."""

from distcal.api.summary import Status
from distcal.options import Options
from distcal.solvers.strategy import Evidence
from distcal.tables.audit import Audit


def judge(
    audit: Audit, gap: float, evidence: Evidence, classes: list[str], options: Options
) -> tuple[Status, list[str]]:
    status: Status = "converged"
    warnings = []
    unmet = audit.broken
    if gap > evidence.gap_goal:
        unmet.append(f"the gap is {gap:.2g}, above the {evidence.gap_goal:g} asked for")
    if unmet:
        status = "iteration_limit"
        after = f" after {evidence.sweeps:,} sweeps" if evidence.sweeps else ""
        remedy = _remedy(evidence, options)
        warnings.append(f"{evidence.solver} stopped{after}: {'; '.join(unmet)}. {remedy}")
    if audit.spread_kept < options.min_spread:
        status = "flattened"
        warnings.append(_flattening(audit, evidence, classes, options))
    return status, warnings


def _remedy(evidence: Evidence, options: Options) -> str:
    if options.solver in ("dykstra", "qp"):
        return "Use --solver admm, which converges on tables where this one cannot, or auto."
    if evidence.gap_goal < 1e-3 and "qp" not in evidence.path:
        return "Raise --max-iter or --gap. On a small table, --solver qp reaches a far tighter gap."
    return "Raise --max-iter, or accept a larger --gap or --tol."


def _flattening(audit: Audit, evidence: Evidence, classes: list[str], options: Options) -> str:
    kept = (
        f"The result keeps {audit.spread_kept:.1%} of the input's spread, under --min-spread "
        f"{options.min_spread:g}."
    )
    if (j := evidence.limiting_class) is None:
        return f"{kept} Lower --min-spread to accept it."
    before, after = (t[j] / audit.total_weight for t in (audit.totals_before, audit.totals_after))
    return (
        f"{kept} Class {classes[j]!r} must shrink from {before:.2%} to {max(after, 0):.2%}, and "
        "in strict order that flattens every class. Check its total, or leave the class out with "
        "--columns and --input-kind scores, which renormalises the rest and changes their order."
    )

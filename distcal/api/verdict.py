"""A run's status and warnings, decided from measurements alone."""

from dataclasses import dataclass

from distcal.api.findings import spread_kept
from distcal.api.summary import Status
from distcal.options import Options
from distcal.solvers.certificate import relative_gap, require_consistent
from distcal.solvers.strategy import Evidence
from distcal.tables.audit import Audit
from distcal.tables.reconcile import some


@dataclass(frozen=True)
class Verdict:
    """On one stratum, or on a table without strata."""

    name: str  # empty without strata
    gap: float
    spread_kept: float
    shortfall: str | None
    remedy: str
    flattening: str | None

    @property
    def status(self) -> Status:
        return (
            "flattened" if self.flattening else "iteration_limit" if self.shortfall else "converged"
        )


def judge(
    name: str, audit: Audit, evidence: Evidence, classes: list[str], options: Options
) -> Verdict:
    bound, weight = evidence.bound.value, audit.before.weight
    allowance = evidence.allowance(audit.max_row_error + audit.storage_noise, audit.max_share_error)
    require_consistent(audit.cost, bound, allowance, weight)
    gap, spread = relative_gap(audit.cost, bound, weight), spread_kept([audit])

    unmet, shortfall, flattening = audit.broken, None, None
    if gap > evidence.gap_goal:
        unmet.append(f"the gap is {gap:.2g}, above the {evidence.gap_goal:g} asked for")
    if unmet:
        after = f" after {evidence.sweeps:,} sweeps" if evidence.sweeps else ""
        shortfall = f"{evidence.solver} stopped{after}: {', and '.join(unmet)}"
    if spread < options.min_spread:
        flattening = f"{spread:.1%} of the spread is kept"
        if (j := evidence.limiting_class) is not None:
            shares = f"{audit.before.mean[j]:.2%} to {max(audit.after.mean[j], 0):.2%}"
            flattening += f", as class {classes[j]!r} must shrink from {shares}"
    return Verdict(name, gap, spread, shortfall, _remedy(evidence, options), flattening)


def conclude(verdicts: list[Verdict], spread: float, options: Options) -> tuple[Status, list[str]]:
    """Every stratum must converge. Only the table's own spread makes it `flattened`."""
    status: Status = "converged"
    warnings = []
    if short := [v for v in verdicts if v.shortfall]:
        status = "iteration_limit"
        warnings.append(f"{some([_about(v, v.shortfall) for v in short])}. {short[0].remedy}")
    if flat := [v for v in verdicts if v.flattening]:
        warnings.append(
            f"Under --min-spread {options.min_spread:g}: "
            f"{some([_about(v, v.flattening) for v in flat])}. In strict order, one shrinking "
            "class flattens them all. Check its total, or leave the class out with --columns and "
            "--input-kind scores, which renormalises the rest and changes their order."
        )
    return "flattened" if spread < options.min_spread else status, warnings


def _about(verdict: Verdict, finding: str | None) -> str:
    return f"in stratum {verdict.name}, {finding}" if verdict.name else f"{finding}"


def _remedy(evidence: Evidence, options: Options) -> str:
    if options.solver in ("dykstra", "qp"):
        return "Use --solver admm, which converges on tables where this one cannot, or auto."
    if evidence.gap_goal < 1e-3 and "qp" not in evidence.path:
        return "Raise --max-iter or --gap. On a small table, --solver qp reaches a far tighter gap."
    return "Raise --max-iter, or accept a larger --gap or --tol."

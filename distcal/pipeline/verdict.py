"""A run's status and warnings, decided from measurements alone."""

from collections.abc import Collection
from dataclasses import dataclass

from distcal.options import Options
from distcal.pipeline.audit import Audit, spread_kept
from distcal.pipeline.job import Job
from distcal.pipeline.summary import Status
from distcal.projections import order_for
from distcal.solvers.certificate import relative_gap, require_consistent
from distcal.solvers.methods import Evidence
from distcal.tables.targets.reconcile import some

_LOW_SPREAD = 0.7
_FLATTENING = (
    "Kept in order, one shrinking class flattens them all. Check its total, relax the order "
    "{relax}, or leave the class out with {flags}, which renormalises the rest and changes their "
    "order."
)


@dataclass(frozen=True)
class Verdict:
    """What the measurements of one stratum amount to."""

    gap: float | None
    spread_kept: float
    shortfall: str | None
    remedy: str
    loss: str
    """How much spread is kept, and the class that forces that."""
    flattened: bool

    @property
    def status(self) -> Status:
        return (
            "flattened" if self.flattened else "iteration_limit" if self.shortfall else "converged"
        )


def judge(job: Job, stratum: int, audit: Audit, evidence: Evidence) -> Verdict:
    options, classes = job.options, job.columns.classes
    unmet, gap, shortfall = audit.broken, None, None
    if evidence.gap_goal is not None:
        bound, weight = evidence.bound.value, audit.before.weight
        errors = audit.max_row_error + audit.storage_noise, audit.max_share_error
        require_consistent(audit.cost, bound, evidence.allowance(*errors), weight)
        if (gap := relative_gap(audit.cost, bound, weight)) > evidence.gap_goal:
            unmet.append(f"the gap is {gap:.2g}, above the {evidence.gap_goal:g} asked for")
    if unmet:
        after = f" after {evidence.sweeps:,} sweeps" if evidence.sweeps else ""
        stop = f"{evidence.solver} stopped{after}: {', and '.join(unmet)}"
        shortfall = job.targets.about(stratum, stop)
    spread = spread_kept([audit])
    loss = f"{spread:.1%} of the spread is kept"
    if (j := evidence.limiting_class) is not None:
        shares = f"{audit.before.mean[j]:.2%} to {max(audit.after.mean[j], 0):.2%}"
        loss += f", as class {classes[j]!r} must shrink from {shares}"
    remedy, loss = _remedy(evidence, options), job.targets.about(stratum, loss)
    return Verdict(gap, spread, shortfall, remedy, loss, spread < options.min_spread)


def conclude(verdicts: list[Verdict], spread: float, options: Options) -> tuple[Status, list[str]]:
    """Every stratum must converge. Only the table's own spread makes it `flattened`."""
    status: Status = "converged"
    warnings = []
    strict = options.promise == "strict"
    if strict and options.min_spread <= spread < _LOW_SPREAD:
        losses = [v.loss for v in verdicts if v.spread_kept < _LOW_SPREAD]
        warnings.append(
            f"Strict order has a price here: {some(losses)}. --bands 100 or --bands 10 keeps more, "
            "and `distcal tradeoff` shows how much."
        )
    if short := [v for v in verdicts if v.shortfall]:
        status = "iteration_limit"
        warnings.append(f"{some([str(v.shortfall) for v in short])}. {short[0].remedy}")
    if flat := [v.loss for v in verdicts if v.flattened]:
        relax = "with --bands" if strict else "further" if options.method == "project" else None
        kind = "" if options.input_kind in ("logits", "scores") else ", --input-kind scores"
        flags = f"--columns{kind}" + " and --rescale-targets" * (not options.rescale_targets)
        warnings.append(
            f"Under --min-spread {options.min_spread:g}: {some(flat)}. "
            + (_FLATTENING.format(relax=relax, flags=flags) if relax else "Check the totals.")
        )
    return "flattened" if spread < options.min_spread else status, warnings


def order_notes(audits: Collection[Audit], options: Options) -> list[str]:
    rows = max(audit.before.rows for audit in audits)
    return order_for(options).caveats(rows, max(a.largest_reversal or 0.0 for a in audits))


def _remedy(evidence: Evidence, options: Options) -> str:
    if evidence.gap_goal is None:
        if evidence.sweeps > options.max_iter:
            return "Raise --max-iter."
        return (
            "Raking leaves a probability of 0 at 0, which can put totals out of its reach. "
            "--method project has no such limit."
        )
    if options.solver in ("dykstra", "qp"):
        return "Use --solver admm, which converges on tables where this one cannot, or auto."
    if evidence.gap_goal < 1e-3:
        if "qp" in evidence.path:
            return "Accept a larger --gap: more sweeps rarely beat what qp reached."
        return "Raise --max-iter or --gap. On a small table, --solver qp reaches a far tighter gap."
    return "Raise --max-iter, or accept a larger --gap or --tol."

"""A run's status and warnings, decided from measurements alone."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distcal.kernels.arrays import Matrix, PerStratum
from distcal.kernels.sums import spread_ratio
from distcal.notes import MOST_NAMED, Code, Note, coded, some
from distcal.orders import order_for
from distcal.probabilities.audit import broken
from distcal.probabilities.matched import MatchedTable
from distcal.probabilities.promises import Promises
from distcal.probabilities.summary import Status
from distcal.problem import DISTANCES
from distcal.report import wording
from distcal.solvers.certificate import relative_gap, require_consistent
from distcal.solvers.evidence import as_path
from distcal.solvers.harm import Harm


class Verdict:
    """What the audits amount to. Each array has a figure for each stratum that has rows."""

    def __init__(self, matched: MatchedTable, audits: PerStratum, evidence: PerStratum) -> None:
        self._matched, self._audits, self._evidence = matched, audits, evidence
        cost, weight, bound = audits["cost"], audits["weight"], evidence["bound"]
        distances = [DISTANCES[rung.distance] for rung in matched.rungs]
        self._by_factors = np.take([d.by_factors for d in distances], evidence["rung"])
        # A table that misses its sums may cost less than the bound, by this much at most.
        allowance = (
            evidence["row_sensitivity"] * (audits["max_row_error"] + audits["storage_noise"])
            + evidence["share_sensitivity"] * audits["max_share_error"]
            + evidence["lent_weight"]
            * np.take([d.dearest_row for d in distances], evidence["rung"])
        )
        self.raked = np.isnan(evidence["gap_goal"])
        require_consistent(cost, np.where(self.raked, -np.inf, bound), allowance, weight)
        self.gap = np.where(self.raked, np.nan, relative_gap(cost, bound, weight))
        self._unmet = broken(audits) | {
            "the gap is {2:.2g}, above the {1[gap_goal]:g} asked for": self.gap
            > evidence["gap_goal"]
        }
        self._short = np.logical_or.reduce(list(self._unmet.values()))
        self._missed = missed_levels(matched, audits)

        before, after = audits["scatters"].T
        self.spread_kept = spread_ratio(after, before, weight)
        # What raking would lose too is lost to the totals, and not to the order.
        reference = np.where(np.isnan(evidence["raked_scatter"]), before, evidence["raked_scatter"])
        reference[evidence["raked_scatter"] < weight * matched.options.tol**2] = 0.0
        reference, counted = np.where(self.raked, after, reference), counts(matched, audits)
        self._judged = spread_ratio(after, reference, weight)
        self._pooled = spread_ratio(*(terms[counted].sum() for terms in (after, reference, weight)))
        self._flat = self._judged < matched.options.min_spread
        self.statuses = np.select(
            [self._flat, self._short], ["flattened", "iteration_limit"], "converged"
        )

    @property
    def status(self) -> Status:
        """Every stratum must converge. Only the table's own spread makes it `flattened`."""
        if self._pooled < self._matched.options.min_spread:
            return "flattened"
        return "iteration_limit" if self._short.any() or self._missed else "converged"

    def warnings(self) -> list[str]:
        options, audits, notes = self._matched.options, self._audits, dict[Code, str]()
        if zeros := int(audits["zeros_raised"].sum()):
            why = "With --distance kl, a 0 rises only if the totals or the order force it to"
            if self._by_factors[audits["zeros_raised"] > 0].all():
                why = "The totals or the order forced that"
            moved = "or 1 moved, by" if options.score else "rose, to"
            rise = f"{moved} at most {audits['largest_rise'].max():.2g}"
            notes["zeros_raised"] = f"{zeros:,} score{'s' * (zeros > 1)} of 0 {rise}. {why}."
        if options.order == "auto" and self._evidence["rung"].any():
            notes["order_relaxed"] = self._relaxation()
        elif options.method != "rake" and self.raked.any():
            where = self._some(self.raked, lambda k: "the spread would have been lost")
            notes["strata_raked"] = f"Raked with no order kept, as --on-flatten asks: {where}."
        flatter = (self._judged < wording.LOW_SPREAD) & (audits["order_promise"] == "strict")
        if flatter.any() and options.min_spread <= self._pooled < wording.LOW_SPREAD:
            losses = self._some(flatter, self._loss)
            notes["low_spread"] = (
                f"Strict order flattens the scores here: {losses}. {self._relief()} "
                "`distcal tradeoff` shows what each choice keeps."
            )
        if self._short.any():
            notes["not_converged"] = f"{self._some(self._short, self._shortfall)}. {self._remedy()}"
        elif self._missed:
            notes["not_converged"] = (
                f"The cells' totals are met, but {some(self._missed)}. Raise --tol."
            )
        if self._flat.any():
            notes["flattened"] = self._flattening()
        return [Note(code, words) for code, words in notes.items()]

    def order_reasons(self) -> dict[str, dict[str, float]]:
        """For each order that was given up, the share of the rows that each harm did that for."""
        rows, found = self._audits["rows"], {}
        for rung, harms in zip(self._matched.rungs[:-1], self._evidence["harms"].T, strict=False):
            shares = np.bincount(harms, rows, len(Harm)) / rows.sum()
            if own := {h.name.lower(): float(shares[h]) for h in Harm if h and shares[h]}:
                found[str(rung.promise)] = own
        return found

    def _relaxation(self) -> str:
        sentences = [wording.why_given_up(*own) for own in self.order_reasons().items()]
        return f"{' '.join(sentences)} --order strict would keep strict order regardless."

    def _flattening(self) -> str:
        options, losses = self._matched.options, self._some(self._flat, self._loss)
        sentences = [
            f"Under --min-spread {options.min_spread:g}: {losses}.",
            "Kept in order, one shrinking class flattens them all, so check its total.",
            self._relief(),
        ]
        if options.on_flatten == "keep":
            sentences.append("--on-flatten rake gives up the order only where that happens.")
        if len(self._matched.columns.classes) > 2:
            kind = "" if options.input_kind in ("logits", "scores") else ", --input-kind scores"
            flags = f"--columns{kind}" + " and --rescale-targets" * (not options.rescale_targets)
            sentences.append(
                f"Or leave the class out with {flags}, which renormalises the rest and changes "
                "their order."
            )
        return " ".join(sentences)

    def _some(self, where: NDArray[np.bool_], finding: Callable[[int], str]) -> str:
        places, strata = np.flatnonzero(where).tolist(), self._audits["stratum"]
        named = [self._matched.cells.about(strata[k], finding(k)) for k in places[:MOST_NAMED]]
        return some(named + [""] * (len(places) - len(named)))

    def _shortfall(self, k: int) -> str:
        audit, evidence = self._audits[k], self._evidence[k]
        unmet = [
            words.format(audit, evidence, self.gap[k]) for words, at in self._unmet.items() if at[k]
        ]
        after = f" after {evidence['iterations']:,} sweeps" if evidence["iterations"] else ""
        return f"{as_path(evidence['path'])[-1]} stopped{after}: {', and '.join(unmet)}"

    def _loss(self, k: int) -> str:
        whose = "the" if np.isnan(self._evidence["raked_scatter"][k]) else "raking's"
        loss = f"{self._judged[k]:.1%} of {whose} spread is kept"
        if (j := self._evidence["limiting_class"][k]) < 0:
            return loss
        name, (before, after) = self._matched.columns.classes[j], self._audits["means"][k, :, j]
        return f"{loss}, as class {name!r} must shrink from {before:.2%} to {max(after, 0):.2%}"

    def _relief(self) -> str:
        options = self._matched.options
        if options.order == "auto":
            return "That is expected to do no harm, but --bands 10 keeps more."
        if len(self._matched.columns.classes) == 2:
            return "With two classes, --distance kl keeps both the order and the spread."
        if options.promise == "strict":
            return "To keep more, use --order auto in place of any flags for the order or solver."
        return "Fewer bands keep more." if options.bands else "A looser order keeps more."

    def _remedy(self) -> str:
        options, evidence = self._matched.options, self._evidence[self._short][0]
        if np.isnan(evidence["gap_goal"]):
            if options.method != "rake":
                return "Accept a larger --tol."
            if evidence["iterations"] > options.max_iter:
                return "Raise --max-iter."
            return (
                "Raking leaves a probability of 0 at 0, which can put totals out of its reach. "
                "--method project has no such limit."
            )
        if options.solver in ("dykstra", "qp"):
            return "Use --solver admm, which converges on tables where this one cannot, or auto."
        if options.distance and not DISTANCES[options.distance].is_quadratic:
            fewer = "Use fewer bands, such as --bands 10. " * ((options.bands or 11) > 10)
            return f"{fewer}Raise --max-iter, or accept a larger --gap."
        if evidence["gap_goal"] < 1e-3:
            if "qp" in as_path(evidence["path"]):
                return "Accept a larger --gap: more sweeps rarely beat what qp reached."
            return "Raise --max-iter or --gap. On a small table, --solver qp does far better."
        return "Raise --max-iter, or accept a larger --gap or --tol."


def counts(matched: MatchedTable, audits: PerStratum) -> NDArray[np.bool_]:
    """Which strata count toward the table's figures. Those whose rows all weigh 0 do not."""
    counted: NDArray[np.bool_] = matched.scan.stratum_weights[audits["stratum"]] > 0
    return counted


def cell_totals(matched: MatchedTable, audits: PerStratum) -> Matrix:
    """Before and after, each as strata × classes."""
    totals = np.zeros((2, *matched.strata.shares.shape))
    totals[:, audits["stratum"]] = audits["means"].swapaxes(0, 1)
    return totals * matched.scan.stratum_weights[:, None]


def missed_levels(matched: MatchedTable, audits: PerStratum) -> list[str]:
    if matched.margins is None:
        return []
    return matched.margins.missed(
        cell_totals(matched, audits)[1], float(audits["allowed_error"].max())
    )


def order_notes(audits: PerStratum, promises: Promises) -> list[str]:
    reversal, rows = float(np.nan_to_num(audits["largest_reversal"]).max()), audits["rows"].max()
    used = (promises.rungs[k] for k in np.unique(promises.of_strata[audits["stratum"]]))
    caveats = [note for rung in used for note in order_for(rung).caveats(int(rows), reversal)]
    return coded("order_not_promised", caveats)

"""What each figure is called and how it is written, on screen and on a page alike."""

import math
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from distcal.metrics import Measures
from distcal.notes import Code, code_of
from distcal.notes import points as points
from distcal.options import AUTO_BANDS

LOW_SPREAD = 0.7
ABSENT, STRICT = "-", "strict order"
DISTANCES = {"euclidean": "squared distance", "kl": "KL divergence"}
DISTANCES["mixed"] = "squared distance in strict order, and KL divergence elsewhere"
HARMS = {
    "spread": "would have made the rows nearly alike",
    "accuracy": "was expected to be less accurate than the scores",
    "convergence": "did not converge soon enough",
}
_LONGEST_NAME = 60
_HEADINGS: dict[Code, str] = {
    "rows_skipped": "Some rows have no result.",
    "rows_repaired": "The input was rounded.",
    "targets_unused": "Part of the totals' file was not used.",
    "targets_dropped": "Some totals were left out.",
    "assigned": "The assigned classes miss some totals.",
    "uncertainty_unused": "The totals were taken as exact.",
    "targets_rescaled": "The totals were rescaled.",
    "totals_blank": "Some totals are not known.",
    "strata_free": "Some groups have no totals.",
    "margin_fitted": "The margins disagreed.",
    "margin_restated": "Some totals count something other than the table's rows.",
    "units_assumed": "The totals were taken for percentages.",
    "order_between_cells": "Rows of different cells may have changed places.",
    "zeros_raised": "Some outcomes that the scores ruled out are now possible.",
    "order_relaxed": "Strict order would have done harm.",
    "strata_raked": "Some strata did not keep their order.",
    "low_spread": "The result tells rows apart less well than the scores did.",
    "flattened": "Some results are nearly the same for every row.",
    "missing_answers": "Some answers are missing.",
    "design_effect": "The weights cost much precision.",
    "extreme_weights": "A few rows count for very many.",
    "thin_levels": "Some totals rest on a few rows.",
    "not_converged": "A guarantee is not met.",
}


def percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if share is None:
        return ABSENT
    if 1e-12 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-12 else f"{share:.1%}"


def score(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.4f}"


def error(value: float | None) -> str:
    if value is None:
        return ABSENT
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value == 0 or value >= 0.001 else f"{value:.1e}"


def total(value: float, whole: float) -> str:
    """To five digits of the `whole` that it is a part of."""
    return f"{value:,.{max(0, 4 - math.floor(math.log10(whole)))}f}"


def further(gap: float, distance: str) -> str:
    """What a gap means for the distance, where that is all of the cost."""
    if distance == "mixed":
        return f"costs at most {100 * gap / (1 - gap):.2g}% more than needed"
    if distance == "euclidean":
        return f"moved at most {100 * ((1 - gap) ** -0.5 - 1):.2g}% further than needed"
    return f"has at most {100 * gap / (1 - gap):.2g}% more {DISTANCES[distance]} than needed"


def name(text: object, longest: int = _LONGEST_NAME) -> str:
    """A name from a user's file: short, and with control characters spelt out."""
    text, half = str(text), longest // 2
    text = text if len(text) <= longest else f"{text[:half]}…{text[1 - half :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def estimate(
    measures: Measures, field: str, form: Callable[[Any], str], j: int | None = None
) -> str:
    """A figure, or class j's, with its margin if it came from a sample."""
    value, margin = getattr(measures, field), measures.margins.get(field)
    if j is not None:
        value, margin = value[j], margin and margin[j]
    if value is None or field not in measures.margins:
        return form(value)
    shown = "?" if margin is None else f"{margin:.2%}" if form is percent else form(margin)
    return f"{form(value)} ± {shown}"


def keywords(order: str, setting: float | None) -> dict[str, Any]:
    """A row of the trade-off, as `distcal.run` is asked for it."""
    if order == "rake":
        return {"method": "rake"}
    if order == "strict":
        return {"order": "strict"}
    named = {"bands": "euclidean", "kl_bands": "kl", "kl_strict": "kl"}
    distance = {"distance": named[order]} if order in named else {}
    return distance | ({} if setting is None else {order.removeprefix("kl_"): setting})


def flags(options: dict[str, Any]) -> str:
    return " ".join(f"--{k} {v if isinstance(v, str) else f'{v:g}'}" for k, v in options.items())


def choice(order: str, setting: float | None) -> str:
    return flags(keywords(order, setting))


def why_given_up(promise: str, harms: Mapping[str, float]) -> str:
    """Given the share of the rows for which each harm ruled an order out."""
    reasons = [f"{HARMS[harm]} for {percent(share)} of the rows" for harm, share in harms.items()]
    return f"{order(promise).capitalize()} {', and '.join(reasons)}."


def order(promise: str) -> str:
    return {"strict": STRICT, "bands": "order between bands"}.get(promise, "the order")


def bands(summary: Mapping[str, Any]) -> int:
    return int(summary["options"]["bands"] or AUTO_BANDS)


def relaxed(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The strata that gave up the job's strongest order, the largest first."""
    return sorted(
        (s for s in summary["strata"] if s.get("order_reasons")), key=lambda s: -s["rows"]
    )


def solved(summary: Mapping[str, Any]) -> tuple[str, int]:
    """The last solver and the most sweeps, leaving out raked strata if there are others."""
    kept = [s for s in summary["strata"] if s["solver"] != "rake"] or [summary]
    solver = max((s["solver"] for s in kept), key=summary["path"].index)
    return solver, max(s["iterations"] for s in kept)


def heading(note: str) -> str | None:
    """What a warning means, for a reader who does not know the flags."""
    return _HEADINGS.get(code_of(note))


def date(moment: str) -> str:
    return f"{datetime.fromisoformat(moment):%Y-%m-%d, %H:%M} UTC"


def parts(summary: Mapping[str, Any], plural: bool = True) -> str:
    """What the parts that each keep an order are called."""
    names = ("cell", "cells") if summary["margins"] else ("stratum", "strata")
    return names[plural]


def margin(record: Mapping[str, Any]) -> str:
    return name(", ".join(record["by"]) or "overall")


def assigned(record: Mapping[str, Any]) -> str:
    """How assigned classes stand to one margin's totals."""
    where = f"by {margin(record)}" if record["by"] else "overall"
    if not record["max_error"]:
        return f"{where}: every total is met exactly"
    return f"{where}: off by at most {error(record['max_error'])} (bound {error(record['bound'])})"


def altered(record: Mapping[str, Any]) -> float:
    """The most by which a margin's targets differ from those given, or 0."""
    most: float = record.get("moved", 0.0) + record.get("restated", 0.0)
    return most * (most > 1e-9)


def totals_met(summary: Mapping[str, Any]) -> str:
    if any(map(altered, summary["margins"])):
        return "Some totals were altered. The result matches them as altered"
    return "The totals are met" + ", but for those that were left out" * _are_dropped(summary)


def are_changed(summary: Mapping[str, Any]) -> bool:
    """Whether the totals that were met are not quite those that were given."""
    return _are_dropped(summary) or any(map(altered, summary["margins"]))


def _are_dropped(summary: Mapping[str, Any]) -> bool:
    return any(own["dropped_levels"] for own in summary.get("unmatched", ()))


def in_words(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def zeros(count: int) -> str:
    return f"{count:,} score{'s' * (count > 1)} of 0 rose" if count else "no score of 0 rose"


class Metric(NamedTuple):
    field: str
    title: str
    form: Callable[[Any], str]
    meaning: str
    best: Callable[..., Any] | None = None

    def of(self, measures: Measures) -> str:
        return estimate(measures, self.field, self.form)

    def is_best(self, measures: Measures, among: Iterable[Measures]) -> bool:
        """As written, and only if another is worse."""
        values = [value for m in among if (value := getattr(m, self.field)) is not None]
        if self.best is None or len(set(map(self.form, values))) < 2:
            return False
        return self.form(getattr(measures, self.field)) == self.form(self.best(values))


FIGURES = [
    Metric("brier", "Brier score", score, "Mean squared distance from the true class.", min),
    Metric("nll", "log loss", score, "Mean of −log(the true class's probability).", min),
    Metric("accuracy", "accuracy", percent, "How often the likeliest class is true.", max),
    Metric("auc", "AUC", score, "How well each class is ranked against the rest, averaged.", max),
    Metric("ece", "ECE", score, "Mean gap between confidence and accuracy, over bins.", min),
    Metric("mce", "MCE", score, "The largest such gap. A thin bin can set it.", min),
    Metric("classwise_ece", "classwise ECE", score, "The mean gap for each class, averaged.", min),
    Metric("pce", "PCE", score, "Mean gap between confidence and accuracy, over groups.", min),
    Metric("classwise_pce", "classwise PCE", score, "That gap for each class, averaged.", min),
    Metric("distance", "distance moved", score, "Root mean square of a row's move."),
    Metric("spread_kept", "spread kept", percent, "Standard deviation, as a share of the input's."),
    Metric("pairs_kept", "pairs kept", percent, "Of the pairs with an order, those not reversed."),
    Metric("pairs_tied", "pairs now tied", percent, "Those that became equal. They count as kept."),
    Metric("top_overlap", "top overlap", percent, "Jaccard overlap of each class's top rows."),
    Metric("max_total_error", "total error", error, "The most by which a total misses its target."),
    Metric("max_share_error", "share error", error, "The same for a class's share."),
    Metric("max_row_error", "row error", error, "The most by which a row's sum misses 1."),
]


def measured(sets: dict[str, Measures]) -> list[Metric]:
    return [f for f in FIGURES if any(getattr(m, f.field) is not None for m in sets.values())]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

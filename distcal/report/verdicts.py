"""What a page says first, in plain words, from measurements alone."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from distcal.metrics import Measures
from distcal.report.comparison import Comparison
from distcal.report.wording import (
    DISTANCES,
    FIGURES,
    Metric,
    altered,
    assigned,
    error,
    further,
    in_words,
    name,
    parts,
    percent,
    score,
    totals_met,
    why_given_up,
    zeros,
)

Fields = Mapping[str, Any]
Tone = Literal["good", "mixed", "bad", "plain"]

_LARGE_LOSS, _SMALL_LOSS = 0.7, 0.95  # strict order's spread, as a part of the freest choice's

# Smaller changes go unmentioned. MCE is left out, since one thin bin can set it.
_TRIFLES = {"brier": 1e-3, "nll": 2e-3, "accuracy": 2e-3, "auc": 2e-3, "ece": 2e-3}
_TRIFLES |= {"classwise_ece": 2e-3}


class Headline(NamedTuple):
    tone: Tone
    headline: str
    sentences: list[str]


class Guarantee(NamedTuple):
    subject: str
    promised: str
    measured: str
    holds: bool | None
    """None if nothing was promised."""


def run_guarantees(summary: Fields) -> list[Guarantee]:
    allowed, rows, shares = (summary[f"{k}_error"] for k in ("allowed", "max_row", "max_share"))
    within, where = f"within {error(allowed)}", " in every stratum" * bool(summary["strata"])
    totals = f"is its target{where}"
    if summary["margins"]:
        totals = "meets its target or range in every level of every margin"
        totals += ", as altered" * any(map(altered, summary["margins"]))
    return [
        Guarantee(
            "Totals",
            f"Each class's share {totals}, {within}.",
            f"Off by at most {error(shares)}.",
            shares <= allowed,
        ),
        Guarantee(
            "Rows",
            f"Each row sums to 1, {within}.",
            f"Off by at most {error(rows)}.",
            rows <= allowed,
        ),
        *(_order(summary, *own) for own in summary["order_violations_by_promise"].items()),
        *_between_cells(summary),
        *_assigned(summary),
        _least_change(summary, max(rows, shares) <= allowed),
    ]


def run_verdict(summary: Fields, comparison: Comparison) -> Headline:
    before, after = comparison.sets.values()
    spread, sentences = summary["spread_kept"], []
    if summary["status"] == "flattened":
        tone: Tone = "bad"
        headline = "The result is too flat to use: it barely tells one row from another."
    elif summary["status"] != "converged":
        tone, headline = "bad", "The run stopped before it could meet its guarantees."
    else:
        tone, headline = "good", f"{totals_met(summary)}."
        if worse := _worsened(after, before):
            tone = "mixed"
            headline += " But by some measures, the result fits the known answers less well."
            sentences.append(f"The {in_words([f.title for f in worse])} got worse.")
    sentences += [why_given_up(*own) for own in summary["order_reasons"].items()]
    kept = f"The result keeps {percent(spread)} of the scores' spread"
    sentences.append(f"{kept}, and rows moved by {score(after.distance)} (root mean square).")
    if summary["gap"] is not None:
        rose = "" if summary["zeros_raised"] is None else f", and {zeros(summary['zeros_raised'])}"
        sentences.append(f"The run minimised {DISTANCES[summary['distance']]}{rose}.")
    pairs = "a sample's" if comparison.sample_rows else "the"
    if (overall := comparison.pairs_kept_overall) is not None:
        within = "" if after.pairs_kept is None else f"{percent(1 - after.pairs_kept)} within "
        within += f"{parts(summary)}, and " * bool(within)
        sentences.append(
            f"Of {pairs} pairs of rows, those reversed are {within}{percent(1 - overall)} over "
            "the whole table."
        )
    elif summary["order_promise"] != "strict" and after.pairs_kept is not None:
        sentences.append(f"Of {pairs} pairs of rows, {percent(1 - after.pairs_kept)} are reversed.")
    if before.brier is not None and after.brier is not None:
        sentences.append(f"Against the labels, its Brier score is {_versus(after, before)}.")
        sentences.append(f"Its log loss is {_versus(after, before, 'nll')}.")
        sentences += [
            f"Its {f.title} went from {f.of(before)} to {f.of(after)}."
            for f in _worsened(after, before)
            if f.field not in ("brier", "nll")
        ]
    return Headline(tone, headline, sentences)


def _worsened(after: Measures, before: Measures) -> list[Metric]:
    """The measures against labels that are worse as written, and by more than a trifle."""
    return [
        figure
        for figure in FIGURES
        if figure.field in _TRIFLES
        and figure.is_best(before, (before, after))
        and abs(getattr(after, figure.field) - getattr(before, figure.field))
        > _TRIFLES[figure.field]
    ]


def evaluation_verdict(comparison: Comparison, allowed: float) -> Headline:
    sets = [(name(own), measures) for own, measures in comparison.sets.items()]
    (first, reference), others = sets[0], [own for own, _ in sets[1:]]
    if not others:
        headline = f"The scores {first}, with no other columns to compare."
    elif reference.brier is None:
        headline = f"How {in_words(others)} differ{'s' * (not others[1:])} from {first}."
    else:
        lowest = score(min(measures.brier or 0.0 for _, measures in sets))
        best = [own for own, measures in sets if score(measures.brier) == lowest]
        headline = f"{in_words(best)} fit{'s' * (not best[1:])} the labels best, by Brier score."
    facts = [(own, _facts(measures, reference, allowed)) for own, measures in sets]
    sentences = [f"{own} {in_words(found)}." for own, found in facts if found]
    if others and comparison.wanted.strata > 1:
        sentences.append("Targets, spread and pairs are all within strata.")
    return Headline("plain", headline, sentences)


def tradeoff_verdict(choices: list[Fields]) -> Headline:
    done = [choice for choice in choices if choice["status"] != "iteration_limit"]
    strict = next((choice for choice in done if choice["order"] == "strict"), None)
    sentences, headline = [], "Strict order did not converge, so its price is not known."
    if strict is not None:
        spread = strict["spread_kept"]
        others = [choice["spread_kept"] for choice in done if choice is not strict]
        loss = _loss_in_words(spread, min(max(others, default=1), 1))
        kept = f"in squared distance it keeps {percent(spread)} of the scores' spread"
        headline = f"Strict order {loss} here: {kept}."
    for orders in ("bands",), ("kl_strict", "kl_bands"):
        own = [choice for choice in done if choice["order"] in orders][:3]
        sentences += [f"{choice['flags']} keeps {_kept(choice)}." for choice in own]
    raking = [choice for choice in done if choice["order"] == "rake"]
    sentences += [f"Raking, which promises no order, keeps {_kept(choice)}." for choice in raking]
    return Headline("plain", headline, sentences)


def _loss_in_words(strict: float, freest: float) -> str:
    """What every choice loses is lost to the totals, and not to the order."""
    if strict < _LARGE_LOSS * freest:
        return "has a high price"
    if strict < _SMALL_LOSS * freest:
        return "has a price"
    return "costs little" if strict >= _SMALL_LOSS else "loses little that another choice keeps"


def _kept(choice: Fields) -> str:
    pairs = choice["pairs_kept"]
    spread = f"{percent(choice['spread_kept'])} of the spread"
    return spread if pairs is None else f"{spread} and {percent(pairs)} of the pairs"


def _versus(measures: Measures, reference: Measures, figure: str = "brier") -> str:
    new, old = score(getattr(measures, figure)), score(getattr(reference, figure))
    if new == old:
        return f"{new}, as before"
    return f"{new}, {'better' if float(new) < float(old) else 'worse'} than the scores' {old}"


def _facts(measures: Measures, reference: Measures, allowed: float) -> list[str]:
    facts = []
    if (miss := measures.max_share_error) is not None:
        points = f"misses a target by {100 * miss:.2g} points"
        facts.append("meets the targets" if miss <= allowed else points)
    if measures.spread_kept is not None:
        facts.append(f"keeps {percent(measures.spread_kept)} of the spread")
    if (kept := measures.pairs_kept) is not None:
        seen = " in the sample" * bool(measures.margins)
        facts.append(
            f"reverses {'no pair' if kept == 1 else f'{percent(1 - kept)} of pairs'}{seen}"
        )
    if measures.brier is not None:
        own = score(measures.brier) if measures is reference else _versus(measures, reference)
        facts.append(f"has a Brier score of {own}")
    return facts


def _assigned(summary: Fields) -> list[Guarantee]:
    if (found := summary["assigned"]) is None:
        return []
    promised = "Each row's class is drawn with its probability, and the totals are kept to a bound."
    measured = " ".join(f"{own[0].upper()}{own[1:]}." for own in map(assigned, found["margins"]))
    return [Guarantee("Assigned", promised, measured, found["holds"])]


def _between_cells(summary: Fields) -> list[Guarantee]:
    if (kept := summary["pairs_kept_overall"]) is None:
        return []
    promised = "No order. The margins move cells against each other."
    measured = f"About {percent(kept)} of all pairs of rows keep their order."
    return [Guarantee("Between cells", promised, measured, None)]


def _order(summary: Fields, promise: str, count: int) -> Guarantee:
    options, share = summary["options"], summary["order_shares"][promise]
    subject = "Order" if share == 1 else f"Order, {percent(share)} of rows"
    where = f"Within a class and {parts(summary, False)}" if summary["strata"] else "Within a class"
    found = f"{count:,} value{'s' * (count != 1)}"
    largest = summary["largest_reversal"]
    reversal = "" if largest is None else f" The largest reversal is {error(largest)}."
    if promise == "strict":
        promised = f"{where}, no row overtakes one that scored higher."
        return Guarantee(subject, promised, f"{found} out of order.", count == 0)
    if promise == "none":
        how = "Raking ignores it." if summary["solver"] == "rake" else "Reversals only cost more."
        return Guarantee(subject, f"Nothing. {how}", f"{found} out of order.{reversal}", None)
    promised = (
        f"{where}, no row overtakes one in a higher band. Order within a band is free."
        if promise == "bands"
        else f"{where}, a value falls by at most {options['slack']:g} from one score to the next. "
        "Such falls add up."
    )
    return Guarantee(subject, promised, f"{found} against that.{reversal}", count == 0)


def _least_change(summary: Fields, feasible: bool) -> Guarantee:
    subject, gap, goal = "Least change", summary["gap"], summary["gap_goal"]
    if gap is None:
        promised = "Nothing. Raking multiplies each class by a factor."
        return Guarantee(subject, promised, "No bound is computed.", None)
    promised = f"The cost is within a gap of {goal:g} of the least that keeps the promises above."
    promised += " Each cell has raking's totals." * bool(summary["margins"])
    promised += " Raked rows have no bound." * (summary["solver"] == "rake")
    promised += f" The distance is {DISTANCES[summary['distance']]}."
    if not feasible:
        return Guarantee(subject, promised, "Not certified, since the sums are not met.", False)
    measured = f"A gap of {error(gap)}."
    if gap == 0:
        measured = "A gap of 0: the best table, to rounding."
    elif gap < 0.5 and summary["options"]["penalty"] is None:  # whose cost is not only distance
        measured = f"A gap of {error(gap)}: it {further(gap, summary['distance'])}."
    return Guarantee(subject, promised, measured, gap <= goal)

"""Which line of a trade-off to recommend: the strictest order that is about as good as any."""

from dataclasses import dataclass
from typing import Any

from distcal.metrics import Measures
from distcal.report import wording
from distcal.report.verdicts import Fields
from distcal.report.wording import percent, score

_NEAR_LOSS, _NEAR_SPREAD = 0.02, 0.05


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    flags: str
    """To add to `distcal run`."""
    options: dict[str, Any]
    """The same, as keywords."""
    headline: str
    reason: str


def recommend(choices: list[Fields], scores: Measures, is_sample: bool) -> Recommendation | None:
    """Slack and penalty are left out, as their settings act otherwise on another table."""
    two_classes = len(scores.totals) == 2
    ranking = ["strict", "kl_strict", "kl_bands", "bands", "rake"]
    if two_classes or is_sample:  # Strict KL is exact for the one, and slow on a large table.
        ranking.insert(0 if two_classes else 3, ranking.pop(1))
    done = [c for c in choices if c["status"] == "converged" and c["order"] in ranking]
    done.sort(key=lambda c: (ranking.index(c["order"]), -(c["setting"] or 0)))
    if not done:
        return None
    if scores.nll is None:
        widest = max(done, key=lambda c: c["spread_kept"])
        # Raking loses only the spread that the totals take.
        reference = done[-1] if done[-1]["order"] == "rake" else widest
        enough = (1 - _NEAR_SPREAD) * min(reference["spread_kept"], 1)
        good = [c for c in done if c["spread_kept"] >= enough and not _zeroes(c)]
        best = (good or [widest])[0]
        whose = "raking" if reference["order"] == "rake" else "the widest choice"
        why = f"It keeps {percent(best['spread_kept'])} of the spread"
        why += f", and {whose} {percent(reference['spread_kept'])}" * (best is not reference)
        why += ". With --label, the choice would rest on the log loss."
    else:
        least = {name: min(c[name] for c in done) for name in ("nll", "brier")}
        near = [c for c in done if all(c[k] <= (1 + _NEAR_LOSS) * v for k, v in least.items())]
        good = [c for c in near if not _zeroes(c)]
        best = (good or [min(done, key=lambda c: c["nll"])])[0]
        how = f"within {_NEAR_LOSS:.0%} of" if best["nll"] > least["nll"] else "which is"
        why = (
            f"Its log loss is {score(best['nll'])}, {how} the best of strict order, bands and "
            f"raking. The scores' own is {score(scores.nll)}"
            f"{', so meeting these totals makes it worse' * (best['nll'] > 1.001 * scores.nll)}."
        )
    options = wording.keywords(best["order"], best["setting"])
    return Recommendation(
        flags=best["flags"],
        options={"distance": "euclidean"} | options if "euclidean" in best["flags"] else options,
        headline=f"Use {best['flags']}.",
        reason=" ".join([_promise(best, two_classes), why, *_against(choices[0], best)]),
    )


def _zeroes(choice: Fields) -> bool:
    """Squared distance can rule an outcome out, and the labels at hand may not show the harm."""
    return choice["order"] in ("strict", "bands") and choice["zeroed"] > 0


def _promise(best: Fields, two_classes: bool) -> str:
    if best["order"] == "rake":
        return "It promises no order, but no order that was tried was good enough."
    if best["setting"] is not None:
        return f"It keeps the order between {best['setting']:,} bands of scores."
    if two_classes and best["order"] == "kl_strict":
        return "With two classes it is the exact logit shift: all order is kept, with no bands."
    return "It keeps strict order."


def _against(strict: Fields, best: Fields) -> list[str]:
    if strict is best or strict["status"] == "iteration_limit":
        return []
    facts = f"keeps {percent(strict['spread_kept'])} of the spread"
    if strict["nll"] is not None:
        facts += f", with a log loss of {score(strict['nll'])}"
    if count := strict["zeroed"]:
        facts += f", and turns {count:,} score{'s' * (count > 1)} into 0"
    return [f"Strict order in squared distance {facts}."]

"""The page of `weights`, and the words that it shares with the closing lines."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from distcal.notes import Note
from distcal.report import wording
from distcal.report.pages import render
from distcal.report.plot import Axis, Plot
from distcal.report.verdicts import Fields, Headline

MOST_LEVELS, MOST_STRATA, MOST_ESTIMATES = 40, 30, 300
_CAUTIONS = {"design_effect", "extreme_weights", "thin_levels"}
_FAILED = {
    "iteration_limit": "The weights miss a total",
    "negative_weights": "The margins are met, but some weights are negative",
}


class LevelChange(NamedTuple):
    """A level's total, before and after."""

    record: Fields
    label: str
    before: str
    after: str
    target: str
    factor: float | None
    """Its total after, over that before."""

    @classmethod
    def of(cls, summary: Fields, level: Fields) -> "LevelChange":
        before, after, low, high = (level[name] for name in ("before", "after", "low", "high"))
        margin, words = summary["margins"][level["margin"]], _named(level["level"])
        if (numeric := margin["numeric"]) is not None:
            words.append(f"{numeric}=(blank)" if level.get("missing") else f"total of {numeric}")
        label = (", ".join(words) or "all rows") + " (households)" * bool(margin.get("households"))
        ends = {"from": low, "to": high} if low != high else {"": low}
        target = " ".join(f"{word} {amount(end)}" for word, end in ends.items() if end is not None)
        target = target.strip() or "free"
        factor = after / before if before else None
        return cls(level, wording.name(label), amount(before), amount(after), target, factor)


def _named(level: Fields) -> list[str]:
    return [f"{name}={value or '(blank)'}" for name, value in level.items()]


def estimate_rows(estimates: Sequence[Fields]) -> list[list[str]]:
    """A heading, and a row for each. A level's mean is its share."""
    rows = [["estimate", "rows", "mean", "se", "total", "se"]]
    for own in estimates:
        label = own["variable"] + ("" if own["level"] is None else f"={own['level']}")
        if own["group"]:
            label += f" | {', '.join(_named(own['group']))}"
        figures = [own[name] for name in ("mean", "mean_se", "total", "total_se")]
        shown = [wording.ABSENT if figure is None else amount(figure) for figure in figures]
        rows.append([wording.name(label, 100), f"{own['rows']:,}", *shown])
    return rows


def replication(summary: Fields) -> str:
    if (own := summary.get("replication")) is None:
        return ""
    if own["scheme"] == "given":
        return f"{own['count']:,} given, with a scale of {own['scales'][0]:.4g}"
    strata = f" in {own['strata']:,} strata" * (own["strata"] > 1)
    return f"{own['count']:,} by {own['scheme']}, from {own['psus']:,} PSUs{strata}"


def amount(value: float) -> str:
    """To four digits, or to the nearest whole number."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def times(factor: float | None) -> str:
    return wording.ABSENT if factor is None else f"×{amount(factor)}"


def start_name(summary: Fields) -> str:
    """What factors and bounds are multiples of."""
    if summary["options"]["weight"] is not None:
        return "the starting weight"
    return "the stratum's mean weight" if summary["strata"] else "the mean weight"


def relative(error: float) -> str:
    return f"{error:.1%}" if error >= 0.001 else f"{error:.1e}" if error else "0"


def margin_title(margin: Fields) -> str:
    total = [] if margin["numeric"] is None else [f"total of {margin['numeric']}"]
    title = wording.name(", ".join([*margin["by"], *total]) or "overall")
    return title + " (households)" * bool(margin.get("households"))


def moves(summary: Fields, most: int) -> list[LevelChange]:
    """In the margins' order. Of too many, those that moved furthest from their table's growth."""
    levels = summary["levels"]
    before, after = (next(iter(summary[f"totals_{when}"].values())) for when in ("before", "after"))

    def distance(k: int) -> float:
        expected, found = levels[k]["before"] * after / before, levels[k]["after"]
        return float(abs(found - expected) / (abs(found) + abs(expected) or 1.0))

    chosen = sorted(heapq.nlargest(most, range(len(levels)), key=distance))
    return [LevelChange.of(summary, levels[k]) for k in chosen]


def precision(summary: Fields) -> str:
    return (
        f"{summary['rows']:,} rows are worth about {summary['effective_rows']:,.0f} of equal weight"
    )


def weights_page(table: str, summary: Fields) -> str:
    strata = heapq.nlargest(MOST_STRATA, summary["strata"], key=lambda own: own["design_effect"])
    forms: dict[str, Any] = {f.__name__: f for f in (amount, times, relative, margin_title)}
    return render(
        "weights",
        table=table,
        record=summary,
        notes=list(map(Note, summary["warning_codes"], summary["warnings"])),
        verdict=_verdict(summary),
        moves=moves(summary, MOST_LEVELS),
        drivers=[LevelChange.of(summary, level) for level in summary["drivers"]],
        histogram=_histogram(summary),
        strata=strata,
        estimates=estimate_rows(summary["estimates"][:MOST_ESTIMATES]),
        replication=replication(summary),
        **forms,
    )


def _verdict(summary: Fields) -> Headline:
    count = (summary["replication"] or {}).get("count", len(summary["replicates"]))
    also = f", in the main weight and in {count:,} replicate{'s' * (count > 1)}" * bool(count)
    sentences = [
        f"The largest error in a total is {relative(summary['max_error'])} of it{also}.",
        f"For precision, the {precision(summary)}.",
    ]
    if summary["status"] in _FAILED:
        return Headline("bad", _FAILED[summary["status"]], sentences)
    if _CAUTIONS & set(summary["warning_codes"]):
        return Headline("mixed", "The weights meet every margin, but need a second look", sentences)
    return Headline("good", "The weights meet every margin", sentences)


def _histogram(summary: Fields) -> Plot:
    edges, rows = summary["factor_histogram"]["edges"], summary["factor_histogram"]["rows"]
    x = Axis.linear(f"Factor: a weight over {start_name(summary)}", edges[0], edges[-1], ",g", 8)
    shares = [count / sum(rows) for count in rows]
    plot = Plot("Rows by factor", x, Axis.linear("Share of rows", 0, max(shares), ".0%"), 940, 260)
    outline = [edge for edge in edges for _ in range(2)]
    heights = [0, *(share for share in shares for _ in range(2)), 0]
    plot.line(outline, heights, "band s1")
    plot.line(outline, heights, "line thin s1")
    for bound in summary["options"]["bounds"] or ():
        if x.low <= bound <= x.high:
            plot.line([bound, bound], [0, plot.y.high], "guide")
    return plot

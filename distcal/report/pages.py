"""Each command's report, as one page of HTML with no script and nothing to fetch."""

import heapq
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from distcal.notes import Note
from distcal.progress import Progress
from distcal.report import charts, verdicts, wording
from distcal.report.answers import answers
from distcal.report.comparison import MOST_STRATA, Comparison
from distcal.report.moves import moves_by_margin
from distcal.report.places import Places
from distcal.report.verdicts import Fields
from distcal.report.wording import LOW_SPREAD


def run_page(table: str, summary: Fields, comparison: Comparison, trace: Sequence[Progress]) -> str:
    goals = {"gap": summary["gap_goal"], "row_error": summary["allowed_error"]}
    result = Progress("result", summary["iterations"], summary["gap"], summary["max_row_error"])
    # Strata are solved side by side, and a sample's sweeps are not the table's.
    has_curve = trace and summary["iterations"] and not summary["strata"]
    places = Places.of(summary)
    shown = [0] if summary["options"]["score"] else comparison.shown
    return render(
        "run",
        table=table,
        record=summary,
        notes=[*map(Note, summary["warning_codes"], summary["warnings"]), *comparison.caveats()],
        c=comparison,
        verdict=verdicts.run_verdict(summary, comparison),
        guarantees=verdicts.run_guarantees(summary),
        convergence=charts.convergence([*trace, result], goals) if has_curve else [],
        moves=moves_by_margin(summary),
        relaxed=wording.relaxed(summary),
        answers=answers(summary),
        places=places,
        scatters=[charts.against_target(places, j) for j in shown if places.by],
        troubled=heapq.nsmallest(MOST_STRATA, filter(_is_troubled, summary["strata"]), key=_health),
    )


def evaluation_page(
    table: str, found: Fields, comparison: Comparison, strata: list[str], sources: list[str]
) -> str:
    # As in a run, a result may be as far from exact as the scores' own storage leaves them.
    allowed = found["options"]["tol"] + 2 * next(iter(comparison.sets.values())).max_row_error
    return render(
        "evaluate",
        table=table,
        record=found,
        notes=found["warnings"],
        c=comparison,
        verdict=verdicts.evaluation_verdict(comparison, allowed),
        allowed=allowed,
        sources=sources,
        strata=strata,
    )


def tradeoff_page(table: str, found: Fields, sources: list[str]) -> str:
    choices = found["choices"]
    plots = [charts.frontier(choices, "spread_kept", "Spread kept", ".0%")]
    if found["input_brier"] is None:
        plots.append(charts.frontier(choices, "distance", "Distance moved: less is better", ".4g"))
    else:
        plots.append(charts.frontier(choices, "brier", "Brier score: less is better", ".4g"))
    verdict = verdicts.tradeoff_verdict(choices)
    shown = {"notes": found["warnings"], "verdict": verdict, "plots": plots, "sources": sources}
    return render("tradeoff", table=table, record=found, **shown)


def _is_troubled(stratum: Fields) -> bool:
    return bool(stratum["status"] != "converged" or stratum["spread_kept"] < LOW_SPREAD)


def _health(stratum: Fields) -> tuple[bool, float]:
    return stratum["status"] == "converged", stratum["spread_kept"]


def render(page: str, **values: Any) -> str:
    import jinja2  # Only a job that writes a report pays for the import.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distcal.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    forms = wording.percent, wording.score, wording.error, wording.total, wording.name
    environment.filters |= {form.__name__: form for form in forms} | {"whole": "{:,}".format}
    environment.globals |= {"charts": charts, "wording": wording, "zip": zip}
    values = {"today": datetime.now(UTC).isoformat(timespec="seconds"), "sources": []} | values
    return environment.get_template(f"{page}.html").render(**values)

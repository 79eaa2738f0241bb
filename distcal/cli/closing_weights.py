"""The lines with which `weights` ends."""

from typing import Any

from distcal.cli.closing import aligned, notes
from distcal.report.weights import (
    LevelChange,
    amount,
    estimate_rows,
    margin_title,
    moves,
    relative,
    replication,
    start_name,
    times,
)
from distcal.report.wording import altered
from distcal.weighting.summary import WeightsSummary

_MOST_LEVELS, _MOST_DRIVERS, _MOST_ESTIMATES = 20, 3, 60
_BARS = " ▁▂▃▄▅▆▇█"


def describe_weights(summary: WeightsSummary) -> str:
    record, allowed = summary.to_dict(), f"allowed {summary.allowed_error:.1e}"
    shown, where = (
        moves(record, _MOST_LEVELS),
        "on Dask" if summary.engine == "dask" else "in process",
    )
    counts = {
        "rows": summary.rows,
        "households": summary.households,
        "strata": len(summary.strata),
        "replicates": len(summary.replicates),
    }
    shape = "".join(f"{count:,} {noun}, " for noun, count in counts.items() if count)
    least, most = map(amount, summary.factor_range)
    hidden = len(summary.levels) - len(shown)
    drivers = [LevelChange.of(record, level) for level in summary.drivers[:_MOST_DRIVERS]]
    causes = "; ".join(f"{move.label} ({times(move.factor)})" for move in drivers)
    return "\n".join(
        [
            f"{summary.status}: {shape}{summary.method} {where}, {summary.seconds:.1f} s",
            "",
            *aligned(
                [["level", "rows", "before", "after", "target"]]
                + [[m.label, f"{m.record['rows']:,}", m.before, m.after, m.target] for m in shown]
            ),
            *[f"and {hidden:,} levels that moved less"] * bool(hidden),
            "",
            *(
                f"margin       {margin_title(own)}: off by up to {relative(own['error_before'])} "
                f"before, and {relative(own['max_error'])} now ({allowed})"
                + f", from totals scaled by up to {relative(altered(own))}"
                * bool(altered(own))
                for own in summary.margins
            ),
            f"precision    Kish's design effect is {summary.design_effect:.3f}, and was "
            f"{summary.design_effect_before:.3f}",
            f"             the effective sample size is {amount(summary.effective_rows)}",
            f"factors      {least} {_bars(summary)} {most} times {start_name(record)}",
            *_at_bounds(summary.rows_at_bounds, summary.options["bounds"]),
            "weights      {} to {}".format(*map(amount, summary.weight_range)),
            *_at_bounds(summary.rows_at_weight_bounds, summary.options.get("weight_bounds")),
            *[f"driven by    {causes}"] * bool(drivers),
            *[f"replicates   {replication(record)}"] * bool(summary.replication),
            *_estimates(summary),
            *notes(summary.warnings),
            f"output       {summary.output or 'not written (--keep-unconverged would write it)'}",
        ]
    )


def _bars(summary: WeightsSummary) -> str:
    """The histogram in one line. Even a single row shows."""
    rows = summary.factor_histogram["rows"]
    return "|" + "".join(_BARS[-(-count * 8 // max(rows))] for count in rows) + "|"


def _at_bounds(rows: dict[str, int] | None, bounds: Any) -> list[str]:
    if rows is None:
        return []
    low, high = bounds
    return [f"at a bound   {rows['low']:,} rows at {low:g}, and {rows['high']:,} at {high:g}"]


def _estimates(summary: WeightsSummary) -> list[str]:
    if not summary.estimates:
        return []
    lines = aligned(estimate_rows(summary.estimates[:_MOST_ESTIMATES]))
    hidden = len(summary.estimates) - _MOST_ESTIMATES
    return ["", *lines, *[f"and {hidden:,} more in the summary"] * (hidden > 0), ""]

"""The charts of the pages. Each has a bounded number of marks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distcal.metrics.outcomes import Reliability
from distcal.progress import Progress
from distcal.report.comparison import Comparison
from distcal.report.places import Places
from distcal.report.plot import Axis, Plot

_JOINED_SHARE = 0.01  # A bin with less of the weight is too noisy to draw a line through.
_FEW_PLACES = 100
_SMALLEST_ERROR = 1e-16
_FAMILIES = {"strict": "s1", "bands": "s3", "slack": "s2", "penalty": "s4", "rake": "s0"}
_FAMILIES |= {"kl_strict": "s5", "kl_bands": "s5"}


def colour(position: int) -> str:
    """Return a CSS class: grey for the scores, and five colours in turn for the other sets."""
    return f"s{position and 1 + (position - 1) % 5}"


def family_colour(order: str) -> str:
    return _FAMILIES.get(order, "s0")


def class_map(comparison: Comparison, j: int) -> Plot:
    curves = [s.changes.curve(j) for s in comparison.tally.sets if s.changes is not None]
    top = min(max(max(curve.p.max(), curve.highest.max()) for curve in curves), 1.0) or 1.0
    plot = Plot(comparison.classes[j], Axis.linear("before", 0, top), Axis.linear("after", 0, top))
    plot.diagonal()
    for s, (p, _, lowest, highest) in enumerate(curves, 1):
        plot.line([*p, *p[::-1]], [*lowest, *highest[::-1]], f"band {colour(s)}")
    for s, (p, q, _, _) in enumerate(curves, 1):
        plot.line(p, q, f"line {colour(s)}")
    return plot


def against_target(places: Places, j: int) -> Plot:
    """Draw each place's share of class j."""
    before, target = places.before[:, j], places.targets[:, j]
    low, high = min(before.min(), target.min()), max(before.max(), target.max())
    span = max(min(low, high - 0.05), 0), min(max(high, 0.05), 1)
    x, y = (Axis.linear(title, *span, ".0%", most=4) for title in ("before", "target"))
    plot = Plot(places.classes[j], x, y)
    plot.cloud(before, target, "cloud s1" if len(before) > _FEW_PLACES else "cloud few s1")
    plot.line([x.low, x.high], [x.low, x.high], "guide")
    return plot


def reliability(comparison: Comparison, j: int | None) -> Plot:
    """Draw the reliability diagram of class j, or of each row's likeliest class if j is None."""
    title = "The likeliest class" if j is None else comparison.classes[j]
    plot = Plot(title, Axis.linear("predicted", 0, 1), Axis.linear("observed", 0, 1))
    plot.diagonal()
    for s, tally in enumerate(comparison.tally.sets):
        assert tally.outcomes is not None
        binned = tally.outcomes.top_label if j is None else tally.outcomes.classwise
        _draw_bins(plot, binned, j or 0, colour(s))
    return plot


def _draw_bins(plot: Plot, binned: Reliability, event: int, style: str) -> None:
    used = binned.weight[event] > 0
    weight = binned.weight[event, used]
    x, y = binned.predicted[event, used] / weight, binned.observed[event, used] / weight
    share = weight / weight.sum()
    # Only neighbours: a line across thin bins would pass for calibration that nothing measured.
    heavy = np.flatnonzero(share >= _JOINED_SHARE)
    for run in np.split(heavy, np.flatnonzero(np.diff(np.flatnonzero(used)[heavy]) > 1) + 1):
        if len(run) > 1:
            plot.line(x[run], y[run], f"line thin {style}")
    for point in zip(x, y, 1.3 + 6 * np.sqrt(share), strict=True):
        plot.dot(*point, style)


def convergence(trace: Sequence[Progress], goals: Mapping[str, float | None]) -> list[Plot]:
    plots = []
    for figure, title in ("gap", "Certified gap"), ("row_error", "Largest error in a row's sum"):
        steps = [step for step in trace if getattr(step, figure) is not None]
        if len(steps) < 2:
            continue
        goal = [goals[figure]] * 2 if goals[figure] else []
        values = np.array([*(getattr(step, figure) for step in steps), *goal], dtype=np.float64)
        powers = np.log10(np.nan_to_num(values, nan=1, posinf=1).clip(_SMALLEST_ERROR))
        sweeps = [step.sweeps or 0 for step in steps]
        x = Axis.linear("sweeps", 0, max(*sweeps, 5), ",.0f")
        plot = Plot(title, x, Axis.of_powers("", powers.min(), powers.max()), 440, 230)
        plot.line([x.low, x.high][: len(goal)], powers[len(steps) :], "guide")
        plot.line(sweeps, powers[: len(steps)], "line s1")
        plots.append(plot)
    return plots


def frontier(choices: Sequence[Mapping[str, Any]], figure: str, title: str, form: str) -> Plot:
    """Draw each choice as its number in the table, joined to the next setting of its kind."""
    kept = [1.0 if choice["pairs_kept"] is None else choice["pairs_kept"] for choice in choices]
    values = [choice[figure] for choice in choices]
    x = Axis.linear("pairs kept", min(*kept, 0.95), 1, ".0%")
    low, high = min(values), max(values)
    y = Axis.linear("", low, max(high, low + (0.05 if "%" in form else 0.001)), form)
    plot = Plot(title, x, y, 440, 330)
    for order in "bands", "slack", "penalty", "kl_bands":
        own = sorted((c["setting"], k) for k, c in enumerate(choices) if c["order"] == order)
        style = f"line thin {_FAMILIES[order]}"
        plot.line([kept[k] for _, k in own], [values[k] for _, k in own], style)
    for k, choice in reversed(list(enumerate(choices))):
        plot.dot(kept[k], values[k], 8.5, f"solid {_FAMILIES[choice['order']]}", str(k + 1))
    return plot

"""The few lines with which a command ends."""

import math
import textwrap
from typing import Any

from distcal.api.evaluate import Evaluation
from distcal.api.tradeoff import Tradeoff
from distcal.api.verify import Verification
from distcal.execution.sizing import in_units
from distcal.notes import some
from distcal.probabilities.planning import Plan
from distcal.probabilities.summary import Summary
from distcal.report import wording
from distcal.report.wording import duration, percent, score


def describe_run(summary: Summary) -> str:
    solver, iterations = wording.solved(record := summary.to_dict())
    sweeps = f", {iterations:,} sweeps" if iterations else ""
    strata = f"{len(summary.strata):,} {wording.parts(record)}, " if summary.strata else ""
    where = "on Dask" if summary.engine == "dask" else "in process"
    return "\n".join(
        [
            f"{summary.status}: {summary.rows:,} rows, {len(summary.targets)} classes, "
            f"{strata}{solver} {where}{sweeps}, {summary.seconds:.1f} s",
            "",
            *_totals(summary),
            "",
            *_margins(summary),
            *_guarantees(summary),
            *_distance(summary),
            f"gap          {_gap(summary)}",
            f"spread kept  {summary.spread_kept:.1%}",
            *assignment(summary.assigned),
            *notes(summary.warnings),
            f"output       {summary.output or 'not written (--keep-unconverged would write it)'}",
        ]
    )


def assignment(assigned: dict[str, Any] | None) -> list[str]:
    """A line for the strata, or for each margin."""
    if assigned is None:
        return []
    return [
        f"{'' if k else 'assigned':13}{wording.name(assigned['column'])}, {wording.assigned(own)}"
        for k, own in enumerate(assigned["margins"])
    ]


def _distance(summary: Summary) -> list[str]:
    rose = "" if summary.zeros_raised is None else f"; {wording.zeros(summary.zeros_raised)}"
    return [f"distance     {wording.DISTANCES[summary.distance]}{rose}"] * (summary.gap is not None)


def describe_verification(found: Verification) -> str:
    verdict = "every guarantee holds" if found.holds else "BROKEN: " + some(found.broken)
    return "\n".join(
        [
            f"{found.rows:,} rows: {verdict}",
            *_margins(found),
            *_guarantees(found),
            f"range        {found.out_of_range:,} values outside 0 to 1",
            f"spread kept  {found.spread_kept:.1%}",
            *assignment(found.assigned),
            *notes(found.warnings),
        ]
    )


def describe_plan(plan: Plan) -> str:
    limit = f" of {in_units(plan.worker_limit)}" if plan.worker_limit else ""
    strata = f", {plan.strata:,} strata" if plan.strata > 1 else ""
    engine = f"Dask, {plan.workers} workers" if plan.engine == "dask" else "in process"
    steps = [*plan.steps, "measure and write"]
    return "\n".join(
        [
            "The input is valid and the plan fits. Nothing was written.",
            f"table        {plan.rows:,} rows (about {plan.distinct_rows:,} distinct), "
            f"{plan.classes} classes{strata}",
            f"partitions   {plan.partitions:,}, of up to {plan.partition_rows:,} rows",
            f"engine       {engine}",
            *(f"step {number:<8}{step}" for number, step in enumerate(steps, 1)),
            f"time         roughly {duration(plan.seconds)}",
            f"memory       about {in_units(plan.worker_bytes)}{limit} a worker, for its tasks",
            f"disk         about {in_units(plan.output_bytes)} for the output, "
            f"and {in_units(plan.scratch_bytes)} of scratch",
            *notes(plan.warnings),
        ]
    )


def _totals(summary: Summary) -> list[str]:
    before, after = summary.totals_before, summary.totals_after
    if summary.margins or summary.target_totals is None:
        return class_totals({"before": before, "after": after})
    return class_totals({"before": before, "after": after, "target": summary.target_totals})


def _margins(found: Summary | Verification) -> list[str]:
    return [
        f"margin       {wording.margin(own)}: off by up to "
        f"{wording.points(own['share_error_before'])} before, and {own['max_share_error']:.1e} now"
        + f", from targets altered by up to {wording.points(wording.altered(own))}"
        * bool(wording.altered(own))
        for own in found.margins
    ]


def _guarantees(found: Summary | Verification) -> list[str]:
    allowed = f"(allowed {found.allowed_error:.1e})"
    return [
        f"row sums     off by at most {found.max_row_error:.1e} {allowed}",
        f"shares       off by at most {found.max_share_error:.1e} {allowed}",
        "order        " + "\n             ".join(_orders(found)),
    ]


def _orders(found: Summary | Verification) -> list[str]:
    """A line for each promise that some rows have."""
    counts = found.order_violations_by_promise or {found.order_promise: found.order_violations}
    largest = found.largest_reversal
    reversal = "" if largest is None else f"; the largest reversal is {largest:.3g}"
    words = {
        "strict": ("strict", "out of order"),
        "bands": ("bands", "out of order between bands"),
        "slack": ("slack", f"fall by more than the slack{reversal}"),
        "none": ("not promised", f"out of order{reversal}"),
    }
    within, lines = " (within cells)" * any(own["by"] for own in found.margins), []
    for promise, count in counts.items():
        name, finding = words[promise]
        if found.order_shares and len(counts) > 1:
            name += f" for {percent(found.order_shares[promise])} of the rows"
        lines.append(f"{name}: {count:,} values {finding}{within}")
    return lines


def _gap(summary: Summary) -> str:
    gap = summary.gap
    if gap is None:
        return "none: raking computes no bound"
    if max(summary.max_row_error, summary.max_share_error) > summary.allowed_error:
        return "not certified, since the sums are not met"
    if gap == 0:
        return "0: this is the best possible table, to rounding"
    if gap >= 0.5:
        return f"{gap:.2f}: too large to say how near the best table this is"
    if summary.options["penalty"] is not None:
        return f"{gap:.1e} of the cost, which includes the penalty"
    further = f"{gap:.1e}: {wording.further(gap, summary.distance)}"
    if summary.distance != "euclidean":
        return further
    return (
        f"{further},\n"
        f"             and within {100 * math.sqrt(gap):.2g}% of that move from the best table"
    )


def describe_evaluation(found: Evaluation) -> str:
    labelled = f" ({found.labelled_rows:,} labelled)" if found.options["label"] else ""
    rows = [["", *map(wording.name, found.sets)]] + [
        [figure.title, *map(figure.of, found.sets.values())]
        for figure in wording.measured(found.sets)
    ]
    for own in found.margin_errors:
        title = f"share error, {wording.margin(own)}"
        rows.append([title, *map(wording.error, own["max_share_error"].values())])
    heading = f"{found.rows:,} rows{labelled}, {len(found.classes):,} classes"
    return _laid_out(heading, rows, found.warnings)


def describe_tradeoff(found: Tradeoff) -> str:
    rows = [
        ["", "spread", "distance", "pairs", "now", "top", "largest", "Brier", "log", ""],
        ["", "kept", "moved", "kept", "tied", "overlap", "reversal", "score", "loss", "status"],
    ] + [
        [
            choice.flags + " *" * (not choice.transfers),
            percent(choice.spread_kept),
            score(choice.distance),
            *map(percent, (choice.pairs_kept, choice.pairs_tied, choice.top_overlap)),
            *map(score, (choice.largest_reversal, choice.brier, choice.nll)),
            choice.status,
        ]
        for choice in found.choices
    ]
    heading = f"{found.rows:,} rows, each choice solved to a gap of {found.options['gap']:g}"
    if found.input_brier is None:
        rows = [row[:-3] + row[-1:] for row in rows]
    else:
        heading += f".\nThe scores' own Brier score is {score(found.input_brier)}, "
        heading += f"and their log loss {score(found.input_nll)}."
    advice = "Nothing is recommended: neither strict order, bands nor raking converged."
    if best := found.recommendation:
        advice = f"{best.headline}\n{textwrap.fill(best.reason, 100, break_on_hyphens=False)}"
    return f"{_laid_out(heading, rows, found.warnings)}\n\n{advice}"


def _laid_out(heading: str, rows: list[list[str]], warnings: list[str]) -> str:
    blocks = [heading], aligned(rows), notes(warnings)
    return "\n\n".join(map("\n".join, blocks)).rstrip()


_MOST_CLASSES = 12


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return [line.rstrip() for line in lines]


def class_totals(columns: dict[str, dict[str, float]]) -> list[str]:
    """By class. Of many classes, it shows those that differ most in the first two columns."""
    before, after, *_ = columns.values()
    most_moved = sorted(before, key=lambda c: -abs(after[c] - before[c]))[:_MOST_CLASSES]
    whole = sum(before.values())
    rows = [["class", *columns]] + [
        [wording.name(c), *(wording.total(column[c], whole) for column in columns.values())]
        for c in before
        if c in most_moved
    ]
    hidden = len(before) - len(most_moved)
    return aligned(rows) + [f"and {hidden:,} classes that moved less"] * bool(hidden)


def notes(warnings: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        100, "note".ljust(13), " " * 13, break_on_hyphens=False, break_long_words=False
    )
    return [wrapper.fill(warning) for warning in warnings]

"""What `evaluate` and `tradeoff` print."""

from distcal.api.evaluation import Evaluation
from distcal.api.tradeoff import Tradeoff
from distcal.cli import layout
from distcal.report import wording
from distcal.report.wording import percent, score


def describe_evaluation(found: Evaluation) -> str:
    labelled = f" ({found.labelled_rows:,} labelled)" if found.options["label"] else ""
    rows = [["", *map(wording.name, found.sets)]] + [
        [figure.title, *map(figure.of, found.sets.values())]
        for figure in wording.measured(found.sets)
    ]
    heading = f"{found.rows:,} rows{labelled}, {len(found.classes):,} classes"
    return _laid_out(heading, rows, found.warnings)


def describe_tradeoff(found: Tradeoff) -> str:
    rows = [
        ["", "spread", "distance", "pairs", "now", "top", "largest", "Brier", ""],
        ["", "kept", "moved", "kept", "tied", "overlap", "reversal", "score", "status"],
    ] + [
        [
            wording.choice(choice.order, choice.setting) + " *" * (not choice.transfers),
            percent(choice.spread_kept),
            score(choice.distance),
            *map(percent, (choice.pairs_kept, choice.pairs_tied, choice.top_overlap)),
            *map(score, (choice.largest_reversal, choice.brier)),
            choice.status,
        ]
        for choice in found.choices
    ]
    heading = f"{found.rows:,} rows, each choice solved to a gap of {found.options['gap']:g}"
    if found.input_brier is None:
        rows = [row[:-2] + row[-1:] for row in rows]
    else:
        heading += f". The scores' own Brier score is {score(found.input_brier)}."
    return _laid_out(heading, rows, found.warnings)


def _laid_out(heading: str, rows: list[list[str]], warnings: list[str]) -> str:
    blocks = [heading], layout.aligned(rows), layout.notes(warnings)
    return "\n\n".join(map("\n".join, blocks)).rstrip()

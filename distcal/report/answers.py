"""A run's first screen, for a reader who knows neither statistics nor the flags."""

from collections.abc import Mapping
from typing import Any

from distcal.notes import Code
from distcal.report import wording
from distcal.report.wording import error, in_words, name, percent, points

Fields = Mapping[str, Any]

_MOST_NAMED = 5
_ALTERATIONS: dict[Code, str] = {
    "targets_rescaled": "Some totals did not add up to their rows, so their proportions were used.",
    "totals_blank": "Some totals were blank, so nothing was asked of them.",
    "targets_unused": "Part of the totals' file was not used.",
    "uncertainty_unused": "Margins of error were not used: the totals were taken as exact.",
    "rows_repaired": "The probabilities had been rounded, and were mended to add up to 100%.",
}
_CAUTIONS: dict[Code, str] = {
    "low_spread": "The result tells rows apart less well than the probabilities did.",
    "flattened": "Some rows now have nearly the same result, whatever they had before.",
    "zeros_raised": "Some outcomes that had been ruled out are now possible.",
}


def answers(summary: Fields) -> dict[str, list[str]]:
    return {
        "What was asked": [" ".join(_asked(summary))],
        "Was it met?": [" ".join(_met(summary))],
        "Which order was kept": _orders(summary),
        "What was altered or left out": _alterations(summary) or ["Nothing."],
    }


def _asked(summary: Fields) -> list[str]:
    options, classes = summary["options"], list(map(name, summary["totals_before"]))
    subject = f"of {len(classes):,} classes" if classes[_MOST_NAMED:] else f"of {in_words(classes)}"
    subject = f"of {classes[0]}" if options["score"] else subject
    sources = summary["margins"] or [{"by": _columns(summary)}]
    levels = [_each(own["by"], summary) or "the whole table" for own in sources]
    sentences = [
        f"Adjust the probabilities {subject} in {summary['rows']:,} rows, so that they add up to "
        f"the known totals for {in_words(list(dict.fromkeys(levels)))}."
    ]
    if options["each"]:
        sentences.append(f"Do that for each {in_words(list(map(name, options['each'])))}.")
    if summary["assigned"]:
        what = "a 1 or a 0" if options["score"] else "one class"
        column = name(summary["assigned"]["column"])
        sentences.append(f"Then give each row {what}, in the column {column}.")
    return sentences


def _met(summary: Fields) -> list[str]:
    if summary["max_share_error"] > summary["allowed_error"]:
        sentences = [f"No. A total is missed by {points(summary['max_share_error'])}."]
    elif summary["status"] == "flattened":
        sentences = ["The totals are met, but only by making the rows nearly alike."]
    elif summary["status"] != "converged":
        sentences = ["Not fully. The totals are met, but a check under Guarantees is not."]
    else:
        but = ", but for the changes below" * bool(wording.are_changed(summary))
        sentences = [f"Yes{but}. That was checked on every row."]
    if assigned := summary["assigned"]:
        unit = " of the weight" if summary["options"]["weight"] else ""
        miss = f"to within {error(assigned['max_error'])}{unit}"
        sentences.append(
            f"Counting by {name(assigned['column'])} gives every total "
            f"{miss if assigned['max_error'] else 'exactly'}."
        )
    sentences += [words for code, words in _CAUTIONS.items() if code in summary["warning_codes"]]
    if summary["output"] is None and summary["status"] != "converged":
        sentences.append("No table was written. This page shows the one that the run had reached.")
    return sentences


def _orders(summary: Fields) -> list[str]:
    meanings = {
        "strict": "strict order: no row overtook one that had been more likely.",
        "bands": f"the order between {wording.bands(summary):,} bands, from least to most likely. "
        "Rows of one band may have changed places.",
        "slack": f"their order, but for slips of up to {summary['options']['slack']} at each step.",
        "none": "no promised order, and may have changed places.",
    }
    lines = []
    for promise, faults in summary["order_violations_by_promise"].items():
        share = summary["order_shares"][promise]
        rows = "All rows" if share == 1 else f"{percent(share)} of the rows"
        if faults and promise != "none":
            lines.append(f"{rows} were to keep an order, but {faults:,} values break it.")
        else:
            lines.append(f"{rows} kept {meanings[promise]}")
    if (columns := _columns(summary)) and set(summary["order_violations_by_promise"]) != {"none"}:
        lines.append(f"Rows are compared only within one {in_words(list(map(name, columns)))}.")
    return lines


def _alterations(summary: Fields) -> list[str]:
    lines = []
    if skipped := summary["skipped_rows"]:
        lines.append(f"Faulty rows, which have no result: {skipped:,}.")
    for own in summary["unmatched"]:
        source = _source(own)
        if own["dropped_total"]:
            lines.append(
                f"{own['dropped_total']:,.10g} of the counts in {source} "
                f"({percent(own['dropped_share'])}) were left out, as no rows could hold them."
            )
        elif own["dropped_levels"]:
            lines.append(f"Left out of {source}, having no rows: {_places(own['dropped_levels'])}.")
        if own["free_levels"]:
            fate = "follow any other totals" if summary["margins"][1:] else "were left as they were"
            lines.append(
                f"{source} has no figures for {own['free_rows']:,} rows in "
                f"{_places(own['free_levels'])}. They {fate}."
            )
    for own in summary["margins"]:
        causes = {
            "moved": "to agree with the other totals",
            "restated": "since its smaller places count something other than rows, such as votes",
        }
        lines += [
            f"The shares in {_source(own)} were changed by up to {points(own[field])}, {cause}."
            for field, cause in causes.items()
            if wording.altered({field: own[field]})
        ]
    return lines + [w for code, w in _ALTERATIONS.items() if code in summary["warning_codes"]]


def _columns(summary: Fields) -> list[str]:
    return list(summary["strata"][0]["stratum"]) if summary["strata"] else []


def _each(by: list[str], summary: Fields) -> str:
    own = by[len(summary["options"]["each"] or ()) :]
    return f"each {' × '.join(map(name, own))}" if own else ""


def _source(record: Fields) -> str:
    return name(record["source"]).replace("`", "")


def _places(count: int) -> str:
    return f"{count:,} place{'s' * (count != 1)}"

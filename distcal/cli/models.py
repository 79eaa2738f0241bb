"""The commands `fit`, `apply` and `estimate-targets`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from distcal.cli import flags, writing
from distcal.cli.watch import watching
from distcal.defaults import CalibratorName, PriorMethod
from distcal.options import MissingStrata
from distcal.storage.paths import shown

if TYPE_CHECKING:
    from distcal.applying.job import Applied

_table_and_cluster = flags.group(flags.table, flags.cluster, flags.partitions)


def _parameters(
    context: click.Context, flag: click.Parameter, settings: Sequence[str]
) -> dict[str, Any]:
    pairs = (setting.partition("=") for setting in settings)
    return {key.strip().replace("-", "_"): _number_or_text(text.strip()) for key, _, text in pairs}


def _number_or_text(text: str) -> int | float | str:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    return text


@click.command()
@click.argument("input")
@click.option("--label", required=True, metavar="COL", help="The true class, or empty if unknown.")
@click.option(
    "--method",
    required=True,
    type=click.Choice(get_args(CalibratorName)),
    metavar="NAME",
    help=f"One of {', '.join(get_args(CalibratorName))}.",
)
@click.option("--model", required=True, metavar="FILE", help="The JSON file to write.")
@click.option("--overwrite", is_flag=True, help="Replace an existing model.")
@click.option(
    "--parameter",
    "parameters",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parameters,
    help="A setting of the method, such as bins=20. May be repeated.",
)
@click.option("--features-prefix", metavar="PREFIX", help="Of the features, for gc-ts and gc-ets.")
@click.option(
    "--holdout",
    metavar="COL=VALUE",
    help="The rows that fit each group; the rest learn the groups.  [default: a seeded half]",
)
@_table_and_cluster
def fit_command(**arguments: Any) -> None:
    """Fit a calibrator to the labelled rows of INPUT.

    Exits 2, and writes nothing, if those rows cannot support the method.
    """
    from distcal.api.fit import fit
    from distcal.cli import closing

    with watching() as progress:
        model = fit(**arguments, progress=progress)
    features = f", {len(model.features):,} features" if model.features else ""
    lines = [f"fitted: {model.method}, {len(model.classes)} classes{features}"]
    if temperature := getattr(model.calibrator, "temperature_", None):
        lines.append(f"temperature  {temperature:.4g}")
    lines += [*closing.notes(model.notes), f"model        {shown(arguments['model'])}"]
    click.echo("\n".join(lines))


@click.command()
@click.argument("input")
@click.option(
    "--model", required=True, metavar="FILE", help="What `fit` or `run --save-model` wrote."
)
@writing.options
@flags.assign
@flags.option(
    "--missing-strata",
    "A stratum or level that a saved map has not seen: stop, or give it no factor.",
    type=click.Choice(get_args(MissingStrata)),
)
@_table_and_cluster
@click.pass_context
def apply_command(context: click.Context, /, **arguments: Any) -> None:
    """Add a model's probabilities to INPUT, a table of any size.

    A map that `run --save-model` wrote reads INPUT as its run did, unless a flag says otherwise.

    To meet totals after a fitted calibrator, give `distcal run` OUT, with --input-prefix q_ and
    another --output-prefix.
    """
    from distcal.api.apply import apply
    from distcal.cli import closing

    given = {
        name: value
        for name, value in arguments.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    with watching() as progress:
        done = apply(**given, progress=progress)
    where = "on Dask" if done.engine == "dask" else "in process"
    method = done.method if done.margins is None else "saved map"
    lines = [
        f"applied: {done.rows:,} rows, {method} {where}, {done.seconds:.1f} s",
        *_totals(done.totals_before, done.totals_after, "after"),
        *_placement(done),
        *closing.assignment(done.assigned),
        *closing.notes(done.warnings),
        f"output       {done.output}",
    ]
    writing.conclude("\n".join(lines), arguments["summary"], done.to_json)


@click.command()
@click.argument("input")
@click.option("--output", required=True, metavar="FILE.csv", help="The class,total file to write.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output.")
@click.option("--labelled", metavar="TABLE", help="Rows with labels, scored by the same model.")
@click.option("--label", metavar="COL", help="The true class, in the labelled table.")
@click.option("--method", type=click.Choice(get_args(PriorMethod)), help="[default: em]")
@click.option("--model", metavar="FILE", help="A fitted em or bbse, in place of --labelled.")
@_table_and_cluster
def estimate_targets_command(**arguments: Any) -> None:
    """Estimate the class totals of INPUT, for `distcal run --targets`.

    Both methods assume that INPUT differs from the labelled rows only in its class shares.
    """
    from distcal.api.estimate_targets import estimate_targets
    from distcal.cli import closing

    with watching() as progress:
        found = estimate_targets(**arguments, progress=progress)
    lines = [
        f"estimated: {found.rows:,} rows, {found.method}",
        *_totals(found.totals_before, found.totals, "estimate"),
        *closing.notes(found.warnings),
        f"targets      {shown(arguments['output'])}",
    ]
    click.echo("\n".join(lines))


def _placement(done: "Applied") -> list[str]:
    """How a saved map's results stand to its targets and its order."""
    from distcal.report.wording import name, points

    if done.margins is None:
        return []
    lines: list[str] = []
    for margin in done.margins:
        subject = ",".join(margin["by"]) or "overall"
        level = ",".join(map(name, margin["worst_level"].values()))
        mean = f", {points(margin['mean_share_error'])} on average" * (margin["levels"] > 1)
        where = name(margin["worst_class"]) + f" in {level}" * bool(level)
        worst = f"{points(margin['max_share_error'])} ({where})"
        met = margin["max_share_error"] < 1e-8
        finding = "shares are met" if met else f"shares are off by up to {worst}{mean}"
        lines.append(f"{'' if lines else 'targets':13}{subject}: {finding}")
    order = "not promised, as the run raked"
    if done.out_of_order_rows:
        order = (
            f"{done.out_of_order_rows:,} rows could not take their place, and overtake solved rows "
            f"by up to {done.largest_overtaking:.2g}"
        )
    elif done.out_of_order_rows == 0:
        order = "every row took its place"
    unseen = f"unseen       {done.unseen_rows:,} rows in {done.unseen_cells:,} cells"
    return [*lines, f"order        {order}", *[unseen] * bool(done.unseen_rows)]


def _totals(before: dict[str, float], after: dict[str, float], heading: str) -> list[str]:
    from distcal.cli import closing

    return ["", *closing.class_totals({"scores": before, heading: after}), ""]


COMMANDS: list[click.Command] = [fit_command, apply_command, estimate_targets_command]

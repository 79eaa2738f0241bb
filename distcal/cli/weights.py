"""The command `weights`."""

import sys
from typing import Any, get_args

import click

import distcal
from distcal.cli import flags, writing
from distcal.cli.watch import watching
from distcal.storage.paths import shown
from distcal.weighting.method import (
    PREFIX,
    OnMissing,
    ReplicateKind,
    ReplicateScheme,
    WeightingMethod,
    as_scale,
)


class _Scale(click.types.FloatParamType):
    """A number, or a fraction."""

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        return as_scale(value)


def _choice(flag: str, kind: Any, help: str) -> flags.Decorator:
    return click.option(flag, type=click.Choice(get_args(kind)), help=help)


def _column(flag: str, help: str, **settings: Any) -> flags.Decorator:
    return click.option(flag, metavar="COL", help=help, **settings)


@click.command()
@click.argument("input")
@writing.options
@flags.reuse
@click.option("--keep-unconverged", is_flag=True, help="Write OUT whatever the status.")
@click.option("--report", metavar="FILE.html", help="Write a page that shows the result.")
@flags.margins
@click.option("--population", metavar="FILE", help="A census or reference sample, as rows.")
@_column("--population-weight", "Its weights. By default, each row is 1.")
@click.option(
    "--match",
    multiple=True,
    metavar="COLS",
    help="A margin to count there: age, or age,sex, or income:total. Repeat it.",
)
@flags.option("--weight", "The starting weights. By default, all are equal.", metavar="COL")
@flags.option("--by", "Weight each of these strata alone.", metavar="COL,COL", callback=flags.names)
@flags.option(
    "--each",
    "Weight each wave alone, to the same margins.",
    metavar="COL,COL",
    callback=flags.names,
)
@_choice(
    "--on-missing",
    OnMissing,
    "Meet a margin's shares among those who answered, or take the others for bad rows.  [default: "
    "rake; refuse with --on-bad-row skip]",
)
@_column("--household", "Rows with the same value share a factor.")
@click.option(
    "--household-margin", multiple=True, metavar="COLS=FILE", help="Totals that count households."
)
@_choice(
    "--method", WeightingMethod, "How factors are formed.  [default: raking; logit with --bounds]"
)
@click.option(
    "--bounds",
    metavar="LOW,HIGH",
    help="On each weight over its starting weight, or over the mean weight with no --weight.",
)
@click.option("--weight-bounds", metavar="LOW,HIGH", help="On each weight itself.")
@click.option(
    "--replicates", multiple=True, metavar="PATTERN", help="The table's replicates, such as 'rw_*'."
)
@_choice("--replicate-kind", ReplicateKind, "What they hold.  [default: weights, which is checked]")
@click.option(
    "--replicate-scale",
    type=_Scale(),
    metavar="S",
    help="The variance over their sum of squares, such as 4/80.",
)
@_choice("--make-replicates", ReplicateScheme, "Make replicates from the design instead.")
@_column("--psu", "The primary sampling units.  [default: households, or else rows]")
@_column("--design-strata", "The strata in which they were drawn.")
@click.option(
    "--replicate-count",
    type=int,
    metavar="N",
    help="How many to make.  [default: 200; for a jackknife, one for each of up to 2,000 PSUs]",
)
@flags.option("--seed", "Seeds the replicates.", metavar="N")
@_column(
    "--estimate",
    "Its mean or shares, and totals, with standard errors. COL:shares takes numbers for levels. "
    "Repeat it.",
    multiple=True,
)
@click.option(
    "--estimate-by", metavar="COL,COL", callback=flags.names, help="In these groups as well."
)
@flags.option("--rescale-targets", "Scale later margins to the first one's sum.", is_flag=True)
@flags.option("--tol", "The largest error in a total, as a part of it.", metavar="E")
@click.option(
    "--output-prefix",
    default=PREFIX,
    show_default=True,
    metavar="PREFIX",
    help="The results are PREFIXweight, and PREFIXNAME for each replicate.",
)
@flags.reading
@flags.cluster
@flags.sizing
def weights_command(**arguments: Any) -> None:
    """Weight the rows of INPUT, a survey, so that they add up to known margins.

    A margin's file has its columns and then total or share. A file for --margins has
    variable,level,total, with a blank level for the total of a numeric column.

    Exits 0 if converged, 2 on bad input or margins that cannot be met, 3 if --tol was missed, 4 on
    negative weights, and 5 if the cluster or the storage was lost.
    """
    from distcal.cli.closing_weights import describe_weights

    with watching() as progress:
        summary = distcal.weights(**arguments, progress=progress)
    lines = describe_weights(summary)
    if report := arguments["report"]:
        lines += f"\nreport       {shown(report)}"
    writing.conclude(lines, arguments["summary"], summary.to_json)
    sys.exit(summary.exit_status)


COMMANDS = [weights_command]

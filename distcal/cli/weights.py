"""The command `weights`."""

import sys
from typing import Any, get_args

import click

import distcal
from distcal.cli import flags, writing
from distcal.cli.watch import watching
from distcal.storage.paths import shown
from distcal.weighting.method import PREFIX, WeightingMethod


@click.command()
@click.argument("input")
@writing.options
@flags.reuse
@click.option("--keep-unconverged", is_flag=True, help="Write OUT whatever the status.")
@click.option("--report", metavar="FILE.html", help="Write a page that shows the result.")
@flags.margins
@flags.option("--weight", "The starting weights. By default, all are equal.", metavar="COL")
@flags.option("--by", "Weight each of these strata alone.", metavar="COL,COL", callback=flags.names)
@click.option(
    "--method",
    type=click.Choice(get_args(WeightingMethod)),
    help="How factors are formed.  [default: raking; logit with --bounds]",
)
@click.option(
    "--bounds",
    metavar="LOW,HIGH",
    help="On each weight over its starting weight, or over the mean weight with no --weight.",
)
@click.option(
    "--replicates",
    multiple=True,
    metavar="PATTERN",
    help="Whole replicate weights, such as 'rw_*'.",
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

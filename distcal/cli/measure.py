"""The commands `evaluate` and `tradeoff`."""

from typing import Any, get_args

import click

import distcal
from distcal.cli import flags
from distcal.cli.watch import watching
from distcal.defaults import BINS, TOP, TRADEOFF_GAP, TRADEOFF_TOL
from distcal.options import Ties

_label = click.option("--label", metavar="COL", help="The true class, where it is known.")
_top = click.option(
    "--top",
    default=TOP,
    show_default=True,
    metavar="SHARE",
    help="The part of each class's rows whose overlap is measured.",
)
_report = flags.group(
    click.option("--report", metavar="FILE.html", help="Write a page that shows the result."),
    click.option("--overwrite", is_flag=True, help="Replace an existing output or report."),
)


def _groups(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
    return [flags.names(context, flag, text) for text in texts]


def _tried(name: str, kind: Any, metavar: str, default: str) -> flags.Decorator:
    def numbers(context: click.Context, flag: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        items = [] if text.strip() in ("", "none") else text.split(",")
        return [kind.convert(item, flag, context) for item in items]

    help = f"Values of --{name} to try, or none.  [default: {default}]"
    return click.option(f"--try-{name}", metavar=metavar, callback=numbers, help=help)


@click.command()
@click.argument("input")
@click.argument("others", nargs=-1, metavar="[TABLE]...")
@click.option(
    "--compare",
    metavar="PREFIX,PREFIX",
    callback=flags.names,
    help="The columns to compare with the scores, in any table.  [default: --output-prefix]",
)
@_label
@click.option(
    "--group",
    multiple=True,
    metavar="COL,COL",
    callback=_groups,
    help="Measure calibration within these columns' levels. Repeat it to average over groupings.",
)
@flags.targets
@flags.option("--tol", "The error in a sum that a report accepts.", metavar="E")
@click.option("--bins", default=BINS, show_default=True, metavar="B", help="For ECE and MCE.")
@_top
@click.option(
    "--no-ranks",
    "ranks",
    flag_value=False,
    default=True,
    help="Leave out AUC, pairs kept and overlap, which need sorts.",
)
@click.option(
    "--sample-rows",
    type=int,
    metavar="N",
    help="Above this, those come from a sample.  [default: 250,000, fewer above 16 classes]",
)
@click.option("--output", metavar="FILE.json", help="Write every figure, for each class too.")
@_report
@flags.table
@flags.cluster
@flags.partitions
def evaluate_command(**arguments: Any) -> None:
    """Measure INPUT's scores, and compare other columns with them.

    Those may be in INPUT, as a run's results are, or in each further TABLE of the same rows.
    """
    from distcal.cli.closing import describe_evaluation

    with watching() as progress:
        found = distcal.evaluate(**arguments, progress=progress)
    click.echo(describe_evaluation(found))


@click.command()
@click.argument("input")
@flags.targets
@_label
@_tried("bands", click.INT, "K,K", "100,20,5; under KL, 20,10,5")
@_tried("slack", click.FLOAT, "EPS,EPS", "three, scaled to the table")
@_tried("penalty", click.FLOAT, "LAMBDA,LAMBDA", "three, scaled to the table")
@_top
@click.option(
    "--sample-rows",
    type=int,
    metavar="N",
    help="Above this, a sample is solved.  [default: 100,000 / classes]",
)
@click.option("--output", metavar="FILE.csv", help="Write the table.")
@_report
@flags.table
@flags.option("--ties", "Equal scores, as for run.", type=click.Choice(get_args(Ties)))
@click.option("--gap", default=TRADEOFF_GAP, show_default=True, metavar="G", help="For each solve.")
@click.option("--tol", default=TRADEOFF_TOL, show_default=True, metavar="E", help="For each solve.")
@flags.option(
    "--max-iter", "The most sweeps, for each solve. At the default, KL stops sooner.", metavar="K"
)
@flags.cluster
@flags.partitions
def tradeoff_command(**arguments: Any) -> None:
    """Show what strict order costs on INPUT, what each other choice gives, and which to use."""
    from distcal.cli.closing import describe_tradeoff

    with watching() as progress:
        found = distcal.tradeoff(**arguments, progress=progress)
    click.echo(describe_tradeoff(found))


COMMANDS = [evaluate_command, tradeoff_command]

"""The commands `run` and `verify`."""

import sys
from typing import Any

import click

from distcal.api.run import plan, run
from distcal.api.verify import verify
from distcal.cli import flags
from distcal.cli.closing import describe_plan, describe_run, describe_verification
from distcal.cli.watch import watching
from distcal.storage.journals import Store
from distcal.storage.paths import shown


@click.command()
@click.argument("input")
@click.option("--output", required=True, metavar="OUT", help="FILE.parquet, FILE.csv or a folder.")
@click.option("--summary", metavar="FILE", help="Where the JSON summary goes, if not with OUT.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output.")
@flags.reuse
@click.option("--keep-unconverged", is_flag=True, help="Write OUT whatever the status.")
@click.option("--dry-run", is_flag=True, help="Check the input, print the plan, and stop.")
@click.option("--checkpoint", metavar="DIR", help="Save progress here, and resume from it.")
@click.option(
    "--checkpoint-every",
    default=Store.seconds_between_saves,
    show_default=True,
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Between saves of a table that is solved as one task.",
)
@click.option("--report", metavar="FILE.html", help="Write a page that shows the result.")
@click.option("--label", metavar="COL", help="The true class, for the report.")
@flags.targets
@flags.table
@flags.order
@flags.relaxation
@flags.solver
@flags.cluster
@flags.partitions
def run_command(dry_run: bool, **arguments: Any) -> None:
    """Calibrate INPUT, a Parquet, CSV, xlsx, Stata or SPSS table.

    Exits 0 if converged, 2 on bad input, 3 at the iteration limit, 4 if flattened, and 5 if the
    cluster or the storage was lost.
    """
    if not dry_run:
        sys.exit(run_and_describe(**arguments))
    del arguments["keep_unconverged"], arguments["checkpoint_every"]
    with watching() as progress:
        planned = plan(**arguments, progress=progress)
    click.echo(describe_plan(planned))


@click.command()
@click.argument("output", metavar="OUT")
@click.option(
    "--summary", metavar="FILE", help="The run's, for --on-flatten, if it is not with OUT."
)
@flags.targets
@flags.table
@flags.order
@flags.relaxation
@flags.cluster
@flags.partitions
def verify_command(**arguments: Any) -> None:
    """Measure a written table's guarantees afresh. Exits 1 if one is broken."""
    with watching() as progress:
        found = verify(**arguments, progress=progress)
    may_be_raked = arguments["on_flatten"] == "rake" and arguments["method"] != "rake"
    click.echo(describe_verification(found, may_be_raked))
    sys.exit(0 if found.holds else 1)


def run_and_describe(**arguments: Any) -> int:
    with watching() as progress:
        summary = run(**arguments, progress=progress)
    click.echo(describe_run(summary))
    if report := arguments.get("report"):
        click.echo(f"report       {shown(report)}")
    return summary.exit_status


COMMANDS = [run_command, verify_command]

"""The commands `run` and `verify`."""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

import distcal
from distcal.cli import flags, writing
from distcal.cli.watch import watching
from distcal.defaults import SECONDS_BETWEEN_SAVES
from distcal.storage.paths import shown


@click.command()
@click.argument("input")
@writing.options
@flags.reuse
@click.option("--keep-unconverged", is_flag=True, help="Write OUT whatever the status.")
@click.option("--dry-run", is_flag=True, help="Check the input, print the plan, and stop.")
@click.option("--checkpoint", metavar="DIR", help="Save progress here, and resume from it.")
@click.option(
    "--checkpoint-every",
    default=SECONDS_BETWEEN_SAVES,
    show_default=True,
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Between saves of a table that is solved as one task.",
)
@click.option(
    "--save-model", metavar="FILE", help="Store the map, for `distcal apply` on new rows."
)
@click.option("--report", metavar="FILE.html", help="Write a page that shows the result.")
@click.option("--label", metavar="COL", help="The true class, for the report.")
@flags.targets
@flags.assign
@flags.table
@flags.order
@flags.relaxation
@flags.solver
@flags.cluster
@flags.partitions
def run_command(dry_run: bool, **arguments: Any) -> None:
    """Calibrate INPUT, a Parquet, CSV, xlsx, Stata or SPSS table, or a quoted glob.

    Exits 0 if converged, 2 on bad input, 3 at the iteration limit, 4 if flattened, and 5 if the
    cluster or the storage was lost.
    """
    from distcal.cli.closing import describe_plan

    if not dry_run:
        sys.exit(run_and_describe(**arguments))
    del arguments["checkpoint_every"]
    with watching() as progress:
        planned = distcal.plan(**arguments, progress=progress)
    record = json.dumps(asdict(planned), indent=2) + "\n"
    writing.conclude(describe_plan(planned), arguments["summary"], lambda: record)


@click.command()
@click.argument("output", metavar="OUT")
@click.option("--summary", metavar="FILE", help="The run's, if it is not with a CSV output.")
@flags.targets
@flags.assign
@flags.table
@flags.order
@flags.relaxation
@flags.cluster
@flags.partitions
def verify_command(**arguments: Any) -> None:
    """Measure a written table's guarantees afresh. Exits 1 if one is broken."""
    from distcal.cli.closing import describe_verification

    with watching() as progress:
        found = distcal.verify(**arguments, progress=progress)
    click.echo(describe_verification(found))
    sys.exit(0 if found.holds else 1)


def run_and_describe(**arguments: Any) -> int:
    from distcal.cli.closing import describe_run

    with watching() as progress:
        summary = distcal.run(**arguments, progress=progress)
    lines = describe_run(summary)
    if (model := arguments.get("save_model")) and (found := summary.saved_map):
        errors = f"{found['largest_error']:.2g} at most, {found['rms_error']:.2g} root mean square"
        lines += f"\nmodel        {shown(model)}, which misses these results by {errors}"
    if report := arguments.get("report"):
        lines += f"\nreport       {shown(report)}"
    writing.conclude(lines, arguments.get("summary"), summary.to_json)
    return summary.exit_status


COMMANDS = [run_command, verify_command]

"""The `distcal` command."""

import logging
import shutil
import signal
import sys
import tempfile
from importlib import resources
from pathlib import Path
from types import FrameType
from typing import Any

import click

import distcal
from distcal.cli import flags
from distcal.cli.closing import describe_plan, describe_run, describe_verification
from distcal.cli.watch import watching
from distcal.engines.store import Store

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DEMO_TABLE, _DEMO_TARGETS = "anes96.csv", "anes96.targets.csv"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(distcal.__version__, prog_name="distcal")
def commands() -> None:
    """Move class probabilities to known totals, keeping the order within every class."""


@commands.command()
@click.argument("input")
@click.option("--output", required=True, metavar="OUT", help="FILE.parquet, FILE.csv or a folder.")
@click.option("--summary", metavar="FILE", help="Where the JSON summary goes, if not with OUT.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output.")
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
@flags.table
@flags.solver
@flags.cluster
@flags.partitions
def run(dry_run: bool, **arguments: Any) -> None:
    """Calibrate INPUT, a Parquet file or folder, or a CSV file.

    Exits 0 if converged, 2 on bad input, 3 at the iteration limit, 4 if flattened, and 5 if the
    cluster or the storage was lost.
    """
    if not dry_run:
        sys.exit(_run(**arguments))
    del arguments["keep_unconverged"], arguments["checkpoint_every"]
    with watching() as progress:
        plan = distcal.plan(**arguments, progress=progress)
    click.echo(describe_plan(plan))


@commands.command()
@click.argument("output", metavar="OUT")
@flags.table
@flags.cluster
@flags.partitions
def verify(**arguments: Any) -> None:
    """Measure a written table's guarantees afresh. Exits 1 if one is broken."""
    with watching() as progress:
        found = distcal.verify(**arguments, progress=progress)
    click.echo(describe_verification(found))
    sys.exit(0 if found.holds else 1)


@commands.command()
@click.argument("folder")
@click.option("--rows", type=int, required=True, metavar="N", help="How many rows.")
@click.option("--classes", default=4, show_default=True, metavar="J", help="How many classes.")
@click.option("--distinct", type=int, metavar="K", help="Draw every row from K distinct ones.")
@click.option("--strata", type=int, metavar="S", help="Add a `stratum` column of S equal strata.")
@click.option("--weights", is_flag=True, help="Add a `weight` column.")
@click.option(
    "--seed", default=0, show_default=True, metavar="N", help="The same seed, the same bytes."
)
@flags.cluster
def synth(**arguments: Any) -> None:
    """Write a seeded table and its targets into the new FOLDER, to size a cluster."""
    table, targets = distcal.synth(**arguments)
    extra = " --by stratum" * bool(arguments["strata"]) + " --weight weight" * arguments["weights"]
    click.echo(f"Wrote {arguments['rows']:,} rows. To calibrate them:")
    click.echo(
        f"distcal run {table} --targets {targets}{extra} --output {table.with_name('output')}"
    )


@commands.command()
@click.option(
    "--keep",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Leave the input, targets and output in this new folder.",
)
def demo(keep: Path | None) -> None:
    """Run the main job on a small real table, on a local Dask cluster."""
    if keep is not None and keep.exists():
        raise distcal.InputError(f"{keep} exists. Give --keep a new folder.")
    click.echo(
        "Party identification in the 1996 American National Election Study. A model fitted on\n"
        "college graduates scores everyone else, and misses their totals. distcal corrects that.\n"
    )
    with tempfile.TemporaryDirectory(prefix="distcal-demo-") as temporary:
        folder = keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in (_DEMO_TABLE, _DEMO_TARGETS):
            with resources.as_file(resources.files("distcal") / "demo" / name) as path:
                shutil.copyfile(path, folder / name)
        status = _run(
            input=folder / _DEMO_TABLE,
            targets=folder / _DEMO_TARGETS,
            output=folder / "calibrated.csv",
            workers=2,
        )
    if keep is None:
        click.echo("\nThose files were temporary. To look at them: distcal demo --keep DIR")
    sys.exit(status)


def _run(**arguments: Any) -> int:
    with watching() as progress:
        summary = distcal.run(**arguments, progress=progress)
    click.echo(describe_run(summary))
    return summary.exit_status


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind as an exit does, so that workers stop and partial files go."""
    for again in _SIGNALS:
        signal.signal(again, signal.SIG_IGN)  # A second one would cut the cleaning short.
    sys.exit(128 + number)


def main() -> None:
    # These log, with tracebacks, the same failures that distcal's own errors explain.
    for library in "distributed", "distributed.client", "tornado":
        logging.getLogger(library).setLevel(logging.CRITICAL)
    for number in _SIGNALS:
        signal.signal(number, _terminate)
    try:
        commands(prog_name="distcal")
    except distcal.DistcalError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)

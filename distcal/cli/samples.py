"""The commands that bring their own table: `synth` and `demo`."""

import os
import shutil
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import click

import distcal
from distcal.cli import flags
from distcal.cli.calibrate import run_and_describe
from distcal.errors import InputError
from distcal.storage.paths import shown

_DEMO_TABLE, _DEMO_TARGETS = "anes96.csv", "anes96.targets.csv"
_DEMO_REPORT = "distcal-demo.html"


@click.command()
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
def synth_command(**arguments: Any) -> None:
    """Write a seeded table and its targets into the new FOLDER, to size a cluster."""
    table, targets = distcal.synth(**arguments)
    extra = " --by stratum" * bool(arguments["strata"]) + " --weight weight" * arguments["weights"]
    click.echo(f"Wrote {arguments['rows']:,} rows. To calibrate them:")
    output = f"{shown(arguments['folder']).rstrip('/')}/output"
    click.echo(f"distcal run {shown(table)} --targets {shown(targets)}{extra} --output {output}")


@click.command()
@click.option(
    "--keep",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Leave the input, targets, output and report in this new folder.",
)
def demo(keep: Path | None) -> None:
    """Run the main job on a small real table, and write its report to distcal-demo.html."""
    if keep is not None and keep.exists():
        raise InputError(f"{keep} exists. Give --keep a new folder.")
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
        status = run_and_describe(
            input=folder / _DEMO_TABLE,
            targets=folder / _DEMO_TARGETS,
            output=folder / "calibrated.csv",
            report=(keep or (Path() if os.access(".", os.W_OK) else folder.parent)) / _DEMO_REPORT,
            label="label",
            overwrite=True,
            workers=2,
        )
        if status == 0:
            click.echo(_against_the_labels(folder))
    if keep is None:
        click.echo(
            "\nOpen the report in a browser. To keep the tables too: distcal demo --keep DIR"
        )
    sys.exit(status)


def _against_the_labels(folder: Path) -> str:
    import pandas as pd

    from distcal.metrics import measure

    table = pd.read_csv(folder / "calibrated.csv")
    p, q = table.filter(regex="^p_"), table.filter(regex="^q_")
    labels = p.columns.get_indexer(pd.Index("p_" + table["label"]))
    before, after = (measure(own.to_numpy(), labels) for own in (p, q))
    return (
        f"\nAgainst the respondents' own answers, the Brier score went from {before.brier:.3f} to "
        f"{after.brier:.3f},\nand the log loss from {before.nll:.3f} to {after.nll:.3f}."
    )


COMMANDS = [synth_command, demo]

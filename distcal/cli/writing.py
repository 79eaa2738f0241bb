"""The flags of a command that writes a table, and how it ends under `--summary -`."""

from collections.abc import Callable

import click

from distcal.cli.flags import group, names
from distcal.defaults import STDOUT

options = group(
    click.option(
        "--output", required=True, metavar="OUT", help="FILE.parquet, FILE.csv or a folder."
    ),
    click.option(
        "--partition-by",
        metavar="COL,COL",
        callback=names,
        help="Split OUT into Hive's key=value folders.",
    ),
    click.option(
        "--summary",
        metavar="FILE",
        help="Where the JSON summary goes, if not with OUT. - prints it.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing output."),
)


def conclude(lines: str, summary: str | None, as_json: Callable[[], str]) -> None:
    """Print a command's closing lines, and its JSON if `summary` asks for that."""
    click.echo(lines, err=summary == STDOUT)
    if summary == STDOUT:
        click.echo(as_json(), nl=False)

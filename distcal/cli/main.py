"""The `distcal` command."""

import logging
import signal
import sys
from types import FrameType

import click

import distcal
from distcal.cli import calibrate, measure, models, samples
from distcal.cli.configurable import Configurable
from distcal.cli.repeats import Commands

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(distcal.__version__, prog_name="distcal")
def commands() -> None:
    """Move class probabilities to known totals, keeping the order within every class."""


TABLE_COMMANDS = {
    str(command.name): command
    for module in (calibrate, measure, models)
    for command in module.COMMANDS
}
"""Those that read a table, and so take a job file."""

for _command in TABLE_COMMANDS.values():
    commands.add_command(Configurable(_command, TABLE_COMMANDS))
for _command in samples.COMMANDS:
    commands.add_command(_command)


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

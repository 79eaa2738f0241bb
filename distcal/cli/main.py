"""The `distcal` command.

Commands import their work inside their bodies, so that `--help` needs little more than Click.
"""

import copy
import logging
import signal
import sys
from collections import defaultdict
from types import FrameType

import click

from distcal.cli import deploying, samples
from distcal.cli.configurable import TABLE_COMMANDS, Configurable
from distcal.errors import DistcalError
from distcal.storage.paths import shown
from distcal.version import __version__

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Commands(click.Group):
    """A flag that is given twice keeps its last value, and a warning names the others."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _warn_of_repeats(command, words)
        return name, command, words


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="distcal")
def commands() -> None:
    """Move class probabilities to known totals, keeping the order within every class."""


_PLAIN = *samples.COMMANDS, *deploying.COMMANDS
for _command in *map(Configurable, TABLE_COMMANDS.values()), *_PLAIN:
    commands.add_command(_command)


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind as an exit does, so that workers stop and partial files go."""
    for again in _SIGNALS:
        signal.signal(again, signal.SIG_IGN)  # A second one would cut the cleaning short.
    sys.exit(128 + number)


def main() -> None:
    # Dask logs, with tracebacks, the same failures that distcal's own errors explain. Setting its
    # loggers' levels would not last, because it resets them when it is imported.
    logging.disable(logging.ERROR)
    for number in _SIGNALS:
        signal.signal(number, _terminate)
    try:
        commands(prog_name="distcal", windows_expand_args=False)
    except DistcalError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)


def _warn_of_repeats(command: click.Command, words: list[str]) -> None:
    for flag, (*earlier, last) in _values(command, words).items():
        if ignored := [repr(shown(value)) for value in dict.fromkeys(earlier) if value != last]:
            choice = f"Using {shown(last)!r}, and ignoring {', '.join(ignored)}."
            click.echo(f"Warning: {flag} was repeated. {choice}", err=True)


def _values(command: click.Command, words: list[str]) -> dict[str, list[str]]:
    """Collect every value given to each single-valued flag, by a parse in which all may repeat."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    copies = list(map(copy.copy, options))
    for option in copies:
        option.multiple = True
    trial = click.Command(None, params=[*copies])
    parser = trial.make_parser(click.Context(trial, resilient_parsing=True))
    found, _, _ = parser.parse_args(list(words))
    values = defaultdict(list)
    for option in options:
        for value in [] if option.is_flag else found.get(option.name or "", []):
            if not option.multiple:
                values[option.opts[0]].append(value)
            elif (option.metavar or "").endswith("=VALUE"):
                name, _, setting = value.partition("=")
                values[f"{option.opts[0]} {name.strip().replace('-', '_')}"].append(setting)
    return values

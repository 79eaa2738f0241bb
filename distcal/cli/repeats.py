"""A flag that is given twice. The last value wins, and a warning names the others."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import click

from distcal.storage import shown


class Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            for warning in _warnings(command, words):
                click.echo(f"Warning: {warning}", err=True)
        return name, command, words


def _warnings(command: click.Command, words: list[str]) -> Iterator[str]:
    for flag, (*earlier, last) in _values(command, words).items():
        if ignored := [repr(shown(value)) for value in dict.fromkeys(earlier) if value != last]:
            yield f"{flag} was repeated. Using {shown(last)!r}, and ignoring {', '.join(ignored)}."


def _values(command: click.Command, words: list[str]) -> dict[str, list[str]]:
    """Every value of each setting that holds only one, from a trial in which all may repeat."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    copies = list(map(copy.copy, options))
    for option in copies:
        option.multiple = True
    trial = click.Command(None, params=[*copies])
    found, _, _ = trial.make_parser(click.Context(trial, resilient_parsing=True)).parse_args(
        list(words)
    )
    values = defaultdict(list)
    for option in options:
        for value in [] if option.is_flag else found.get(option.name or "", []):
            if not option.multiple:
                values[option.opts[0]].append(value)
            elif "=" in (option.metavar or ""):
                name, _, setting = value.partition("=")
                values[f"{option.opts[0]} {name.strip().replace('-', '_')}"].append(setting)
    return values

"""Giving a command a job file: `--config`, and `read_job` for Python."""

from typing import Any

import click
from click.core import ParameterSource

from distcal.cli import calibrate, measure, models, weights
from distcal.cli.job_file import JobFile, parameters, without_rivals
from distcal.errors import InputError
from distcal.storage.paths import PathName

_CONFIG = click.Option(
    ["--config"], metavar="FILE", help="A TOML job file of these options. Flags override it."
)

TABLE_COMMANDS = {
    str(command.name): command
    for module in (calibrate, measure, models, weights)
    for command in module.COMMANDS
}
"""These commands read a table, and so take a job file."""


class Configurable(click.Command):
    """A command whose defaults come from a job file."""

    def __init__(self, plain: click.Command) -> None:
        params = [_CONFIG, *plain.params]
        super().__init__(plain.name, callback=plain.callback, params=params, help=plain.help)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given, job = self._given(ctx, args), None
        if "config" in given and not ctx.resilient_parsing:
            job = JobFile(given["config"], TABLE_COMMANDS)
            ctx.default_map = without_rivals(job.settings_for(self), given)
        try:
            rest = super().parse_args(ctx, args)
        except click.MissingParameter as error:
            if job is None or error.param is None:
                raise
            advice = f"Or set {error.param.name} in {job.name}, under [{self.name}]."
            raise click.MissingParameter(advice, ctx, error.param) from error
        except click.UsageError as error:
            if not error.message.startswith("Got unexpected extra argument"):
                raise
            advice = "If the shell expanded a glob, put it in quotes: 'in/*.parquet'."
            raise click.UsageError(f"{error.message}\n{advice}", ctx) from error
        if job is not None:
            job.require_spared(self, ctx.params)
        ctx.params.pop("config", None)
        return rest

    def _given(self, ctx: click.Context, args: list[str]) -> dict[str, Any]:
        """Find what the command line itself sets, by a trial parse that requires nothing."""
        trial = click.Context(self, parent=ctx.parent, resilient_parsing=True)
        super().parse_args(trial, list(args))
        return {
            name: value
            for name, value in trial.params.items()
            if trial.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }


def read_job(path: PathName, command: str = "run", /, **overrides: Any) -> dict[str, Any]:
    """Read the keywords that a job file gives a command: `distcal.run(**read_job("job.toml"))`.

    `overrides` act as flags do: `scheduler=` also drops the file's `workers`.
    """
    if command not in TABLE_COMMANDS:
        raise InputError(f"Job files serve {', '.join(TABLE_COMMANDS)}, and not {command!r}.")
    chosen = TABLE_COMMANDS[command]
    job = JobFile(path, TABLE_COMMANDS)
    known, context = parameters(chosen), click.Context(chosen)
    set_here = {name: value for name, value in overrides.items() if value is not None}
    keywords = {}
    for name, value in without_rivals(job.settings_for(chosen), set_here).items():
        try:
            keywords[name] = known[name].process_value(context, value)
        except click.BadParameter as error:
            raise InputError(f"{job.name}: {name}: {error.message}") from error
    job.require_spared(chosen, keywords | overrides)
    return keywords | overrides

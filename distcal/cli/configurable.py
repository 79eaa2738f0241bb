"""`--config`, which any command can be given."""

from collections.abc import Mapping
from typing import Any

import click
from click.core import ParameterSource

from distcal.cli.job_file import JobFile, without_rivals

_CONFIG = click.Option(
    ["--config"], metavar="FILE", help="A TOML job file of these options. Flags override it."
)


class Configurable(click.Command):
    """A command whose defaults come from a job file, which it shares with its `peers`."""

    def __init__(self, plain: click.Command, peers: Mapping[str, click.Command]) -> None:
        super().__init__(
            plain.name,
            context_settings=plain.context_settings,
            callback=plain.callback,
            params=[_CONFIG, *plain.params],
            help=plain.help,
            epilog=plain.epilog,
            short_help=plain.short_help,
        )
        self._peers = peers

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given, job = self._given(ctx, args), None
        if "config" in given and not ctx.resilient_parsing:
            job = JobFile.read(given["config"], self._peers)
            ctx.default_map = without_rivals(job.settings_for(self), given)
        try:
            rest = super().parse_args(ctx, args)
        except click.MissingParameter as error:
            if job is None or error.param is None:
                raise
            advice = f"Or set {error.param.name} in {job.name}, under [{self.name}]."
            raise click.MissingParameter(advice, ctx, error.param) from error
        if job is not None:
            job.require_spared(self, ctx.params)
        ctx.params.pop("config", None)
        return rest

    def _given(self, ctx: click.Context, args: list[str]) -> dict[str, Any]:
        """What the command line itself sets, from a trial that asks for nothing more."""
        trial = click.Context(self, parent=ctx.parent, resilient_parsing=True)
        super().parse_args(trial, list(args))
        return {
            name: value
            for name, value in trial.params.items()
            if trial.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }

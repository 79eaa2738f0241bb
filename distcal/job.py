"""`read_job`: a job file as keywords."""

from typing import Any

from distcal.errors import InputError
from distcal.storage import PathName, shown


def read_job(path: PathName, command: str = "run", /, **overrides: Any) -> dict[str, Any]:
    """The keywords that a job file gives a command: `distcal.run(**read_job("job.toml"))`.

    `overrides` act as flags do: `scheduler=` also drops the file's `workers`.
    """
    # The commands define the keys, and they import this package.
    import click

    from distcal.cli.job_file import JobFile, parameters, without_rivals
    from distcal.cli.main import TABLE_COMMANDS

    if command not in TABLE_COMMANDS:
        raise InputError(f"Job files serve {', '.join(TABLE_COMMANDS)}, and not {command!r}.")
    chosen = TABLE_COMMANDS[command]
    job = JobFile.read(path, TABLE_COMMANDS)
    known, context = parameters(chosen), click.Context(chosen)
    set_here = {name: value for name, value in overrides.items() if value is not None}
    keywords = {}
    for name, value in without_rivals(job.settings_for(chosen), set_here).items():
        try:
            keywords[name] = known[name].process_value(context, value)
        except click.BadParameter as error:
            raise InputError(f"{shown(path)}: {name}: {error.message}") from error
    job.require_spared(chosen, keywords | overrides)
    return keywords | overrides

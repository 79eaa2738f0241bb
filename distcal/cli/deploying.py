"""The commands that an image or a batch script calls: `warm` and `job`."""

from typing import cast

import click

import distcal
from distcal.cli.configurable import TABLE_COMMANDS
from distcal.cli.job_file import JobFile, parameters
from distcal.cli.watch import watching
from distcal.errors import InputError


@click.command()
def warm() -> None:
    """Compile now all that any job needs, so that none waits for it.

    The code is kept in NUMBA_CACHE_DIR, or else with the install, and may then be made read-only.
    It serves this kind of processor, or the kind that NUMBA_CPU_NAME names.
    """
    with watching() as progress:
        warmed = distcal.warm(progress=progress)
    done = f"compiled {warmed.compiled:,} kernels" if warmed.compiled else "nothing to compile"
    click.echo(f"warm: {done}\nprocessor    {warmed.processor}")
    for folder in warmed.read_only:
        click.echo(f"read-only    {folder}")
    click.echo(f"cache        {warmed.folder or 'none that can be written'}")


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("file")
@click.option(
    "--command",
    type=click.Choice(list(TABLE_COMMANDS)),
    help="Which to run, if FILE serves several.",
)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def job(context: click.Context, /, file: str, command: str | None, flags: tuple[str, ...]) -> None:
    """Run the command that the job file FILE is for, with any further FLAGS.

    That is `run` if FILE has an output for it, and otherwise the command that has a table there,
    such as [weights]. It gets --reuse if it has that flag, so that a retry is safe.
    """
    name, root = command or _command_for(JobFile(file, TABLE_COMMANDS)), context.find_root()
    reuse = ["--reuse"] * ("reuse" in parameters(TABLE_COMMANDS[name]))
    words = [name, "--config", file, *reuse, *flags]
    _, chosen, rest = cast(click.Group, root.command).resolve_command(root, words)
    assert chosen is not None
    with chosen.make_context(name, rest, parent=root) as inner:
        chosen.invoke(inner)


def _command_for(job: JobFile) -> str:
    names = [name for name in job.tables if name != "verify"]  # It checks what `run` wrote.
    if not names or "run" in names or "output" in job.shared:
        return "run"
    if len(names) > 1:
        raise InputError(
            f"{job.name} serves {' and '.join(names)}. Choose one, as in --command {names[0]}."
        )
    return names[0]


COMMANDS = [warm, job]

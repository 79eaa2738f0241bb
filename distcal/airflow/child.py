"""A distcal command in a process of its own, which a signal stops cleanly at any point."""

import shlex
import subprocess
from collections.abc import Callable, Mapping
from typing import NamedTuple

import click

from distcal.cli.configurable import TABLE_COMMANDS
from distcal.cli.job_file import Settings, parameters, require_known
from distcal.errors import InputError
from distcal.storage.paths import shown

_SECONDS_TO_CLEAN_UP = 30


def arguments(command: str, job: Settings) -> list[str]:
    """Build the command line for a job. Any value may be text, as a rendered template is."""
    known = parameters(TABLE_COMMANDS[command])
    require_known(job, known, f"distcal {command}")
    flags, positional = [], []
    for name, value in job.items():
        parameter = known[name]
        if isinstance(parameter, click.Argument):
            positional.append(str(value))
        elif isinstance(parameter, click.Option) and parameter.is_flag:
            if _truth(name, value) == bool(parameter.flag_value):
                flags.append(parameter.opts[0])
        else:
            items = value if isinstance(value, list | tuple) else [value]
            if isinstance(value, Mapping):
                items = [f"{key}={setting}" for key, setting in value.items()]
            words = items if parameter.multiple else [",".join(map(str, items))]
            flags += [f"{parameter.opts[0]}={word}" for word in words]
    return [command, *flags, "--", *positional]


def _truth(name: str, value: object) -> bool:
    try:
        return bool(click.BOOL.convert(str(value), None, None))
    except click.BadParameter as error:
        raise InputError(f"{name} must be True or False, not {value!r}.") from error


class Exit(NamedTuple):
    status: int
    """This is the exit status, or minus the signal that killed the process."""
    complaint: str
    """This is the command's own error message, if it gave one."""


class Child:
    """The child stays in this process group, so that Airflow's last resort, SIGKILL, reaches it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._stopped = False

    def run(self, python: str, words: list[str], log: Callable[[str], None]) -> Exit:
        command, complaint = [python, "-m", "distcal", *words], ""
        log(shlex.join(map(shown, command)))
        try:
            process = self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"python={python!r} cannot be run: {error.strerror}.") from error
        with process:
            try:
                if self._stopped:  # before there was a process to signal
                    process.terminate()
                for line in process.stdout or ():
                    log(line.rstrip())
                    if line.startswith("Error: "):
                        complaint = line.removeprefix("Error: ").rstrip()
                return Exit(process.wait(), complaint)
            except BaseException:  # Airflow raises its timeout here, from a signal handler.
                process.terminate()
                try:
                    process.communicate(timeout=_SECONDS_TO_CLEAN_UP)
                finally:
                    process.kill()
                raise

    def stop(self) -> None:
        """Ask the process to end. This returns at once, so a signal handler may call it."""
        self._stopped = True
        if self._process is not None:
            self._process.terminate()

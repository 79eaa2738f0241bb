"""Programs from outside Python's test environment, and shells that behave as a user's would."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
CHECKOUT = TESTS.parent


def activated(**more):
    """The environment of a user who has activated the one that runs the tests."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **{name: str(value) for name, value in more.items()}}


def absent(reason):
    """A developer may do without a tool or an oracle, and CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def oracle(module, minversion=None):
    """An independent implementation to compare with."""
    try:
        return pytest.importorskip(module, minversion)
    except pytest.skip.Exception as missing:
        reason = missing.msg
    return absent(reason)


def program(name):
    return shutil.which(name, path=activated()["PATH"]) or absent(f"{name} is not on the PATH")


def succeeds(command, **settings):
    settings = {"env": activated(), "stdin": subprocess.DEVNULL, **settings}
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@contextmanager
def with_descendants(command, **settings):
    """A process in a group of its own, all of which ends with the block."""
    with subprocess.Popen(command, start_new_session=True, **settings) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

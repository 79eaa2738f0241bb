"""Real processes on loopback: the distcal command, and a Dask cluster started as users do."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, Security

DISTCAL = [sys.executable, "-m", "distcal"]
_DASK = [sys.executable, "-m", "dask"]
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def distcal(line, cwd):
    return subprocess.run([*DISTCAL, *line.split()], cwd=cwd, capture_output=True, text=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@contextmanager
def started(command, **settings):
    with subprocess.Popen(command, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass
class DaskCluster:
    address: str
    scheduler: subprocess.Popen
    workers: list
    file: Path
    security: Security | None


@contextmanager
def dask_cluster(folder, workers=2, tls=None):
    """`tls` is the authority's certificate, and the certificate and key that it signed."""
    ca_file, cert, key = map(str, tls or [None] * 3)
    flags = ["--protocol", "tls", "--tls-ca-file", ca_file, "--tls-cert", cert, "--tls-key", key]
    common = [*_LOOPBACK, *flags] if tls else _LOOPBACK
    security = tls and Security(tls_ca_file=ca_file, tls_client_cert=cert, tls_client_key=key)
    announcement = folder / "scheduler.json"
    with ExitStack() as stack:
        log = stack.enter_context((folder / "dask.log").open("w"))

        def start(*arguments):
            # From the checkout, so that workers can import functions that tests define.
            settings = {"cwd": Path(__file__).parents[1], "stdout": log, "stderr": log}
            # A peer that was killed is given up on in 3 s, not 30.
            settings["env"] = {**os.environ, "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
            return stack.enter_context(started([*_DASK, *arguments, *common], **settings))

        scheduler = start("scheduler", "--port", "0", "--scheduler-file", announcement)
        wait_until(lambda: announcement.exists() and announcement.read_text().endswith("}"))
        address = json.loads(announcement.read_text())["address"]
        each = ["--nthreads", "1", "--no-nanny", "--local-directory", folder]
        processes = [start("worker", address, "--name", f"w{k}", *each) for k in range(workers)]
        with Client(address, security=security, set_as_default=False) as client:
            if workers:
                client.wait_for_workers(workers, timeout=120)
        yield DaskCluster(address, scheduler, processes, announcement, security)

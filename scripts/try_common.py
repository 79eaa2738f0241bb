"""What try_airflow.py and try_slurm.py share: servers on loopback, small jobs, and their checks."""

import ctypes
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import distcal

CHECKOUT = Path(__file__).resolve().parents[1]
LOOPBACK = "127.0.0.1"
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_WAIT = 300
_SERVERS: list[subprocess.Popen[bytes]] = []
_SEXES = {"f": 510.0, "m": 490.0}

_TABLE = 'input = "synthetic/table"\ntargets = "synthetic/targets.csv"\n'
_JOBS = {
    "run": f'{_TABLE}output = "run.parquet"\nsave_model = "model.json"\nbands = 10\n',
    # Each sweep crosses the cluster, so there is time to kill it.
    "slow": f'{_TABLE}output = "slow.parquet"\ncheckpoint = "checkpoints"\nsolver = "admm"\n'
    "partition_rows = 200\ngap = 0.01\n",
    "weights": '[weights]\ninput = "survey.csv"\nmargins = "margins.csv"\n'
    'output = "weights.parquet"\n',
    "apply": '[apply]\ninput = "synthetic/table"\nmodel = "model.json"\noutput = "apply.parquet"\n',
}


@dataclass
class Trial:
    folder: Path
    environment: dict[str, str]

    @property
    def data(self) -> Path:
        """It holds the tables and a job file for each key of `_JOBS`."""
        return self.folder / "data"

    def start(self, *command: str | Path) -> None:
        with (self.folder / "servers.log").open("a") as log:
            place: dict[str, Any] = {"cwd": self.folder, "env": self.environment}
            _SERVERS.append(subprocess.Popen(command, stdout=log, stderr=log, **place))

    def call(self, *command: str | Path) -> str:
        done = subprocess.run(
            command, cwd=self.data, env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"FAILED: {command}\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def check_totals(self, name: str) -> None:
        q = pd.read_parquet(self.data / f"{name}.parquet").filter(regex="^q_")
        wanted = pd.read_csv(self.data / "synthetic" / "targets.csv")["total"]
        check(np.allclose(q.mean(), wanted, rtol=0, atol=1e-8), f"{name} meets its totals")

    def check_weights(self) -> None:
        sums = pd.read_parquet(self.data / "weights.parquet").groupby("sex")["calibrated_weight"]
        check(np.allclose(sums.sum(), list(_SEXES.values())), "the weights meet their margin")

    def check_resumed(self, name: str) -> None:
        notes = distcal.Summary.read(self.data / f"{name}.parquet.summary.json").warnings
        check(any("Resumed" in note for note in notes), f"{name} resumed from its checkpoint")
        self.check_totals(name)


@contextmanager
def trial() -> Iterator[Trial]:
    """Every process that is started in the block ends with it. A failure leaves the folder."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Daemons stay our descendants.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="distcal-try-"))
    foreign = ("AIRFLOW", "SLURM", "SBATCH", "SRUN", "DASK")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(foreign)}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    print(f"Working in {folder}, which is kept if a check fails.", flush=True)
    try:
        _write_jobs((ours := Trial(folder, environment)).data)
        yield ours
    finally:
        _stop_descendants()
    check(not descendants(), "all that was started has stopped")
    shutil.rmtree(folder)
    print(f"Passed in {time.monotonic() - began:.0f} s.")


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok  {claim}", flush=True)


def wait_until(condition: Callable[[], object], claim: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while not (holds := condition()) and time.monotonic() < deadline:
        _require_loopback()
        if ended := [server.args for server in _SERVERS if server.poll() is not None]:
            sys.exit(f"FAILED: {ended[0]!r} has ended. See servers.log.")
        time.sleep(0.25)
    check(holds, claim)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def is_open(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def has_saved(checkpoint: Path) -> bool:
    return any("state.json" in files for _, _, files in os.walk(checkpoint))


def descendants(*words: str) -> list[psutil.Process]:
    """Those whose command has all these words."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and all(w in command for w in words):
                found.append(process)
    return found


def kill(processes: list[psutil.Process], number: int = signal.SIGKILL) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _stop_descendants() -> None:
    for number in signal.SIGTERM, signal.SIGKILL:
        kill(running := descendants(), number)
        psutil.wait_procs(running, timeout=5)


def _require_loopback() -> None:
    ours = {process.pid for process in descendants()}
    for port in psutil.net_connections("tcp"):
        is_served = port.pid in ours and port.status == psutil.CONN_LISTEN
        if is_served and not ipaddress.ip_address(port.laddr.ip).is_loopback:
            sys.exit(f"FAILED: process {port.pid} listens on {port.laddr.ip}")


def _write_jobs(data: Path) -> None:
    distcal.synth(data / "synthetic", 400)
    pd.DataFrame({"sex": list("ffmfm" * 40)}).to_csv(data / "survey.csv", index=False)
    lines = [f"sex,{level},{total}\n" for level, total in _SEXES.items()]
    (data / "margins.csv").write_text("".join(["variable,level,total\n", *lines]))
    for name, text in _JOBS.items():
        (data / f"{name}.toml").write_text(text)

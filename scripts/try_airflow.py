"""Run the operators and the example DAG under a real Airflow scheduler, on the loopback address.

It needs the Airflow that .ci/run installs in .tools/airflow.
"""

import os
import secrets
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing

from try_common import (
    CHECKOUT,
    LOOPBACK,
    Trial,
    check,
    descendants,
    free_port,
    has_saved,
    is_open,
    kill,
    trial,
    wait_until,
)

import distcal

AIRFLOW = CHECKOUT / ".tools" / "airflow" / "bin" / "airflow"
DAGS = "jobs/nightly_dag.py", "jobs/survey.toml", "scripts/try_dag.py"
NIGHTLY = "distcal_nightly"
LATE_DAY, GOOD_DAY, LOST_DAY = "2025-06-01", "2025-06-02", "2025-06-03"


def main() -> None:
    if not AIRFLOW.exists():
        sys.exit(f"There is no {AIRFLOW}. .ci/run installs it.")
    with trial() as here:
        (abandoned := here.data / "checkpoints" / f".distcal-{'0' * 16}").mkdir(parents=True)
        os.utime(abandoned, (time.time() - 8 * 24 * 3600,) * 2)
        start_airflow(here)
        try_operators(here)
        check(not any(abandoned.parent.iterdir()), "no checkpoint is left, old or new")
        try_example(here)


def start_airflow(here: Trial) -> None:
    (dags := here.folder / "dags").mkdir()
    for name in DAGS:
        shutil.copy(CHECKOUT / name, dags)
    api, dask = free_port(), free_port()
    settings = {
        "API__HOST": LOOPBACK,
        "API__PORT": str(api),
        "API_AUTH__JWT_SECRET": secrets.token_hex(32),
        "CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "CORE__EXECUTION_API_SERVER_URL": f"http://{LOOPBACK}:{api}/execution/",
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default asks DNS.
        "CORE__LOAD_EXAMPLES": "False",
        "CORE__PARALLELISM": "2",
        "METRICS__OTEL_ON": "False",
        "METRICS__STATSD_ON": "False",
        "TRACES__OTEL_ON": "False",
    }
    here.environment |= {f"AIRFLOW__{name}": value for name, value in settings.items()} | {
        "AIRFLOW_HOME": str(here.folder),
        "AIRFLOW_VAR_DISTCAL_DATA": str(here.data),
        "AIRFLOW_VAR_DISTCAL_PYTHON": sys.executable,
        "AIRFLOW_VAR_DISTCAL_SCHEDULER": (address := f"tcp://{LOOPBACK}:{dask}"),
    }
    local = "--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"
    here.start("dask", "scheduler", "--port", str(dask), *local)
    here.start("dask", "worker", address, "--nthreads", "1", *local)
    here.call(AIRFLOW, "db", "migrate")
    here.start(AIRFLOW, "api-server")
    here.start(AIRFLOW, "dag-processor")
    wait_until(lambda: is_open(api), "the API server is up")
    here.start(AIRFLOW, "scheduler", "--skip-serve-logs")


def try_operators(here: Trial) -> None:
    checkpoints = here.data / "checkpoints"
    wait_until(lambda: has_saved(checkpoints), "the slow task saves its state")
    (job,) = descendants("-m distcal run", "slow.parquet")
    kill([job.parent(), job])
    wait_until(lambda: state(here, "verified") == "success", "killed outright, it is tried again")
    here.check_resumed("slow")

    wait_until(lambda: has_saved(checkpoints), "a task with no retries saves its state")
    (job,) = descendants("-m distcal run", "stopped")
    kill([job.parent()], signal.SIGTERM)
    wait_until(lambda: state(here, "stopped") == "failed", "told to stop, it fails")
    check(not descendants("-m distcal run"), "its job has ended")

    wait_until(lambda: state(here, "weights") == "success", "WeightsOperator succeeds")
    here.check_weights()


def try_example(here: Trial) -> None:
    def waiting(day: str) -> str | None:
        return state(here, "wait_for_input", day)

    here.call(AIRFLOW, "dags", "trigger", NIGHTLY, "--logical-date", LATE_DAY)
    wait_until(lambda: waiting(LATE_DAY) == "up_for_reschedule", "a day with no input waits")
    _, targets = distcal.synth(here.data / "incoming" / GOOD_DAY, 240, strata=3, weights=True)
    days = "--from-date", GOOD_DAY, "--to-date", LOST_DAY
    here.call(AIRFLOW, "backfill", "create", "--dag-id", NIGHTLY, *days)
    wait_until(lambda: waiting(LOST_DAY) == "failed", "a day that is long overdue fails")
    wait_until(lambda: state(here, "publish", GOOD_DAY) == "success", "another day is published")

    shutil.copytree(targets.parent, here.data / "incoming" / (next_day := "2025-06-04"))
    here.call(AIRFLOW, "dags", "trigger", NIGHTLY, "--logical-date", next_day)
    wait_until(lambda: state(here, "publish", next_day) == "success", "so is a later one")
    check(waiting(LATE_DAY) not in ("success", "failed"), "the first day is still waiting")
    for day in GOOD_DAY, next_day:
        output = here.data / "published" / f"{day}.parquet"
        found = distcal.verify(output, targets, weight="weight", by="stratum", bands=10)
        check(found.holds, f"{day} keeps its guarantees")


def state(here: Trial, task: str, day: str = "%") -> str | None:
    """Read from the database, since each `airflow` command takes seconds to start."""
    query = """
        select task.state from task_instance task join dag_run run using (dag_id, run_id)
        where task_id = ? and date(run.logical_date) like ?
    """
    with closing(sqlite3.connect(here.folder / "airflow.db", timeout=30)) as database:
        found = database.execute(query, (task, day)).fetchone()
    return found[0] if found else None


if __name__ == "__main__":
    main()

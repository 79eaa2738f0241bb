"""Real Airflow, in an environment of its own, against a Dask cluster that was started apart."""

import hashlib
import json
import os
import shutil
import signal
import socket
import sqlite3
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import distcal
from tests import margins, oracles, relaxed_oracles, samples, surveys
from tests.processes import wait_until
from tests.tools import CHECKOUT, absent, succeeds, with_descendants

AIRFLOW = CHECKOUT / ".tools" / "airflow" / "bin" / "airflow"
EXAMPLE = CHECKOUT / "jobs" / "nightly_dag.py"
DAY, TRIAL_DAY = "2025-06-01", "2025-06-03"
P = samples.softmax(300)
SURVEY = surveys.survey(replicates=2)
SLOW = {"solver": "admm", "partition_rows": 170, "gap": 0.53, "tol": 1e-2}
KILLED_WITH_A_CHECKPOINT = """#!/bin/sh
for word; do case $word in --checkpoint=*) mkdir -p "${word#*=}" ;; esac; done
kill -KILL $$
"""


@dataclass
class Airflow:
    home: Path
    environment: dict

    @contextmanager
    def testing(self, dag, day, **variables):
        more = {f"AIRFLOW_VAR_{name.upper()}": str(value) for name, value in variables.items()}
        command, environment = [AIRFLOW, "dags", "test", dag, day], self.environment | more
        with (
            (self.home / "log").open("w") as log,
            with_descendants(command, env=environment, stdout=log, stderr=log) as process,
        ):
            yield process

    def status(self, dag, day, **variables):
        with self.testing(dag, day, **variables) as process:
            return process.wait()

    @property
    def log(self):
        return (self.home / "log").read_text()

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.home / "airflow.db")) as database:
            return database.execute(sql, values).fetchall()

    def tasks(self, day):
        """The state of each task, and how many times it was tried."""
        sql = f"select task_id, state, try_number from task_instance where run_id in ({_RUN})"
        return {name: (state, tries) for name, state, tries in self.query(sql, day)}

    def returned(self, day, task):
        sql = f"select value from xcom where task_id = ? and run_id in ({_RUN})"
        ((value,),) = self.query(sql, task, day)
        return json.loads(value)


_RUN = "select run_id from dag_run where date(logical_date) = ?"


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, scheduler):
    if not AIRFLOW.exists():
        absent("Airflow is not installed in .tools/airflow, where .ci/run puts it")
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    for path in EXAMPLE, EXAMPLE.with_name("survey.toml"), CHECKOUT / "tests" / "airflow_trials.py":
        shutil.copy(path, home / "dags")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default asks DNS.
        "AIRFLOW__METRICS__OTEL_ON": "False",
        "AIRFLOW__METRICS__STATSD_ON": "False",
        "AIRFLOW__TRACES__OTEL_ON": "False",
        "AIRFLOW_VAR_DISTCAL_PYTHON": sys.executable,
        "AIRFLOW_VAR_DISTCAL_SCHEDULER": scheduler,
    }
    succeeds([AIRFLOW, "db", "migrate"], env=environment)
    return Airflow(home, environment)


def test_the_example_publishes_a_calibrated_table(airflow, tmp_path):
    table, targets = distcal.synth(tmp_path / "incoming" / DAY, 240, strata=3, weights=True)
    assert airflow.status("distcal_nightly", DAY, distcal_data=tmp_path) == 0, airflow.log
    tasks = ["wait_for_input", "calibrate", "verify", "publish"]
    assert airflow.tasks(DAY) == dict.fromkeys(tasks, ("success", 1))

    given, totals = pd.read_parquet(table), pd.read_csv(targets)
    published = pd.read_parquet(tmp_path / "published" / f"{DAY}.parquet")
    pd.testing.assert_frame_equal(published[given.columns], given)
    for stratum, rows in published.groupby("stratum"):
        p, q = (rows.filter(regex=prefix).to_numpy() for prefix in ("^p_", "^q_"))
        wanted = totals["total"][totals["stratum"] == stratum].to_numpy()
        w = rows["weight"].to_numpy()
        deciles = np.column_stack([relaxed_oracles.bands(column, w, 10) for column in p.T])
        oracles.assert_guarantees(deciles, q, wanted / wanted.sum(), w)  # The job asks for bands.
    summary = airflow.returned(DAY, "calibrate")
    assert (summary["status"], summary["engine"], summary["rows"]) == ("converged", "dask", 240)
    assert "strata" not in summary
    ((slots,),) = airflow.query("select max_active_runs from dag where dag_id = 'distcal_nightly'")
    assert slots > 1  # Or a day that waits would hold up the rest.
    assert len(list((tmp_path / "staged").iterdir())) == 2  # with its summary, and no checkpoint


def test_bad_input_fails_with_no_retry(airflow, tmp_path):
    day = "2025-06-02"
    table, _ = distcal.synth(tmp_path / "incoming" / day, 240, strata=3, weights=True)
    (part,) = table.iterdir()
    pd.read_parquet(part).assign(weight=-1.0).to_parquet(part)
    assert airflow.status("distcal_nightly", day, distcal_data=tmp_path) != 0
    tasks = airflow.tasks(day)
    assert tasks["calibrate"] == ("failed", 1)
    assert tasks["verify"][0] == tasks["publish"][0] == "upstream_failed"
    assert "distcal exited with status 2" in airflow.log
    assert not (tmp_path / "published").exists()


@dataclass
class Trials:
    folder: Path
    tasks: dict
    log: str
    left_running: list


@pytest.fixture(scope="module")
def trials(airflow, tmp_path_factory):
    """One run of airflow_trials.py, as starting Airflow is slow."""
    folder, day = tmp_path_factory.mktemp("trials"), TRIAL_DAY
    samples.frame(P).to_parquet(folder / "in.parquet")
    samples.write_targets(folder / "targets.csv")
    (folder / "other.csv").write_text("class,total\na,25\nb,25\nc,25\nd,25\n")
    for name, options in ("job.toml", {"gap": 1e-2}), ("slow.toml", SLOW):
        settings = {"input": "in.parquet", "targets": "targets.csv", **options}
        (folder / name).write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))

    (folder / "voters").mkdir()
    margins.saved(folder / "voters", margins.voters(), "age", "sex")
    SURVEY.to_csv(folder / "survey.csv", index=False)
    surveys.stacked(surveys.margins_of(SURVEY)).to_csv(folder / "margins.csv", index=False)

    digest = hashlib.sha256(bytes(folder.resolve() / "stale" / "out")).hexdigest()[:16]
    another_job_s = CHECKOUT / "tests" / "formats" / "1" / "checkpoint"
    shutil.copytree(another_job_s, folder / "checkpoints" / f".distcal-{digest}")

    shutil.copytree(another_job_s, abandoned := folder / "checkpoints" / f".distcal-{'0' * 16}")
    for path in abandoned, *abandoned.rglob("*"):
        os.utime(path, (0, 0))
    (folder / "killed").write_text(KILLED_WITH_A_CHECKPOINT)
    (folder / "killed").chmod(0o755)

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        dead = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with airflow.testing("trials", day, distcal_data=folder, dead_scheduler=dead) as process:
            wait_until(lambda: process.poll() is not None or has_snapshot(folder / "survives"), 300)
            process.send_signal(signal.SIGTERM)  # as Airflow's supervisor does to a task
            process.wait()
            commands = (other.info["cmdline"] or [] for other in psutil.process_iter(["cmdline"]))
            left = [words for words in commands if any(str(folder) in word for word in words)]
    return Trials(folder, airflow.tasks(day), airflow.log, left)


def has_snapshot(folder):
    return any("state.json" in files for _, _, files in os.walk(folder))


def test_a_killed_task_and_a_lost_cluster_are_retried_from_the_checkpoint(trials):
    assert trials.tasks["survives"] == ("success", 3), trials.log
    assert "distcal exited with status 143" in trials.log
    assert "distcal exited with status 5. No Dask scheduler answered" in trials.log
    output = trials.folder / "survives" / "out"
    assert "Resumed from a checkpoint" in distcal.Summary.read(output / "_summary.json").warnings[0]
    q = pd.read_parquet(output).filter(like="q_").to_numpy()
    assert np.array_equal(q, distcal.calibrate(P, samples.SHARES, **SLOW).q)
    assert list(output.parent.iterdir()) == [output]


def test_the_order_is_auto_unless_the_options_ask_for_strict(airflow, trials):
    for task in "default", "strict", "strict_holds":
        assert trials.tasks[task] == ("success", 1), trials.log
    default, strict = (airflow.returned(TRIAL_DAY, task) for task in ("default", "strict"))
    assert (default["options"]["order"], strict["options"]["order"]) == ("auto", "strict")
    q = pd.read_parquet(trials.folder / "strict" / "out").filter(like="q_").to_numpy()
    oracles.assert_guarantees(P, q, samples.SHARES)


def test_a_timeout_stops_the_job(trials):
    assert trials.tasks["times_out"] == ("failed", 1)
    assert "AirflowTaskTimeout" in trials.log
    assert trials.left_running == []
    assert not (trials.folder / "times_out").exists()


def test_another_job_s_checkpoint_is_set_aside(trials):
    assert trials.tasks["stale"] == ("success", 1)
    assert "was made by another job" in trials.log
    assert not any((trials.folder / "checkpoints").iterdir())


def test_a_checkpoint_is_kept_if_the_log_offers_it_and_otherwise_cleared(trials):
    assert "the job goes on from its checkpoint" in trials.log
    (kept,) = (trials.folder / "unconverged").glob(".distcal-*")
    assert (kept / "checkpoint.json").exists()
    assert f"{kept} is kept for 7 days" in trials.log
    assert trials.tasks["crashes"] == ("failed", 1)
    assert not any((trials.folder / "last").iterdir())
    assert f".distcal-{'0' * 16}, unused for 7 days" in trials.log


def test_a_repeat_succeeds_without_rewriting(airflow, trials):
    assert trials.tasks["repeated"] == ("success", 1)
    first, second = (airflow.returned(TRIAL_DAY, task) for task in ("stale", "repeated"))
    assert first == second  # down to the seconds that it took


def test_margins_need_no_targets_and_long_lists_stay_out_of_the_database(airflow, trials):
    assert trials.tasks["margins"] == trials.tasks["margins_hold"] == ("success", 1), trials.log
    summary = airflow.returned(TRIAL_DAY, "margins")
    assert [margin["by"] for margin in summary["margins"]] == [["age"], ["sex"]]
    assert summary.keys().isdisjoint(["levels", "output_parts"])
    assert (trials.folder / "voters" / "out" / "sex=f").is_dir()


def test_a_survey_is_weighted_on_the_cluster(airflow, trials):
    assert trials.tasks["weights"] == ("success", 1), trials.log
    summary = airflow.returned(TRIAL_DAY, "weights")
    assert (summary["engine"], summary["options"]["bounds"]) == ("dask", [0.2, 5])
    assert "levels" not in summary
    written = pd.read_parquet(trials.folder / "weighted.parquet")
    for column in "calibrated_weight", "calibrated_rw_2":
        surveys.assert_met(written, surveys.margins_of(SURVEY), column)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("unconverged", "It reached the iteration limit"),
        ("misspelt", "Did you mean 'weight'?"),
        ("secret_margin", "distcal weights: there is no option 'wieght'"),
        ("broken", "BROKEN"),
    ],
)
def test_what_a_retry_cannot_mend_is_not_retried(trials, task, cause):
    assert trials.tasks[task] == ("failed", 1)
    assert cause in trials.log


@pytest.mark.parametrize(
    ("task", "secrets"),
    [("misspelt", ["pass"]), ("mapped", ["word", "sign", "open"]), ("secret_margin", ["hush"])],
)
def test_a_password_in_a_url_is_neither_logged_nor_stored(airflow, trials, task, secrets):
    sql = "select rendered_fields from rendered_task_instance_fields where task_id = ?"
    ((rendered,),) = airflow.query(sql, task)
    assert "wieght" in rendered
    assert not [secret for secret in secrets if secret * 3 in rendered + trials.log]

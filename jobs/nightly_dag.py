"""An Airflow DAG that waits for each day's survey, calibrates it, verifies it and publishes it.

Copy this file and survey.toml into the DAGs folder, and set these Airflow variables:

- `distcal_data`: a folder that Airflow's workers and Dask's share. A day's input is
  `incoming/DAY/table` and, written last, `incoming/DAY/targets.csv`.
- `distcal_scheduler`: the Dask scheduler's address. Without it, the job runs on Airflow's worker.
- `distcal_python`: the Python whose packages match the cluster's, if Airflow's do not.
"""

import filecmp
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, get_current_context, task
from airflow.sdk.exceptions import AirflowFailException

from distcal.airflow import CalibrateOperator, VerifyOperator

DATA = "{{ var.value.distcal_data }}"
DAY = "{{ (dag_run.logical_date or dag_run.run_after) | ds }}"
INCOMING = f"{DATA}/incoming/{DAY}"
STAGED = f"{DATA}/staged/{DAY}.parquet"
LONGEST_WAIT = timedelta(hours=12)

CLUSTER = {"scheduler": "{{ var.value.get('distcal_scheduler', None) }}"}
JOB = {
    "config": str(Path(__file__).with_name("survey.toml")),
    "targets_path": f"{INCOMING}/targets.csv",
    "output_path": STAGED,
    "python": "{{ var.value.get('distcal_python', None) }}",
}


@task.sensor(mode="reschedule", poke_interval=300)
def wait_for_input(path: str) -> bool:
    """The wait counts from when the run was due, so a backfill's missing day fails at once."""
    if Path(path).exists():
        return True
    if datetime.now(UTC) > get_current_context()["dag_run"].run_after + LONGEST_WAIT:
        raise AirflowFailException(f"{path} has not come. Clear this task once it has.")
    return False


@task
def publish(staged: str, published: str) -> None:
    """A copy, so that the staged table is there for a repeated run to find."""
    target = Path(published)
    if not (target.exists() and filecmp.cmp(staged, target)):
        target.parent.mkdir(exist_ok=True)
        shutil.copy2(staged, draft := target.with_name(f".{target.name}.partial"))
        draft.replace(target)


with DAG(
    "distcal_nightly",
    doc_md=__doc__,
    schedule="@daily",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    default_args={"retries": 3, "retry_delay": timedelta(minutes=5)},
    render_template_as_native_obj=True,  # so that an unset variable is None, and not "None"
):
    (
        wait_for_input(JOB["targets_path"])
        >> CalibrateOperator(
            task_id="calibrate",
            input_path=f"{INCOMING}/table",
            options={**CLUSTER, "overwrite": True},
            execution_timeout=timedelta(hours=6),
            max_active_tis_per_dag=1,  # One day at a time has the cluster, and any number may wait.
            **JOB,
        )
        >> VerifyOperator(task_id="verify", options=CLUSTER, **JOB)
        >> publish(STAGED, f"{DATA}/published/{DAY}.parquet")
    )

"""The tasks that try_airflow.py runs beside the example DAG. This runs in Airflow's environment."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG

from distcal.airflow import CalibrateOperator, VerifyOperator, WeightsOperator

DATA = "{{ var.value.distcal_data }}"
SLOW = f"{DATA}/slow.toml"
CLUSTER = {"scheduler": "{{ var.value.distcal_scheduler }}"}

with DAG(
    "trial",
    schedule="@once",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    default_args={"python": "{{ var.value.distcal_python }}", "retry_delay": timedelta(0)},
):
    WeightsOperator(task_id="weights", config=f"{DATA}/weights.toml", options=CLUSTER)
    (
        CalibrateOperator(task_id="killed", config=SLOW, options=CLUSTER, retries=1)
        >> VerifyOperator(task_id="verified", config=SLOW, options=CLUSTER)
        >> CalibrateOperator(
            task_id="stopped", config=SLOW, output_path=f"{DATA}/stopped", options=CLUSTER
        )
    )

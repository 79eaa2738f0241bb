"""A DAG of things that go wrong, for test_operators.py. It runs in Airflow's environment."""

from datetime import timedelta

from airflow.sdk import DAG

from distcal.airflow import CalibrateOperator, VerifyOperator, WeightsOperator

FOLDER, PYTHON = "{{ var.value.distcal_data }}", "{{ var.value.distcal_python }}"
LIVE, DEAD = "{{ var.value.distcal_scheduler }}", "{{ var.value.dead_scheduler }}"


def calibrate(name, options, **settings):
    paths = {"config": f"{FOLDER}/job.toml", "output_path": f"{FOLDER}/{name}/out"}
    return CalibrateOperator(task_id=name, options=options, **{**paths, **settings})


with DAG("trials", default_args={"retries": 2, "retry_delay": timedelta(0), "python": PYTHON}):
    # The test kills the first try, and the second finds no scheduler.
    calibrate(
        "survives",
        {
            "scheduler": f"{{% if ti.try_number == 2 %}}{DEAD}{{% else %}}{LIVE}{{% endif %}}",
            "timeout": "{{ 1 if ti.try_number == 2 else 60 }}",
        },
        config=f"{FOLDER}/slow.toml",
    )
    calibrate(
        "times_out",
        {"scheduler": DEAD, "timeout": 600},
        execution_timeout=timedelta(seconds=4),
        retries=0,
    )
    calibrate("unconverged", {"solver": "dykstra", "momentum": "{{ False }}", "max_iter": 2})
    calibrate("crashes", {"checkpoint": f"{FOLDER}/last"}, python=f"{FOLDER}/killed", retries=0)
    calibrate("default", {})
    calibrate("strict", {"order": "strict"}) >> VerifyOperator(
        task_id="strict_holds",
        config=f"{FOLDER}/job.toml",
        output_path=f"{FOLDER}/strict/out",
        options={"order": "strict"},
    )
    calibrate("misspelt", {"wieght": "w"}, input_path="memory://user:{{ 'pass' * 3 }}@x/in.csv")
    CalibrateOperator.partial(
        task_id="mapped",
        targets_path="memory://user:{{ 'word' * 3 }}@x/targets.csv",
        output_path=f"{FOLDER}/mapped/out",
        options={"wieght": "w", "scratch": "memory://x/scratch?key={{ 'sign' * 3 }}"},
    ).expand(input_path=["memory://user:{{ 'open' * 3 }}@x/in.csv"])
    written = {"output_path": f"{FOLDER}/stale/out"}
    (
        calibrate("stale", {"checkpoint": f"{FOLDER}/checkpoints"})
        >> calibrate("repeated", {"overwrite": True}, **written)
        >> VerifyOperator(task_id="broken", targets_path=f"{FOLDER}/other.csv", **written)
    )
    crossed = {"margin": [f"{name}={FOLDER}/voters/{name}.csv" for name in ("age", "sex")]}
    voters = {"input_path": f"{FOLDER}/voters/in.parquet", "output_path": f"{FOLDER}/voters/out"}
    CalibrateOperator(
        task_id="margins",
        options=crossed | {"method": "rake", "partition_by": ["sex"], "summary": "-"},
        **voters,
    ) >> VerifyOperator(
        task_id="margins_hold",
        options=crossed | {"method": "rake"},
        output_path=voters["output_path"],
    )
    WeightsOperator(
        task_id="weights",
        input_path=f"{FOLDER}/survey.csv",
        margins_path=f"{FOLDER}/margins.csv",
        output_path=f"{FOLDER}/weighted.parquet",
        options={
            "weight": "w",
            "bounds": [0.2, "{{ 2 + 3 }}"],
            "replicates": "rw_*",
            "scheduler": LIVE,
        },
    )
    WeightsOperator(
        task_id="secret_margin",
        input_path=f"{FOLDER}/survey.csv",
        output_path=f"{FOLDER}/secret_margin",
        options={"wieght": "w", "margin": ["age=memory://user:{{ 'hush' * 3 }}@x/age.csv"]},
    )

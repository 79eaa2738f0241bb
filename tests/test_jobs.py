"""Every file in `jobs` runs: a job file by the commands in its own heading."""

import re
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest

from tests.airflow.test_operators import EXAMPLE
from tests.tools import CHECKOUT

JOBS = CHECKOUT / "jobs"


@pytest.mark.parametrize("job", sorted(JOBS.glob("*.toml")), ids=lambda job: job.name)
def test_a_job_file_runs_as_its_heading_says(job, cli, tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    shutil.copy(job, jobs)
    lines = re.findall(r"^# +distcal (.+)$", job.read_text(), re.MULTILINE)
    assert f"run --config jobs/{job.name}" in lines
    for line in lines:
        outcome = cli(line)
        assert outcome.status == 0, outcome.err

    settings = tomllib.loads(job.read_text())
    table, strata = pd.read_parquet(jobs / settings["output"]), settings.get("by", [])
    targets = pd.read_csv(jobs / settings["targets"], dtype=dict.fromkeys(strata, str))
    weights = table[settings["weight"]] if "weight" in settings else 1
    for _, wanted in targets.groupby(strata) if strata else [(None, targets)]:
        inside = (table[strata].astype(str) == wanted[strata].iloc[0]).all(axis=1)
        totals = table["q_" + wanted["class"].astype(str)].mul(weights, axis=0)[inside].sum()
        shares = wanted["total"] / wanted["total"].sum()
        assert np.allclose(totals / totals.sum(), shares, rtol=0, atol=1e-8)


def test_no_file_is_left_out():
    files = {path for path in JOBS.iterdir() if path.is_file() and path.name[0] != "."}
    assert files - set(JOBS.glob("*.toml")) == {EXAMPLE}

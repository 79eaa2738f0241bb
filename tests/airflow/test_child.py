"""The process that an operator starts, which needs no Airflow."""

import runpy
import sys

import pytest

import distcal
from distcal.errors import InputError
from tests import samples
from tests.tools import CHECKOUT

# By its path, since importing its package imports Airflow.
CHILD = runpy.run_path(str(CHECKOUT / "distcal" / "airflow" / "child.py"))
arguments, Child = CHILD["arguments"], CHILD["Child"]
JOB = {"input": "in.csv", "targets": "targets.csv", "output": "out"}


def test_rendered_keywords_make_a_command_that_runs(cli, table):
    assert cli("", *arguments("run", JOB | {"gap": "0.25", "overwrite": "False"})).status == 0
    assert distcal.Summary.read("out/_summary.json").gap_goal == 0.25
    assert cli("", *arguments("run", JOB | {"overwrite": "False"})).status == 2
    assert cli("", *arguments("run", JOB | {"overwrite": "True"})).status == 0


def test_a_single_score_and_its_distance_reach_run_and_verify(cli, table, tmp_path):
    (tmp_path / "targets.csv").write_text("share\n0.3\n")
    job = JOB | {"score": "a", "distance": "euclidean", "on_flatten": "rake", "summary": "s.json"}
    assert cli("", *arguments("run", job)).status == 0
    assert distcal.Summary.read("s.json").distance == "euclidean"
    del job["input"]
    assert cli("", *arguments("verify", job)).status == 0


@pytest.mark.parametrize(("given", "status"), [({}, 1), ({"order": "strict"}, 0)])
def test_the_order_reaches_run_and_verify(cli, table, tmp_path, given, status):
    samples.write_targets(tmp_path / "targets.csv", [0.06, 0.2, 0.3, 0.44])
    assert cli("", *arguments("run", JOB | given)).status == 0
    assert distcal.Summary.read("out/_summary.json").options["order"] == given.get("order", "auto")
    job = {"targets": "targets.csv", "output": "out"}
    assert cli("", *arguments("verify", job)).status == 0
    assert cli("", *arguments("verify", job | {"order": "strict"})).status == status


def test_a_flag_is_true_or_false():
    with pytest.raises(InputError, match="overwrite must be True or False"):
        arguments("run", JOB | {"overwrite": "perhaps"})


def test_a_failure_gives_its_status_and_its_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = []
    ending = Child().run(sys.executable, arguments("run", JOB), log.append)
    assert ending.status == 2
    assert f"Error: {ending.complaint}" in log

"""--summary -"""

import json
from pathlib import Path

import pytest

RUN = "run in.csv --targets targets.csv --summary - --output"

pytestmark = pytest.mark.usefixtures("table")


@pytest.mark.parametrize(
    ("output", "usual"), [("o.csv", "o.csv.summary.json"), ("o", "o/_summary.json")]
)
def test_the_json_is_alone_on_stdout_and_also_with_the_output(cli, output, usual):
    done = cli(f"{RUN} {output}")
    assert done.out == Path(usual).read_text()
    assert "converged: 60 rows" in done.err
    assert not Path("-").exists()
    assert "Reused" in json.loads(cli(f"{RUN} {output} --reuse").out)["warnings"][0]
    assert cli(f"verify {output} --targets targets.csv --summary -").status == 0


def test_a_run_that_writes_nothing_prints_its_status(cli):
    done = cli(f"{RUN} o --order strict --min-spread 1")
    assert (done.status, json.loads(done.out)["status"]) == (4, "flattened")


def test_a_dry_run_prints_its_plan(cli):
    assert json.loads(cli(f"{RUN} o --dry-run").out)["rows"] == 60

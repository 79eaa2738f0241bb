"""Past 1,000 strata or levels, a summary keeps them in Parquet tables beside its JSON."""

import json

import numpy as np
import pandas as pd
import pytest

import distcal
from distcal.storage import records

STRATA = records.MOST_LISTED + 1


@pytest.fixture
def job(tmp_path):
    table, targets = distcal.synth(tmp_path / "in", 6 * STRATA, strata=STRATA)
    return {"input": table, "targets": targets, "by": "stratum", "method": "rake"}


def run(job, output, **more):
    job = dict(job)
    return distcal.run(job.pop("input"), job.pop("targets"), output, **job | more)


@pytest.mark.parametrize(
    ("output", "summary"), [("out", "out/_summary.json"), ("out.csv", "out.csv.summary.json")]
)
def test_the_summary_reads_back_whole_and_is_replaced_whole(job, tmp_path, output, summary):
    first, path = run(job, tmp_path / output), tmp_path / summary
    stored = json.loads(path.read_text())["strata"]
    assert stored["rows"] == len(pd.read_parquet(path.with_name(stored["table"]))) == STRATA
    assert distcal.Summary.read(path) == first
    assert run(job, tmp_path / output, reuse=True).strata == first.strata

    second = run(job, tmp_path / output, overwrite=True, tol=1e-4)
    assert distcal.Summary.read(path) == second != first
    assert len(list(tmp_path.rglob("*.table"))) == 1


def test_readers_of_the_output_do_not_take_the_table_for_a_part(job, tmp_path):
    done = run(job, tmp_path / "out")
    parts = sorted((tmp_path / "out").glob("*.parquet"))
    assert len(pd.read_parquet(parts)) == len(pd.read_parquet(tmp_path / "out")) == done.rows


def test_a_summary_without_its_table_names_it(job, tmp_path):
    run(job, tmp_path / "out.csv")
    (table,) = tmp_path.glob("*.table")
    table.unlink()
    with pytest.raises(distcal.InputError, match=table.name):
        distcal.Summary.read(tmp_path / "out.csv.summary.json")


def test_uneven_objects_and_nulls_survive(tmp_path):
    levels = [{}, {"a": "1"}, {"b": None, "a": "x"}] * STRATA
    rows = [
        {"level": level, "low": {"x": None, "y": k / 3}, "reasons": {}, "gap": None}
        for k, level in enumerate(levels)
    ]
    record = {"format_version": 2, "input_fingerprint": "", "totals_after": {}, "levels": rows}
    records.write_summary(path := tmp_path / "s.json", record)
    assert records.summary_at(path, whole=True) == record
    records.remove_summary(path)
    assert not list(tmp_path.iterdir())


def test_a_table_is_as_private_as_the_summary_that_it_replaces(job, tmp_path):
    run(job, tmp_path / "out.csv")
    (tmp_path / "out.csv.summary.json").chmod(0o600)
    run(job, tmp_path / "out.csv", overwrite=True, tol=1e-4)
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.glob("out.csv.summary.*")]
    assert np.array_equal(modes, [0o600] * 2)

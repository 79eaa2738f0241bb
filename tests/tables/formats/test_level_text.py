"""Levels that pandas made, as intervals or periods, give what the same levels give as text."""

import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distcal
from distcal.tables.formats.level_text import split_levels

AGES = [10, 30, 35, 12, 15]
QUARTERS = pd.PeriodIndex(["2020Q1", "2020Q2", "2020Q2", "2020Q1", "2020Q1"], freq="Q")
LEVELS = {
    "cut": pd.cut(AGES, [0, 18, 40]),
    "open cut": pd.cut(AGES, [0, 18.5, np.inf], right=False),
    "cut dates": pd.cut(pd.to_datetime(AGES, unit="D"), pd.to_datetime([0, 18, 40], unit="D")),
    "cut objects": pd.cut(AGES, [0, 18, 40]).astype(object),
    "quarters": QUARTERS,
    "quarters as categories": pd.Categorical(QUARTERS),
    "years": pd.PeriodIndex(["2020", "2021", "2021", "2020", "2020"], freq="Y"),
}
WEIGHTS = [200, 150, 150, 200, 200]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=LEVELS)
def sample(request):
    return pd.DataFrame({"g": LEVELS[request.param], "p": [0.2, 0.4, 0.5, 0.6, 0.7]})


def stored(frame, path):
    """pandas cannot write categories of intervals or periods, so those are written plainly."""
    frame.assign(g=pd.array(list(frame["g"]))).to_parquet(path)
    return path


def forms_of(sample, figures, name):
    series = pd.Series(figures, sample.groupby("g", observed=True).size().index, name=name)
    series.to_csv("totals.csv")
    frame = series.reset_index()
    return [series, series.to_dict(), frame, "totals.csv", stored(frame, "totals.parquet")]


def test_weights(sample):
    for totals in forms_of(sample, [600, 300], "total"):
        found = distcal.weights(sample, {"g": totals})
        assert found["calibrated_weight"].tolist() == pytest.approx(WEIGHTS)
        assert found["g"].equals(sample["g"])
        distcal.weights(stored(sample, "in.parquet"), {"g": totals}, "out.csv", overwrite=True)
        found = pd.read_csv("out.csv", dtype={"g": str})
        assert found["calibrated_weight"].tolist() == pytest.approx(WEIGHTS)
        assert found["g"].tolist() == list(map(str, sample["g"]))


@pytest.mark.parametrize("kind", ["cut", "quarters"])
@pytest.mark.parametrize("convert", [pa.table, lambda frame: dd.from_pandas(frame, 2)])
def test_other_tables_in_memory(kind, convert):
    levels = LEVELS[kind]
    table = convert(pd.DataFrame({"g": levels}))
    found = distcal.weights(table, {"g": {levels[0]: 600, levels[1]: 300}})
    assert np.asarray(found["calibrated_weight"]) == pytest.approx(WEIGHTS)


def test_strata_and_margins(sample):
    path = stored(sample, "in.parquet")
    for totals in forms_of(sample, [0.25, 0.75], "share"):
        by = distcal.calibrate(sample, totals, score="p", by="g").table
        distcal.run(path, None, "out.parquet", score="p", margins={"g": totals}, overwrite=True)
        for found in by, pd.read_parquet("out.parquet"):
            assert found["g"].tolist() == sample["g"].tolist()
            means = found.groupby("g", observed=True)["q_p"].mean()
            assert means.tolist() == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize("kind", ["cut", "years"])
def test_folders_are_named_by_the_level(kind, tmp_path):
    levels = LEVELS[kind]
    stored(pd.DataFrame({"g": levels, "p": [0.2, 0.4, 0.5, 0.6, 0.7]}), "in.parquet")
    totals = {levels[0]: 0.25, levels[1]: 0.75}
    distcal.run("in.parquet", totals, "out", score="p", by="g", partition_by="g")
    assert (tmp_path / "out" / ("g=2020" if kind == "years" else "g=%280%2C%2018%5D")).is_dir()
    assert distcal.verify("out", totals, score="p", by="g").holds


@pytest.mark.parametrize("levels", [("(0, 18]", "(18, 40]"), ("(0,18]", "(18,4e+01]")])
def test_an_interval_matches_by_its_ends_and_a_gap_is_missing(levels):
    stored(pd.DataFrame({"g": pd.cut([10, 30, 99, 12], [0.0, 18.0, 40.0])}), "in.parquet")
    distcal.weights("in.parquet", {"g": {levels[0]: 8, levels[1]: 3, None: 5}}, "out.csv")
    assert pd.read_csv("out.csv")["calibrated_weight"].tolist() == pytest.approx([4, 3, 5, 4])
    with pytest.raises(distcal.InputError, match="no total"):
        distcal.weights("in.parquet", {"g": {"[0, 18)": 8, "[18, 40)": 3, None: 5}}, "other.csv")


def test_a_process_that_has_made_no_period_reads_one():
    stored(pd.DataFrame({"g": QUARTERS}), "in.parquet")
    job = (
        "import distcal; distcal.weights('in.parquet', {'g': {'2020Q1': 6, '2020Q2': 3}}, 'o.csv')"
    )
    subprocess.run([sys.executable, "-c", job], check=True)
    assert pd.read_csv("o.csv")["g"].tolist() == list(map(str, QUARTERS))


def test_crossed_levels_are_not_split_within_an_interval():
    assert split_levels("OH, (0, 18],,[1,2)") == ("OH", "(0, 18]", "", "[1,2)")
    assert split_levels("a (b),c") == ("a (b)", "c")
    sample = pd.DataFrame({"state": "OH", "g": LEVELS["cut"]})
    lines = {"variable": "state,g", "level": ["OH,(0, 18]", "OH,(18, 40]"], "total": [600, 300]}
    found = distcal.weights(sample, pd.DataFrame(lines))
    assert found["calibrated_weight"].tolist() == pytest.approx(WEIGHTS)

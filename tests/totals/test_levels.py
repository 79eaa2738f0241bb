"""Margins for `weights`, as people save them and as programs hold them."""

from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import distcal
from tests import samples

TABLE = pd.DataFrame(
    {"class": ["low", "low", "high"], "zip": [501, 2134, 501], "total_pay": [-1.0, 2, -3]}
)
STACKED = "variable,level,total\nclass,low,3000\nclass,high,1500\nzip,501,2500\nzip,2134,2000\n"
WEIGHTS = [1000, 2000, 1500]


def weighted(margins=None, **options):
    return distcal.weights(TABLE, margins, **options)["calibrated_weight"].tolist()


SAVED = {
    "plain": STACKED,
    "titled": f"Census of 2020\n\n{STACKED}Source: the census\n",
    "semicolons": STACKED.replace(",", ";").replace("3000", "3.000,0"),
    "thousands": STACKED.replace("3000", '"3,000"')
    .replace("2500", '"2,500"')
    .replace("2000", '"2,000"'),
    "respelled": STACKED.replace("class,low", "Class, LOW").replace("501", "00501"),
    "with sums": STACKED.replace("zip,501", "class,Total,4500\nzip,501"),
    "with a last row of sums": f"{STACKED}Total,,9000\n",
    "crossed": 'variable,level,total\n"class,zip","low,501",1000\n'
    '"class,zip","low,2134",2000\n"class,zip","high,501",1500\n',
    "numeric": STACKED.partition("zip")[0] + "total_pay,,-1500\n",
    "numeric from R": STACKED.partition("zip")[0] + "total_pay,NA,-1500\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_stacked_file(tmp_path, name):
    (path := tmp_path / "margins.csv").write_text(SAVED[name])
    assert weighted(path) == pytest.approx(WEIGHTS)


def test_a_file_for_each_margin(cli):
    pd.DataFrame({"class": ["low", "high"], "total": [3000, 1500]}).to_excel(
        "class.xlsx", index=False
    )
    pd.DataFrame({"zip": [501, 2134], "share": [5 / 9, 4 / 9]}).to_parquet("zip.parquet")
    assert weighted(margin=["zip=zip.parquet", "class=class.xlsx"]) == pytest.approx(WEIGHTS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("class,people\nlow,2\nhigh,3\n", "Give it the header class,total for counts"),
        ("class,total\nlow,2\nhigh,many\n", "Line 3 of class.csv has the total 'many'"),
        ("class,total\nlow,2\nlow,3\n", "Lines 2 and 3"),
        ("class,total\nlow,\nhigh,\n", "Every total in class.csv is blank"),
        ("class,total\n", "has no totals"),
        ("class,low,high\nlow,5,2\nhigh,1,2\n", "low that is above its high"),
        ("class;total\nlow;30.000\nhigh;15.000\n", "add --decimal"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(cli, text, cause):
    Path("class.csv").write_text(text)
    with pytest.raises(distcal.InputError, match=cause):
        weighted(margin="class=class.csv")


def test_a_variable_that_is_written_only_once_is_refused(tmp_path):
    (path := tmp_path / "margins.csv").write_text(
        STACKED.replace("class,h", ",h").replace("zip,2", ",2")
    )
    with pytest.raises(distcal.InputError, match="Name it on every line"):
        weighted(path)


HELD = {
    "relation": lambda frame: duckdb.from_df(frame),
    "stream": lambda frame: pa.table(frame).to_reader(),
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
}


@pytest.mark.parametrize("kind", HELD)
def test_totals_may_be_another_library_s_table(kind):
    totals = pd.DataFrame({"class": ["low", "high"], "total": [3000, 1500]})
    assert weighted({"class": HELD[kind](totals)}) == pytest.approx([1500] * 3)
    totals = pd.DataFrame({"class": list(samples.CLASSES[:4]), "total": samples.SHARES})
    found = distcal.calibrate(samples.frame(samples.softmax(20)), HELD[kind](totals))
    assert found.q.mean().tolist() == pytest.approx(samples.SHARES)

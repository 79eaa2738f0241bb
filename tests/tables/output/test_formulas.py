"""Text from a typed table stays text in a CSV output, and still matches when that is read."""

import csv
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import distcal
from tests import samples

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", '=HYPERLINK("x","y")', " =1", "'=1"]
HARMLESS = ["-5", "+1.5", "-1e-05", "-.5", "-1,5", "-3%", "a=b", "'tis", "(-1, 0]", "é"]
CELLS = FORMULAS + HARMLESS
GUARDED = [f"'{cell}" for cell in FORMULAS] + HARMLESS
TABLE = pd.DataFrame({"p_a": 0.3, "p_b": 0.7, "=note": CELLS, "n": -1.5e-7})
TOTALS = {"a": 0.4, "b": 0.6}


def written(path="out.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def as_worksheet(path):
    book = openpyxl.Workbook()
    for row in [list(TABLE), *TABLE.to_numpy().tolist()]:
        book.active.append(row)
    for cell in book.active["C"]:
        cell.data_type = "s"
    book.save(path)


def with_type(kind):
    table = pa.table(TABLE).replace_schema_metadata()
    return lambda path: pq.write_table(table.set_column(2, "=note", pa.array(CELLS, kind)), path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.parquet", with_type(pa.string())),
        ("in.parquet", with_type(pa.large_string())),
        ("in.parquet", with_type(pa.dictionary(pa.int8(), pa.string()))),
        ("in.xlsx", as_worksheet),
        (
            "in.sav",
            lambda path: pyreadstat.write_sav(TABLE.rename(columns={"=note": "note"}), path),
        ),
    ],
)
def test_typed_text_is_guarded_and_numbers_are_not(cli, in_process, name, save):
    save(name)
    distcal.run(name, TOTALS, "out.csv", partition_rows=6)
    found = written()
    assert found["note" if name == "in.sav" else "'=note"] == GUARDED
    assert set(map(float, found["n"])) == {-1.5e-7}
    distcal.run(name, TOTALS, "out.parquet")
    assert pq.read_table("out.parquet")[2].to_pylist() == CELLS


def test_what_came_from_a_csv_stays_as_it_was(cli):
    TABLE.to_csv("in.csv", index=False)
    distcal.run("in.csv", TOTALS, "out.csv")
    assert written()["=note"] == CELLS


def test_weights_guards_its_output_too(cli):
    pd.DataFrame({"sex": ["=f", "m", None], "w": 2, "-r": [3, 1, 2]}).to_parquet("in.parquet")
    job = {"margins": {"sex": {"=f": 3, "m": 2, "": 1}}, "weight": "w", "replicates": "-r"}
    distcal.weights("in.parquet", output="out.csv", **job)
    assert written()["sex"] == ["'=f", "m", ""]
    assert written()["'-r"] == ["3", "1", "2"]
    again = distcal.weights("out.csv", job["margins"], "again.csv", output_prefix="again_")
    assert again.converged


@pytest.mark.parametrize("prefix", ["p_", ""])
@pytest.mark.parametrize("margins", [False, True])
@pytest.mark.parametrize("strata", [["=x", "-y z", "+1"], ["x", "\tx", "=y"], ["=x", "=X", "y"]])
def test_guarded_strata_and_classes_still_match(cli, prefix, margins, strata):
    classes = ["=a", "-b", "@c", "d"]
    table = samples.frame(samples.softmax(60)).set_axis([prefix + c for c in classes], axis=1)
    table = table.assign(**{"@area": strata * 20, "label": classes * 15})
    table.to_parquet("in.parquet")
    shares = dict(zip(classes, [0.3, 0.2, 0.25, 0.25], strict=True))
    totals = {area.strip(): shares for area in strata}
    job = {"margins": {"@area": totals}} if margins else {"targets": totals, "by": "@area"}
    distcal.run("in.parquet", output="out.csv", save_model="map.json", method="rake", **job)
    assert written()["label"][:4] == ["'=a", "'-b", "'@c", "d"]
    assert distcal.verify("out.csv", method="rake", **job).holds
    distcal.apply("out.csv", "map.json", "again.csv", output_prefix="r_")
    again = pd.read_csv("again.csv")
    assert_allclose(again.filter(regex="^r_"), again.filter(regex="^q_"), atol=1e-9)
    assert again.filter(regex="^r_").shape == (60, 4)
    columns = " --columns =a,-b,@c,d" * (not prefix)
    assert cli(f"evaluate out.csv --label label{columns}").status == 0

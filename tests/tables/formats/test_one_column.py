"""A table of one column has no separator to show, and writes a missing value as a blank line."""

import gzip
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import distcal
from distcal import InputError, Options
from distcal.tables.formats import csv_source
from distcal.tables.formats.opening import open_table


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        b"p\n0.25\n0.5\n0.75\n",
        b"p\r\n0.25\r\n0.5\r\n0.75\r\n\r\n\r\n",
        b"p\r0.25\r0.5\r0.75",
        b'"p"\n"0,25"\n"0,5"\n"0,75"\n',
        b"p\n0,25\n0,5\n0,75\n",
        b"p\n25%\n50%\n75%\n",
        b"p,\n0.25,\n0.5,\n0.75,\n",
        b"Wave 1\n\nP\n0.25\n0.5\n0.75\n",
        b"Wave 1, final\n\np\n0.25\n0.5\n0.75\n",
        "p\n0.25\n0.5\n0.75\n".encode("utf-16"),
        gzip.compress(b"p\n0.25\n0.5\n0.75\n", mtime=0),
    ],
)
def test_one_score(saved):
    Path("in.csv").write_bytes(saved)
    distcal.run("in.csv", 0.5, "out.parquet", score="p")
    assert pd.read_parquet("out.parquet")["q_p"].tolist() == pytest.approx([0.25, 0.5, 0.75])


@pytest.mark.parametrize("other", ["m", "m; other", "m|x", "Smith, J", "(0, 18]"])
@pytest.mark.parametrize("count", [1, 3])
def test_one_column_of_levels(other, count):
    pd.DataFrame({"g": ["f", *[other] * count]}).to_csv("in.csv", index=False)
    distcal.weights("in.csv", {"g": {"f": 50, other: 30}}, "out.csv")
    found = pd.read_csv("out.csv")
    assert found["g"].tolist() == ["f", *[other] * count]
    assert found["calibrated_weight"].tolist() == pytest.approx([50, *[30 / count] * count])


@pytest.mark.parametrize("blank", ["", '""', "xlsx"])
def test_a_blank_line_is_a_missing_value(blank):
    Path("in").write_text(f"p\n0.25\n{blank}\n0.75\n")
    if blank == "xlsx":
        book = openpyxl.Workbook()
        for cell in "p", 0.25, None, 0.75:
            book.active.append([cell])
        book.save("in")
    with pytest.raises(InputError, match="row 2: p is empty"):
        distcal.run("in", 0.5, "out.csv", score="p")
    distcal.run("in", 0.5, "out.csv", score="p", on_bad_row="skip")
    assert pd.read_csv("out.csv")["q_p"].fillna(-1).tolist() == pytest.approx([0.25, -1, 0.75])


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_blank_lines_keep_their_places_however_the_file_is_cut(ending, monkeypatch):
    cells = ["", "a", "", "", "bb", "c", "", "d"]
    Path("in.csv").write_text(ending.join(["g", *cells, "", ""]), newline="")
    for size in 1, 2, 3, 100:
        monkeypatch.setattr(csv_source, "_BLOCK_BYTES", size)
        pieces = open_table("in.csv", Options()).split(size, None)
        assert [cell for piece in pieces for cell in piece.read()["g"].to_pylist()] == cells
        assert [len(piece.read()) for piece in pieces] == [piece.rows for piece in pieces]


@pytest.mark.parametrize("saved", ["g:w\nf:1\nm:2\n", "Wave 1\ng\nf\nm\n"])
def test_a_single_column_that_is_not_the_one_wanted_is_explained(saved):
    Path("in.csv").write_text(saved)
    with pytest.raises(InputError, match=r"give --separator\. If it is a title"):
        distcal.weights("in.csv", {"g": {"f": 50, "m": 30}}, "out.csv")


def test_classes_named_0_and_1_are_not_a_decimal_comma():
    Path("totals.csv").write_text("0,1\n3,1\n")
    table = pd.DataFrame({"p_0": [0.5] * 4, "p_1": [0.5] * 4})
    assert distcal.calibrate(table, "totals.csv").q.sum().tolist() == pytest.approx([3, 1])

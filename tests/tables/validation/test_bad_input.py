"""One valid job, broken one way a test: exit 2, the cause, the remedy, and nothing written."""

from pathlib import Path

import numpy as np
import pytest

from tests import samples

RUN = "run in.parquet --targets targets.csv --output out"


@pytest.fixture
def refused(cli, table):
    def check(line, *expected):
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        outcome = cli(line)
        assert outcome.status == 2
        for words in expected:
            assert words in outcome.err
        assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before

    return check


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("p_b", np.nan, ["missing", "row 8: p_b is empty", "Correct"]),
        ("p_b", np.inf, ["infinite", "row 8: p_b is inf"]),
        ("p_b", -0.1, ["negative", "row 8: p_b is -0.1", "--input-kind logits"]),
        ("p_b", 1.5, ["do not sum to 1", "row 8: the sum is", "--input-kind"]),
        ("w", -1.0, ["weight", "row 8: w is -1.0"]),
        ("w", np.nan, ["weight", "row 8: w is empty"]),
    ],
)
def test_bad_rows(refused, table, column, value, expected):
    table.loc[7:19, column] = value
    table.to_parquet("in.parquet")
    refused(f"{RUN} --weight w", "13 rows", "row 12:", *expected)


def test_rows_are_numbered_across_partitions(refused, table, scheduler):
    table.loc[[3, 57], "p_a"] = np.nan
    table.to_parquet("in.parquet")
    refused(f"{RUN} --partition-rows 20 --scheduler {scheduler}", "2 rows", "row 4:", "row 58:")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("class,total\na,20\nb,20\nc,20\n", ["no total for class 'd'", "--columns"]),
        ("class,total\na,15\nb,15\nc,15\nd,10\ne,5\n", ["class 'e'", "'p_e'"]),
        ("class,total\na,15\na,15\nb,15\nc,15\n", ["'a' twice"]),
        ("class,total\na,-1\nb,21\nc,20\nd,20\n", ["'a'", "not negative"]),
        ("class,total\na,lots\nb,20\nc,20\nd,20\n", ["'lots'"]),
        ("class,total\na,1,500\nb,20\nc,20\nd,20\n", ["3 fields"]),
        ("class,total\na,0\nb,0\nc,0\nd,0\n", ["positive"]),
        ("class,total\na,5\nb,5\nc,5\nd,5\n", ["sum to 20", "60 rows", "--rescale-targets"]),
        ("a,15\nb,15\nc,15\nd,15\n", ["class,total"]),
        ("class,people\na,30\nb,30\n", ["'class,people'", "class,total"]),
        ("class,total,remarks\na,1,500,\nb,30,\n", ["Line 2", "4 fields"]),
        ("class,total\na,15\nb,15\nc,15\nd,15\nTotal,70\n", ["Line 6", "sum to 60"]),
        ("class,total\na,25%\nb,25%\nc,25%\nd,0.25\n", ["Line 5", "among percentages"]),
        ("class;total\na;0,25\nb;0.25\nc;0,25\nd;0,25\n", ["Line 3", "decimal mark ','"]),
        ("class,total\na,15\nA,0\nb,15\nc,15\nd,15\n", ["both 'a' and 'A'"]),
        ("class,total\n,15\nb,15\n", ["Line 2", "names no class"]),
        ("a,b,c,d\n15,15,15,about 15\n", ["Line 2", "class 'd'", "'about 15'"]),
        ("a,b,c,d\n15,15,n/a,30\n", ["Line 2", "class 'c'", "'n/a'"]),
        ("g,a,b,c,d\nx,1,2,3,4\ny,1,2,3,4\n", ["Lines 2 and 3", "--by"]),
        ("g,class,total\nx,a,1\ny,a,2\n", ["lines 2 and 3", "'g'", "--by"]),
        ("", ["no header"]),
    ],
)
def test_bad_targets(refused, text, expected):
    Path("targets.csv").write_text(text)
    refused(RUN, *expected)


@pytest.mark.parametrize("source", ["in.parquet", "in.csv"])
def test_a_forgotten_weight_column_is_named(refused, table, source):
    samples.write_targets(Path("targets.csv"), samples.SHARES * table["w"].sum())
    refused(RUN.replace("in.parquet", source), "60 rows", "try --weight w")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", ["holds nothing"]),
        (b"p_a,p_b,p_c,p_d\n", ["no rows"]),
        (b"p_a,p_b,p_c,p_d\n0.5,0.5,0,0\n0.5,half,0,0\n", ["row 2: p_b is 'half'"]),
        (b"p_a,p_b,p_c,p_d\n0.5,0.5,0,0\n0.5,0.5\n", ["Row 2", "2 fields"]),
        (b'p_a,p_b,p_c,p_d\n0.5,0.5,0,"0\n0.5,0.5,0,0\n', ["Row 1", "never closed"]),
        (b"p_a,p_b,p_c,p_d,p_a\n1,0,0,0,0\n", ["more than one column named 'p_a'"]),
        (b"p_a,p_b,p_c,p_d,q_a\n1,0,0,0,0\n", ["already has 'q_a'", "--output-prefix"]),
        (b"p_a:p_b:p_c:p_d\n1:0:0:0\n", ["single column", "--separator"]),
        (b"P_A,p_A,p_b,p_c,p_d\n1,0,0,0,0\n", ["'P_A', 'p_A'", "could be any"]),
        (b"p_a,p_b,p_c,p_d,P_E\n1,0,0,0,0\n", ["no total for class 'E'"]),
        (b"p_a,p_b,p_c,p_d\n1,0,0,0,\n1,0,0,0,5\n", ["Row 2", "5 fields"]),
        (b"n,p_a,p_b,p_c,p_d\nx,1,0,0,0\nTotal,1,0,0,0\n", ["last row", "'Total'"]),
        (b"p_a;p_b;p_c;p_d\n0,5;0,5;0;0\n0.5;0,5;0;0\n", ["row 2: p_a is '0.5'", "--decimal"]),
        (b"\xff\xfe\x00\x01\x80", ["--encoding"]),
        (b"\x1f\x8b\x08 cut short", ["gzip"]),
        (b"\xfd7zXZ\x00", ["compressed with xz"]),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", ["Excel", "Save it as xlsx"]),
        (b"PK\x03\x04 cut short", ["not a readable xlsx"]),
        (b"<stata_dta> cut short", ["not a readable Stata"]),
        (b"$FL2 cut short", ["not a readable SPSS"]),
        (b"PAR1 cut short", ["not a readable Parquet file"]),
    ],
)
def test_bad_files(refused, content, expected):
    Path("bad.csv").write_bytes(content)
    refused(RUN.replace("in.parquet", "bad.csv"), *expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--weight wt", ["no column 'wt'", "'w'"]),
        ("--columns p_a,p_x", ["no column 'p_x'"]),
        ("--tol 0", ["--tol must be"]),
        ("--max-iter 0", ["--max-iter must be"]),
        ("--solver simplex", ["--solver"]),
        ("--no-momentum", ["--solver dykstra"]),
        ("--workers 0", ["at least 1"]),
        ("--workers 2 --scheduler tcp://127.0.0.1:1", ["Choose one"]),
        ("--workers 1 --memory-limit lots", ["such as 3GB"]),
        ("--targets absent.csv", ["absent.csv"]),
        ("--output in.parquet --overwrite", ["would change the input"]),
        ("--output . --overwrite", ["would change the input"]),
        ("--output in.csv/out", ["not a writable folder"]),
        ("--summary targets.csv --overwrite", ["would change the input"]),
        ("--summary out/_summary.json", ["lies in the output"]),
        ("--report out/report.html", ["lies in the output"]),
        ("--output out.xlsx", ["does not write", ".csv or .parquet"]),
        ("--output out.csv.gz", ["does not write"]),
        ("--output new/out.csv --summary new", ["is a folder"]),
        ("--encoding klingon", ["--encoding must be"]),
        ("--separator ab", ["--separator must be"]),
        ("--by class", ["other names"]),
        ("--summary in.csv", ["in.csv exists"]),
    ],
)
def test_bad_usage(refused, flags, expected):
    refused(f"{RUN} {flags}", *expected)


def test_a_link_to_itself(refused):
    Path("loop").symlink_to("loop")
    refused(RUN.replace("in.parquet", "loop"), "loop does not exist")


def test_bad_text_in_an_unused_column_is_found_before_solving(refused):
    Path("bad.csv").write_bytes(
        b"n,p_a,p_b,p_c,p_d\n" + b"x,1,0,0,0\n" * 120_000 + b"\xe9,1,0,0,0\n"
    )
    refused(RUN.replace("in.parquet", "bad.csv --dry-run"), "Row 120,001", "UTF-8", "--encoding")


def test_overwrite_spares_a_users_file_in_an_earlier_output(refused, cli):
    cli(RUN)
    Path("out/_notes.txt").write_text("mine")
    refused(f"{RUN} --overwrite", "will not delete")


def test_a_file_where_the_summary_might_go_is_spared(refused):
    Path("out.summary.json").write_text("mine")
    refused(f"{RUN} --order strict --min-spread 1", "out.summary.json exists")


def test_a_dry_run_refuses_a_table_too_large_for_qp(refused):
    samples.frame(samples.softmax(70_000)).to_parquet("in.parquet")
    refused(f"{RUN} --solver qp --dry-run", "--solver auto")


def test_a_missing_input(refused):
    refused(RUN.replace("in.parquet", "absent.parquet"), "absent.parquet does not exist")


def test_overwrite_spares_a_folder_that_is_not_an_output(refused):
    Path("out").mkdir()
    Path("out/thesis.txt").write_text("years of work")
    refused(f"{RUN} --overwrite", "will not delete")


def test_files_of_a_folder_must_agree(refused, table):
    Path("parts").mkdir()
    table.to_parquet("parts/1.parquet")
    table.drop(columns="w").to_parquet("parts/2.parquet")
    refused(RUN.replace("in.parquet", "parts"), "differ in the columns ['w']")


def test_csv_output_refuses_what_it_cannot_hold(refused, table):
    table.assign(items=[[1]] * 60).to_parquet("in.parquet")
    refused(f"{RUN}.csv", "'items'", "Write Parquet")


def test_verify_needs_results(refused):
    refused("verify in.parquet --targets targets.csv", "no column 'q_a'")

"""Targets as people write them, and strata as two files spell them."""

import gzip
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

import distcal
from distcal import InputError, Options
from distcal.tables.formats import caps
from distcal.tables.formats.text import plain_cell, safe_cell
from distcal.totals.arguments import TotalsArguments
from tests import samples
from tests.tables.formats.test_saved_tables import workbook

COUNTS = {(): {"a": 1250.5, "b": 12000, "c": 749.5}}
SHARES = {(): {"a": 0.125, "b": 0.3, "c": 0.575}}
BY = {("01",): {"a": 10, "b": 30}, ("Île de Ré",): {"a": 1500, "b": 500}}
LONG = "class,total\na,1250.5\nb,12000\nc,749.5\n"
BY_LONG = "g,class,total\n01,a,10\n01,b,30\nÎle de Ré,a,1500\nÎle de Ré,b,500\n"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content):
    if isinstance(content, pd.DataFrame):
        return content
    Path("targets").write_bytes(content.encode() if isinstance(content, str) else content)
    return "targets"


def read(content, names=(), **options):
    names = names or Options(**options).by or ()
    (found,) = TotalsArguments(saved(content)).for_classes("it", names, Options(**options)).margins
    rows = (dict(zip(found.classes, row, strict=True)) for row in found.totals.tolist())
    return dict(zip(found.keys, rows, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        " Total ;CLASS\r\n1.250,5;a\r\n\r\n12.000;b\r\n749,5;c\r\n;\r\n",
        'class,total,\na,"1,250.5",\nb,"12,000",\nc,749.5,\nTotal,"14,000",\n',
        "class\ttotal\tremarks\na\t1\u00a0250,5\t\nb\t12 000\tsee, too\nc\t749,5\t\n",
        f"Census 2020\nExported,today\n\n{LONG}Grand total,\n\nSource: a census\n",
        f"```csv\n{LONG}```\n",
        LONG.replace(",", ", ").encode("utf-16"),
        gzip.compress(LONG.encode()),
        "a,b,c\n1250.5,12000,749.5\n",
        "Votes\n\n;P_a;P_b;P_c;Total\n0;1250,5;12000;749,5;14000\n",
        "year,a,b,c\nCensus 2020,1250.5,1.2e4,749.5\nTotal,1250.5,12000,749.5\n",
        workbook(
            [["Votes"], [], [None, "Class", "Total"], *([None, *x] for x in COUNTS[()].items())]
        ),
        workbook([["Notes"]], [["a", "b", "c"], [1250.5, "12000", "749,5"]]),
        pd.DataFrame([COUNTS[()]]),
        pd.DataFrame({"Class": [*"abc", "Total"], "Total": [1250.5, "12,000", "749.5", 14000]}),
    ],
    ids=range(14),
)
def test_counts(content):
    assert read(content) == COUNTS


@pytest.mark.parametrize(
    "content", ["class,total\na,12.5%\nb,30%\nc,57.5%\nTotal,100%\n", "a;b;c\n12,5 %;30 %;57,5 %\n"]
)
def test_percent_signs(content):
    assert read(content) == SHARES


@pytest.mark.parametrize(
    "content",
    [
        BY_LONG.encode("cp1252"),
        BY_LONG.replace("Île de Ré,b", unicodedata.normalize("NFD", "Île\u00a0de Ré,b")),
        f"{BY_LONG}01,Total,40\nÎle de Ré Total,,2000\nTotal,a,1510\nTotal,b,530\n,Total,2040\n",
        "G,a,b,Total\n01,10,30,40\nÎle de Ré,1500,500,2000\nGrand Total,1510,530,2040\n",
        "name,g,a,b\nAin,01,10,30\nRé,Île de Ré,1500,500\nAll,Total,74,26\n",
        workbook([["g", "a", "b"], ["01", 10, 30], ["Île de Ré", 1500, 500]]),
        pd.DataFrame({"a": [10, 1500], "b": [30, 500]}, pd.Index(["01", "Île de Ré"], name="g")),
    ],
    ids=range(7),
)
def test_by_stratum(content):
    assert read(content, by="g") == BY


def test_sums_over_two_columns_of_strata():
    cells = "g,h,a,b\nx,m,1,2\nx,f,3,4\ny,m,5,6\ny,f,7,8\n"
    margins = "x,Total,4,6\nTotal,m,6,8\nTotal,,16,20\n"
    assert read(cells + margins, by=["g", "h"]) == read(cells, by=["g", "h"])


def test_total_may_be_a_real_name():
    content = "class,total\nnone,25\npartial,25\ntotal,50\n"
    assert read(content, ["p_none", "p_partial"])[()] == {"none": 25, "partial": 25}
    assert read(content, ["p_none", "p_partial", "p_total"])[()]["total"] == 50
    assert ("Total",) in read("g,a,b\nShell,10,20\nBP,5,5\nTotal,7,9\n", by="g")


@pytest.mark.parametrize(
    ("content", "weight", "options", "totals"),
    [
        ('class,total\na,"1,234"\nb,766\n', 2000, {}, [1234, 766]),
        ("class;total\na;1.234\nb;766\n", 2000, {}, [1234, 766]),
        ("class,total\na,1.234\nb,2.766\n", 4, {}, [1.234, 2.766]),
        ("class;total\na;1,234\nb;766\nTotal;2,000\n", 2000, {}, [1234, 766]),
        ('a,b\n"1,234","2,766"\n', 4, {"rescale_targets": True}, [1234, 2766]),
        ('class,total\na,"1,234"\nb,2\n', 3.234, {"decimal": ","}, [1.234, 2]),
        ('class,total\na,"1,234"\nb,766.0\n', 2000, {"decimal": ","}, [1234, 766]),
    ],
)
def test_a_doubtful_number_that_something_settles(content, weight, options, totals):
    table = samples.frame(samples.softmax(8, 2)).assign(w=weight / 8)
    result = distcal.calibrate(table, saved(content), "w", **options)
    assert list(result.targets.values()) == totals


@pytest.mark.parametrize(("weight", "rescale"), [(767.234, False), (5, False), (5, True)])
def test_a_doubtful_number_that_nothing_settles(weight, rescale):
    table = samples.frame(samples.softmax(8, 2)).assign(w=weight / 8)
    targets = saved('class,total\nb,766\na,"1,234"\n')
    with pytest.raises(InputError, match=r"Line 3 of targets has 1,234.*1234, add --decimal '\.'"):
        distcal.calibrate(table, targets, "w", rescale_targets=rescale)


def test_results_are_named_after_the_scores_whatever_the_targets_case():
    table = samples.frame(samples.softmax(8, 2))
    result = distcal.calibrate(table, saved("P_A,P_B\n4,4\n"))
    assert list(result.q) == ["q_a", "q_b"]


def by_stratum(ours, theirs):
    table = samples.frame(samples.softmax(12, 2)).assign(State=ours * (12 // len(ours)))
    totals = {name: {"a": 0.4 + k / 10, "b": 0.6 - k / 10} for k, name in enumerate(theirs)}
    return distcal.calibrate(table, totals, by="state").q["q_a"].to_numpy().reshape(-1, len(ours))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["01", "02"], ["1", "2"]),
        (["1", "2"], ["01", "002"]),
        ([1, 2], ["01", "02"]),
        (["1.0", "02"], [1, 2]),
        (["01", "1"], ["01", "1"]),
        (["OHIO", "New  York"], ["Ohio", "New York"]),
        (["250.1", "250.10"], ["250.1", "250.10"]),
        (["NA", ""], ["NA", None]),
    ],
)
def test_strata_match_when_that_is_unambiguous(ours, theirs):
    assert by_stratum(ours, theirs).mean(axis=0) == pytest.approx([0.4, 0.5])


def test_accents_stored_in_two_ways_are_one_stratum():
    assert by_stratum(["Ré", "Re\u0301"], ["Ré"]).mean() == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (["1", "01"], ["1"], "Row 2 of the table has State='01' and row 1 has '1'"),
        (["01", "001"], ["1"], "State='001' and row 1 has '01'"),
        (["001", "2"], ["01", "1", "2"], "could be any of '01', '1'"),
        ([1, 2], ["01", "1", "2"], "both '01' and '1'"),
        (["250.10", "3"], ["250.1", "3"], "no totals"),
    ],
)
def test_ambiguous_strata_are_refused(ours, theirs, message):
    with pytest.raises(InputError, match=message):
        by_stratum(ours, theirs)


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "'=1", "-1+1"])
def test_a_formula_is_made_text_and_comes_back(cell):
    assert safe_cell(cell) == f"'{cell}"
    assert plain_cell(safe_cell(cell)) == cell


def test_no_name_that_is_added_to_a_csv_is_a_formula():
    Path("in.csv").write_text("p_=1+1,p_-1\n0.9,0.1\n0.4,0.6\n")
    targets = saved(f"class,total\n{safe_cell('=1+1')},1\n{safe_cell('-1')},1\n")
    distcal.run("in.csv", targets, "out.csv", output_prefix="")
    assert Path("out.csv").read_text().splitlines()[0] == "p_=1+1,p_-1,'=1+1,-1"
    assert distcal.verify("out.csv", targets, output_prefix="").holds


@pytest.mark.parametrize(
    ("cap", "content", "message"),
    [
        ("STRATA", "g,a,b\nx,1,1\ny,1,1\nz,1,1\n", "2 strata"),
        ("CLASSES", "g,a,b,c\nx,1,1,1\n", "2 classes"),
        ("TARGETS_BYTES", gzip.compress(BY_LONG.encode()), "MB for targets"),
    ],
    ids=range(3),
)
def test_limits(monkeypatch, cap, content, message):
    monkeypatch.setattr(caps, cap, 2)
    with pytest.raises(InputError, match=message):
        read(content, by="g")


def three_rows(totals, weight, **options):
    table = samples.frame(samples.softmax(3, 3)).assign(w=weight / 3)
    content = totals if isinstance(totals, dict) else saved(f"a,b,c\n{totals}\n")
    return distcal.calibrate(table, content, "w", min_spread=0, **options)


@pytest.mark.parametrize(
    ("totals", "weight"),
    [
        (".4,.3,3", 1),
        (".4,.3,.03", 3),
        ({"a": 0.4, "b": 0.3, "c": 0.03}, 3),
        ("0.40,0.30,0.20", 1),
        ("40%,30%,20%", 1),
        ("20.5,20.5,21.5", 60),
        ("20,20,24", 60),
    ],
)
def test_a_typing_error_is_not_rounding(totals, weight):
    with pytest.raises(InputError, match="do not fit"):
        three_rows(totals, weight)


@pytest.mark.parametrize(
    ("totals", "weight"),
    [
        ("20,20,23", 60),
        ("20.0,20.0,21.0", 60),
        ("20.1,20.1,20.1", 60),
        ({"a": 0.1 + 0.2, "b": 1.3, "c": 1.3}, 3),
        (".333,.333,.325", 3),
        ("33.3,33.3,32.5", 3),
        ("33333.33,33333.33,33340.33", 1e5),
    ],
)
def test_rounding_is_rescaled(totals, weight):
    assert "as rounding explains" in three_rows(totals, weight).warnings[0]


def test_each_stratum_has_its_own_finest_digit():
    table = samples.frame(samples.softmax(40, 2)).assign(g=["x", "y"] * 20)
    assert distcal.calibrate(table, saved("g,a,b\nx,10,11\ny,0.45,0.55\n"), by="g").converged


RESULTS = (
    "county,year,a,b,total_votes,margin,a_pct\nx,2020,60,40,{},20,60%\ny,2020,45,55,100,-10,\n"
)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["p_a", "p_b"], {}),
        (["a", "b"], {}),
        (["p_a", "p_b", "year", "total_votes", "margin"], {}),
        (["a", "b", "total_votes"], {"weight": "total_votes"}),
        (["a", "b", "year"], {"columns": ["a", "b"]}),
    ],
)
@pytest.mark.parametrize("header", ["a,b", "P_a,P_b"])
def test_a_results_file(columns, options, header):
    content = RESULTS.format(100).replace("a,b", header)
    found = read(content, ["county", *columns], by="county", **options)
    assert found == {("x",): {"a": 60, "b": 40}, ("y",): {"a": 45, "b": 55}}


def test_votes_for_minor_parties_need_rescaling():
    table = samples.frame(samples.softmax(200, 2)).assign(county=["x", "y"] * 100)
    with pytest.raises(InputError, match=r"as 107, but .* sum to 100, .*add --rescale-targets"):
        distcal.calibrate(table, saved(RESULTS.format(107)), by="county")
    result = distcal.calibrate(table, "targets", by="county", rescale_targets=True)
    assert result.q["q_a"][::2].sum() == pytest.approx(60)
    assert "'year', 'margin', 'a_pct' matched no class" in result.warnings[0]
    assert "'total_votes' as 107" in result.warnings[1]
    with pytest.raises(InputError, match=r"as 93, .*delete it\.$"):
        distcal.calibrate(table, saved(RESULTS.format(93)), by="county", rescale_targets=True)


def test_a_refusal_names_the_column_that_was_left_out():
    with pytest.raises(InputError, match=r"sum to 30, for 40 rows.*'other' matched no class"):
        distcal.calibrate(samples.frame(samples.softmax(40, 2)), saved("a,b,other\n15,15,10\n"))

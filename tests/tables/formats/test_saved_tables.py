"""One table, saved as people save tables. Each way gives the clean file's result, to the bit."""

import csv
import datetime
import gzip
import io
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import distcal
from distcal import InputError, Options
from distcal.probabilities.request import TotalsRequest
from distcal.progress import ignore
from distcal.storage.paths import locate, written_whole
from distcal.tables.formats import caps, csv_source, stat_source, text_file
from distcal.tables.formats.numerals import parse_numbers
from distcal.tables.formats.opening import open_table
from distcal.totals.arguments import TotalsArguments
from tests import samples

HEADER = ["id", "serial", "name", "income", "p_a", "p_b", "p_c", "w"]
NAMES = ["José", "NA", 'Smith, "J"', "São Paulo; SP", "two\nlines", "Müller"]
ROWS = [
    [f"{i:03}", str(2**53 + 1 + i), NAMES[i % 6], f"{i}.5", *map(repr, p), f"{997.25 * (i + 1)}"]
    for i, p in enumerate(samples.softmax(12, 3).tolist())
]
TOTALS = {"a": 0.3, "b": 0.3, "c": 0.4}
RESULTS = ["q_a", "q_b", "q_c"]


def text(rows=(HEADER, *ROWS), separator=",", ending="\n", **settings):
    file = io.StringIO()
    for row in rows:
        line = io.StringIO()
        csv.writer(line, delimiter=separator, **settings).writerow(row)
        file.write(line.getvalue().removesuffix("\r\n") + ending)
    return file.getvalue()


def numbers(group, point):
    """The rows with the weights' thousands grouped, and another decimal mark."""
    marks = str.maketrans({",": group, ".": point})
    grouped = ([*row[:-1], f"{float(row[-1]):,}"] for row in ROWS)
    return [HEADER, *([*row[:3], *(c.translate(marks) for c in row[3:])] for row in grouped)]


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets, 1):
        sheet = book.create_sheet(f"Sheet {number}")
        for row in rows:
            sheet.append(list(row))
    book.save(file := io.BytesIO())
    return file.getvalue()


def run(content, output="out.parquet", totals=TOTALS, **options):
    Path("saved").write_bytes(content.encode() if isinstance(content, str) else content)
    options = {"weight": "w", "overwrite": True} | options
    summary = distcal.run("saved", totals, output, **options)
    assert summary.converged
    return summary


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "in.csv").write_text(text(), encoding="utf-8")
    distcal.run(folder / "in.csv", TOTALS, folder / "out.parquet", weight="w")
    found = pd.read_parquet(folder / "out.parquet")
    assert found[HEADER[:3]].astype(str).to_numpy().tolist() == [row[:3] for row in ROWS]
    return found


TITLE = [["Survey; wave 2, final"], [], ["Exported", "2024-01-31"], [""] * 8]
SAVED = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "crlf": text(ending="\r\n"),
    "cr": text(ending="\r"),
    "no last ending": text().removesuffix("\n"),
    "all quoted": text([HEADER, *ROWS, [""] * 8], quoting=csv.QUOTE_ALL),
    "spaces after commas": re.sub(r',(?! "")', ", ", text()),
    "separator after each row": text([HEADER, *([*row, ""] for row in ROWS)]),
    "separators after all": text([*row, "", ""] for row in (HEADER, *ROWS)),
    "blank rows": text([[], HEADER, [" "], *ROWS[:5], [], [""] * 8, *ROWS[5:], [""] * 3, [" "]]),
    "title": text([*TITLE, HEADER, *ROWS]),
    "title and semicolons": text([*TITLE, HEADER, *ROWS], ";"),
    "names above the names": text([["who"] * 4 + ["scores"] * 4, HEADER, *ROWS]),
    "sep line": "sep=;\r\n" + text(separator=";"),
    "capitals": text([[name.upper() for name in HEADER], *ROWS]),
    "words": text([[f"{name.replace('_', ' ').title()} " for name in HEADER], *ROWS]),
    "decimal commas": text(numbers("", ","), ";"),
    "decimal commas in quotes": text(numbers("", ",")),
    "1,234.5": text(numbers(",", ".")),
    "1.234,5": text(numbers(".", ","), ";"),
    "1 234,5": text(numbers("\u202f", ","), "\t"),
    "1'234.5": text(numbers("'", "."), ";"),
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "gzip": gzip.compress(text().encode()),
    "all at once": gzip.compress(text([*TITLE, *numbers(".", ",")], ";", "\r\n").encode("utf-16")),
    "xlsx of text": workbook([HEADER, *ROWS]),
    "xlsx of text with commas": workbook(numbers(".", ",")),
    "xlsx after notes": workbook([["Read me"]], [*TITLE, *([None, *r] for r in (HEADER, *ROWS))]),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_clean_files_result(clean, way):
    run(SAVED[way])
    found = pd.read_parquet("out.parquet")
    assert_frame_equal(found.set_axis(clean.columns, axis=1), clean, check_exact=True)


@pytest.mark.parametrize("way", ["decimal commas in quotes", "1.234,5", "1,234.5", "all at once"])
def test_a_csv_output_reads_back(clean, way):
    run(SAVED[way], "out.csv")
    assert distcal.verify("out.csv", TOTALS, weight="w").holds
    separator, mark = ",." if way == "1,234.5" else ";,"
    names = ["income", "p_a", *RESULTS]
    cells = pd.read_csv("out.csv", sep=separator, dtype=str)[names]
    assert all(mark in cell for cell in cells.to_numpy().flat)
    found = cells.map(lambda cell: float(cell.replace(mark, ".")))
    assert_frame_equal(found, clean[names], check_exact=True)


def test_the_demo_table_is_one_input_however_it_is_saved():
    demo = Path(distcal.__file__).parent / "demo"
    table = pd.read_csv(demo / "anes96.csv").round(12)  # A workbook keeps 15 digits.
    table.to_parquet("t.parquet")
    table.to_csv("t.tsv.gz", sep="\t", decimal=",", encoding="utf-16", index=False)
    table.rename(columns=str.upper).to_csv("t.csv", sep=";", lineterminator="\r\n")
    table.to_excel("t.xlsx", startrow=2, startcol=1, index=False)
    table.to_stata("t.dta")
    pyreadstat.write_sav(table, "t.sav")
    found = []
    for path in Path().iterdir():
        with TotalsRequest.with_targets(
            path, TotalsArguments(demo / "anes96.targets.csv"), {}
        ).matched(ignore) as job:
            found.append(job.scan.fingerprint)
    assert found == [found[0]] * 6


@pytest.mark.parametrize(
    "name", ["👩\u200d🔬 ✅", "Ã©", "\x1b[31mé", "long name\0", "encoding=cp1251 é"]
)
def test_utf8_is_never_taken_for_something_else(name):
    run(f"{name},p_a,p_b\n{name},0.9,0.1\nx,0.4,0.6\n", totals={"a": 1, "b": 1}, weight=None)
    assert pd.read_parquet("out.parquet")[name][0] == name


def test_the_output_keeps_the_inputs_names_and_none_of_its_tags():
    run(SAVED["words"], columns=["a", "P_B", "p_c"])
    schema = pq.read_schema("out.parquet")
    assert schema.names[4:] == ["P A ", "P B ", "P C ", "W ", *RESULTS]
    assert not any(field.metadata for field in schema)


@pytest.mark.parametrize(
    ("way", "note"),
    [
        ("cp1252", "Windows-1252"),
        ("title", "2 rows above the header"),
        ("blank rows", "only separators were left out: 2"),
        ("xlsx after notes", "sheet 'Sheet 2'"),
    ],
)
def test_what_was_assumed_is_said(way, note):
    assert note in " ".join(run(SAVED[way]).warnings)


@pytest.mark.parametrize("most_rows", [1, 5, 100])
@pytest.mark.parametrize("way", ["blank rows", "cr", "all quoted", "utf-16", "all at once"])
def test_pieces_cover_the_table_however_the_blocks_fall(tmp_path, monkeypatch, way, most_rows):
    monkeypatch.setattr(csv_source, "_BLOCK_BYTES", 7)
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 1501)
    content = SAVED[way]
    Path("saved").write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_table("saved", Options())
    for _ in range(2):
        pieces = source.split(most_rows, lambda: tmp_path)
    assert len(list(tmp_path.iterdir())) <= 2
    assert all(len(piece.read()) == piece.rows <= most_rows for piece in pieces)
    names = pa.concat_tables(piece.read(["name"]) for piece in pieces)["name"]
    assert names.to_pylist() == NAMES * 2


@pytest.mark.parametrize("way", ["title", "gzip", "xlsx of text"])
def test_from_a_url(clean, tmp_path, way):
    folder, content = f"memory://{tmp_path.name}", SAVED[way]
    targets = workbook([list(TOTALS), list(TOTALS.values())])
    for name, data in ("table", content), ("targets", targets):
        with written_whole(locate(f"{folder}/{name}")) as file:
            file.write(data.encode() if isinstance(data, str) else data)
    distcal.run(f"{folder}/table", f"{folder}/targets", "out.parquet", weight="w")
    assert_frame_equal(pd.read_parquet("out.parquet"), clean, check_exact=True)


def test_workers_read_the_unzipped_copy(clean, scheduler):
    run(SAVED["all at once"], scheduler=scheduler, partition_rows=5, scratch="s", totals={
        name: np.average(clean[f"p_{name}"], weights=clean["w"]) for name in TOTALS
    })  # fmt: skip
    assert_frame_equal(pd.read_parquet("out.parquet")[HEADER], clean[HEADER], check_exact=True)


def test_named_encodings_and_separators():
    rows = [HEADER, *([row[0], row[1], "Москва", *row[3:]] for row in ROWS)]
    for encoding in "cp1251", "utf-16-le":
        options = {"encoding": encoding, "separator": "space", "weight": "w"}
        run(text(rows, " ").encode(encoding), "out.csv", **options)
        assert set(pd.read_csv("out.csv")["name"]) == {"Москва"}
        assert distcal.verify("out.csv", TOTALS, **options).holds


@pytest.mark.parametrize("encoding", ["cp1250", "mac-romanian", "utf-16-be"])
def test_a_named_encoding_holds_past_a_plain_start_but_not_for_plain_targets(monkeypatch, encoding):
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 400)
    Path("targets").write_text("class,total\na,0.5\nb,0.5\n")
    content = "name,p_a,p_b\n" + "x,0.9,0.1\n" * 60 + "Bacău,0.4,0.6\n"
    run(content.encode(encoding), totals="targets", encoding=encoding, weight=None)
    assert pd.read_parquet("out.parquet")["name"][60] == "Bacău"


def test_a_weight_that_nothing_settles_needs_the_flag():
    content = "p_a;p_b;w\n90;10;1.250\n40;60;750\n"
    job = {"totals": {"a": 0.6, "b": 0.4}, "input_kind": "percent"}
    with pytest.raises(InputError, match=r"(?s)row 1: w is '1\.250'.*--decimal"):
        run(content, on_bad_row="skip", **job)
    for mark, weight in (",", 1250), (".", 1.25):
        run(content, decimal=mark, **job)
        assert pd.read_parquet("out.parquet")["w"].tolist() == [weight, 750]


def test_a_list_of_codes_is_not_taken_for_a_decimal():
    run('picks,p_a,p_b\n"1,2",0.9,0.1\n"3,4",0.4,0.6\n', totals={"a": 1, "b": 1}, weight=None)
    assert pd.read_parquet("out.parquet")["picks"].tolist() == ["1,2", "3,4"]


@pytest.mark.parametrize(
    ("cell", "with_point", "with_comma"),
    [
        ("1,234", 1234, 1.234),
        ("0,125", None, 0.125),
        ("1.234.567", None, 1234567),
        ("12,34,567", 1234567, None),
        ("1,23,4", None, None),
        (" 1 234 ", 1234, 1234),
        ("−2,5e-3", None, -0.0025),
        ("33.3 %", 0.333, None),
        ("12,345%", None, 0.12345),
        ("1 2", None, None),
        ("", None, None),
    ],
)
def test_numerals(cell, with_point, with_comma):
    found = [parse_numbers(pa.chunked_array([[cell]]), mark)[0].as_py() for mark in ".,"]
    assert found == [with_point, with_comma]


def test_typed_cells_of_a_sheet():
    book = openpyxl.Workbook()
    book.active.append(["zip", "day", "ok", "p_a", "p_b", "w"])
    book.active.append([2134, datetime.date(2024, 1, 31), True, 0.875, 0.125, 1.234])
    book.active.append([10001, datetime.datetime(2024, 2, 1, 9, 30), False, "0.25", 0.75, 2])
    book.active["A2"].number_format = "00000"
    book.save(file := io.BytesIO())
    run(file.getvalue(), "out.csv", {"a": 0.5, "b": 0.5})
    assert [line.rsplit(",", 2)[0] for line in Path("out.csv").read_text().splitlines()[1:]] == [
        "02134,2024-01-31,TRUE,0.875,0.125,1.234",
        "10001,2024-02-01 09:30:00,FALSE,0.25,0.75,2",
    ]


def test_one_workbook_holds_two_tables_and_the_targets():
    content = workbook([HEADER, *ROWS[:6]], [["class", "total"], *TOTALS.items()], [HEADER, *ROWS])
    with pytest.raises(InputError, match=r"'Sheet 1', 'Sheet 3'.*--sheet"):
        run(content)
    with pytest.raises(InputError, match="no sheet 'data'"):
        run(content, sheet="data")
    assert run(content, totals="saved", sheet="sheet 3").rows == 12


@pytest.fixture
def survey():
    return samples.frame(samples.softmax(20, 3)).assign(
        id=[f"{i:03}" for i in range(20)],
        phone=np.arange(20) + 441632960000.0,
        region=[1, 2] * 10,
        answer=[1.0, 99.0] * 10,
        day=[datetime.date(2024, 1, 1 + i) for i in range(20)],
        w=samples.weights(20),
    )


@pytest.mark.parametrize("kind", ["dta", "sav", "zsav"])
def test_stata_and_spss(survey, monkeypatch, tmp_path, kind):
    monkeypatch.setattr(stat_source, "_VALUES_AT_ONCE", 45)
    write = pyreadstat.write_dta if kind == "dta" else pyreadstat.write_sav
    settings = (
        {} if kind == "dta" else {"compress": kind == "zsav", "missing_ranges": {"answer": [99]}}
    )
    write(survey, "in", variable_value_labels={"region": {1: "North", 2: "South"}}, **settings)
    with written_whole(locate(url := f"memory://{tmp_path.name}/in")) as file:
        file.write(Path("in").read_bytes())
    totals = {1: TOTALS, 2: {"a": 0.4, "b": 0.3, "c": 0.3}}
    expected = distcal.calibrate(survey, totals, "w", by="region").table
    for name, given in ("codes", totals), ("labels", {"north": totals[1], "South": totals[2]}):
        distcal.run(url, given, f"{name}.parquet", weight="w", by="region")
        found = pd.read_parquet(f"{name}.parquet")
        assert_frame_equal(found, expected, check_exact=True, check_dtype=False)
        assert distcal.verify(f"{name}.parquet", given, weight="w", by="region").holds


def test_labels_that_are_also_codes_are_refused(survey):
    pyreadstat.write_sav(survey, "in", variable_value_labels={"region": {1: "2", 2: "1"}})
    with pytest.raises(InputError, match="codes in in or their labels"):
        distcal.run("in", {1: TOTALS, 2: TOTALS}, "out", by="region")


@pytest.mark.parametrize(("version", "name"), [(114, "Jos\u0439"), (118, "José")])
def test_an_encoding_applies_only_to_a_stata_file_that_has_none(survey, version, name):
    survey.drop(columns="day").assign(id="José").to_stata("in.dta", version=version)
    distcal.run("in.dta", TOTALS, "out.parquet", encoding="cp1251")
    assert set(pd.read_parquet("out.parquet")["id"]) == {name}


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_code_for_missing_is_no_weight(survey, output):
    survey.loc[3, "w"] = 999
    pyreadstat.write_sav(survey, "in.sav", missing_ranges={"w": [{"lo": 900, "hi": 999}]})
    with pytest.raises(InputError, match="row 4: w is 999"):
        distcal.run("in.sav", TOTALS, output, weight="w")
    distcal.run("in.sav", TOTALS, output, weight="w", on_bad_row="skip")
    assert distcal.verify(output, TOTALS, weight="w", on_bad_row="skip").holds


@pytest.mark.parametrize("version", [114, 118])
def test_statas_floats_and_long_numbers_survive_csv(survey, version):
    single = survey.astype(dict.fromkeys(["p_a", "p_b", "p_c", "w"], "float32")).drop(columns="day")
    single.to_stata("in.dta", write_index=False, version=version)
    distcal.run("in.dta", TOTALS, "out.csv", weight="w")
    found = pd.read_csv("out.csv", dtype=str)
    assert found["phone"][1] == "441632960001"
    assert found["w"].map(float).tolist() == single["w"].tolist()
    assert distcal.verify("out.csv", TOTALS, weight="w").holds


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_a_file_cut_short_is_refused(survey, write):
    write(survey, "in")
    with pytest.raises(InputError, match="not a readable S"):
        run(Path("in").read_bytes()[:-300])


@pytest.mark.parametrize(
    ("cap", "value", "content", "message"),
    [
        ("LINE_BYTES", 200, text([HEADER, ["x" * 300, *ROWS[0][1:]]]), "Line 2 .* longer"),
        ("LINE_BYTES", 200, text([HEADER, *ROWS * 100]) + '"' + "x\n" * 150, "Row 1,201 .* longer"),
        ("WORKBOOK_BYTES", 5000, SAVED["xlsx of text"], "once unzipped"),
        ("SHEET_CELLS", 50, SAVED["xlsx of text"], "50 cells"),
        ("CLASSES", 2, text(), "2 classes"),
    ],
    ids=range(5),
)
def test_limits(monkeypatch, cap, value, content, message):
    monkeypatch.setattr(caps, cap, value)
    with pytest.raises(InputError, match=message):
        run(content)

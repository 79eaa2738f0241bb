"""--partition-by, judged by what DuckDB, Polars and pandas read."""

import json
import shutil
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distcal
from distcal.tables.formats.opening import open_table
from distcal.tables.output import partitioning
from tests import stores
from tests.tools import TESTS, oracle

pytestmark = pytest.mark.usefixtures("cli")

TOTALS = {"a": 0.45, "b": 0.55}
AWKWARD = ["a/b", "New York", "5%", "%2F", "a=b", "Zürich 東京", "..", "*?[", "a+b#", "x\ny", None]
KEYS = {
    "text": AWKWARD,
    "year": [2020, -1, None],
    "day": [date(2024, 1, 31), date(1999, 2, 1), None],
    "_g": ["x", "y"],
    "survey wave": ["x", "y"],
}


def rows(count=44, **keys):
    p = np.random.default_rng(0).uniform(0.2, 0.8, count)
    cycled = {key: [own[i % len(own)] for i in range(count)] for key, own in keys.items()}
    return pa.table({"id": range(count), **cycled, "p_a": p, "p_b": 1 - p})


def run(table=None, output="out", input="in.parquet", **options):
    if table is not None:
        pq.write_table(table, input)
    return distcal.run(input, TOTALS, output, **options)


def seen_by(reader, folder):
    files = f"{folder}/**/*.parquet"
    if reader == "duckdb":
        return pa.table(oracle("duckdb").sql(f"from '{files}' order by id"))
    return oracle("polars").read_parquet(files, hive_partitioning=True).sort("id").to_arrow()


def reread(folder):
    pieces = open_table(folder, distcal.Options()).split(1000, None)
    return pa.concat_tables(piece.read() for piece in pieces).sort_by("id")


def files_in(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("key", KEYS)
def test_readers_see_the_rows_of_a_flat_output(key):
    run(rows(**{key: KEYS[key]}), "flat.parquet")
    assert run(partition_by=key).converged
    flat = pq.read_table("flat.parquet").to_pydict()
    for reader in "duckdb", "polars":
        assert seen_by(reader, "out").to_pydict() == flat
    assert distcal.verify("out", TOTALS).holds


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_a_hive_input_written_back_looks_the_same(writer):
    table = rows(year=[2020, 2021], zip=["02134", "10001", "00501"], town=["", "é/ü", None, "a b"])
    keys = ["year", "zip", "town"]
    if writer == "duckdb":
        copy = f"copy given to 'in' (format parquet, partition_by ({', '.join(keys)}))"
        oracle("duckdb").connect().register("given", table).sql(copy)
    else:  # Its files hold the keys too, and it takes their types from there.
        oracle("polars").from_arrow(table).write_parquet("in", partition_by=keys)
    assert run(input="in", partition_by=keys).warnings == []
    for reader in "duckdb", "polars":
        assert seen_by(reader, "out").drop_columns(["q_a", "q_b"]) == seen_by(reader, "in")


def test_pandas_opens_the_folder_by_its_name():
    frame = rows(year=[2020, 2021], town=["a b", "é/ü", "c"]).to_pandas().set_index("id")
    frame.astype({"town": "category"}).to_parquet("in.parquet")
    run(partition_by=["year", "town"])
    found = pd.read_parquet("out").sort_index()
    assert found[frame.columns].to_dict("list") == frame.to_dict("list")


def test_distcal_reads_its_keys_back_with_their_types():
    keys = {
        "at": [datetime(2024, 1, 31), datetime(2024, 1, 31, 9, 30, 0, 5)],
        "flag": [True, False, None],
        "code": [1.0, 2.5],
        "price": [Decimal("1.50")],
        "text": ["__HIVE_DEFAULT_PARTITION__", None, "007"],
    }
    run(table := rows(**keys), partition_by=list(keys))
    assert reread("out").select(table.column_names) == table
    assert Path("out/at=2024-01-31%2000%3A00%3A00/flag=true/code=1").is_dir()


def test_the_stored_sample_keeps_its_keys():
    sample = TESTS / "formats" / "partitioned"
    assert reread(sample).schema.field("year").type == pa.int64()
    assert distcal.verify(sample, TOTALS).holds


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"k": ["", "a"]}, "read back as null"),
        ({"k": ["01", "2"]}, "k=01"),
        ({"_k": [1]}, "pandas"),
    ],
)
def test_a_note_says_where_readers_will_differ(keys, said):
    (note,) = run(rows(**keys), partition_by=list(keys)).warnings
    assert said in note
    assert not list(Path("out").glob("*="))


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (["1.1", "1.10"], "merge k=1.1 with k=1.10"),
        (["1", "1.0"], "merge k=1 with k=1.0"),
        (["1000", "1e3"], "merge k=1000 with k=1e3"),
        (["1.10", "2.5"], "read k=1.10 as 1.1"),
        (["-01", "2"], "read k=-01 as -1"),
        (["1.1", "1.10", "1.x"], None),
        (["0.5", "-2.25"], None),
        (["0", "10"], None),
    ],
)
def test_text_has_a_note_just_when_polars_would_change_it(values, said):
    notes = run(rows(k=values), partition_by="k").warnings
    assert [said in note for note in notes] == [True] * bool(said)
    seen = {str(value) for value in seen_by("polars", "out")["k"].to_pylist()}
    assert (seen != set(values)) == bool(said)


@pytest.mark.parametrize("options", [{}, {"bands": 3}, {"ties": "equal"}, {"method": "rake"}])
def test_every_row_is_written_in_order_skipped_or_not(options, in_process):
    frame = rows(g=["u", "v", "w"]).to_pandas().round(1).assign(p_b=lambda f: 1 - f.p_a)
    frame.loc[:11, "p_a"], frame.loc[0, "g"] = None, "only skipped"
    frame.to_csv("in.csv", index=False)
    options = options | {"on_bad_row": "skip", "partition_rows": 11}
    summary = run(input="in.csv", partition_by="G", **options)
    assert sorted(summary.output_parts) == sorted(
        name.removeprefix("out/") for name in files_in("out") if name.endswith(".parquet")
    )
    for name, own in frame.groupby("g"):
        found = pq.read_table(f"out/g={name.replace(' ', '%20')}")
        assert found["id"].to_pylist() == own["id"].tolist()
        assert found["q_a"].is_null().to_pylist() == own["p_a"].isna().tolist()
    assert distcal.verify("out", TOTALS, **options).holds


def test_workers_write_strata_that_verify_and_evaluate(client):
    pq.write_table(rows(year=[2020, 2021], g=["u", "v", "w"]), "in.parquet")
    totals, options = {2020: TOTALS, 2021: {"a": 0.5, "b": 0.5}}, {"by": "year"}
    on_cluster = {"client": client, "partition_rows": 25}
    distcal.run("in.parquet", totals, "out", partition_by=["year", "g"], **options, **on_cluster)
    assert distcal.verify("out/*/*/*.parquet", totals, **options, **on_cluster).holds
    pq.write_table(reread("out"), "flat.parquet")
    split, flat = (
        distcal.evaluate(path, targets=totals, **options) for path in ("out", "flat.parquet")
    )
    assert split.sets["q_"].distance == pytest.approx(flat.sets["q_"].distance)


def test_evaluate_compares_row_for_row_only_if_the_rows_did_not_move():
    run(table := rows(g=["u", "v"]), partition_by="g")
    with pytest.raises(distcal.InputError, match="different orders"):
        distcal.evaluate("in.parquet", "out")
    run(table.sort_by("g"), partition_by="g", overwrite=True)
    assert (
        distcal.evaluate("in.parquet", "out").sets["out:q_"] == distcal.evaluate("out").sets["q_"]
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("g --ties stable", "--ties stable orders"),
        ("g --penalty 1", "--penalty orders"),
        ("g --output out.parquet", "Leave .parquet out"),
        ("h", "no column 'h'"),
        ("p_a", "a score"),
        ("g,G", "different columns"),
        ("list", "of type list"),
        ("a=b", "rename it"),
        ("long", "over 255 bytes"),
        ("id", "over 20 folders"),
        ("id --dry-run", "over 20 folders"),
        ("g --partition-rows 4", "22 files"),
    ],
)
def test_what_cannot_be_written_is_refused_before_solving(
    cli, monkeypatch, in_process, flags, said
):
    monkeypatch.setattr(partitioning, "MOST_FOLDERS", 20)
    monkeypatch.setattr(partitioning, "MOST_FILES", 21)
    monkeypatch.setattr("distcal.execution.strata.solve", None)
    pq.write_table(rows(g=[1, 2], list=[[1]], long=["é" * 130], **{"a=b": [1]}), "in.parquet")
    Path("t.csv").write_text("class,total\na,0.5\nb,0.5\n")
    done = cli(f"run in.parquet --targets t.csv --output out --partition-by {flags}")
    assert done.status == 2
    assert said in done.err
    assert sorted(path.name for path in Path().iterdir()) == ["in.parquet", "t.csv"]


def test_only_the_same_keys_are_reused_and_overwriting_leaves_no_old_folder():
    run(rows(g=["u", "v"], h=[1, 2, 3]), partition_by=["g", "h"])
    assert "Reused" in run(partition_by=["g", "h"], reuse=True).warnings[0]
    for keys, top in (["g"], "g=u g=v"), (["h"], "h=1 h=2 h=3"), (None, "part-00000.parquet"):
        assert run(partition_by=keys, reuse=True, overwrite=True).warnings == []
        assert sorted(path.name for path in Path("out").iterdir()) == [
            "_summary.json",
            *top.split(),
        ]
        assert len(reread("out")) == 44


@pytest.mark.parametrize(
    "foreign",
    ["g=u/notes.txt", "g=u/.mine", "g=new/part-00000.parquet", "g=u/x/part-00000.parquet"],
)
def test_overwriting_deletes_nothing_that_distcal_did_not_write(foreign):
    run(rows(g=["u", "v"]), partition_by="g")
    Path("out/g=v/.part-00000.parquet.crc").touch()
    run(partition_by="g", overwrite=True)
    (path := Path("out", foreign)).parent.mkdir(exist_ok=True)
    shutil.copy("out/g=u/part-00000.parquet", path)
    before = files_in("out")
    with pytest.raises(distcal.InputError, match="will not delete"):
        run(partition_by="g", overwrite=True)
    assert files_in("out") == before


def test_a_failed_write_leaves_the_earlier_output(monkeypatch):
    run(rows(g=["u", "v"]), partition_by="g")
    before, split = files_in("."), partitioning.Keys.split

    def fail_midway(*arguments):
        yield next(split(*arguments))
        raise OSError("No space left on device")

    monkeypatch.setattr(partitioning.Keys, "split", fail_midway)
    with pytest.raises(distcal.ResourceError):
        run(partition_by="g", overwrite=True)
    assert files_in(".") == before


def test_folders_and_globs_on_s3():
    with stores.local_s3():
        fs = oracle("s3fs").S3FileSystem(skip_instance_cache=True)
        fs.mkdir(bucket := "s3://partitioned")
        out, table = f"{bucket}/out", rows(g=["a/b 5%", "é*", None], h=[1])
        run(table, out, partition_by="h")
        parts = run(None, out, partition_by=["g", "h"], overwrite=True).output_parts
        stored = {name.removeprefix("partitioned/out/") for name in fs.find(bucket)}
        assert stored == {*parts, "_summary.json"}
        assert reread(f"{out}/g=*/**/*.parquet").select(table.column_names) == table
        fs.pipe(mine := f"{out}/g=é%2A/mine.txt", b"mine")
        with pytest.raises(distcal.InputError, match=r"mine\.txt"):
            run(None, out, partition_by="g", overwrite=True)
        for name in mine, f"{out}/_summary.json":  # That is how a killed job leaves it.
            fs.rm_file(name)
        with pytest.raises(distcal.InputError, match="incomplete"):
            distcal.verify(out, TOTALS)
        summary = run(None, out, partition_by="h")
        assert json.loads(fs.cat(f"{out}/_summary.json"))["output_parts"] == summary.output_parts
        assert distcal.verify(out, TOTALS).holds

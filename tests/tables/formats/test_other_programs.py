"""Tables as Delta, Spark, pandas, SPSS and Stata write them keep their rows and their values."""

import json
import shutil
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from deltalake import DeltaTable, write_deltalake

import distcal
from distcal import InputError, Options
from distcal.storage.paths import locate, written_whole
from distcal.tables.formats.opening import open_table
from tests import samples
from tests.tools import TESTS

TOTALS = {"a": 0.5, "b": 0.5}
SPARK = TESTS / "spark"
"""Written by pyspark 4.3.0. `until` and `visits` are INT96, and `features` is an ML vector."""
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(ids, **more):
    p = samples.softmax(len(ids), 2, seed=ids[0])
    return pa.table({"id": list(ids), "p_a": p[:, 0], "p_b": p[:, 1], **more})


def calibrated(table, output="out.parquet", totals=TOTALS, **options):
    assert distcal.run(table, totals, output, overwrite=True, **options).converged
    return pd.read_csv(output, dtype=str) if output.endswith(".csv") else pq.read_table(output)


def ids(table):
    return sorted(calibrated(table)["id"].to_pylist())


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    Path(f"{folder}/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_gives_only_its_live_rows():
    write_deltalake("t", rows(range(100)))
    write_deltalake("t", rows(range(100, 200)), mode="overwrite")
    pq.write_table(rows(range(5)), "t/never-committed.parquet")
    assert ids("t") == list(range(100, 200))
    DeltaTable("t").delete("id >= 150")
    assert ids("t") == list(range(100, 150))
    DeltaTable("t").delete()
    with pytest.raises(InputError, match="no rows"):
        ids("t")


def test_a_delta_table_at_a_url_is_read_from_its_checkpoint(tmp_path):
    write_deltalake("t", rows(range(10)))
    write_deltalake("t", rows(range(10, 20)), mode="overwrite")
    DeltaTable("t").create_checkpoint()
    write_deltalake("t", rows(range(20, 30)), mode="append")
    for path in filter(Path.is_file, Path("t").rglob("*")):
        with written_whole(locate(f"memory://{tmp_path.name}/{path}")) as file:
            file.write(path.read_bytes())
    assert ids(f"memory://{tmp_path.name}/t") == list(range(10, 30))


def test_delta_s_log_gives_the_partitions_and_the_columns():
    keys = {"town": ["a b/é%", None], "day": [date(2024, 1, 31)] * 2}
    seen = [datetime(9999, 12, 31, tzinfo=UTC)] * 2
    write_deltalake("t", rows([0, 1], **keys), partition_by=list(keys))
    write_deltalake("t", rows([2, 3], **keys, seen=seen), mode="append", schema_mode="merge")
    assert calibrated("t").sort_by("id").select([*keys, "seen"]).to_pydict() == {
        **{name: values * 2 for name, values in keys.items()},
        "seen": [None, None, *seen],
    }


def test_a_change_to_delta_s_log_alone_is_another_input():
    write_deltalake("t", rows(range(10)))
    write_deltalake("t", rows(range(10, 30)), mode="overwrite")
    assert distcal.run("t", TOTALS, "out").rows == 20
    DeltaTable("t").restore(0)
    assert distcal.run("t", TOTALS, "out", reuse=True, overwrite=True).rows == 10


@pytest.mark.parametrize("feature", ["deletionVectors", "columnMapping", "somethingNew"])
def test_a_delta_feature_that_changes_a_file_s_meaning_is_refused(feature):
    write_deltalake("t", rows(range(10)))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    actions = [{"protocol": protocol | {"readerFeatures": [feature], "writerFeatures": [feature]}}]
    if feature == "columnMapping":  # It is older than the lists of features.
        log = Path(f"t/_delta_log/{0:020}.json").read_text().splitlines()
        described = next(a["metaData"] for a in map(json.loads, log) if "metaData" in a)
        schema = json.loads(described["schemaString"])
        for k, field in enumerate(schema["fields"], 1):
            field["metadata"] = {
                "delta.columnMapping.id": k,
                "delta.columnMapping.physicalName": field["name"],
            }
        described["schemaString"] = json.dumps(schema)
        described["configuration"] = {"delta.columnMapping.mode": "name"}
        protocol = {"minReaderVersion": 2, "minWriterVersion": 5}
        actions = [{"protocol": protocol}, {"metaData": described}]
    commit("t", *actions)
    with pytest.raises(InputError, match=f"{feature}.*plain Parquet") as refusal:
        ids("t")
    if feature != "somethingNew":  # deltalake itself cannot parse that one.
        assert str(refusal.value).startswith(f"t is a Delta table with {feature}, which")
        assert str(refusal.value).count("Export") == 1


@pytest.mark.parametrize("rows_at_once", [1, 100])
def test_a_delta_struct_may_gain_a_field(rows_at_once):
    def nested(value, kind):
        return {
            "plain": [value, None],
            "deep": [{"inner": None}, {"inner": value}],
            "listed": [None, [value, None]],
            "mapped": pa.array([[], [("k", value)]], pa.map_(pa.string(), kind)),
        }

    old, new = pa.scalar({"y": 1}), pa.scalar({"x": "a", "y": 2})
    write_deltalake("t", rows([0, 1], **nested(old.as_py(), old.type)))
    later = rows([2, 3], **nested(new.as_py(), new.type))
    write_deltalake("t", later, mode="append", schema_mode="merge")
    pieces = open_table("t", Options()).split(rows_at_once, None)
    found = sorted((row for p in pieces for row in p.read().to_pylist()), key=lambda r: r["id"])
    filled = rows([0, 1], **nested({"x": None, "y": 1}, new.type))
    assert found == filled.to_pylist() + later.to_pylist()
    assert ids("t") == [0, 1, 2, 3]


def stream(folder, batches, written_at="file:///some%20where/x=1"):
    """Each batch commits a file of two rows, and leaves another behind, as a failed task does."""
    (log := Path(folder, "_spark_metadata")).mkdir(parents=True)
    lines = []
    for k in range(batches):
        (part := Path(folder, f"town=New York%3A{k % 2}")).mkdir(exist_ok=True)
        for name in f"part-{k}-good.parquet", f"part-{k}-lost.parquet":
            pq.write_table(rows([2 * k, 2 * k + 1]), part / name)
        path = f"{written_at}/town=New%20York%253A{k % 2}/part-{k}-good.parquet"
        lines.append(json.dumps({"path": path, "size": 1, "isDir": False, "action": "add"}))
        name, own = (f"{k}.compact", lines) if k % 10 == 9 else (str(k), lines[-1:])
        (log / name).write_text("\n".join(["v1", *own]))
    (log / f".{batches}.5c1f.tmp").write_text("v1\n{cut")
    return log


def test_a_spark_stream_gives_only_its_committed_rows(tmp_path):
    log = stream("lake/t", 12)
    for k in range(9):  # Spark deletes the batches before a compact one, in time.
        (log / str(k)).unlink()
    for path in filter(Path.is_file, Path("lake").rglob("*")):
        with written_whole(locate(f"memory://{tmp_path.name}/{path}")) as file:
            file.write(path.read_bytes())
    for root in "lake", f"memory://{tmp_path.name}/lake":
        for given in "", "/t", "/t/*/*.parquet", "/*/*":
            assert ids(root + given) == list(range(24))
        assert ids(f"{root}/t/town=New York%3A1") == [k for k in range(24) if k % 4 > 1]


def test_a_commit_alone_makes_a_stream_another_input():
    log = stream("t", 2)
    batch = (log / "1").rename("held")
    assert distcal.run("t", TOTALS, "out").rows == 2
    batch.rename(log / "1")
    assert distcal.run("t", TOTALS, "out", reuse=True, overwrite=True).rows == 4


@pytest.mark.parametrize(
    ("damaged", "content", "message"),
    [
        ("_spark_metadata/1", None, "batch 1 is missing"),
        ("_spark_metadata/1", "", "batch 1 is damaged"),
        ("_spark_metadata/1", 'v1\n{"path', "batch 1 is damaged"),
        ("_spark_metadata/1", "v2", "not of version 1"),
        ("_spark_metadata/*", None, "never committed"),
        ("*/part-1-good.parquet", None, "lists part-1-good.parquet, which is not in"),
    ],
)
def test_a_stream_whose_log_and_files_disagree_is_refused(damaged, content, message):
    stream("t", 3)
    for path in list(Path("t").glob(damaged)):
        path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=message):
        ids("t")


def test_a_delta_table_that_cannot_be_read_says_why(monkeypatch):
    write_deltalake("t", rows(range(10)))
    next(Path("t").glob("*.parquet")).unlink()
    with pytest.raises(InputError, match=r"lists part-.*not in that folder"):
        ids("t")
    Path(f"t/_delta_log/{0:020}.json").write_text("{cut short")
    with pytest.raises(InputError, match="log of t cannot be read"):
        ids("t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match="extra `delta`"):
        ids("t")


@pytest.mark.parametrize("given", ["lake", "lake/t", "lake/t/data", "lake/t/data/g=1"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Iceberg", "metadata/00001-5c1f.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_iceberg_and_hudi_are_refused_at_any_level(given, kind, log):
    Path("lake/t/data/g=1").mkdir(parents=True)
    pq.write_table(rows(range(10)), "lake/t/data/g=1/0.parquet")
    (path := Path("lake/t", log)).parent.mkdir()
    path.write_text("{}")
    if kind == "Hudi":
        Path("lake/t/data/g=1/.hoodie_partition_metadata").write_text("partitionDepth=2")
    with pytest.raises(InputError, match=f"{kind} table.*plain Parquet"):
        ids(given)


@pytest.mark.parametrize("given", ["lake", "lake/t/g=1"])
def test_a_folder_above_or_within_a_delta_table_is_refused(given):
    write_deltalake("lake/t", rows([0, 1], g=[1, 1]), partition_by=["g"])
    with pytest.raises(InputError, match="Give the folder that has _delta_log"):
        ids(given)
    assert ids("lake/t") == [0, 1]


def test_spark_s_partitions_and_far_dates_pass_through():
    found = calibrated(SPARK).to_pydict()
    until = [datetime(9999, 12, 31), datetime(2024, 1, 31, 9, 30, 0, 123456), datetime.min, None]
    assert found["_g"] == ["1", "1", "2", "2"]
    assert found["until"] == until
    assert found["visits"] == [[moment] for moment in until]


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_spark_sees_the_results_and_its_own_types(client, output):
    given = json.loads(pq.read_schema(next(SPARK.glob("*/*"))).metadata[SPARK_SCHEMA])["fields"]
    shutil.copytree(SPARK / "_g=1", "t/g=1")
    schema = calibrated("t", output, partition_rows=1, client=client).schema
    fields = json.loads(schema.metadata[SPARK_SCHEMA])["fields"]
    assert fields[:-3] == given
    added = {field["name"]: field["type"] for field in fields[-3:]}
    assert added == {"g": "string", "q_a": "double", "q_b": "double"}
    assert schema.field("until").type == pa.timestamp("us")  # Spark refuses nanoseconds.


@pytest.mark.parametrize("change", ["a column added", "a type widened"])
def test_spark_s_schema_is_dropped_once_it_is_untrue(change):
    shutil.copytree(SPARK / "_g=1", "t")
    table = pq.read_table(first := next(Path("t").iterdir()), coerce_int96_timestamp_unit="us")
    if change == "a column added":
        pq.write_table(table.append_column("ok", [[True, False]]), first)
    else:
        pq.write_table(table.set_column(0, "id", [[2**40, 2**41]]), "t/z.parquet")
    assert SPARK_SCHEMA not in calibrated("t").schema.metadata


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out"])
def test_a_named_range_index_is_a_column(client, output):
    Path("t").mkdir()
    indexes = [pd.RangeIndex(*ends, name="respondent") for ends in [(101, 111), (50, 20, -3)]]
    for k, index in enumerate(indexes):
        rows(range(10)).to_pandas().set_axis(index).to_parquet(f"t/{k}.parquet", row_group_size=4)
    found = calibrated("t", output, partition_rows=3, client=client)
    found = found["respondent"].map(int) if output == "out.csv" else found.to_pandas().index
    assert (found.name, found.tolist()) == ("respondent", [*indexes[0], *indexes[1]])


def test_a_range_index_that_says_nothing_adds_no_column():
    frame = rows(range(10)).to_pandas()
    frame.to_parquet("unnamed.parquet")
    frame.rename_axis("id").to_parquet("repeated.parquet")
    pq.write_table(pa.table(frame.rename_axis("respondent")).slice(4), "stale.parquet")
    for path in Path().iterdir():
        assert open_table(path, Options()).schema.names == ["id", "p_a", "p_b"]


@pytest.mark.parametrize("shown", ["DATE11", "DATETIME20"])
def test_an_spss_code_for_missing_is_no_date(shown):
    day = (date(2024, 1, 31) - date(1582, 10, 14)).total_seconds()
    table = rows(range(4), day=[day, 99, -8, None]).to_pandas()
    missing = {"day": [99, {"lo": -9, "hi": -1}]}
    pyreadstat.write_sav(table, "in.sav", variable_format={"day": shown}, missing_ranges=missing)
    first = date(2024, 1, 31) if shown == "DATE11" else datetime(2024, 1, 31)
    assert calibrated("in.sav")["day"].to_pylist() == [first, None, None, None]


@pytest.fixture(params=["numbers", "text"])
def codes(request):
    """Two levels, and then two codes for "missing" and a blank, in in.sav."""
    is_text = request.param == "text"
    values = ["a", "b", "DK", "RF", ""] if is_text else [1, 2, 98, 99, None]
    missing = {"g": ["DK", "RF"] if is_text else [{"lo": 90, "hi": np.inf}]}
    table = pd.DataFrame({"g": values, "p": [0.1, 0.2, 0.3, 0.4, 0.5]})
    pyreadstat.write_sav(table, "in.sav", missing_ranges=missing)
    return values


def test_spss_codes_for_missing_are_missing_levels(codes):
    a, b, unsure, _, _ = codes

    def weights(totals, **options):
        summary = distcal.weights("in.sav", {"g": totals}, "o.parquet", overwrite=True, **options)
        assert any("SPSS marks 2 of the values in in.sav as missing" in n for n in summary.warnings)
        found = pq.read_table("o.parquet").to_pydict()
        assert found["g"] == codes
        return found["calibrated_weight"]

    with pytest.raises(InputError, match="3 rows with a missing value of 'g'"):
        weights({a: 10, b: 20}, on_missing="refuse")
    first, second, *gaps = weights({a: 10, b: 20})
    assert (second, sum(gaps)) == pytest.approx((2 * first, 30 - 3 * first))
    assert weights({a: 10, b: 20}, on_bad_row="skip") == pytest.approx([10, 20, None, None, None])
    assert weights({a: 10, b: 20, None: 9}) == pytest.approx([10, 20, 3, 3, 3])
    assert weights({a: 10, b: 20, unsure: 7, None: 8}) == pytest.approx([10, 20, 7, 4, 4])


@pytest.mark.parametrize("crossed", [False, True])
def test_spss_codes_for_missing_are_one_stratum(codes, crossed):
    shares = {codes[0]: 0.2, codes[1]: 0.3, None: 0.5}
    job = {"score": "p"} | ({"margins": {"g": shares}} if crossed else {"by": "g"})
    totals = 0.4 if crossed else shares
    summary = distcal.run("in.sav", totals, "out.parquet", **job)
    assert len(summary.strata) == 3
    assert any("SPSS marks 2" in note for note in summary.warnings)
    q = pd.read_parquet("out.parquet")["q_p"]
    assert [q[0], q[1], q[2:].mean()] == pytest.approx([0.2, 0.3, 0.5])
    assert distcal.verify("out.parquet", totals, **job).holds


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_scores_and_weights_in_float16(output):
    p = samples.softmax(300, 3) ** 4
    half = (p / p.sum(axis=1, keepdims=True)).astype(np.float16)
    half[0] = 1e-6, 0, 0.9995
    table = samples.frame(half).astype(np.float16).assign(w=np.float16(0.1))
    exact = half / half.sum(axis=1, keepdims=True, dtype=np.float64)
    totals = dict(zip("abc", exact.mean(axis=0), strict=True))  # so that nothing need move
    table.to_parquet("in.parquet")
    table.to_csv("in.csv", index=False)
    for given, error in ("in.parquet", 1e-9), ("in.csv", 1e-3):
        found = calibrated(given, output, totals, weight="w")
        found = np.array([np.asarray(found[f"q_{c}"], float) for c in "abc"]).T
        assert found == pytest.approx(exact, abs=error)
        assert distcal.verify(output, totals, weight="w").holds
    assert distcal.calibrate(table, totals, "w").q.to_numpy() == pytest.approx(exact, abs=1e-9)
    assert distcal.calibrate(half, list(totals.values())).q == pytest.approx(exact, abs=1e-9)
    assert distcal.calibrate(half[:, 0], 0.25).q.mean() == pytest.approx(0.25)
    half[5] *= np.float16(0.99)
    with pytest.raises(InputError, match="row 6: the sum is"):
        distcal.calibrate(half, list(totals.values()))


def test_stata_s_leap_seconds_are_taken_out():
    leaps = {
        datetime(1959, 1, 1): 0,
        datetime(1972, 6, 30, 23, 59, 59): 0,
        datetime(1972, 7, 1): 1,
        datetime(2000, 1, 1): 22,
        datetime(2016, 12, 31, 23, 59, 59): 26,
        datetime(2017, 1, 1): 27,
        datetime(2024, 1, 31, 9, 30): 27,
    }
    clock = np.array([(t - datetime(1960, 1, 1)) / timedelta(milliseconds=1) for t in leaps])
    table = rows(range(7), plain=clock, leap=clock + 1000 * np.array([*leaps.values()]))
    formats = {"plain": "%tc", "leap": "%tCDDmonCCYY_HH:MM:SS"}
    pyreadstat.write_dta(table.to_pandas(), "in.dta", variable_format=formats)
    found = calibrated("in.dta")
    assert found["plain"].to_pylist() == found["leap"].to_pylist() == list(leaps)


@pytest.mark.parametrize(
    ("kind", "whole", "noise"),
    [
        ("probabilities", 1, -5.551115123125783e-17),
        ("probabilities", 1, -(2.0**-24)),
        ("percent", 100, -(2.0**-17)),
        ("scores", 1e12, -1e-4),
    ],
)
def test_a_score_that_subtraction_left_just_below_zero_is_zero(kind, whole, noise):
    def result(last):
        p = whole * np.array(
            [[0.75, 0.25, 0], [0.25, 0.25, 0.5], [0.125, 0.625, 0.25], [np.nan] * 3]
        )
        p[0, 2] = last
        samples.frame(p).to_parquet("t.parquet")
        job = {"totals": {"a": 0.4, "b": 0.3, "c": 0.3}, "input_kind": kind, "on_bad_row": "skip"}
        found = calibrated("t.parquet", **job)
        assert distcal.verify("out.parquet", job.pop("totals"), **job).holds
        assert found["p_c"][0].as_py() == last
        return found.select(["q_a", "q_b", "q_c"])

    assert result(noise) == result(0)
    assert result(-1e-5 * whole)["q_a"].null_count == 2


def test_a_small_negative_logit_is_kept():
    logits = np.array([[5, -1e-7], [5, 0], [0, 1]])
    q = distcal.calibrate(logits, [0.6, 0.4], input_kind="logits").q
    assert q[0, 1] < q[1, 1]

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
    with pytest.raises(InputError, match=f"{feature}.*plain Parquet"):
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

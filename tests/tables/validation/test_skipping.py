"""`--on-bad-row skip`: good rows get what they would alone, and bad ones keep their place."""

from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import distcal
from distcal import InputError
from distcal.probabilities.request import TotalsRequest
from distcal.progress import ignore
from distcal.totals.arguments import TotalsArguments
from tests import oracles, samples
from tests.samples import CLASSES, SHARES

SCORES, RESULTS = ([f"{prefix}_{name}" for name in CLASSES] for prefix in "pq")
TOTALS = dict(zip(CLASSES, SHARES, strict=True))
BAD = [*range(10), 12, *range(30, 41), *range(50, 60)]  # the first, a middle and the last ten
SKIP = {"weight": "w", "on_bad_row": "skip"}


@pytest.fixture
def spoilt(table):
    table.loc[BAD[4:], "p_c"] = np.nan
    table.loc[0, "p_a"], table.loc[1, "p_b"], table.loc[2, SCORES] = -0.1, np.inf, 0.0
    table.loc[3, "w"] = -1.0
    table.to_parquet("in.parquet")
    table.to_csv("in.csv", index=False)
    return table


def read(path):
    if path.endswith(".csv"):
        return pd.read_csv(path, dtype=str).astype(dict.fromkeys(RESULTS, float))
    return pd.read_parquet(path)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out"])
@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_good_rows_get_what_they_would_alone(spoilt, source, output):
    summary = distcal.run(source, TOTALS, output, **SKIP)
    found = read(output)
    assert found["id"].tolist() == spoilt["id"].tolist()
    assert found.loc[BAD, RESULTS].isna().all(axis=None)
    assert_array_equal(found[RESULTS].drop(BAD), distcal.calibrate(spoilt.drop(BAD), TOTALS, "w").q)
    assert summary.rows == 28
    for words in "Skipped 32 of 60", "28 with a score that is missing", "(row 4)", "proportions":
        assert words in " ".join(summary.warnings)
    assert distcal.verify(output, TOTALS, **SKIP).holds
    with pytest.raises(InputError, match="--on-bad-row skip"):
        distcal.verify(output, TOTALS, weight="w")


@pytest.mark.parametrize(("source", "output"), [("in.csv", "out.csv"), ("in.parquet", "out")])
def test_whole_partitions_may_be_bad(spoilt, scheduler, source, output):
    good = spoilt.drop(BAD)
    shares = 0.99 * np.average(good[SCORES], axis=0, weights=good["w"]) + 0.0025
    totals = dict(zip(CLASSES, shares, strict=True))
    options = SKIP | {"partition_rows": 10, "scheduler": scheduler}
    assert distcal.run(source, totals, output, order="strict", **options).converged
    found = read(output)
    assert found["id"].tolist() == spoilt["id"].tolist()
    assert np.flatnonzero(found["q_a"].isna()).tolist() == BAD
    oracles.assert_guarantees(good[SCORES], found[RESULTS].drop(BAD).to_numpy(), shares, good["w"])
    assert distcal.verify(output, totals, **options).holds


def test_in_memory(spoilt, client):
    expected = distcal.calibrate(spoilt.drop(BAD), TOTALS, "w").q.reindex(spoilt.index).to_numpy()
    array = distcal.calibrate(spoilt[SCORES].to_numpy(), SHARES, spoilt["w"], on_bad_row="skip")
    assert_array_equal(array.q, expected)
    assert_array_equal(distcal.calibrate(spoilt, TOTALS, **SKIP).table[RESULTS], expected)
    assert distcal.calibrate(pa.table(spoilt), TOTALS, **SKIP).q["q_a"].null_count == len(BAD)
    parts = dd.from_pandas(spoilt, npartitions=6)
    found = distcal.calibrate(parts, TOTALS, client=client, **SKIP).q.compute(scheduler=client)
    assert_array_equal(found, expected)


def test_other_columns_stay_row_for_row(spoilt, client):
    request = TotalsRequest.with_targets(
        "in.csv", TotalsArguments(TOTALS), SKIP | {"partition_rows": 10, "client": client}
    )
    with request.matched(ignore) as job:
        checked, good = job, spoilt.drop(BAD)
        assert (checked.skipped_rows, checked.scan.rows, checked.table.sizes) == (
            32,
            28,
            [9, 10, 9],
        )
        ids = checked.read(["id"]).collect(lambda table: table["id"].to_pylist())
        assert np.concatenate(ids).tolist() == good["id"].tolist()
        assert_array_equal(samples.joined(checked.scores.view(lambda s: s.p)), good[SCORES])
        assert_array_equal(np.concatenate(checked.raw.collect(lambda raw: raw.weight)), good["w"])


@pytest.mark.parametrize(
    ("counted", "words"), [("all", "scaled down"), ("most", "scaled down"), ("kept", "in full")]
)
def test_counts_may_include_the_skipped_rows_or_not(table, counted, words):
    weight = table["w"].drop(BAD if counted == "kept" else []).sum()
    table.loc[BAD, "p_a"] = np.nan
    if counted == "most":
        table.loc[BAD[:20], "w"] = np.nan
    table.to_parquet("in.parquet")
    summary = distcal.run(
        "in.parquet", dict(zip(CLASSES, SHARES * weight, strict=True)), "out", **SKIP
    )
    assert words in summary.warnings[1]
    after = list(summary.totals_after.values())
    assert after == pytest.approx(SHARES * table["w"].drop(BAD).sum())


def test_counts_that_fit_neither_way_are_refused(spoilt):
    with pytest.raises(InputError, match="with the skipped rows"):
        distcal.run("in.parquet", dict.fromkeys(CLASSES, 500), "out", **SKIP)


def test_strata_that_lose_some_rows_all_rows_or_none(table):
    table["g"] = np.repeat(["x", "y", "z"], 20)
    table.loc[[*range(5), *range(20, 40)], "p_a"] = np.nan
    table.loc[0, "g"] = "nowhere"
    table.to_parquet("in.parquet")
    totals = {g: dict(zip(CLASSES, SHARES * (table["g"] == g).sum(), strict=True)) for g in "xyz"}
    options = {"by": "g", "on_bad_row": "skip"}
    notes = distcal.run("in.parquet", totals, "out", **options).warnings
    assert "scaled down" in notes[1]
    assert "(g='x', a weight of 15 kept of 19)" in notes[1]
    assert "not met where every row was skipped (g='y')" in notes[2]
    assert read("out")["q_a"].isna().equals(table["p_a"].isna())
    assert distcal.verify("out", totals, **options).holds


def test_later_messages_count_the_skipped_rows(spoilt):
    spoilt.loc[20, "p_a"] += 0.5
    spoilt.to_parquet("in.parquet")
    with pytest.raises(InputError, match="row 21: the sum is"):
        distcal.run("in.parquet", TOTALS, "out", **SKIP)


def test_a_table_of_only_bad_rows_is_refused(table):
    table.assign(p_a=np.nan).to_parquet("in.parquet")
    with pytest.raises(InputError, match="no rows but bad ones: 60 with"):
        distcal.run("in.parquet", TOTALS, "out", **SKIP)
    assert not Path("out").exists()


def test_skipping_nothing_changes_nothing(table):
    for name in "refuse", "skip":
        assert not distcal.run(
            "in.csv", TOTALS, f"{name}.csv", on_bad_row=name, order="strict"
        ).warnings
    assert Path("skip.csv").read_bytes() == Path("refuse.csv").read_bytes()

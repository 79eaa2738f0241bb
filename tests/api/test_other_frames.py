"""Polars, and tables that give an Arrow stream."""

import numpy as np
import pyarrow as pa
import pytest

import distcal
from tests.tools import oracle

P = np.random.default_rng(0).uniform(0.2, 0.8, 30)
COLUMNS = {"g": ["x", "y"] * 15, "p_a": P, "p_b": 1 - P, "w": np.arange(1, 31)}
TOTALS = {"x": {"a": 0.45, "b": 0.55}, "y": {"a": 0.6, "b": 0.4}}
OPTIONS = {"by": "g", "weight": "w", "partition_rows": 20}


@pytest.fixture
def pl():
    return oracle("polars")


@pytest.fixture(scope="module")
def expected():
    return distcal.calibrate(pa.table(COLUMNS), TOTALS, **OPTIONS).table.to_pydict()


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("kind", ["String", "Categorical", "Enum"])
def test_polars_comes_back_as_it_went_in(pl, expected, is_lazy, kind):
    dtype = pl.Enum(["y", "x", "unused"]) if kind == "Enum" else getattr(pl, kind)
    frame = pl.DataFrame(COLUMNS, schema_overrides={"g": dtype})
    given = frame.lazy() if is_lazy else frame
    result = distcal.calibrate(given, TOTALS, **OPTIONS)
    assert type(result.q) is type(result.table) is type(given)
    table = result.table.lazy().collect()
    assert table.to_dict(as_series=False) == expected
    assert table.drop("q_a", "q_b").schema == frame.schema
    assert result.q.lazy().collect().equals(table.select("q_a", "q_b"))


def test_a_lazy_frame_is_computed_once(pl):
    calls = []
    lazy = pl.LazyFrame(COLUMNS).map_batches(lambda frame: calls.append(1) or frame)
    distcal.calibrate(lazy, TOTALS, **OPTIONS).table.collect()
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "result"), [("turnout", "q_turnout"), ("", "q_score")])
def test_a_polars_series_is_one_score_and_a_skipped_row_is_null(pl, name, result):
    weights = pl.Series(np.arange(1, 32))
    q = distcal.calibrate(pl.Series(name, [*P, None]), 0.6, weights, on_bad_row="skip").q
    assert (type(q), q.name, q[-1]) == (pl.Series, result, None)
    assert (q * weights).sum() / weights[:-1].sum() == pytest.approx(0.6)


def test_polars_with_totals_by_position_is_an_array(pl):
    q = distcal.calibrate(pl.DataFrame({"u": P, "v": 1 - P}), [12, 18]).q
    assert isinstance(q, np.ndarray)
    assert q.sum(axis=0) == pytest.approx([12, 18])


@pytest.mark.parametrize("kind", ["duckdb", "read once", "string views"])
def test_an_arrow_stream_comes_back_as_a_table(pl, expected, kind):
    given = {
        "duckdb": lambda: oracle("duckdb").from_arrow(pa.table(COLUMNS)),
        "read once": lambda: pa.table(COLUMNS).to_reader(max_chunksize=7),
        "string views": lambda: pa.table(pl.DataFrame(COLUMNS)).to_reader(),
    }[kind]()
    assert distcal.calibrate(given, TOTALS, **OPTIONS).table.to_pydict() == expected


def test_a_stream_of_numbers_is_one_score():
    assert distcal.calibrate(pa.chunked_array([P[:9], P[9:]]), 0.6).q.mean() == pytest.approx(0.6)

import dataclasses
import doctest
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import distcal
from distcal.api import calibrate as memory
from tests import samples
from tests.samples import CLASSES, SHARES

P, W = samples.softmax(40), samples.weights(40)
TOTALS = dict(zip(CLASSES, SHARES, strict=True))
RESULTS = [f"q_{name}" for name in CLASSES]


@pytest.fixture(scope="module")
def expected():
    return distcal.calibrate(P, SHARES, W).q


@pytest.fixture
def frame():
    return samples.frame(P).assign(w=W, note="x").set_axis(np.arange(40) * 3 + 5)


def test_the_docstring_example():
    assert doctest.testmod(memory) == (0, 2)


def test_arrays_are_left_unchanged(expected):
    p, w = np.asfortranarray(P), W.copy()
    p.flags.writeable = w.flags.writeable = False
    result = distcal.calibrate(p, SHARES, weights=w)
    assert_array_equal(result.q, expected)
    assert json.loads(result.to_json())["status"] == "converged"


def test_pandas(frame, expected):
    before = frame.copy(deep=True)
    result = distcal.calibrate(frame, pd.Series(TOTALS)[::-1], frame["w"])
    assert_frame_equal(frame, before)
    assert_frame_equal(result.q, pd.DataFrame(expected, frame.index, RESULTS))
    assert_frame_equal(result.table, frame.join(result.q))


def test_pandas_with_a_repeated_index_and_bare_class_names(frame, expected):
    frame = frame.rename(columns=lambda name: name.removeprefix("p_")).set_axis([7] * 40)
    assert_array_equal(distcal.calibrate(frame, TOTALS, "w").q, expected)


@pytest.mark.parametrize("kind", [pa.Table, pa.RecordBatch])
def test_arrow(frame, expected, kind):
    table = kind.from_pandas(frame, preserve_index=False)
    result = distcal.calibrate(table, pa.table({"class": CLASSES, "total": SHARES}), "w")
    assert isinstance(result.q, kind)
    assert result.table.column_names == [*frame.columns, *RESULTS]
    assert_array_equal(result.q.to_pandas(), expected)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_dask(frame, expected, client, on_cluster):
    table = dd.from_pandas(frame, npartitions=3)
    result = distcal.calibrate(table, TOTALS, table["w"], client=client if on_cluster else None)
    assert result.engine == ("dask" if on_cluster else "local")
    assert isinstance(result.q, dd.DataFrame)
    assert result.table.divisions == table.divisions
    found = result.table.compute(scheduler=client if on_cluster else "sync")
    assert list(found.columns) == [*frame.columns, *RESULTS]
    assert_array_equal(found.index, frame.index)
    assert_array_equal(found[RESULTS], expected)


def test_dask_with_empty_and_oversized_partitions(frame):
    frame = frame.assign(n=range(40))
    table = dd.from_pandas(frame, npartitions=4)
    result = distcal.calibrate(table[table["n"] > 15], TOTALS, partition_rows=7, solver="admm")
    whole = distcal.calibrate(frame[frame["n"] > 15], TOTALS, solver="admm")
    assert_allclose(result.q.compute(), whole.q, atol=1e-8)


def test_a_sequence_of_totals_follows_columns(frame, expected):
    result = distcal.calibrate(frame, SHARES[::-1], "w", columns=["p_d", "p_c", "p_b", "p_a"])
    assert_array_equal(result.q, expected)


def test_an_array_takes_names_from_columns(expected):
    result = distcal.calibrate(P, dict(reversed(TOTALS.items())), W, columns=CLASSES)
    assert_array_equal(result.q, expected)
    assert list(result.totals_after) == list(CLASSES)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((P[0], SHARES), {}, r"shape \(4,\)"),
        ((P[:0], SHARES), {}, "no rows"),
        (([[0.5, 0.5], [1.0]], [1, 1]), {}, "rectangular"),
        ((np.ma.masked_greater(P, 0.9), SHARES), {}, "missing"),
        ((P, SHARES[:3]), {}, "4 classes"),
        ((P, SHARES, W[:5]), {}, "40 rows"),
        ((P, SHARES, 0 * W), {}, "sum to 0"),
        ((samples.frame(P), SHARES), {}, "by name"),
        ((samples.frame(P), TOTALS, pd.Series(W)[::-1]), {}, "another index"),
        ((samples.frame(P).assign(p_a=["x", *P[1:, 0]]), TOTALS), {}, "row 1: p_a is 'x'"),
        ((P, SHARES), {"maxiter": 3}, "Did you mean 'max_iter'"),
        ((P, SHARES), {"ties": "loose"}, "one of free, equal, stable"),
        ((P, SHARES), {"gap": float("nan")}, "--gap must be"),
        ((P, SHARES), {"solver": "qp", "partition_rows": 10}, "--solver auto"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(distcal.InputError, match=message):
        distcal.calibrate(*arguments, **options)


def test_a_result_with_strata_converts_as_any_dataclass(frame):
    table, totals = frame.assign(region=[0, 1] * 20), dict.fromkeys([0, 1], TOTALS)
    result = distcal.calibrate(table, totals, by="region", method="rake")
    summary = distcal.Summary(**result.to_dict())
    assert dataclasses.asdict(summary)["strata"] == result.strata

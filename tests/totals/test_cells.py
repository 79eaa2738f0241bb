"""Counting the cells in which margins cross."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from distcal.totals import cells


def as_dask_sends_them(levels, rows):
    """The counts' buffer starts at an odd address, as one inside a message may."""
    odd = pa.py_buffer(b"\0" + np.array(rows, np.int64).tobytes())[1:]
    assert odd.address % 8
    counts = pa.Array.from_buffers(pa.int64(), len(rows), [None, odd])
    return cells._CellCounts(pa.table({"0": levels, "rows_sum": counts}), ["age"], "the table")


def test_counts_from_other_workers_are_added_without_a_warning_from_arrow(capfd):
    both = as_dask_sends_them(["old", "young"], [1, 2]) + as_dask_sends_them(["old"], [4])
    assert both.counts.to_pydict() == {"0": ["old", "young"], "rows_sum": [5, 2]}
    assert not capfd.readouterr().err


def test_so_are_those_that_reach_the_client(capfd):
    total = SimpleNamespace(get=lambda: as_dask_sends_them(["young", "old"], [2, 1]))
    table = SimpleNamespace(name="the table", pieces=SimpleNamespace(sum=lambda *_: total))
    keys, rows = cells.distinct_cells(table, ["age"])
    assert (keys, rows.tolist()) == ([("old",), ("young",)], [1, 2])
    assert not capfd.readouterr().err

"""All-to-all exchanges, and how their tasks grow."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from distcal.execution import partitions
from distcal.execution.dask_runner import DaskRunner
from distcal.execution.disk_cache import DiskCache
from distcal.execution.grouping import ShuffledGrouping
from distcal.execution.partitions import Partitions
from distcal.execution.runner import InlineRunner
from distcal.execution.sizing import Limits
from tests.samples import chunked, joined


class Counting(InlineRunner):
    tasks = 0

    def call(self, function, *args):
        self.tasks += 1
        return super().call(function, *args)


def exchanged(sources, destinations, runner):
    """Every packet must arrive, in the order of its source."""
    sent = Partitions(runner, range(sources)).map(lambda s: [(s, d) for d in range(destinations)])
    arrived = sent.exchange(destinations).collect(list)
    assert arrived == [[(s, d) for s in range(sources)] for d in range(destinations)]


@pytest.mark.parametrize(("sources", "destinations"), [(1, 9), (4, 4), (17, 5), (10, 31), (40, 29)])
def test_relays_deliver_every_packet_in_order(monkeypatch, sources, destinations):
    monkeypatch.setattr(partitions, "_MOST_PACKETS", 0)
    monkeypatch.setattr(partitions, "_FAN", 3)
    exchanged(sources, destinations, InlineRunner())


def test_relays_deliver_on_real_workers(monkeypatch, client):
    monkeypatch.setattr(partitions, "_MOST_PACKETS", 0)
    monkeypatch.setattr(partitions, "_FAN", 3)
    exchanged(11, 13, DaskRunner(client))


def test_tasks_do_not_grow_with_the_square_of_the_partitions():
    exchanged(1_000, 1_000, runner := Counting())
    assert runner.tasks < 70_000


@pytest.mark.parametrize("relayed", [False, True])
def test_input_that_is_already_grouped_needs_few_tasks(monkeypatch, relayed):
    if relayed:
        monkeypatch.setattr(partitions, "_MOST_PACKETS", 200)
    tasks, rows, edges = [], np.arange(6_000.0)[:, None], np.arange(100, 6_000, 100)
    grouped = (np.arange(6_000) // 75).astype(np.uint32)
    for strata in grouped, np.random.default_rng(0).permutation(grouped):
        runner, limits = Counting(), Limits(100, 100, 0)
        grouping = ShuffledGrouping(chunked(strata, edges, runner), np.bincount(strata), limits)
        binned = grouping.gather(chunked(rows, edges, runner))
        assert_array_equal(joined(binned)[:, 0], np.argsort(strata, kind="stable"))
        assert_array_equal(joined(grouping.scatter(binned)), rows)
        tasks.append(runner.tasks)
    assert tasks[0] < tasks[1] / 4


@pytest.mark.parametrize("many_passes", [False, True])
def test_rows_go_through_scratch_files_with_no_task_for_a_packet(tmp_path, many_passes):
    rows, edges = np.arange(6_000.0)[:, None], np.arange(100, 6_000, 100)
    strata = np.random.default_rng(0).permutation(np.arange(6_000) // 75).astype(np.uint32)
    runner, limits, cache = Counting(), Limits(100, 100, 0), DiskCache(tmp_path)
    numbers, sizes = chunked(strata, edges, runner), np.bincount(strata)
    grouping = ShuffledGrouping(numbers, sizes, limits, cache, many_passes)
    binned = grouping.gather(chunked(rows, edges, runner))
    assert len(list(tmp_path.iterdir())) == len(numbers) + many_passes * len(binned)
    assert_array_equal(joined(binned)[:, 0], np.argsort(strata, kind="stable"))
    assert_array_equal(joined(grouping.scatter(binned)), rows)
    assert runner.tasks < 5 * (len(numbers) + len(binned))

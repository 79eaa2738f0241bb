"""Any partitioning gives the whole column's answer. These run in process, to try many quickly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from distcal.execution import clip_join, runner
from distcal.execution.disk_cache import DiskCache
from distcal.execution.merge import DistinctRows
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.whole import WholeEngine
from distcal.orders import sorted as sorted_orders
from distcal.orders.sorted import Strict
from tests import oracles, samples
from tests.samples import TIES, chunked, joined, scores

KEYS = {
    "distinct": lambda rows, seed: samples.softmax(rows, 3, seed),
    "tied": lambda rows, seed: samples.votes(rows, 3, seed),
    "mostly zero": lambda rows, seed: samples.votes(rows, 3, seed, trees=1),
    "constant": lambda rows, seed: np.full((rows, 3), 1 / 3),
}


def random_edges(rng, rows):
    """Up to ten chunks, which may be empty."""
    return np.sort(rng.integers(0, rows + 1, rng.integers(1, 10)))


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("seed", range(5))
def test_partitioned_projection_equals_the_whole_one(monkeypatch, seed, kind, ties):
    monkeypatch.setattr(sorted_orders, "find_grid", lambda scores: None)  # so they are all sorted
    rng = np.random.default_rng(seed)
    rows = (1, 7, 100, 1500, 6000)[seed]
    p, mass, edges = KEYS[kind](rows, seed), samples.weights(rows, seed), random_edges(rng, rows)
    whole = WholeEngine(scores(p), Strict(ties)).column_step(chunked(mass))
    engine = PartitionedEngine(scores(p, None, edges), Strict(ties), seed)
    apart = engine.column_step(chunked(mass, edges))
    noise = rng.normal(size=p.shape)
    # Nearly in order, noisy, one block over every partition, and a low outlier at the top.
    for values in p + 1e-4 * noise, p + noise, -p, p - 300.0 * (p == p.max(axis=0)):
        found = apart(chunked(values, edges))
        assert_allclose(joined(found), joined(whole(chunked(values))), atol=1e-11, rtol=0)
        assert engine.disorder(found).violations == 0


def test_sketches_sharpen_when_a_cut_lands_deep_in_a_partition(monkeypatch):
    verdicts = []

    def recording(*args):
        verdicts.append((found := find_cuts(*args)).exact)
        return found

    find_cuts = clip_join.find_cuts
    monkeypatch.setattr(clip_join, "find_cuts", recording)
    p, edges = np.linspace(0, 1, 40_000)[:, None], [10_000, 20_000, 30_000]
    values = p - 2000.0 * (p == 1)
    project = PartitionedEngine(scores(p, None, edges), Strict("free")).column_step(
        chunked(np.ones(40_000), edges)
    )
    expected = oracles.isotonic_regression(values[:, 0]).x
    assert_allclose(joined(project(chunked(values, edges)))[:, 0], expected, atol=1e-12)
    assert not verdicts[0]
    verdicts.clear()
    project(chunked(values, edges))
    assert verdicts == [True]  # The last cuts are where it looks first.


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("seed", range(3))
def test_partitioned_violations_match_a_count_over_all_pairs(seed, kind, ties):
    rng = np.random.default_rng(seed)
    p, edges = KEYS[kind](200, seed), random_edges(rng, 200)
    values = p + rng.normal(size=p.shape) * (rng.random(p.shape) < 0.02)
    found = (
        PartitionedEngine(scores(p, None, edges), Strict(ties))
        .disorder(chunked(values, edges))
        .violations
    )
    assert found == oracles.violations(p, values, ties)


@pytest.mark.parametrize("seed", range(5))
def test_merging_keeps_weight_and_expands_back(seed):
    p, w = samples.votes(400, seed=seed, trees=5), samples.weights(400, seed)
    edges = random_edges(np.random.default_rng(seed), 400)
    distinct = DistinctRows(scores(p, w, edges), rows_per_task=50, least_buckets=1)
    assert distinct.count == len(np.unique(p, axis=0))
    assert_allclose(distinct.scores.sum(lambda s: s.p @ s.weight).get(), w @ p)
    assert_array_equal(joined(distinct.expand(distinct.scores.map(lambda s: s.p))), p)


def test_cached_state_gives_the_same_projection_and_is_cleared_away(tmp_path):
    p, mass, edges = samples.votes(500), samples.weights(500), [0, 200]
    values = chunked(np.random.default_rng(0).normal(size=p.shape), edges)
    held = PartitionedEngine(scores(p, None, edges), Strict("free")).column_step(
        chunked(mass, edges)
    )
    engine = PartitionedEngine(scores(p, None, edges), Strict("free"), cache=DiskCache(tmp_path))
    cached = engine.column_step(chunked(mass, edges))
    assert_array_equal(joined(cached(values)), joined(held(values)))
    files = len(list(tmp_path.iterdir()))
    del cached
    assert len(list(tmp_path.iterdir())) == files - 3 > 0


def cells_in(value):
    if isinstance(value, np.ndarray):
        return [value.size]
    return [n for item in value for n in cells_in(item)] if isinstance(value, tuple | list) else []


@pytest.mark.parametrize("ties", ["free", "stable"])
@pytest.mark.parametrize("solver", ["admm", "dykstra"])
@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
def test_no_task_holds_a_whole_column(monkeypatch, solver, ties):
    rows, largest = 200_000, []

    def call(self, function, *args):
        values = runner.evaluate(runner.Recipe(list, list(args)))
        largest.append(max(sum(cells_in(value)) for value in values))
        return runner._Value(function(*values))

    monkeypatch.setattr(runner.InlineRunner, "call", call)
    p = samples.softmax(rows, 2)
    p[::2] = np.column_stack([np.zeros(rows // 2), np.ones(rows // 2)])
    options = {"solver": solver, "ties": ties, "max_iter": 2, "tol": 1e-2, "min_spread": 0}
    result = distcal.calibrate(p, [0.2, 0.8], partition_rows=rows // 20, **options)
    assert result.partitions >= 20
    assert result.iterations + result.feasibility_sweeps == 2
    assert max(largest) < rows / 2

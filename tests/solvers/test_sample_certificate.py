"""The sample certificate, and the checks of order that need no sort."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import distcal
from distcal.execution import partitioned, placement
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.whole import WholeEngine, open_engine
from distcal.kernels.bins import Marks
from distcal.kernels.disorder import KeyRanges
from distcal.kernels.hashing import DistinctCounter, hash_rows
from distcal.orders.sorted import Strict
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.progress import ignore
from distcal.solvers import sample, sampling
from distcal.solvers.certificate import lower_bound
from distcal.solvers.incumbent import Incumbent, StoppingRule
from distcal.solvers.sample import has_stalled
from tests import oracles, samples
from tests.samples import SHARES, TIES, chunked, scores


@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
@pytest.mark.parametrize("count", [1, 3, 2000])
def test_bins_match_a_search(make, count):
    keys = np.concatenate([make(5000)[:, 0], [0.0, 1e-300, 1.0], 0.5 + 1e-13 * np.arange(50)])
    marks = Marks.at(keys[-count:])
    expected = sum(np.searchsorted(marks.keys, keys, side) for side in ("left", "right"))
    assert_array_equal(marks.bins_of(keys), expected)


@pytest.mark.parametrize("distinct", [1, 40, 5_000, 45_000, 400_000])
def test_distinct_rows_are_estimated(distinct):
    hashes = hash_rows(samples.softmax(distinct).T.copy())
    merged = DistinctCounter.of(hashes[: distinct // 2 + 1]) + DistinctCounter.of(
        hashes[::-1].copy()
    )
    assert merged.estimate == pytest.approx(distinct, rel=0.04)


def test_a_sample_holds_the_whole_tables_extremes_and_stands_for_its_weight():
    p, w = samples.softmax(60_000), samples.weights(60_000)
    chunks, rate = scores(p, w, [100, 20_000, 45_000]), 4000 / w.sum()
    drawn = chunks.sum(sampling.Sample.draw, chunks.numbers(), rate, [0]).get()
    ranked, sampled = np.sort(p, axis=0), np.sort(drawn.scores.p.T, axis=0)
    assert_array_equal(sampled[:200], ranked[:200])
    assert_array_equal(sampled[-200:], ranked[-200:])
    assert len(sampled) < 6000
    assert drawn.design_weights(rate).sum() == pytest.approx(w.sum(), rel=0.05)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
def test_the_sample_bound_is_below_the_optimum_and_above_the_plain_one(monkeypatch, make, ties):
    monkeypatch.setattr(sampling, "_EXTREMES", 5)
    p, w = make(300), samples.weights(300)
    problem = Problem(PartitionedEngine(scores(p, w, [70, 200]), Strict(ties)), Euclidean(), SHARES)
    best = Incumbent(problem, StoppingRule(1e-3, 1e-9, 300))
    plain = best.bound.value
    sample.certify(best, 150, 0, ignore)
    assert plain < best.bound.value <= oracles.optimum(p, SHARES, w, ties)[1]


@pytest.mark.parametrize("ties", ["free", "equal"])
@pytest.mark.parametrize("make", [samples.softmax, samples.votes])
def test_binning_loses_little_of_the_exact_column_steps_bound(make, ties):
    p, w = make(8000), samples.weights(8000)
    problem = Problem(WholeEngine(scores(p, w), Strict(ties)), Euclidean(), SHARES)
    table = problem.scores.collect(lambda chunk: chunk)[0]
    drawn = sampling.Sample.draw(table, 0, 0.2, [0])
    u = np.zeros(8000)
    u[drawn.row] = 0.05 * np.random.default_rng(0).normal(size=len(drawn.row))
    marks = sample._marks(open_engine, ignore, drawn)
    bins = np.split(
        sample._histogram(table, 0, drawn, marks), np.cumsum([2 * len(m.keys) + 1 for m in marks])
    )
    columns = [
        sample._Column(
            open_engine(sample._points(drawn.scores, j, marks[j], bins[j]), Strict(ties)),
            Euclidean(),
            np.full(len(drawn.row), 0.25),
            SHARES[j],
        )
        for j in range(4)
    ]
    binned = sum(column.bound(u[drawn.row]).value for column in columns)
    exact = lower_bound(problem, chunked(u)).value
    assert exact - 0.02 * abs(exact) < binned <= exact + 1e-9


@pytest.fixture
def as_if_huge(monkeypatch):
    """Small tables take the path of huge ones, and a distributed sort is an error."""
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    monkeypatch.setattr(sample, "_FIRST_ROWS", 2000)
    monkeypatch.setattr(partitioned, "SortedColumns", None)


@pytest.mark.usefixtures("as_if_huge")
def test_a_huge_table_is_certified_with_no_sort_from_a_sample_that_grows():
    p, w = samples.softmax(100_000, 3), samples.weights(100_000)
    result = distcal.calibrate(
        p, [0.2, 0.3, 0.5], w, partition_rows=40_000, gap=0.005, order="strict"
    )
    assert (result.status, result.path) == ("converged", ["affine", "sample"])
    assert (result.distinct_rows, result.order_check) == (None, "map")
    assert result.sample_rows > 2000
    oracles.assert_guarantees(p, result.q, [0.2, 0.3, 0.5], w)


@pytest.mark.usefixtures("as_if_huge")
def test_a_huge_table_of_few_rows_is_merged_and_checked_with_no_sort():
    p = np.tile(samples.softmax(200), (100, 1))
    result = distcal.calibrate(p, SHARES, partition_rows=5000, order="strict")
    assert (result.status, result.solver, result.distinct_rows) == ("converged", "qp", 200)
    assert result.order_check == "levels"
    oracles.assert_guarantees(p, result.q, SHARES)


def test_auto_goes_on_across_partitions_when_a_sample_falls_short():
    p = samples.softmax(3000)
    result = distcal.calibrate(p, SHARES, partition_rows=1500, gap=0.01, order="strict")
    assert (result.status, result.path[-2:]) == ("converged", ["sample", "admm"])
    assert result.partitions > 1
    oracles.assert_guarantees(p, result.q, SHARES)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("seed", range(10))
def test_levels_prove_only_what_is_true(seed, ties):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, 6, (200, 2)).astype(float)
    values = keys + rng.choice([0, 0.7, 1.2]) * (rng.random(keys.shape) < 0.02)
    proved = chunked(keys, [90]).sum(KeyRanges.of, chunked(values, [90])).get().prove_order(ties)
    in_order = oracles.violations(keys, values, ties) == 0
    assert proved == in_order or (ties == "stable" and not proved)


def test_verify_believes_a_stored_map_only_value_by_value(tmp_path, client):
    samples.frame(samples.softmax(400)).to_parquet(tmp_path / "in.parquet")
    targets, out = samples.write_targets(tmp_path / "targets.csv"), tmp_path / "out.parquet"
    assert (
        distcal.run(tmp_path / "in.parquet", targets, out, gap=1.0, order="strict").solver
        == "affine"
    )
    options = {"client": client, "partition_rows": 200}
    found = distcal.verify(out, targets, **options)
    assert (found.holds, found.order_check) == (True, "map")

    table = pq.read_table(out)
    for name in "q_a", "q_b", "q_c", "q_d":
        swapped = table[name].take([399, *range(1, 399), 0])
        table = table.set_column(table.column_names.index(name), name, swapped)
    pq.write_table(table, out)
    found = distcal.verify(out, targets, **options)
    assert (found.holds, found.order_check) == (False, "sort")


def test_threads_change_no_bit(monkeypatch):
    p, results = samples.softmax(60_001), []
    for threads in 1, 3:
        monkeypatch.setattr("distcal.api.calibrate.CPU_COUNT", threads)
        results.append(distcal.calibrate(p, SHARES, gap=0.2, order="strict"))
    assert results[0].iterations > 0
    assert_array_equal(results[0].q, results[1].q)


def test_a_lucky_early_gap_does_not_end_the_sample_while_gaps_still_fall():
    swing = [0.61, 1.14, 2.92, 1.64, 0.61, 0.032, 0.178, 0.24, 0.166, 0.055]  # of 1 million rows
    assert not has_stalled(swing)
    assert has_stalled([*swing, 0.054])
    assert not has_stalled([*swing, 0.019, 0.019])
    assert has_stalled([*swing, *[0.019] * 5])

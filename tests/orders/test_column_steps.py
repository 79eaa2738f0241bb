"""The column step and the measurements of each relaxed order, whole and across partitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distcal import Options
from distcal.execution import hinge_join, partitioned
from distcal.execution.partitioned import PartitionedEngine
from distcal.execution.whole import WholeEngine
from distcal.kernels.hinge import duals_of, pull_taut
from distcal.orders import order_for
from distcal.orders.banding import find_bands
from distcal.orders.sorted import Strict
from distcal.problem.engine import Use
from tests import relaxed_oracles as oracles
from tests import samples
from tests.execution.test_engines import KEYS, random_edges
from tests.samples import TIES, chunked, joined, scores

RELAXATIONS = [
    *({"ties": ties, "slack": slack} for ties in TIES for slack in (1e-4, 0.03)),
    *({"ties": ties, "bands": count} for ties in TIES for count in (1, 4, 30)),
    *({"penalty": penalty} for penalty in (0.05, 3.0, 1e6)),
]


def step(p, mass, edges, use, **options):
    chunks = scores(p, mass, edges)
    order = order_for(Options(**options)).fitted_to(chunks)
    engine = PartitionedEngine(chunks, order) if len(edges) else WholeEngine(chunks, order)
    project = engine.column_step(chunked(mass, edges), use)
    floor = -np.inf if use is Use.SIGNED else 0.0
    return lambda values: np.maximum(joined(project(chunked(values, edges))), floor)


@pytest.mark.parametrize("options", RELAXATIONS, ids=str)
@pytest.mark.parametrize("use", [Use.SIGNED, Use.SWEEP])
def test_a_step_matches_a_convex_solver(use, options):
    p = np.hstack([samples.softmax(60, 2), samples.votes(60, 2)])
    mass, values = samples.weights(60), p - 0.2 + np.random.default_rng(0).normal(0, 0.3, p.shape)
    found = step(p, mass, (), use, **options)(values)
    expected, _ = oracles.nearest(values, p, mass, floored=use is Use.SWEEP, **options)
    assert_allclose(found, expected, atol=2e-6)
    if "penalty" not in options and use is Use.SWEEP:
        assert oracles.worst_excess(p, found, mass, **options) <= 0


@pytest.mark.parametrize("options", RELAXATIONS, ids=str)
@pytest.mark.parametrize("kind", KEYS)
def test_a_step_across_partitions_equals_the_whole_one(kind, options):
    for seed, rows in enumerate((1, 7, 100, 3000)):
        rng = np.random.default_rng(seed)
        p, mass, edges = KEYS[kind](rows, seed), samples.weights(rows), random_edges(rng, rows)
        whole, apart = (step(p, mass, at, Use.BOUND, **options) for at in ((), edges))
        noise = rng.normal(size=p.shape)
        for values in p + 1e-3 * noise, p + noise, 0.5 - p, p - 300.0 * (p == p.max(axis=0)):
            assert_allclose(apart(values), whole(values), atol=1e-11, rtol=0)


def test_with_slack_clipping_at_zero_is_not_the_projection():
    p, values = np.array([[0.1], [0.2]]), np.array([[0.3], [-0.5]])
    floored, signed = (step(p, np.ones(2), (), u, slack=0.1) for u in (Use.SWEEP, Use.SIGNED))
    assert_allclose(floored(values).ravel(), [0.1, 0])
    assert_allclose(signed(values).ravel(), [-0.05, -0.15])


def test_the_prox_of_three_numbers():
    assert pull_taut(np.array([3.0, 1, 2]), np.ones(3), 0.5).expanded().tolist() == [2.5, 1.5, 2]


@pytest.mark.parametrize("penalty", [0.0, 1e-3, 1.0, 50.0, 1e12])
def test_the_prox_meets_its_optimality_conditions_with_weightless_rows(penalty):
    rng = np.random.default_rng(0)
    values = np.sin(np.linspace(0, 20, 20_000)) + rng.normal(0, 0.3, 20_000)
    mass = np.where(rng.random(20_000) < 0.1, 1e-12, samples.weights(20_000))
    string = pull_taut(mass * values, mass, penalty)
    x = string.expanded()
    u, steps = np.cumsum(mass * (values - x)), np.diff(x)
    assert -1e-9 <= u.min() <= u.max() <= penalty + 1e-9
    assert_allclose(u[np.append(steps > 0, True)], 0, atol=1e-9)
    assert_allclose(u[:-1][steps < 0], penalty, atol=1e-9)
    assert_allclose(duals_of(string, mass * values, mass, penalty), u, atol=1e-9)
    assert values.min() - 1e-12 <= x.min() <= x.max() <= values.max() + 1e-12


def test_the_coarse_column_stays_small_when_every_value_is_a_bend(monkeypatch):
    sizes, borders = [], hinge_join._borders

    def recording(cells, penalty):
        sizes.append(sum(part[0].shape[1] for part in cells))
        return borders(cells, penalty)

    monkeypatch.setattr(hinge_join, "_borders", recording)
    p = np.linspace(0, 1, 80_000)[:, None]
    values, ones = p - 2000.0 * (p == 1), np.ones(80_000)
    found = step(p, ones, [20_000, 40_000, 60_000], Use.BOUND, penalty=1e6)(values)
    assert_allclose(found, step(p, ones, (), Use.BOUND)(values), atol=1e-12)
    assert (np.diff(found[:, 0]) >= 0).all()
    assert 1 < len(sizes) < 12
    assert max(sizes) < 2_000


@pytest.mark.parametrize("count", [1, 2, 10, 100, 5000])
@pytest.mark.parametrize("kind", KEYS)
def test_bands_are_the_exact_weighted_quantiles_under_any_partitioning(kind, count):
    rng = np.random.default_rng(count)
    p = KEYS[kind](1000, 0) ** 9
    for weights in np.ones(1000), np.full(1000, 0.1), samples.weights(1000), rng.poisson(1, 1000):
        expected = [oracles.bands(column, weights.tolist(), count) for column in p.T]
        for edges in (), random_edges(rng, 1000):
            found = find_bands(scores(p, 1.0 * weights, edges), count).of(p.T.copy())
            assert_array_equal(found, [np.unique(b, return_inverse=True)[1] for b in expected])


@pytest.mark.parametrize("edges", [(), [500, 1500]])
def test_few_scores_give_the_sorted_answer_with_no_sort(monkeypatch, edges):
    p, mass = samples.votes(2000), samples.weights(2000)
    values = p + np.random.default_rng(0).normal(0, 0.2, p.shape)
    by_sorting = WholeEngine(scores(p), Strict("free")).isotonic(chunked(mass))
    expected = joined(by_sorting(chunked(values)))
    monkeypatch.setattr(partitioned, "SortedColumns", None)
    monkeypatch.setattr(WholeEngine, "_chains", None)
    assert_allclose(step(p, mass, edges, Use.SIGNED)(values), expected, atol=1e-13)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("kind", KEYS)
def test_disorder_matches_a_look_at_every_pair(kind, ties):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        p, edges = KEYS[kind](120, seed), random_edges(rng, 120)
        values, order = p + rng.normal(0, 0.05, p.shape), Strict(ties)
        whole = WholeEngine(scores(p), order).disorder(chunked(values), 0.04)
        apart = PartitionedEngine(scores(p, None, edges), order).disorder(
            chunked(values, edges), 0.04
        )
        too_low = 0
        for keys, column in zip(p.T, values.T, strict=True):
            rank = np.unique(keys, return_inverse=True)[1]
            fall, apart_by = np.subtract.outer(column, column), np.subtract.outer(rank, rank)
            bound = oracles.must_not_exceed(keys, ties) & (apart_by == 0)
            too_low += ((fall > 0.04) & (apart_by == -1) | (fall > 0) & bound).any(axis=0).sum()
        for found in whole, apart:
            assert found.violations == too_low
            assert found.largest_reversal == oracles.largest_reversal(p, values, ties)
            assert found.total_fall == pytest.approx(oracles.falls(p, values))

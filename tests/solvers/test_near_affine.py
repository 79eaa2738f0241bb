"""What speeds strict order in squared distance: stretches, reflections, and a sample's pulls."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.execution.whole import WholeEngine
from distcal.kernels.chains import chain_of_strata
from distcal.kernels.reflecting import reflect
from distcal.orders.sorted import Strict
from distcal.problem.euclidean import Euclidean
from distcal.problem.problem import Problem
from distcal.problem.stretching import all_stretched, balanced
from distcal.progress import ignore
from distcal.solvers import feasibility, sample
from distcal.solvers.epochs import AdmmSolver
from distcal.solvers.incumbent import Incumbent, StoppingRule
from tests import oracles, samples
from tests.samples import SHARES, chunked, joined, scores


def incumbent(p, gap=0.01, max_iter=2_000, shares=SHARES):
    problem = Problem(WholeEngine(scores(p), Strict("free")), Euclidean(), shares)
    problem.keep_rows()
    return Incumbent(problem, StoppingRule(gap, 1e-9, max_iter))


@pytest.mark.parametrize("ties", ["free", "stable"])
@pytest.mark.parametrize("seed", range(12))
def test_reflections_order_each_stratum_and_keep_every_sum(seed, ties):
    rng, ends = np.random.default_rng(seed), np.array([1, 3, 60, 200])
    p = samples.softmax(200, 3 + seed % 3, seed).T
    keys = p.round(2) if ties == "free" else p
    noise = rng.normal(0, 1e-3, p.shape)
    values = 0.999 * p + 1e-3 / len(p) + noise
    chains = [chain_of_strata(own, ties, ends) for own in keys]
    table, ordered, _ = reflect(values, keys, chains, rng.uniform(1, 3, 200), ends, 0 * ends + 99)
    assert ordered.all()
    assert oracles.violations(keys.T[60:], values.T[60:], ties) > 0
    for rows in np.split(np.arange(200), ends[:-1]):
        assert oracles.violations(keys.T[rows], table.T[rows], ties) == 0
    assert table.min() >= 0
    assert_allclose(table.sum(axis=0), values.sum(axis=0), atol=1e-14, rtol=0)


def test_reflections_give_up_where_no_ordered_table_has_the_sums():
    keys, ends = np.array([[0.1, 0.2], [0.3, 0.4]]), np.array([2])
    chains = [chain_of_strata(own, "free", ends) for own in keys]
    _, ordered, sweeps = reflect(keys[:, ::-1], keys, chains, np.ones(2), ends, np.array([7]))
    assert not ordered.item()
    assert sweeps.item() <= 7


def test_reflections_shorten_the_last_phase(monkeypatch):
    p, lengths = samples.softmax(300), []
    for _ in range(2):
        AdmmSolver(best := incumbent(p), ignore).solve()
        assert best.certified
        lengths.append(best.feasibility_sweeps.item())
        monkeypatch.setattr(feasibility, "_offer_reflected", lambda *_: np.array([False]))
    assert lengths[0] < lengths[1]


@pytest.mark.parametrize("edges", [(), (700, 1_500)])
@pytest.mark.parametrize("start", [0.9, 1.05])
def test_a_stretch_balances_the_cost_against_the_floor(edges, start):
    p, m = samples.softmax(2_000), np.full(2_000, 500.0)
    problem = incumbent(p).problem
    shares, (whole,) = problem.shares, problem.rows.collect(lambda own: own)
    fit = shares + start * (problem.affine.apply(whole.p).T - shares)
    rows = chunked(p, edges).map(
        lambda own: whole._replace(p=own, w=whole.w[: own.shape[1]], ends=np.array(own.shape[1:]))
    )
    stretch, totals = balanced(rows, chunked(fit, edges), chunked(m, edges), shares, [True])
    y = joined(rows.view(all_stretched, chunked(fit, edges), stretch))
    x = np.maximum(y, 0)
    assert (501 * (x - y) * shares).sum() == pytest.approx(((p - x) * (x - shares)).sum(), rel=0.02)
    assert_allclose(totals[0], x.sum(axis=0), rtol=1e-5)


def test_a_small_sample_certifies_only_with_the_pulls_of_the_rows_it_stands_for(monkeypatch):
    monkeypatch.setattr(sample, "_FIRST_ROWS", 5_000)
    p, gaps = samples.softmax(100_000), []
    for _ in range(2):
        sample.certify(best := incumbent(p, 0.04, shares=[0.15, 0.25, 0.3, 0.3]), 5_000, 0, ignore)
        gaps.append(best.gap.item())
        monkeypatch.setattr(sample, "_near", lambda rows, *_: rows.p)
    assert gaps[0] <= 0.04 < gaps[1]


def test_memory_does_not_grow_with_the_sweeps():
    p, peaks = samples.softmax(5_000), []
    for max_iter in 100, 100, 1_000:  # The first loads the kernels.
        best = incumbent(p, 1e-9, max_iter)
        tracemalloc.start()
        AdmmSolver(best, ignore).solve()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert best.sweeps > 400
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
@pytest.mark.parametrize("seed", range(6))
def test_strata_with_some_tied_scores_end_in_order(seed):
    p = samples.softmax(1_200, 3, seed)
    p[:, 1] += p[:, 0] - (tied := np.floor(100 * p[:, 0]) / 100)
    p[:, 0] = tied
    table = samples.frame(p).assign(stratum=np.arange(1_200) % 10)
    totals = {stratum: {"a": 0.2, "b": 0.35, "c": 0.45} for stratum in range(10)}
    result = distcal.calibrate(table, totals, by="stratum", order="strict", min_spread=0)
    assert (result.status, result.order_violations) == ("converged", 0)

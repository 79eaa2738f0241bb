"""Kullback-Leibler divergence, against CVXPY's exponential cone."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import kl_div

import distcal
from distcal.execution import partitioned, placement
from distcal.solvers import cuts, methods, sampling
from tests import convex, relaxed_oracles, samples
from tests.samples import SHARES, TIES


def optimum(p, shares, w, ties="free", **bands):
    """The best table and its cost, with weights scaled to a mean of 1."""
    x, mass = cp.Variable(p.shape, nonneg=True), w / w.mean()
    constraints = [cp.sum(x, axis=1) == 1, (mass @ x)[1:] == (shares * len(p))[1:]]
    for j, column in enumerate(p.T):
        i, k, _ = relaxed_oracles._pairs(column, w, ties, **bands)
        constraints += [x[i, j] <= x[k, j]] if len(i) else []
    problem = cp.Problem(cp.Minimize(mass @ cp.sum(cp.kl_div(x, p), axis=1)), constraints)
    least = convex.minimum(problem)
    return x.value, least


def assert_guarantees(p, result, shares, w, **order):
    assert (result.status, result.distance) == ("converged", "kl")
    assert 0 <= result.q.min() <= result.q.max() <= 1
    assert_allclose(result.q.sum(axis=1), 1, atol=1e-9, rtol=0)
    assert_allclose(w @ result.q / w.sum(), shares, atol=1e-9, rtol=0)
    assert relaxed_oracles.worst_excess(p, result.q, w, **order) <= 0


def tied(rows, classes=4, seed=0):
    return (samples.votes(rows, classes, seed) + 1 / 64) / (1 + classes / 64)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("bands", [{}, {"bands": 4}], ids=str)
@pytest.mark.parametrize("make", [samples.softmax, tied])
def test_small_tables_agree_with_the_exponential_cone(make, bands, ties):
    p, w = make(40), samples.weights(40)
    result = distcal.calibrate(p, SHARES, w, distance="kl", gap=1e-5, ties=ties, **bands)
    assert_guarantees(p, result, SHARES, w, ties=ties, **bands)
    best, cost = optimum(p, SHARES, w, ties, **bands)
    assert_allclose(result.q, best, atol=2e-3)
    assert result.cost == pytest.approx(cost, rel=2e-5)
    assert result.cost == pytest.approx(w @ kl_div(result.q, p).sum(axis=1) / w.mean(), rel=1e-9)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")
def test_no_certified_gap_is_below_the_true_one(seed):
    rng = np.random.default_rng(seed)
    rows, classes = int(rng.integers(3, 40)), int(rng.integers(2, 6))
    p = tied(rows, classes, seed) if seed % 2 else samples.softmax(rows, classes, seed, 2.5)
    w, shares = samples.weights(rows, seed), rng.dirichlet(np.full(classes, 3.0))
    order = {"ties": TIES[seed % 3]} | ({"bands": int(rng.integers(1, 8))} if seed % 4 > 1 else {})
    limit = {"max_iter": int(rng.choice([3, 20, 2000])), "gap": float(rng.choice([0.1, 1e-4]))}
    result = distcal.calibrate(p, shares, w, distance="kl", min_spread=0, **order, **limit)
    cost, noise = optimum(p, shares, w, **order)[1], 2e-6
    assert max(result.max_row_error, result.max_share_error) <= 1e-9
    assert result.order_violations == 0
    assert result.lower_bound <= cost + noise
    assert result.cost - cost <= result.gap * result.cost + noise


@pytest.mark.parametrize("order", [{}, {"bands": 5}, {"bands": 5, "ties": "equal"}], ids=str)
def test_partitions_and_weightless_rows(order):
    p, w = np.vstack([tied(40), samples.softmax(30)]), samples.weights(70)
    w[::9] = 0
    options = {"distance": "kl", "solver": "admm", **order}
    apart = distcal.calibrate(p, SHARES, w, partition_rows=24, **options)
    assert_guarantees(p, apart, SHARES, w, **order)
    assert apart.partitions >= 3
    assert apart.cost == pytest.approx(optimum(p, SHARES, w, **order)[1], rel=1.1e-3)


def test_real_workers_give_the_in_process_answer(client):
    p, options = (
        samples.softmax(60),
        {"distance": "kl", "bands": 4, "partition_rows": 40, "gap": 0.1},
    )
    here, there = (distcal.calibrate(p, SHARES, client=c, **options) for c in (None, client))
    assert (there.status, there.engine, there.partitions) == ("converged", "dask", 2)
    assert_allclose(there.q, here.q, atol=1e-12, rtol=0)


def test_a_huge_table_takes_the_cuts_of_a_sample(monkeypatch):
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    monkeypatch.setattr(partitioned, "SortedColumns", None)
    monkeypatch.setattr(cuts, "_FIRST_ROWS", 3000)
    monkeypatch.setattr(methods, "_NEWTON_CUTS", 0)
    monkeypatch.setattr(sampling, "_EXTREMES", 20)
    p, w, options = (
        samples.softmax(40_000),
        samples.weights(40_000),
        {"distance": "kl", "bands": 10},
    )
    result = distcal.calibrate(p, SHARES, w, partition_rows=20_000, gap=0.02, **options)
    assert (result.status, result.path) == ("converged", ["affine", "cuts"])
    exact = distcal.calibrate(p, SHARES, w, solver="admm", **options)
    assert result.lower_bound <= exact.cost
    assert exact.lower_bound <= result.cost


def test_a_job_resumes_and_is_verified(cli, table):
    def stop(progress):
        if progress.stage == "making feasible":
            raise KeyboardInterrupt

    job = {"input": "in.parquet", "targets": "targets.csv", "distance": "kl"}
    saving = {"output": "out.parquet", "checkpoint": "saved", "checkpoint_every": 0}
    distcal.run(**job, output="plain.parquet")
    with pytest.raises(KeyboardInterrupt):
        distcal.run(**job, **saving, progress=stop)
    with pytest.raises(distcal.InputError, match="differs in: --distance"):
        distcal.run(**job | {"distance": "euclidean"}, **saving)
    assert "Resumed" in distcal.run(**job, **saving).warnings[0]
    assert_frame_equal(*map(pd.read_parquet, ["out.parquet", "plain.parquet"]), check_exact=True)
    assert cli("verify out.parquet --targets targets.csv --distance kl").status == 0


@pytest.mark.parametrize("flag", ["--slack 0.1", "--penalty 1", "--solver qp", "--solver dykstra"])
def test_what_needs_squared_distance_is_refused_by_name(cli, table, flag):
    run = f"run in.parquet --targets targets.csv --output out {flag}"
    outcome = cli(f"{run} --distance kl")
    assert (outcome.status, flag.split()[0] in outcome.err) == (2, True)


@pytest.mark.parametrize("order", [{"bands": 5}, {"bands": 5, "ties": "equal"}], ids=str)
def test_zeros_stay_zero_where_squared_distance_lifts_them(order):
    p = samples.softmax(400)
    p[:40, 3] = 0
    p /= p.sum(axis=1, keepdims=True)
    kl, squared = (distcal.calibrate(p, SHARES, distance=d, **order) for d in ("kl", "euclidean"))
    assert (kl.status, kl.zeros_raised, kl.warnings) == ("converged", 0, [])
    assert not kl.q[:40, 3].any()
    assert squared.zeros_raised == np.count_nonzero(squared.q[:40, 3]) > 0
    assert f"{squared.zeros_raised} scores of 0 rose" in squared.warnings[0]


@pytest.mark.parametrize("classes", [2, 3])
def test_zeros_rise_when_the_totals_need_them_to(classes):
    p = samples.softmax(50, classes)
    p[:45, 0] = 0
    p /= p.sum(axis=1, keepdims=True)
    shares = np.full(classes, 1 / classes)
    result = distcal.calibrate(p, shares, distance="kl", bands=3, min_spread=0)
    assert_guarantees(p, result, shares, np.ones(50), bands=3)
    assert result.zeros_raised == np.count_nonzero(result.q[:45, 0]) > 0
    assert "forced" in result.warnings[0]


def test_a_class_with_no_total_is_written_as_zero():
    p, shares = samples.softmax(200), np.array([0, 0.3, 0.3, 0.4])
    result = distcal.calibrate(p, shares, distance="kl", bands=3)
    assert_guarantees(p, result, shares, np.ones(200), bands=3)
    assert not result.q[:, 0].any()


def test_met_targets_leave_the_table_alone():
    p = samples.votes(300)
    result = distcal.calibrate(p, p.sum(axis=0), distance="kl")
    assert (result.status, result.gap, result.zeros_raised) == ("converged", 0, 0)
    assert_allclose(result.q, p, atol=1e-12, rtol=0)


def test_at_the_limit_the_table_is_feasible_and_the_note_says_fewer_bands():
    p = samples.softmax(1000, scale=6)
    with pytest.warns(distcal.CalibrationWarning, match="fewer bands"):
        result = distcal.calibrate(p, SHARES, distance="kl", max_iter=20)
    assert max(result.max_row_error, result.max_share_error) <= 1e-9
    assert result.order_violations == 0
    assert distcal.calibrate(p, SHARES, distance="kl", bands=10).converged


@pytest.mark.parametrize("ties", ["equal", "stable"])
@pytest.mark.parametrize("seed", range(3))
def test_ties_that_force_zeros_up_are_certified(seed, ties):
    p, w, shares = samples.votes(80, seed=seed), samples.weights(80, seed), samples.shares(4, seed)
    result = distcal.calibrate(p, shares, w, distance="kl", ties=ties)
    assert_guarantees(p, result, shares, w, ties=ties)
    assert result.zeros_raised > 0

"""Small tables with totals of 0, ties, zeros, near-certain scores and rows of weight 0."""

from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distcal
from distcal.kernels import boxes
from distcal.probabilities.saving import MapError
from distcal.solvers import admm, cut_newton, fixed_cuts, methods, recovery
from tests import convex, relaxed_oracles, samples

HARD = Path(__file__).parent / "hard"
NAMES = ["ten_rows", "tied_rows", "forty_rows", "twelve_classes"]
DISTANCES = ["kl", "euclidean"]
ORDERS = [{}, {"bands": 10}, {"bands": 3, "ties": "equal"}, {"ties": "stable"}]

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::distcal.CalibrationWarning"
)


def stored(name):
    table, totals = pd.read_csv(HARD / f"{name}.csv"), pd.read_csv(HARD / f"{name}.targets.csv")
    shares = totals.total.to_numpy() / totals.total.sum()
    return table.filter(like="p_").to_numpy(), shares, table.w.to_numpy()


def drawn(seed):
    rng = np.random.default_rng(seed)
    rows, classes = int(rng.integers(1, 80)), int(rng.integers(2, 13))
    p = samples.softmax(rows, classes, seed, rng.choice([1, 3, 8, 15]))
    if rng.random() < 0.3:
        p = rng.multinomial(8, p) / 8
    if rng.random() < 0.3:
        p = np.where(p < 0.01, 0, p)
        p /= p.sum(axis=1, keepdims=True)
    w = rng.lognormal(0, rng.choice([0, 1, 3]), rows)
    w[1:] *= rng.random(rows - 1) > rng.choice([0, 0.15])
    totals = (w @ p / w.sum() + 0.01) * rng.lognormal(0, 1, classes)
    totals[1:] *= rng.random(classes - 1) > 0.2
    return p, totals / totals.sum(), w


def least_cost(p, shares, w, distance, ties="free", **bands):
    """Classes with no total are left out, since their cost is fixed."""
    live, mass = shares > 0, w / w.mean()
    x, near = cp.Variable((len(p), live.sum()), nonneg=True), p[:, live]
    constraints = [cp.sum(x, axis=1) == 1, (mass @ x)[1:] == (shares[live] * len(p))[1:]]
    for j, column in enumerate(near.T):
        i, k, _ = relaxed_oracles._pairs(column, w, ties, **bands)
        constraints += [x[i, j] <= x[k, j]] if len(i) else []
    if distance == "kl":
        costs = -cp.entr(x) - cp.multiply(np.log(np.maximum(near, 1e-15)) + 1, x) + near
        fixed = p[:, ~live]
    else:
        costs, fixed = cp.square(x - near) / 2, p[:, ~live] ** 2 / 2
    problem = cp.Problem(cp.Minimize(mass @ cp.sum(costs, axis=1)), constraints)
    least = convex.minimum(problem)
    # The multipliers are large here, so what the oracle saves by its own errors must be put back.
    saved = sum(np.sum(abs(limit.dual_value) * limit.violation()) for limit in constraints)
    return least + saved + mass @ fixed.sum(axis=1)


def assert_feasible(p, shares, w, q, **order):
    assert_allclose(q.sum(axis=1), 1, atol=1e-9, rtol=0)
    assert_allclose(w @ q / w.sum(), shares, atol=1e-9, rtol=0)
    assert q.min() >= 0
    assert not q[:, shares == 0].any()
    assert relaxed_oracles.worst_excess(p, q, w, **order) <= 0


def steps(result):
    return result.iterations + result.feasibility_sweeps


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("name", NAMES)
def test_stored_tables_reach_the_optimum_in_few_steps(name, distance, order):
    table = stored(name)
    result = distcal.calibrate(*table, distance=distance, gap=1e-3, min_spread=0, **order)
    assert result.converged
    assert steps(result) <= 500
    assert_feasible(*table, result.q, **order)
    least = least_cost(*table, distance, **order)
    assert result.lower_bound <= least * (1 + 1e-6)
    assert result.cost == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("seed", range(24))
def test_drawn_tables_converge_in_few_steps(seed, distance):
    table, order = drawn(seed), ORDERS[seed % 4]
    result = distcal.calibrate(*table, distance=distance, gap=1e-3, min_spread=0, **order)
    assert result.converged
    assert steps(result) <= 600
    assert_feasible(*table, result.q, **order)


@pytest.mark.parametrize("order", ORDERS[:2], ids=str)
def test_the_interior_point_method_moves_weightless_rows_as_light_ones(monkeypatch, order):
    monkeypatch.setattr(methods, "SOLVERS", [s for s in methods.SOLVERS if s.name == "interior"])
    p, w = samples.softmax(30), np.ones(30)
    results = []
    for w[7] in 0.0, 1e-6:
        results.append(distcal.calibrate(p, samples.SHARES, w, distance="kl", **order))
    assert [result.solver for result in results] == ["interior"] * 2
    assert_allclose(results[0].q, results[1].q, atol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "admm"])
@pytest.mark.parametrize("distance", DISTANCES)
def test_a_weightless_row_keeps_nothing_in_a_class_with_no_total(distance, solver):
    p, shares, w = np.array([[0.9, 0.1], [0.6, 0.4], [0.0, 1.0]]), [1, 0], [1, 1, 0]
    result = distcal.calibrate(p, shares, w, distance=distance, solver=solver, min_spread=0)
    assert result.converged
    assert_allclose(result.q, [[1, 0]] * 3, atol=1e-9)


@pytest.mark.parametrize("limit", [1, 2, 7, 40, 300])
@pytest.mark.parametrize(
    "options",
    [
        {"distance": "euclidean", "bands": 5, "gap": 1e-3},
        {"distance": "euclidean", "bands": 5, "gap": 1e-3, "solver": "admm"},
        {"distance": "euclidean", "solver": "qp"},
        {"distance": "euclidean", "slack": 0.01, "solver": "admm"},
        {"distance": "euclidean", "penalty": 1, "solver": "admm"},
        {"distance": "kl", "bands": 10},
        {"distance": "kl", "solver": "admm"},
    ],
    ids=str,
)
def test_every_solver_and_phase_counts_against_the_limit(monkeypatch, options, limit):
    calls = []
    for module, name in (
        (cut_newton, "_expand"),
        (admm, "admm_iteration"),
        (fixed_cuts, "_response"),
    ):
        monkeypatch.setattr(module, name, counted(getattr(module, name), calls))
    result = distcal.calibrate(*stored("forty_rows"), max_iter=limit, min_spread=0, **options)
    assert len(calls) <= steps(result) <= limit
    assert max(result.max_row_error, result.max_share_error) <= 1e-9
    if result.order_violations:  # Only a penalty allows any, and they must pay for themselves.
        affine = distcal.calibrate(*stored("forty_rows"), max_iter=1, min_spread=0, **options)
        assert "penalty" in options
        assert result.cost < affine.cost


def counted(function, calls):
    return lambda *args: calls.append(function) or function(*args)


@pytest.mark.parametrize("options", [{}, {"solver": "admm"}, {"bands": 10}], ids=str)
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("name", NAMES)
def test_a_map_gives_its_own_rows_their_results(name, distance, options):
    table, limits = stored(name), {"gap": 1e-3, "max_iter": 1_000, "min_spread": 0}
    result = distcal.calibrate(*table, distance=distance, keep_model=True, **limits, **options)
    again = distcal.predict(table[0], result.model).q
    assert_allclose(again, result.q, atol=1e-9 if "bands" in options else 1e-3, rtol=0)


@pytest.mark.parametrize("by", [None, "place"])
def test_a_map_that_misses_is_not_stored_and_the_output_is_kept(monkeypatch, tmp_path, by):
    monkeypatch.setattr(recovery, "_MOST_PASSES", 1)
    monkeypatch.chdir(tmp_path)
    pd.read_csv(HARD / "twelve_classes.csv").assign(place="x").to_csv("in.csv", index=False)
    totals = dict(pd.read_csv(HARD / "twelve_classes.targets.csv").to_numpy())
    job = "in.csv", {"x": totals} if by else totals, "out.parquet"
    options = {"weight": "w", "by": by, "distance": "kl", "solver": "admm", "save_model": "m.json"}
    with pytest.raises(MapError, match="misses its own rows") as raised:
        distcal.run(*job, summary="summary.json", **options)
    summary = distcal.Summary.read("summary.json")
    assert (summary.converged, summary.saved_map) == (True, None)
    assert "model" in summary.warning_codes
    assert len(pd.read_parquet("out.parquet")) == 60
    assert raised.value.exit_status == 2
    with pytest.raises(MapError, match="--overwrite in place of --reuse"):
        distcal.run(*job, reuse=True, summary="summary.json", **options)
    assert not Path("m.json").exists()
    monkeypatch.setattr(recovery, "_MOST_PASSES", 400)
    assert distcal.run(*job, overwrite=True, **options).saved_map["largest_error"] <= 1e-3
    assert Path("m.json").exists()


@pytest.mark.parametrize("far", [-700.0, -730.0, -5_000.0])
def test_rows_between_cuts_keep_their_sums_however_far_the_multipliers_are_apart(far):
    p, bands = np.full((3, 1), 1 / 3), np.array([[0], [1], [1]], np.uint16)
    cuts, c = np.array([[0, 0.2, np.inf]] * 3), np.array([0, far, far])
    intervals = boxes.Intervals.between(cuts[None], bands, np.array([1]))
    x, t = boxes.solve_rows(p, intervals, c[None], np.ones(1), True)
    assert_allclose(x[:, 0], [0.2, 0.4, 0.4])
    assert np.isfinite(t).all()

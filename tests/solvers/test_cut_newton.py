"""Newton's method on the cuts, and the kernels under it."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distcal
from distcal.execution import partitioned, placement
from distcal.kernels.cut_slopes import expand
from distcal.kernels.quadratic import inverse_root, least_within
from distcal.solvers import cut_newton
from tests import convex, relaxed_oracles, samples
from tests.problem.test_kl import optimum as kl_optimum
from tests.problem.test_kl import tied
from tests.samples import SHARES

DISTANCES = ["euclidean", "kl"]
HARD = np.array([0.08, 0.22, 0.3, 0.4])

pytestmark = pytest.mark.filterwarnings("ignore::distcal.CalibrationWarning")


@pytest.mark.parametrize("seed", range(10))
def test_a_quadratic_programme_agrees_with_a_convex_solver(seed):
    rng = np.random.default_rng(seed)
    factor, start = rng.normal(size=(12, 8)), 3 * rng.normal(size=8)
    at, by, limits = rng.integers(0, 8, (30, 3)), rng.normal(size=(30, 3)), rng.random(30)
    at[1], by[1], limits[1] = at[0], by[0], limits[0]  # A constraint may come twice.
    hessian, normals = factor.T @ factor, np.zeros((30, 8))
    np.add.at(normals, (np.arange(30)[:, None], at), by)
    x, multipliers, found = least_within(inverse_root(hessian), start, at, by, limits, 1e-12)
    y = cp.Variable(8)
    cost = cp.sum_squares(factor @ (y - start))
    convex.minimum(cp.Problem(cp.Minimize(cost), [normals @ y <= limits]))
    assert found
    assert_allclose(x, y.value, atol=1e-5)
    assert_allclose(hessian @ (start - x), normals.T @ multipliers, atol=1e-9)


def test_constraints_that_contradict_each_other_are_reported():
    at, by = np.zeros((2, 1), np.int64), np.array([[1.0], [-1.0]])
    assert not least_within(np.eye(1), np.zeros(1), at, by, -np.ones(2), 1e-12)[2]


@pytest.mark.parametrize("by_factors", [False, True])
def test_the_expansion_has_the_slopes_of_its_own_values(by_factors):
    p, w = samples.softmax(200, 3).T.copy(), samples.weights(200)
    cuts, c = np.tile([0, 0.1, 0.4, np.inf], (3, 1)), np.array([-0.1, 0.0, 0.15])
    bands = np.searchsorted([0.1, 0.4], p).astype(np.uint16)

    def at(move):
        fixed = cuts + move[:12].reshape(3, 4), c + move[12:]
        found = expand(p, w, np.ones(200), bands, *fixed, by_factors)[0]
        value = found.cost - fixed[1] @ found.totals
        return value, np.append(found.gradient, -found.totals), found.hessian

    _, gradient, hessian = at(np.zeros(15))
    for k in 1, 2, 5, 6, 9, 10, 12, 13, 14:
        up, down = (at(step * np.eye(15)[k]) for step in (1e-7, -1e-7))
        assert (up[0] - down[0]) / 2e-7 == pytest.approx(gradient[k], abs=1e-5)
        assert_allclose((up[1] - down[1]) / 2e-7, hessian[k], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("distance", DISTANCES)
def test_no_certified_gap_is_below_the_true_one(distance, seed):
    classes, bands = 3 + seed % 3, 2 + seed
    p = (tied if seed % 2 else samples.softmax)(50, classes, seed)
    w, shares = samples.weights(50, seed), samples.shares(classes, seed)
    result = distcal.calibrate(p, shares, w, bands=bands, distance=distance, gap=1e-3, min_spread=0)
    optimum = kl_optimum if distance == "kl" else relaxed_oracles.optimum
    least = optimum(p, shares, w, bands=bands)[1]
    assert (result.status, result.path[2]) == ("converged", "newton")
    assert relaxed_oracles.worst_excess(p, result.q, w, bands=bands) <= 0
    assert result.lower_bound <= least * (1 + 1e-6)
    assert result.cost - least <= (result.gap + 1e-6) * result.cost


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("distance", DISTANCES)
def test_a_partitioned_table_needs_no_sweep_and_no_sort(monkeypatch, distance, dtype):
    p, w = samples.softmax(9_000).astype(dtype), samples.weights(9_000)
    options = {"bands": 10, "distance": distance, "gap": 1e-4}
    whole = distcal.calibrate(p, HARD, w, **options)
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    monkeypatch.setattr(partitioned, "SortedColumns", None)
    apart = distcal.calibrate(p, HARD, w, partition_rows=3_000, **options)
    assert (apart.status, apart.path, apart.partitions) == ("converged", ["affine", "newton"], 3)
    assert whole.solver == "newton"
    assert max(apart.lower_bound, whole.lower_bound) <= min(apart.cost, whole.cost)


@pytest.mark.parametrize("seed", range(6))
def test_it_does_not_stall_where_rows_limit_the_cuts(seed):
    p, w = samples.softmax(9_000, seed=seed), samples.weights(9_000, seed)
    assert (
        distcal.calibrate(p, HARD, w, bands=10, distance="euclidean", gap=1e-4).solver == "newton"
    )


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("distance", DISTANCES)
def test_a_large_table_takes_its_first_steps_on_a_sample(monkeypatch, distance, is_sorted):
    p, w, sizes = samples.softmax(24_000), samples.weights(24_000), []
    p = p[np.argsort(p[:, 0])] if is_sorted else p
    whole = distcal.calibrate(p, HARD, w, bands=10, distance=distance)
    monkeypatch.setattr(cut_newton, "_SAMPLE_ROWS", 4_000)
    monkeypatch.setattr(cut_newton, "expand", lambda *a: sizes.append(len(a[1])) or expand(*a))
    found = distcal.calibrate(p, HARD, w, bands=10, distance=distance)
    assert (found.status, found.solver) == ("converged", "newton")
    assert sizes[0] == 4_000
    assert 0 < sizes.count(24_000) < whole.iterations
    assert max(found.lower_bound, whole.lower_bound) <= min(found.cost, whole.cost)


def test_state_on_disk_gives_the_bytes_of_state_in_memory(monkeypatch, tmp_path):
    files, options = distcal.synth(tmp_path / "in", 9_000), {"bands": 10, "partition_rows": 3_000}
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    distcal.run(*files, tmp_path / "memory.csv", **options)
    monkeypatch.setattr(placement, "sweeps_fit_in_memory", lambda *_: False)
    assert distcal.run(*files, tmp_path / "disk.csv", **options).solver == "newton"
    assert (tmp_path / "disk.csv").read_bytes() == (tmp_path / "memory.csv").read_bytes()


def test_workers_give_the_bytes_of_one_process(monkeypatch, client):
    monkeypatch.setattr(placement, "ONE_TASK_VALUES", 0)
    p, options = samples.softmax(4_000), {"bands": 10, "partition_rows": 2_000}
    here, there = (
        distcal.calibrate(p, SHARES, client=c, distance="euclidean", **options)
        for c in (None, client)
    )
    assert (there.engine, there.solver, there.partitions) == ("dask", "newton", 2)
    assert_array_equal(there.q, here.q)


def test_sweeps_take_over_when_its_passes_run_out(monkeypatch):
    monkeypatch.setattr(cut_newton, "_MOST_PASSES", 2)
    result = distcal.calibrate(samples.softmax(3_000), HARD, bands=10, distance="euclidean")
    assert (result.status, result.path[-2:]) == ("converged", ["newton", "admm"])
